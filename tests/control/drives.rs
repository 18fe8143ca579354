//! `stent disk list`, `add`, `remove`, `grow`, `insert` and `eject`, and what they do to vm.toml.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};
use stent_testkit::{output, require_kvm, require_program};

use crate::harness::{Outcome, STENT, Site, assert_has};

const MIB: u64 = 1 << 20;

fn site(settings: &str, images: &[&str]) -> Site {
    let site = Site::new(settings);
    for name in images {
        fs::create_dir_all(site.file(name).parent().unwrap()).unwrap();
        File::create(site.file(name)).unwrap().set_len(MIB).unwrap();
    }
    site
}

/// Runs in the VM's directory.
fn disk(site: &Site, words: &str) -> Outcome {
    let mut command = Command::new(STENT);
    command.arg("disk").args(words.split(' '));
    Outcome::of(command.current_dir(&site.directory), b"")
}

/// Each drive's place, serial and file.
fn places(site: &Site) -> Vec<Value> {
    let list = disk(site, "list . --json").expect(0, &[]).json();
    let place = |it: &Value| {
        let path = it["path"]
            .as_str()
            .map(|path| fs::canonicalize(path).unwrap());
        json!([it["bus"], it["number"], it["serial"], path])
    };
    let mut places = Vec::from_iter(list["drives"].as_array().unwrap().iter().map(place));
    places.sort_by_key(Value::to_string);
    places
}

fn settings(site: &Site) -> String {
    fs::read_to_string(site.file("vm.toml")).unwrap()
}

const COMMENTED: &str = "
# tpm = true

# Scratch space.
[[disk]]
path = 'old/data.raw'

# The database.
[[disk]]
path = 'data.raw'   # on the fast array

[[cdrom]]
bus = 'scsi'
# The end.
";

#[test]
fn changes_are_saved_and_the_other_drives_and_comments_stay_as_they_were() {
    if !require_kvm() {
        return;
    }
    let site = site(COMMENTED, &["old/data.raw", "data.raw", "a.raw", "b.raw"]);
    let mut vm = site.start(&[]);
    let before = places(&site);
    disk(&site, "remove . old/data.raw").expect(0, &["removed scsi:0"]);
    assert_eq!(places(&site), before[1..]);
    disk(&site, "add . a.raw,sector-size=4kn,discard-granularity=1M").expect(0, &["scsi:3"]);
    let text = settings(&site);
    let kept = [
        "# tpm = true\n",
        "# The database.\n",
        "# on the fast array\n",
        "# The end.\n",
    ];
    assert_has(&text, &kept);
    assert_has(&text, &["path = \"a.raw\"\n", "\"4Kn\"", "\"1M\""]);
    assert!(!text.contains("Scratch"), "{text}");

    let saved = places(&site);
    disk(&site, "add . b.raw --temporary").expect(0, &["scsi:4"]);
    disk(&site, "remove . data.raw --temporary").expect(0, &[]);
    assert_eq!(settings(&site), text);
    let changed = places(&site);
    vm.reboot();
    assert_eq!(places(&site), changed);
    // The file still has this disk, which gets its old place back.
    disk(&site, "add . data.raw").expect(0, &["scsi:1"]);
    assert_has(settings(&site), &kept);

    vm.power_off();
    assert_eq!(places(&site), saved);
    let _vm = site.start(&[]);
    assert_eq!(places(&site), saved);
}

#[test]
fn a_drive_keeps_its_serial_through_other_discs_and_none() {
    let Some(xorriso) = require_program("xorriso", "xorriso").filter(|_| require_kvm()) else {
        return;
    };
    let site = site("cdrom = [{ path = 'a.iso' }] # inline\n", &["empty.raw"]);
    let mut command = Command::new(xorriso);
    command.args(["-as", "mkisofs", "-quiet", "-o", "a.iso", "empty.raw"]);
    output(command.current_dir(&site.directory));
    fs::copy(site.file("a.iso"), site.file("b.iso")).unwrap();
    fs::write(site.file("vm.toml"), settings(&site).replace('\n', "\r\n")).unwrap();
    let serial = places(&site)[0][2].clone();

    for (words, has_disc) in [("insert . b.iso", true), ("eject .", false)] {
        let mut vm = site.start(&[]);
        disk(&site, "insert . empty.raw").refused(2, &["ISO 9660"]);
        disk(&site, words).expect(0, &[]);
        let running = places(&site);
        vm.power_off();
        assert_eq!((places(&site), &running[0][2]), (running.clone(), &serial));
        assert_eq!(settings(&site).contains("b.iso"), has_disc);
        assert_has(settings(&site), &["# inline\r\n"]);
    }
}

