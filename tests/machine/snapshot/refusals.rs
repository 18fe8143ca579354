//! What can't be restored is refused with its cause, and changes nothing.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::Command;

use stent::{AfterSave, Config, ConfigBuilder, Disk, Error, ErrorKind, Snapshot, Vm};
use stent_testkit::LoopDevice;

use super::{Home, order, quietly, restore};
use crate::harness::MIB;

const HEADER: usize = 32;

/// Every name in the directory, and what each file holds.
pub fn contents(home: &Home) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = fs::read_dir(home.files.path())
        .unwrap()
        .map(|it| it.unwrap().path());
    paths
        .map(|path| (path.clone(), fs::read(path).ok()))
        .collect()
}

fn saved_home() -> Option<(Home, Snapshot)> {
    let home = Home::new("desktop")?;
    let (vm, mut console) = home.start();
    console.until("ready");
    let snapshot = home.save(&vm);
    Some((home, snapshot))
}

#[track_caller]
fn assert_refused<T>(home: &Home, words: &str, attempt: impl FnOnce() -> Result<T, Error>) {
    let before = contents(home);
    let error = attempt().err().expect(words);
    assert!(error.to_string().contains(words), "{error}");
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(contents(home) == before, "a file has changed");
}

/// Lets `edit` change a snapshot's records, each a kind and its bytes, and frames them again. It
/// follows the format as documented, and shares no code with the product.
pub fn rewrite(file: &[u8], version: u32, edit: impl FnOnce(&mut Vec<(u32, Vec<u8>)>)) -> Vec<u8> {
    let word = |bytes: &[u8]| u32::from_le_bytes(*bytes.first_chunk().unwrap());
    let (mut rest, mut records) = (&file[HEADER..], Vec::new());
    while !rest.is_empty() {
        let length = word(&rest[4..]) as usize;
        records.push((word(rest), rest[8..][..length].to_vec()));
        rest = &rest[length + 12..];
    }
    edit(&mut records);
    let (mut body, mut checksum) = (Vec::new(), crc32fast::Hasher::new());
    for (kind, bytes) in records {
        let record = [
            &kind.to_le_bytes()[..],
            &(bytes.len() as u32).to_le_bytes(),
            &bytes,
        ]
        .concat();
        checksum.update(&record);
        body.extend([&record[..], &checksum.clone().finalize().to_le_bytes()].concat());
    }
    let length = (HEADER + body.len()) as u64;
    let header = [&file[..16], &version.to_le_bytes(), &length.to_le_bytes()].concat();
    [&header[..], &crc32fast::hash(&header).to_le_bytes(), &body].concat()
}

/// Replaces each `old` in one record with as many `new` bytes.
fn replace(file: &[u8], record: usize, pairs: &[(&str, &str)]) -> Vec<u8> {
    rewrite(file, 1, |records| {
        let bytes = &mut records[record].1;
        for (old, new) in pairs {
            if let Some(at) = bytes.windows(old.len()).position(|it| it == old.as_bytes()) {
                bytes[at..][..new.len()].copy_from_slice(new.as_bytes());
            }
        }
    })
}

#[test]
fn a_truncated_corrupt_or_newer_snapshot_or_one_for_another_cpu() {
    let Some((home, _)) = saved_home() else {
        return;
    };
    let good = fs::read(home.path("snapshot")).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() - 100] ^= 1;
    // The first four letters of either vendor's name, as CPUID has them.
    let vendor = [("68747541", "6f677948"), ("756e6547", "6f677948")];
    let beyond = [
        &0u32.to_le_bytes()[..],
        &(64u64 << 20).to_le_bytes(),
        &[1; 4096],
    ]
    .concat();
    for (bytes, words) in [
        (good[..good.len() - 1].to_vec(), "is truncated"),
        (good[..20].to_vec(), "is truncated"),
        (Vec::new(), "is not a snapshot"),
        (flipped, "fails its checksum"),
        (
            rewrite(&good, 2, |_| ()),
            "of version 2, and this stent reads up to version 1",
        ),
        (replace(&good, 0, &vendor), "its CPU is Hygo"),
        (
            replace(&good, 1, &[("comparators", "komparators")]),
            "its HPET can't be restored: missing field `comparators`",
        ),
        (rewrite(&good, 1, |it| _ = it.remove(1)), "has no state"),
        (
            rewrite(&good, 1, |it| it.push((3, beyond))),
            "outside the guest's memory",
        ),
    ] {
        fs::write(home.path("bad"), bytes).unwrap();
        assert_refused(&home, words, || {
            home.restore(&Snapshot::open(home.path("bad"))?)
        });
    }
    for (name, words) in [("", "is not a snapshot"), ("none", "No such file")] {
        assert_refused(&home, words, || Snapshot::open(home.path(name)));
    }

    // A later release may add records and fields.
    let later = rewrite(&good, 1, |records| {
        for (_, map) in &mut records[..2] {
            map[0] += 1;
            map.extend(b"\x65later\x82\x01\x02");
        }
        records.insert(2, (99, vec![1, 2, 3]));
    });
    fs::write(home.path("later"), later).unwrap();
    let (_vm, mut console) = home
        .restore(&Snapshot::open(home.path("later")).unwrap())
        .unwrap();
    order(&mut console, "probe", "done");
}

