//! `stent disk create`, `info` and `convert`, with `qemu-img` as the judge.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use stent_testkit::snapshots::Snapshot;
use stent_testkit::{output, require_program};

use crate::support::Folder;

/// Makes `source.raw`, which is mostly holes and ends in part of a cluster.
const SOURCE: &str = "truncate -s 40961K source.raw
    qemu-io -f raw -c 'write -P 1 3K 70K' -c 'write -P 0 1M 2M' -c 'write -P 2 33M 1K' \
        -c 'write -P 3 40M 1K' source.raw";

fn folder(script: &str) -> Option<Folder> {
    require_program("qemu-img", "qemu-utils")?;
    Folder::new().inspect(|folder| _ = shell(folder, script))
}

#[track_caller]
fn shell(folder: &Folder, script: &str) -> String {
    output(
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(folder.path()),
    )
}

fn disk(folder: &Folder, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
    command.arg("disk").args(arguments.split_whitespace());
    command.current_dir(folder.path()).stdin(Stdio::null());
    command
}

#[track_caller]
fn described(folder: &Folder, arguments: &str) -> Value {
    let output = disk(folder, arguments).arg("--json").output().unwrap();
    assert!(output.status.success(), "{arguments}: {output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn a_disk_goes_through_every_format_intact_and_sparse() {
    let Some(folder) = folder(SOURCE) else { return };
    let mut source = "source.raw";
    for (name, flags, format) in [
        ("a.qcow2", "", "qcow2"),
        ("a.vhdx", "", "vhdx"),
        ("a.vhd", "", "vpc"),
        ("b.qcow2", "--cluster-size 512B", "qcow2"),
        ("b.vhdx", "--fixed", "vhdx"),
        ("b.vhd", "--fixed", "vpc"),
        ("b.img", "", "raw"),
    ] {
        let made = described(&folder, &format!("convert {source} {name} {flags}"));
        assert_eq!(made["size"], 40961 << 10);
        assert!(made["space_used"].as_u64().unwrap() < 1 << 20, "{made}");
        shell(
            &folder,
            &format!("qemu-img compare -f {format} -F raw {name} source.raw"),
        );
        if ["qcow2", "vhdx"].contains(&format) {
            shell(&folder, &format!("qemu-img check {name}"));
        }
        source = name;
    }
}

#[test]
fn every_kind_of_vmdk_is_converted() {
    let Some(folder) = folder(SOURCE) else { return };
    for kind in ["monolithicSparse", "monolithicFlat", "streamOptimized"] {
        let script = format!("qemu-img convert -O vmdk -o subformat={kind} source.raw {kind}.vmdk");
        shell(&folder, &script);
        described(&folder, &format!("convert {kind}.vmdk {kind}.raw"));
        shell(&folder, &format!("qemu-img compare {kind}.raw source.raw"));
    }

    // VMware's own streams say where their directory is only in a footer.
    let mut stream = fs::read(folder.path().join("streamOptimized.vmdk")).unwrap();
    let marker = |sectors: u8, kind: u8| {
        let mut marker = [0; 512];
        (marker[0], marker[12]) = (sectors, kind);
        marker
    };
    stream.resize(stream.len().next_multiple_of(512), 0);
    stream.extend([&marker(1, 3), &stream[..512], &marker(0, 0)].concat());
    stream[56..64].fill(0xff);
    folder.write("footer.vmdk", stream);
    described(&folder, "convert footer.vmdk footer.raw");
    shell(
        &folder,
        "qemu-img compare footer.vmdk source.raw; qemu-img compare footer.raw source.raw",
    );

    for kind in ["twoGbMaxExtentSparse", "twoGbMaxExtentFlat"] {
        // With the byte order mark and the line ends of an editor on Windows.
        let script = format!(
            "mkdir {kind}; cd {kind}; qemu-img create -f vmdk -o subformat={kind} 'my disk.vmdk' 3G
            qemu-io -c 'write -P 4 2047M 2M' 'my disk.vmdk'
            {{ printf '\\357\\273\\277'; sed 's/$/\\r/' 'my disk.vmdk'; }} >edited.vmdk"
        );
        shell(&folder, &script);
        let made = described(&folder, &format!("convert {kind}/edited.vmdk {kind}.qcow2"));
        assert_eq!(made["size"], 3u64 << 30);
        shell(
            &folder,
            &format!("qemu-img compare {kind}.qcow2 {kind}/my\\ disk.vmdk"),
        );
    }
}

#[test]
fn a_copy_keeps_its_sectors_or_says_which_to_set() {
    let script = "qemu-img create -f vmdk a.vmdk 1M; qemu-img create -f vhdx 512n.vhdx 8M";
    let Some(folder) = folder(script) else { return };
    described(&folder, "create 512e.vhdx 1M");
    described(&folder, "create 4kn.vhdx 1M --sector-size 4096");
    for (files, physical, setting) in [
        ("a.vmdk b.vhdx", Some(512), None),
        ("a.vmdk b.vhd", Some(512), None),
        ("a.vmdk b.raw", None, Some("512n")),
        ("b.vhd b.qcow2", None, Some("512n")),
        ("512n.vhdx c.vhdx", Some(512), None),
        ("512n.vhdx c.raw", None, Some("512n")),
        ("512e.vhdx d.vhdx", Some(4096), None),
        ("512e.vhdx d.raw", None, None),
        ("512e.vhdx d.vhd", Some(512), Some("512e")),
        ("4kn.vhdx e.qcow2", None, Some("4kn")),
        ("disk.img f.vhdx", Some(4096), None),
    ] {
        let made = described(&folder, &format!("convert {files}"));
        let found = [&made["physical_sector_size"], &made["set_sector_size"]];
        assert_eq!(found, [&json!(physical), &json!(setting)], "{files}");
        let said = output(&mut disk(&folder, &format!("convert {files} --force")));
        let advice = said
            .split_once("`sector-size=")
            .and_then(|it| it.1.split('`').next());
        assert_eq!(advice, setting, "{said}");
    }
}

#[test]
fn a_checkpoint_is_merged_with_its_parent() {
    let script = format!("{SOURCE}; qemu-img convert -O vhdx source.raw base.vhdx; mkdir vm");
    let Some(folder) = folder(&script) else {
        return;
    };
    let [child, parent] = ["vm/top.avhdx", "base.vhdx"].map(|name| folder.path().join(name));
    Snapshot::Vhdx.write(
        &child,
        &parent,
        r"..\base.vhdx",
        40961 << 10,
        &[(4096..5120, 9)],
    );
    for arguments in ["info vm/top.avhdx", "convert vm/top.avhdx new.raw"] {
        folder.expect_refusal(
            &mut disk(&folder, arguments),
            2,
            &["base.vhdx", "`--backing`"],
        );
    }
    let found = described(&folder, "info vm/top.avhdx --backing");
    assert_eq!(found["parents"], json!(["vm/../base.vhdx"]));
    shell(
        &folder,
        "mv base.vhdx vm; qemu-io -f raw -c 'write -P 9 4K 1K' source.raw",
    );
    assert_eq!(
        described(&folder, "info vm/top.avhdx")["variant"],
        "differencing"
    );
    described(&folder, "convert vm/top.avhdx new.raw");
    shell(&folder, "cmp new.raw source.raw");
}

#[test]
fn new_images_are_as_asked_and_info_tells() {
    let Some(folder) = folder("mkdir vm") else {
        return;
    };
    let made = described(&folder, "create a.vhdx 2T --sector-size 4096");
    let expected = json!({
        "path": "a.vhdx", "format": "vhdx", "variant": "dynamic", "size": 2u64 << 40,
        "file_length": 4 << 20, "space_used": made["space_used"], "cluster_size": 32 << 20,
        "sector_size": 4096, "physical_sector_size": 4096, "set_sector_size": null,
        "backing": null, "parents": [], "snapshots": 0, "unclean": false, "in_use": false,
    });
    assert_eq!(made, expected);
    let mode = fs::metadata(folder.path().join("a.vhdx")).unwrap().mode();
    assert_eq!(mode & 0o777, 0o600);
    described(&folder, "create small.vhdx 1M --sector-size 4096");
    assert_eq!(
        described(&folder, "convert small.vhdx b.vhdx")["sector_size"],
        4096
    );
    assert!(output(&mut disk(&folder, "convert small.vhdx b.raw")).contains("`sector-size=4kn`"));

    described(&folder, "create big.qcow2 20G --cluster-size 512B");
    described(
        &folder,
        "create vm/top.img --format qcow2 --backing ../big.qcow2",
    );
    let theirs = shell(
        &folder,
        "qemu-img check big.qcow2; qemu-img info --backing-chain vm/top.img",
    );
    assert!(theirs.contains("backing file format: qcow2"), "{theirs}");
    let text = output(&mut disk(&folder, "info vm/top.img"));
    for words in ["qcow2, version 3", "20.00 GiB", "../big.qcow2 (qcow2)"] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn a_mistake_is_refused_with_its_remedy_and_changes_nothing() {
    let script = "qemu-img create -f qcow2 -b disk.img -F raw top.qcow2; cp top.qcow2 top.img
        tar cf app.ova guest.elf; cp app.ova app.img; cp disk.img srv-flat.vmdk
        ln -s disk.img link.raw; qemu-io -f raw -c 'write 0 1M' disk.img
        qemu-img convert -c -O qcow2 disk.img broken.qcow2
        printf '\\377\\377' | dd of=broken.qcow2 bs=64K seek=5 conv=notrunc";
    let Some(folder) = folder(script) else { return };
    for (arguments, words) in [
        ("create disk.img 1G", "`--force`"),
        ("convert disk.img top.qcow2", "`--force`"),
        ("convert disk.img link.raw --force", "made from"),
        ("convert top.qcow2 disk.img --backing --force", "made from"),
        ("convert top.qcow2 new.raw", "add `--backing`"),
        ("convert top.img new.raw", "`--from qcow2`"),
        ("convert broken.qcow2 top.qcow2 --force", "compressed data"),
        ("convert app.ova new.raw", "`stent import`"),
        ("convert app.img new.raw", "tar archive"),
        ("convert srv-flat.vmdk new.raw", "\"srv.vmdk\""),
        ("convert missing.vhdx new.raw", "does not exist"),
        ("convert disk.img -", "standard output"),
        ("create - 1G", "standard output"),
        ("convert disk.img new.vmdk", "only reads VMDK"),
        ("create new.vdi 1G", "can't write"),
        ("create new.raw 1G --format qcow2", "end it in .qcow2"),
        ("create new.raw 1000B", "multiple of 512"),
        ("create new.vhd 3T", "VHDX or qcow2"),
        ("create new.qcow2 1P", "no more than"),
        ("create new.qcow2 1G --fixed", "leave out `--fixed`"),
        ("create new.vhdx 1G --cluster-size 0B", "power of two"),
        ("create new.vhdx --backing disk.img", "only qcow2"),
        ("create nowhere/new.raw 1G", "directory that exists"),
        ("info guest.elf --format vhdx", "not a VHDX image"),
    ] {
        folder.expect_refusal(&mut disk(&folder, arguments), 2, &[words]);
    }
}

#[test]
fn force_replaces_a_file_unless_it_is_in_use() {
    let Some(folder) = folder("chmod 640 disk.img; ln -s disk.img link.img") else {
        return;
    };
    let path = folder.path().join("disk.img");
    let held = stent_block::Image::open(&path, &Default::default()).unwrap();
    let mut replace = disk(&folder, "create link.img 2M --force");
    folder.expect_refusal(&mut replace, 5, &["open for writing"]);
    assert_eq!(described(&folder, "info disk.img")["in_use"], true);
    drop(held);
    output(&mut replace);
    let metadata = fs::metadata(&path).unwrap();
    assert_eq!(
        (metadata.len(), metadata.permissions().mode() & 0o777),
        (2 << 20, 0o640)
    );
    assert_eq!(shell(&folder, "ls -A"), "disk.img\nguest.elf\nlink.img\n");
}
