//! Files that people bring: within archives, with descriptors of every spelling, or no disks at all.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::ControlFlow::Continue;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use stent_block::{Description, Format, Image, NewImage, Sectors, Window};
use stent_testkit::snapshots::Snapshot;

use super::chains::pair;
use super::{MIB, peek, read, scratch, vhdx_at};
use crate::{READ_ONLY, Scratch, WRITABLE, assert_refused, pattern};

fn whole(scratch: &Scratch, name: &Path) -> io::Result<Window> {
    Ok(Window {
        file: File::open(scratch.0.path().join(name))?,
        range: None,
        path: name.into(),
    })
}

#[test]
fn a_chain_is_read_from_within_an_archive() {
    for kind in Snapshot::ALL {
        let scratch = scratch!("");
        let child = PathBuf::from(pair(&scratch, kind));
        let (mut archive, mut members) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&scratch.0).unwrap().flatten() {
            archive.extend([0xee; 512]);
            let start = archive.len() as u64;
            archive.extend(fs::read(entry.path()).unwrap());
            members.push((entry.file_name(), start..archive.len() as u64));
            archive.resize(archive.len().next_multiple_of(512), 0xee);
            fs::remove_file(entry.path()).unwrap();
        }
        scratch.file("dense", &archive);
        scratch.shell("cp --sparse=always dense archive");
        let mut lookup = |_: &Path, name: &Path| {
            let member = members.iter().find(|it| it.0 == name.as_os_str());
            Ok(Window {
                range: Some(member.ok_or(io::ErrorKind::NotFound)?.1.clone()),
                path: name.into(),
                ..whole(&scratch, "archive".as_ref())?
            })
        };
        let top = lookup(&child, &child).unwrap();
        let image = Image::open_foreign(top, None, &mut lookup).unwrap();
        let files = image.files();
        assert_eq!(files[0], child);
        assert_eq!(
            files.len(),
            members.iter().filter(|it| it.0 != "data").count()
        );
        let copy = scratch.path("copy.raw");
        (NewImage::default().convert(&image, &copy, |_| Continue(()))).unwrap();
        let mut expected = [[1; 4096], [2; 4096], [2; 4096]].concat();
        expected.resize(7 << 20, 0);
        assert!(fs::read(copy).unwrap() == expected, "{kind:?}");
    }
}

#[test]
fn a_window_hides_the_rest_of_its_file() {
    let scratch = Scratch::new();
    scratch.file("a.raw", &pattern(4096, 0));
    let open = |range| {
        let top = Window {
            range: Some(range),
            ..whole(&scratch, "a.raw".as_ref()).unwrap()
        };
        Image::open_foreign(top, None, &mut |_: &Path, _: &Path| unreachable!())
    };
    let expected = [&pattern(4096, 0)[512..1212], &[0; 324]].concat();
    assert_eq!(read(&open(512..1212).unwrap(), 0, 1024), expected);
    assert!(
        open(512..5000)
            .unwrap_err()
            .to_string()
            .contains("truncated")
    );
}

#[test]
fn every_named_file_is_the_lookups_to_refuse_and_one_in_use_is_refused() {
    let scratch = scratch!(
        "qemu-img create -f vmdk -o subformat=monolithicFlat flat.vmdk 1M
        qemu-img create -f qcow2 -b flat-flat.vmdk -F raw top.qcow2"
    );
    let child = pair(&scratch, Snapshot::Vhdx);
    for (name, named, format) in [
        ("flat.vmdk", "flat-flat.vmdk", Format::Raw),
        ("top.qcow2", "flat-flat.vmdk", Format::Raw),
        (&child, "0.vhdx", Format::Vhdx),
    ] {
        let top = || whole(&scratch, name.as_ref()).unwrap();
        let mut refuse = |by: &Path, wanted: &Path| {
            assert_eq!([by, wanted], [name, named]);
            Err(io::Error::other("it is out of bounds"))
        };
        let message = Image::open_foreign(top(), None, &mut refuse)
            .unwrap_err()
            .to_string();
        assert!(
            message.contains(named) && message.contains("out of bounds"),
            "{message}"
        );

        let mut allow = |_: &Path, name: &Path| whole(&scratch, name);
        Image::open_foreign(top(), None, &mut allow).unwrap();
        let format = Some(format);
        let _writer = scratch.open(named, &stent_block::OpenOptions { format, ..WRITABLE });
        let refusal = Image::open_foreign(top(), None, &mut allow).unwrap_err();
        assert!(refusal.kind.is_busy(), "{refusal}");
    }
}

#[test]
fn a_disk_tells_its_sectors_and_its_id() {
    let scratch = scratch!(
        "qemu-img create -f vhdx a.vhdx 8M; qemu-img create -f vpc a.vhd 8M; truncate -s 8M a.raw"
    );
    let tells = |name| {
        let image = Image::open_source(scratch.path(name), None, false).unwrap();
        (
            image.sectors().map(Sectors::key),
            image.disk_id(),
            image.size() / MIB,
        )
    };
    let id = peek(&scratch.path("a.vhdx"), vhdx_at::DISK_SIZE + 8);
    let id = uuid::Uuid::from_bytes_le(id).into_bytes();
    assert_eq!(tells("a.vhdx"), (Some("512n"), Some(id), 8));
    assert_eq!(
        tells("a.vhd"),
        (Some("512n"), Some(peek(&scratch.path("a.vhd"), 68)), 8)
    );
    assert_eq!(tells("a.raw"), (None, None, 8));
    let id = 0x6000_c29a_0102_0304_0506_0708_090a_0bff_u128.to_be_bytes();
    for (sectors, lines, key) in [
        (16384, "", "512n"),
        (16384, "ddb.physicalSectorSize = \"4096\"", "512e"),
        (16384, "ddb.logicalSectorSize = \"4096\"", "4kn"),
        (2048, "logicalSectorSize=4096", "4kn"),
    ] {
        let uuid = "ddb.uuid = \"60 00 C2 9a 01 02 03 04-05 06 07 08 09 0a 0b ff\"";
        let text = format!("RW {sectors} VMFS \"a.raw\"\n{uuid}\n{lines}");
        scratch.file("a.vmdk", text.as_bytes());
        assert_eq!(tells("a.vmdk"), (Some(key), Some(id), 8));
    }
}

