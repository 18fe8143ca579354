//! Taking increments, and the other options of `stent backup`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use stent::{BackupKind, BackupOptions, Config, Disk, LastBackup, Serial, Vm};
use stent_testkit::{output, require_kvm, require_program};

use super::storage::copy;
use crate::harness::{Running, Site, assert_has, names_in};

pub(super) const MIB: usize = 1 << 20;
/// Where DATA has data that the guest leaves alone.
pub(super) const FAR: u64 = 1 << 40;

/// SYSTEM has 2 MiB of ones. DATA is 2 TiB, with 2 MiB of twos at its start and 1 MiB at [`FAR`].
pub(super) fn two_disks() -> Site {
    let site = Site::new(
        "[[disk]]\npath = 'a.raw'\nserial = 'SYSTEM'\n[[disk]]\npath = 'b.raw'\nserial = 'DATA'\n",
    );
    fs::write(site.file("a.raw"), vec![1; 2 * MIB]).unwrap();
    let data = File::create(site.file("b.raw")).unwrap();
    data.set_len(2 << 40).unwrap();
    data.write_all_at(&vec![2; 2 * MIB], 0).unwrap();
    data.write_all_at(&vec![2; MIB], FAR).unwrap();
    site
}

/// Its guest copies the first MiB of SYSTEM to DATA when it is told to.
pub(super) fn start(site: &Site) -> Running {
    site.start(&[&format!("--cmdline=copy-disks bytes={MIB} wait=true")])
}

#[track_caller]
pub(super) fn back_up(site: &Site, line: &str) -> Value {
    let arguments = Vec::from_iter(line.split(' ').chain(["--json"]));
    site.stent("backup", &arguments).expect(0, &[]).json()
}

/// One field of each disk's result.
pub(super) fn each(backup: &Value, field: &str) -> Value {
    let disks = backup["per_disk"].as_array().unwrap();
    disks.iter().map(|disk| disk[field].clone()).collect()
}

#[track_caller]
pub(super) fn assert_same(image: impl AsRef<Path>, other: impl AsRef<Path>) {
    let mut compare = Command::new("qemu-img");
    output(
        compare
            .args(["compare", "-U"])
            .args([image.as_ref(), other.as_ref()]),
    );
}

pub(super) fn has_qemu_img() -> bool {
    require_program("qemu-img", "qemu-utils").is_some()
}

#[test]
fn a_nightly_series_copies_what_changed_while_the_vm_runs_and_after_it_has_stopped() {
    if !require_kvm() || !has_qemu_img() {
        return;
    }
    let site = two_disks();
    let folder = site.root.path().join("all");
    fs::create_dir(&folder).unwrap();
    let mut vm = start(&site);
    let first = back_up(&site, "all/1 --base all");
    assert_eq!(each(&first, "copied_bytes"), json!([2 * MIB, 3 * MIB]));
    assert_has(first["per_disk"][1].to_string(), &["no earlier backup"]);
    assert_eq!(first["base"], Value::Null);

    let second = back_up(&site, "all/2 --base all");
    assert_eq!(each(&second, "copied_bytes"), json!([0, 0]));
    copy(&mut vm);
    let third = back_up(&site, "all/3 --base all");
    assert_eq!(third["base"], second["id"]);
    assert_eq!(each(&third, "incremental"), json!([true, true]));
    assert_eq!(each(&third, "copied_bytes"), json!([0, MIB]));
    let last = LastBackup::read(&site.directory).unwrap().unwrap();
    assert_eq!(
        (last.kind, last.bytes),
        (BackupKind::Incremental, MIB as u64)
    );
    assert_eq!(last.id, third["id"]);
    vm.console.send("");
    assert_eq!(vm.process.wait(), Some(0));

    let fourth = back_up(&site, "all/4 --base all/1");
    assert_eq!(fourth["consistency"], "stopped");
    assert_eq!(each(&fourth, "copied_bytes"), json!([0, MIB]));
    assert_same(folder.join("2/disk1.qcow2"), folder.join("1/disk1.raw"));
    for name in ["3", "4"] {
        assert_same(folder.join(name).join("disk0.qcow2"), site.file("a.raw"));
        assert_same(folder.join(name).join("disk1.qcow2"), site.file("b.raw"));
    }
}