#[test]
fn a_vm_with_other_settings() {
    let Some((home, snapshot)) = saved_home() else {
        return;
    };
    fs::write(home.path("more.raw"), vec![0; MIB]).unwrap();
    let with = || home.config.clone();
    let others: [(ConfigBuilder, _); 6] = [
        (
            with().memory("128M".parse().unwrap()),
            "had 64M of memory, and this VM has 128M",
        ),
        (with().cpus("2".parse().unwrap()), "with `cpus` set to"),
        (
            with().cpu("host,-popcnt".parse().unwrap()),
            "with `cpu` set to `host`",
        ),
        (with().uuid(7), "it had the UUID"),
        (
            with().display("none".parse().unwrap()),
            "it had a display, which this VM lacks",
        ),
        (
            with().disk(Disk::new(home.path("more.raw"))),
            "had `nothing` for its target 1",
        ),
    ];
    // As the first release wrote it, without the settings.
    let bytes = replace(
        &fs::read(home.path("snapshot")).unwrap(),
        0,
        &[("carried", "married")],
    );
    fs::write(home.path("bare"), bytes).unwrap();
    let bare = Snapshot::open(home.path("bare")).unwrap();
    for (config, words) in others {
        assert_refused(&home, words, || restore(config, &bare));
    }
    assert_refused(&home, "it had the UUID", || {
        restore(with().uuid(7), &snapshot)
    });
    if stent_testkit::require_program("swtpm", "swtpm").is_some() {
        assert_refused(&home, "it had no TPM", || restore(with().tpm(true), &bare));
    }
    let error = Vm::restore(with().build(), &snapshot, |_| ControlFlow::Break(()));
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Cancelled);

    let (_vm, _) = home.restore(&snapshot).unwrap();
    let twice = home.restore(&snapshot).err().unwrap();
    assert_eq!(twice.kind(), ErrorKind::Busy);
}

#[test]
fn a_disk_that_has_changed_since_the_save() {
    let Some((home, snapshot)) = saved_home() else {
        return;
    };
    let disk = home.path("scsi.raw");
    let time = fs::metadata(&disk).unwrap().modified().unwrap();
    fs::write(&disk, vec![0; MIB]).unwrap();
    assert_refused(&home, "scsi.raw has changed since", || {
        home.restore(&snapshot)
    });
    home.restore(&snapshot.clone().trust_disks(true)).unwrap();

    // As `cp -p` leaves it.
    let file = File::options().write(true).open(&disk).unwrap();
    file.set_modified(time).unwrap();
    home.restore(&snapshot).unwrap();
    file.set_len(2 * MIB as u64).unwrap();
    assert_refused(&home, "of 2097152 bytes", || {
        home.restore(&snapshot.trust_disks(true))
    });
}

#[test]
fn a_block_device_on_which_a_guest_has_run_since_the_save() {
    let Some(home) = Home::new("desktop") else {
        return;
    };
    fs::write(home.path("volume"), vec![0; MIB]).unwrap();
    let Some(volume) = LoopDevice::attach(&home.path("volume"), &[]) else {
        return;
    };
    let home = home.configure(|config| config.disk(Disk::new(&volume.path)));
    let snapshot = home.save(&home.start().0);
    home.restore(&snapshot).unwrap();
    assert_refused(&home, "may have changed", || home.restore(&snapshot));

    let snapshot = home.save(&home.start().0);
    home.start();
    assert_refused(&home, "may have changed", || home.restore(&snapshot));
}

#[test]
fn but_not_an_image_that_was_only_closed_and_opened() {
    for format in ["qcow2", "vhdx"] {
        let qemu_img = stent_testkit::require_program("qemu-img", "qemu-utils");
        let (Some(home), Some(qemu_img)) = (Home::new("exitless-io"), qemu_img) else {
            return;
        };
        let image = home.path(&format!("disk.{format}"));
        let mut create = Command::new(qemu_img);
        create
            .args(["create", "-q", "-f", format])
            .arg(&image)
            .arg("1M");
        assert!(create.status().unwrap().success());
        let settings = Config::load(home.path("vm.toml")).unwrap().into_builder();
        let home = home.configure(|_| settings.disk(Disk::new(image)));
        let (vm, mut console) = home.start();
        console.until("before");
        order(&mut console, "", "after");
        let (_vm, mut console) = home.restore(&home.save(&vm)).unwrap();
        order(&mut console, "", "PASS");
    }
}

#[test]
fn a_save_replaces_nothing_but_a_snapshot() {
    let Some(home) = Home::new("desktop") else {
        return;
    };
    let (vm, mut console) = home.start();
    console.until("ready");
    for (name, words) in [
        ("scsi.raw", "exists and is not a snapshot"),
        ("", "exists and is not a snapshot"),
        ("missing/snapshot", "check the path"),
    ] {
        assert_refused(&home, words, || {
            vm.save(home.path(name), AfterSave::Stop, quietly)
        });
    }
    order(&mut console, "probe", "done");
}
