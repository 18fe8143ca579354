//! `--disk`, on disks that util-linux has partitioned.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::firmware::has_bios;
use crate::scene::{Scene, scene};

const ADOPT: &str = "vm --os windows --disk old.img";
const UEFI: &str = "label: gpt\n,8M,L\n,8M,U\n";
const BIOS_ONLY: &str = "boots only by BIOS";

fn partition(scene: &Scene, table: &str) {
    scene.write("table", table);
    scene.shell(
        "rm -rf vm old.img; truncate -s 32G old.img; sfdisk --no-tell-kernel old.img <table",
    );
}

fn overwrite(scene: &Scene, offset: u64, bytes: &[u8]) {
    let disk = File::options().write(true).open(scene.path("old.img"));
    disk.unwrap().write_all_at(bytes, offset).unwrap();
}

/// Adds an MBR beside the GPT, with a partition of this type.
fn make_hybrid(scene: &Scene, kind: &str) {
    scene.write(
        "table",
        format!("start=2048,size=16384,type={kind}\nstart=1,size=2047,type=ee\n"),
    );
    scene.shell("sfdisk --no-tell-kernel --label-nested dos old.img <table");
}

#[test]
fn a_uefi_disk_is_adopted_untouched() {
    let scene = scene!().with_media();
    for table in [UEFI, "label: dos\n,8M,7\n,8M,ef\n"] {
        partition(&scene, table);
        let disk = scene.path("old.img");
        let before = scene.files()[&disk];
        let outcome = scene.create(&format!("{ADOPT} --drivers virtio.iso"));
        outcome
            .says("on SATA, as Windows can't boot from virtio-scsi")
            .omits("old.img");
        assert_eq!(scene.files()[&disk], before);
        let settings = scene.settings("vm");
        assert_eq!(settings["disk"][0]["path"].as_str(), disk.to_str());
        assert_eq!(settings["disk"][0]["bus"].as_str(), Some("sata"));
        assert_eq!(scene.shell("ls -I uefi-vars.fd vm"), "vm.toml");
    }
    scene.create("vm --os linux --disk old.img");
    assert_eq!(
        scene.settings("vm")["disk"][0]["bus"].as_str(),
        Some("scsi")
    );
}

#[test]
fn only_a_disk_that_setup_will_fill_gets_answers_and_a_clock_in_utc() {
    let scene = scene!().with_media();
    for (table, clock) in [
        ("label: dos\n", "utc"),
        (UEFI, "local"),
        ("label: dos\n,8M,7\n", "local"),
    ] {
        partition(&scene, table);
        scene.create(&format!("{ADOPT} --iso windows.iso --drivers virtio.iso"));
        assert_eq!(scene.settings("vm")["rtc"].as_str(), Some(clock));
        scene.unpack_setup_disc();
        assert_eq!(
            scene.path("setup/autounattend.xml").exists(),
            clock == "utc"
        );
    }
}

#[test]
fn a_disk_in_the_directory_moves_with_it() {
    let scene = scene!();
    partition(&scene, UEFI);
    scene.shell("mkdir home; ln -s home link; mv old.img home/system.raw");
    scene.create("link --os linux --disk home/../home/system.raw");
    assert_eq!(
        scene.settings("home")["disk"][0]["path"].as_str(),
        Some("system.raw")
    );
}

#[test]
fn a_disk_that_boots_only_by_bios_gets_one() {
    let scene = scene!().with_media();
    let grub = "label: gpt\n,1M,21686148-6449-6E6F-744E-656564454649\n,8M,L\n";
    for table in [
        "label: dos\n,8M,7,*\n,8M,7\n",
        grub,
        "label: dos\n,8M,c,*\n",
    ] {
        partition(&scene, table);
        let by_uefi = format!("{ADOPT} --firmware uefi");
        scene.refuse(&by_uefi).says(BIOS_ONLY).says("mbr2gpt");
        scene.create(ADOPT).says("so the VM has one");
        assert!(has_bios(&scene));
    }
    // This installer boots only by UEFI, and its command prompt can convert the disk.
    let outcome = scene.create(&format!("{ADOPT} --iso windows.iso"));
    assert!(!has_bios(&scene) && outcome.said.contains("mbr2gpt"));

    scene.shell(
        "mformat -i old.img@@1M -T 16384 ::; mmd -i old.img@@1M EFI EFI/BOOT
        mcopy -i old.img@@1M table ::EFI/BOOT/BOOTX64.EFI",
    );
    scene.create(ADOPT).omits("old.img");
    assert!(!has_bios(&scene));

    partition(&scene, UEFI);
    let by_bios = "vm --os linux --disk old.img --firmware bios";
    scene.refuse(by_bios).says("boots only by UEFI");
    overwrite(&scene, 0, &[0xEB, 0x63]);
    scene.create(by_bios);
}

#[test]
fn several_disks_keep_their_order_their_keys_and_their_sectors() {
    let scene = scene!();
    partition(&scene, UEFI);
    scene.shell("qemu-img create -f vpc data.vhd 8M; qemu-img create -f qcow2 logs.qcow2 8M");
    let all = format!("{ADOPT} --disk data.vhd --disk logs.qcow2");
    scene
        .refuse(&format!("{all},bus=virtio"))
        .says("`scsi`")
        .omits("vm.toml");
    scene
        .fail(5, &format!("{all} --disk data.vhd"))
        .says("another disk of this VM");
    let uuid = "564d1234-5678-4abc-8def-0123456789ab";
    scene.create(&format!(
        "{all},bus=scsi,serial=LOGS,iops=500 --uuid {uuid}"
    ));
    let config = stent::Config::load(scene.path("vm")).unwrap();
    for (key, value) in [
        ("uuid", uuid),
        ("disk.1.path", scene.path("data.vhd").to_str().unwrap()),
        ("disk.1.sector-size", "512n"),
        ("disk.1.bus", "sata"),
        ("disk.2.bus", "scsi"),
        ("disk.2.serial", "LOGS"),
        ("disk.2.iops", "500"),
        ("net.0.model", "e1000e"),
    ] {
        assert_eq!(config.get(key).unwrap().as_deref(), Some(value), "{key}");
    }
}