#[test]
fn a_disk_that_is_copied_in_full_despite_a_base_says_why_everywhere() {
    let site = two_disks();
    let path = |name: &str| site.root.path().join(name);
    let expect_full = |line: &str, disk: usize, why: &str| {
        let arguments = Vec::from_iter(line.split(' '));
        let printed = site.stent("backup", &arguments).expect(0, &[]).output;
        assert_has(printed, &["in full, as", why]);
        let manifest = fs::read(path(arguments[0]).join("backup.json")).unwrap();
        let disks = crate::harness::json(&manifest)["disks"].take();
        assert_has(disks[disk]["full_because"].to_string(), &[why]);
        disks
    };
    let partial = back_up(&site, "1 --disk DATA");
    assert_eq!(each(&partial, "serial"), json!(["DATA"]));
    assert!(
        LastBackup::read(&site.directory)
            .unwrap()
            .unwrap()
            .is_partial
    );
    assert_has(
        partial["notes"].to_string(),
        &["a.raw, which was not chosen"],
    );
    let disks = expect_full("2 --base 1", 0, "lacks this disk");
    assert_eq!(disks[1]["increment"], true);
    expect_full("3 --base 2 --max-chain 2", 1, "is due after 2");
    fs::write(path("3/disk0.raw"), "cut").unwrap();
    expect_full("4 --base 3", 0, "3/disk0.raw");
    fs::write(site.file("a.raw"), vec![9; 2 * MIB]).unwrap();
    expect_full("5 --base 4", 0, "a.raw");
    assert!(fs::read(path("5/disk0.raw")).unwrap() == [9; 2 * MIB]);
}

#[test]
fn a_request_that_makes_no_sense_is_refused_and_leaves_nothing() {
    let (site, other) = (two_disks(), two_disks());
    let theirs = site.root.path().join("theirs");
    other
        .stent("backup", &[theirs.to_str().unwrap()])
        .expect(0, &[]);
    for (line, words) in [
        ("--base theirs", "another VM"),
        ("--base nowhere", "nowhere"),
        ("--base vm", "no backup.json"),
        ("--disk LOG", "choose among SYSTEM, DATA"),
        ("--max-chain 0", "from 1 to"),
        ("--bandwidth 1K", "64K or more"),
        ("--encrypt-to age1x", "recipient"),
    ] {
        let arguments = Vec::from_iter(["new"].into_iter().chain(line.split(' ')));
        site.stent("backup", &arguments).refused(2, &[words]);
    }
    site.stent("backup", &["new", "--detach"])
        .refused(6, &["leave out --detach"]);
    assert_eq!(names_in(site.root.path()), ["theirs", "vm"]);
    assert_eq!(LastBackup::read(&site.directory), Ok(None));
}

#[test]
fn a_full_backup_in_qcow2_has_no_holes_to_read_and_keeps_to_its_bandwidth() {
    if !has_qemu_img() {
        return;
    }
    let (site, start) = (two_disks(), Instant::now());
    back_up(&site, "b --format qcow2 --bandwidth 10M");
    assert!(start.elapsed() > Duration::from_millis(400));
    let copy = site.root.path().join("b/disk1.qcow2");
    assert!(copy.metadata().unwrap().len() < 4 * MIB as u64);
    assert_same(copy, site.file("b.raw"));
    let settings = fs::read(site.root.path().join("b/vm.toml")).unwrap();
    assert_has(settings, &["disk0.qcow2", "disk1.qcow2"]);
}

#[test]
fn series_of_other_disks_in_one_folder_each_build_on_their_own() {
    let site = two_disks();
    let whole = back_up(&site, "1 --base .");
    let data = back_up(&site, "2 --base . --disk DATA");
    let system = back_up(&site, "3 --base . --disk SYSTEM");
    assert_eq!(system["base"], whole["id"]);
    assert_eq!(back_up(&site, "4 --base . --disk DATA")["base"], data["id"]);
    let last = LastBackup::read(&site.directory).unwrap().unwrap();
    assert_eq!(last.id, whole["id"]);
    let again = back_up(&site, "5 --base .");
    assert_eq!(each(&again, "incremental"), json!([true, true]));
}

#[test]
fn two_vms_that_have_neither_a_uuid_nor_a_directory_are_not_taken_for_one() {
    if !require_kvm() {
        return;
    }
    let site = two_disks();
    let back_up = |vm: &Vm, name: &str, base: Option<&str>| {
        let mut options = BackupOptions::default();
        options.base = base.map(|it| site.root.path().join(it));
        let go_on = |_| std::ops::ControlFlow::Continue(());
        vm.backup_with(site.root.path().join(name), &options, go_on)
    };
    let [one, other] = ["a.raw", "b.raw"].map(|disk| {
        let config = Config::builder().kernel(site.file("guest.elf"));
        let config = config.cmdline("desktop").serial(Serial::none());
        Vm::start(config.disk(Disk::new(site.file(disk))).build()).unwrap()
    });
    let first = back_up(&one, "1", None).unwrap();
    assert_eq!(back_up(&one, "2", Some("1")).unwrap().base, Some(first.id));
    let refusal = back_up(&other, "3", Some("1")).unwrap_err();
    assert_has(refusal.to_string(), &["another VM"]);
}