#[test]
fn a_disk_grows_whether_it_is_running_stopped_or_only_a_file() {
    if !require_kvm() {
        return;
    }
    let site = site(
        "[[disk]]\npath = 'a.raw'\nsector-size = '4Kn'\n",
        &["a.raw"],
    );
    disk(&site, "grow a.raw --to 2M").expect(0, &["has 2M"]);
    disk(&site, "grow . --by 1M").expect(0, &["has 3M"]);
    disk(&site, "grow .").refused(2, &["--to SIZE"]);
    let _vm = site.start(&[]);
    disk(&site, "grow . a.raw --by 1M").expect(0, &["has 4M"]);
    disk(&site, "grow a.raw --to 9M").refused(5, &["another VM"]);
    disk(&site, "grow . --to 1M").refused(2, &["would lose data"]);
    disk(&site, "grow . --by 1K").refused(2, &["multiple of 4096"]);

    let image = File::options()
        .write(true)
        .open(site.file("a.raw"))
        .unwrap();
    assert_eq!(image.metadata().unwrap().len(), 4 * MIB);
    image.set_len(7 * MIB).unwrap();
    disk(&site, "grow . scsi:0").expect(0, &["has 7M"]);
}

#[test]
fn a_refused_change_names_its_remedy_and_changes_nothing() {
    if !require_kvm() {
        return;
    }
    let disks = "[[disk]]\npath = 'a.raw'\nserial = 'a'\nwwn = '5000c50015ea71ac'\n\
                 [[disk]]\npath = 'b.raw'\nbus = 'sata'\n";
    let site = site(disks, &["a.raw", "b.raw", "c.raw"]);
    disk(&site, "add . c.raw").refused(6, &["edit its vm.toml"]);
    for (keys, cause) in [
        ("sector-size=4Kn", "4Kn disk"),
        ("shared", "no reservations"),
    ] {
        let flag = format!("{},bus=sata,{keys}", site.file("c.raw").display());
        site.stent("run", &["--disk", &flag])
            .refused(2, &[cause, "`bus=scsi`"]);
    }
    let _vm = site.start(&[]);
    let before = (places(&site), settings(&site));
    for (words, status, remedy) in [
        ("add . missing.raw", 2, "check the path"),
        ("add . a.raw", 5, "another disk of this VM"),
        ("add . c.raw,serial=a", 2, "two disks have the serial"),
        ("add . c.raw,wwn=5000c50015ea71ac", 2, "have the `wwn`"),
        ("add . c.raw,target=0", 2, "target 0 is taken"),
        ("add . c.raw,target=255", 2, "use 0 to 254"),
        ("add . c.raw,bus=sata", 2, "stop the VM first"),
        ("add . c.raw,shared", 2, "`uuidgen`"),
        ("add . c.raw,discard-granularity=3K", 2, "a power of two"),
        ("remove . b.raw", 2, "stop the VM first"),
        ("remove . c.raw", 2, "stent disk list"),
        ("grow . --by 1M", 2, "scsi:0"),
        ("eject .", 2, "no CD drive"),
    ] {
        disk(&site, words).refused(status, &[remedy]);
    }
    assert_eq!((places(&site), settings(&site)), before);

    fs::write(site.file("vm.toml"), "half an edit").unwrap();
    disk(&site, "remove . a").refused(2, &["line 1", "temporary"]);
    assert_eq!(places(&site), before.0);
}

#[test]
fn a_backup_keeps_the_names_and_the_sectors_that_the_guest_saw() {
    if !require_kvm() {
        return;
    }
    let site = site("[[disk]]\npath = 'a.vhd'\n", &["b.raw"]);
    disk(&site, "create a.vhd 8M").expect(0, &[]);
    let _vm = site.start(&[]);
    let (serial, wwn) = ("f".repeat(64), "6000c29a1b2c3d4e5f60718293a4b5c6");
    disk(&site, &format!("add . b.raw,serial={serial},wwn={wwn}")).expect(0, &[]);
    assert_has(settings(&site), &[&serial, wwn]);
    assert!(!settings(&site).contains("sector-size"));
    let backup = site.file("backup");
    site.stent("backup", &[backup.to_str().unwrap()])
        .expect(0, &[]);
    let copy = fs::read_to_string(backup.join("vm.toml")).unwrap();
    assert_has(&copy, &[&serial, wwn, "\"512n\"", "\"512e\""]);
}

#[test]
fn two_vms_know_a_shared_disk_by_one_serial() {
    if !require_kvm() {
        return;
    }
    let uuid = |last| format!("uuid = '00000000-0000-4000-8000-00000000000{last}'\n");
    let [first, second, twin] = [1, 2, 1].map(|last| site(&uuid(last), &["a.raw"]));
    let _vms = [&first, &second].map(|site| site.start(&[]));
    let add = format!("add . {},shared", first.file("a.raw").display());
    disk(&first, &add).expect(0, &[]);
    disk(&second, &add).expect(0, &[]);
    twin.stent("run", &[]).refused(5, &["a `uuid` of its own"]);
    assert_eq!(places(&first), places(&second));
    assert!(first.file("a.raw.reservations").exists());
}