#[test]
fn a_prepared_system_is_named_after_its_directory() {
    let scene = scene!();
    partition(&scene, UEFI);
    scene.write("user-data", "#cloud-config\n");
    scene
        .refuse(&format!("{ADOPT} --cloud-init user-data"))
        .says("is for Linux");
    scene.create("vm --os linux --disk old.img --cloud-init user-data");
    let settings = scene.settings("vm");
    let expected = format!("instance-id: {}\nlocal-hostname: \"vm\"", settings["uuid"]);
    assert_eq!(
        scene.shell("7z e -so vm/cloud-init.iso meta-data"),
        expected
    );
    assert_eq!(
        settings["cdrom"][0]["path"].as_str(),
        Some("cloud-init.iso")
    );

    scene.write("answers.xml", crate::answers::example());
    for flags in ["--sysprepped", "--unattend answers.xml"] {
        scene.create(&format!("{ADOPT} {flags}"));
        let answers = scene.shell("7z e -so vm/unattend.iso autounattend.xml");
        assert!(
            answers.contains("<ComputerName>vm</ComputerName>"),
            "{answers}"
        );
    }
}

#[test]
fn the_table_that_counts_is_the_one_that_firmware_reads() {
    let scene = scene!();
    partition(&scene, UEFI);
    make_hybrid(&scene, "7");
    scene.create(ADOPT).says("hybrid MBR").omits(BIOS_ONLY);
    scene
        .create("vm --os linux --disk old.img")
        .omits("old.img");

    partition(&scene, "label: gpt\n,8M,L\n");
    make_hybrid(&scene, "ef");
    scene.refuse(ADOPT).says("GPT has no EFI system partition");

    // A GPT left over from before the disk was given an MBR.
    partition(&scene, UEFI);
    overwrite(&scene, 450, &[0x07]);
    scene.create(ADOPT).says(BIOS_ONLY);

    partition(&scene, UEFI);
    overwrite(&scene, 512, &[0; 2048]);
    scene.create(ADOPT).omits("old.img");
}

#[test]
fn each_format_is_adopted_untouched() {
    let scene = scene!();
    partition(&scene, UEFI);
    for (format, name) in [("qcow2", "a.qcow2"), ("vhdx", "a.vhdx"), ("vpc", "a.vhd")] {
        scene.shell(&format!(
            "qemu-img convert -f raw -O {format} old.img {name}"
        ));
        let before = scene.files()[&scene.path(name)];
        scene.create(&format!("{format} --os windows --disk {name}"));
        assert_eq!(scene.files()[&scene.path(name)], before);
    }

    scene.shell("qemu-img create -f qcow2 -b a.qcow2 -F qcow2 top.img");
    let adopt = "top --os linux --disk top.img";
    scene.refuse(adopt).says("`format=qcow2`");
    let adopt = format!("{adopt},format=qcow2");
    scene.refuse(&adopt).says("`backing=true`");
    scene.create(&format!("{adopt},backing=true"));
    let disk = &scene.settings("top")["disk"][0];
    assert_eq!(disk["path"].as_str(), scene.path("top.img").to_str());
    assert_eq!(disk["format"].as_str(), Some("qcow2"));
    assert_eq!(disk["backing"].as_bool(), Some(true));
}

#[test]
fn a_4kn_disk_keeps_its_sectors() {
    let scene = scene!();
    // Only fdisk can be told the sector size.
    scene.shell(
        "truncate -s 64M old.img
        printf 'g\\nn\\n\\n\\n+8M\\nt\\nuefi\\nw\\n' | fdisk --sector-size 4096 old.img",
    );
    scene
        .refuse(&format!("{ADOPT},bus=sata"))
        .says("remove `bus=sata`");
    scene.create(ADOPT).says("4096-byte sectors");
    let disk = &scene.settings("vm")["disk"][0];
    assert_eq!(disk["sector-size"].as_str(), Some("4kn"));
    assert_eq!(disk["bus"].as_str(), Some("scsi"));
}

#[test]
fn a_disk_that_cannot_boot_for_another_reason_says_which() {
    let scene = scene!();
    partition(&scene, UEFI);
    scene.shell("truncate -s 1G old.img");
    scene.refuse(ADOPT).says("shorter than its GPT");
    overwrite(&scene, 512, &[0; 512]);
    scene.refuse(ADOPT).says("lost both copies");
    overwrite(&scene, 0, &[0; 512]);
    scene.refuse(ADOPT).says("no partition table");
    scene.shell("rm old.img");
    scene.refuse(ADOPT).says("does not exist");
}

#[test]
fn a_disk_in_use_is_busy() {
    let scene = scene!();
    partition(&scene, UEFI);
    let _held = stent_block::Image::open(scene.path("old.img"), &Default::default()).unwrap();
    scene.fail(5, ADOPT).says("open for writing");
}