#[test]
fn a_descriptor_is_read_however_it_is_spelt() {
    let scratch = Scratch::new();
    let data = pattern(1536, 3);
    for name in [
        "Röntgen a=b.vmdk".as_bytes(),
        "表.vmdk".as_bytes(),
        b"M\xfcller",
        b"plain",
    ] {
        fs::write(scratch.0.path().join(OsStr::from_bytes(name)), &data).unwrap();
    }
    let text = "# Disk DescriptorFile\r\nRW 2 FLAT \"Röntgen a=b.vmdk\" 1\r\n";
    let wide = format!("\u{feff}{text}");
    let wide = Vec::from_iter(wide.encode_utf16().flat_map(u16::to_le_bytes));
    for text in [
        text.as_bytes(),
        &wide,
        b"encoding=\"windows-1252\"\nRW 2 FLAT \"R\xf6ntgen a=b.vmdk\" 1",
        b"RW 2 FLAT \"R\xf6ntgen a=b.vmdk\" 1",
        b"RW 2 FLAT \"\x95\x5c.vmdk\" 1\nEncoding = Shift_JIS",
        // Copied with its name's bytes, and saved again by an editor.
        b"encoding=\"windows-1252\"\nRW 2 FLAT \"M\xfcller\" 1",
        "encoding=\"windows-1252\"\nRW 2 FLAT \"Röntgen a=b.vmdk\" 1".as_bytes(),
        b"PARENTCID = \"FFFFFFFF\"\r\trdonly\t2  flat\t\"plain\"\t1 # the data\r\0\0rubbish",
        b"parentCID=ffffffff # none\n#RW 9 ZERO\n# parentCID=1\nRW 2 Vmfs plain 1",
        b"parentFileNameHint=\"\"\nRW 1 FLAT \".\\plain\" 1\nRW 1 FLAT \"./plain\" 2",
    ] {
        let image = Image::open_source(scratch.file("a.vmdk", text), None, false).unwrap();
        assert_eq!(
            read(&image, 0, image.size()),
            data[512..],
            "{}",
            text.escape_ascii()
        );
    }
}

#[test]
fn a_part_leads_to_its_descriptor_or_names_it() {
    for (kind, part) in [
        (Snapshot::SplitVmdk, "1-s001.vmdk"),
        (Snapshot::VmfsSparse, "1-delta.vmdk"),
        (Snapshot::SeSparse, "1-sesparse.vmdk"),
        (Snapshot::HostedVmdk, "1-flat.vmdk"),
    ] {
        let scratch = scratch!("");
        pair(&scratch, kind);
        if kind == Snapshot::HostedVmdk {
            // A guest has written a descriptor to its own disk.
            scratch.shell(
                "qemu-img convert -O vmdk -o subformat=monolithicFlat 1.vmdk 2.vmdk
                sed s/2-flat/1-flat/ 2.vmdk >1.vmdk; cp 2-flat.vmdk 1-flat.vmdk
                echo 'RW 1 ZERO' | dd of=1-flat.vmdk conv=notrunc",
            );
        }
        let path = scratch.path(part);
        let image = Image::open_source(&path, None, false).unwrap();
        assert_eq!(read(&image, 4095, 2), [1, 2]);
        assert_eq!(Description::of(&path, None).unwrap().size, 7 * MIB);
        assert_refused(&path, &READ_ONLY, &["descriptor, \"1.vmdk\""]);
        scratch.shell("rm 1.vmdk; test ! -e 2.vmdk || cp 2-flat.vmdk 1-flat.vmdk");
        let message = Image::open_source(&path, None, false)
            .unwrap_err()
            .to_string();
        assert!(message.contains("descriptor, \"1.vmdk\""), "{message}");
    }
    let scratch = scratch!("qemu-img create -f vmdk made-flat.vmdk 1M");
    Image::open_source(scratch.path("made-flat.vmdk"), None, false).unwrap();
}

#[test]
fn no_archive_or_definition_passes_for_a_disk() {
    let scratch = scratch!(
        "echo '<?xml version=\"1.0\"?><Envelope/>' >app.ovf; tar cf app.ova app.ovf
        cp app.ova app.tar; cp app.ova ova.img; tar -c --format=v7 -f old app.ovf
        gzip <app.ova >app.tgz; cp app.ovf xml; truncate -s 1K xml
        echo 'memory: 4096' >100.conf; cp 100.conf App.VMX; cp 100.conf notes.txt
        printf 'BZh91AY&SY' >a.bz2; printf '7z\\274\\257\\047\\034' >a.7z; truncate -s 1K a.*"
    );
    for entry in fs::read_dir(&scratch.0).unwrap().flatten() {
        let path = entry.path();
        let opened = Image::open_source(&path, None, false).map(drop);
        for refusal in [opened, Description::of(&path, None).map(drop)] {
            let message = refusal.unwrap_err().to_string();
            assert!(message.contains("`stent import`"), "{message}");
        }
        Image::open(&path, &WRITABLE).unwrap_err();
        Image::open_source(&path, Some(Format::Raw), false).unwrap();
    }
}
