//! Backing up a VM that doesn't run.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::Value;
use stent_testkit::{require_kvm, wait_until};

use super::increments::{back_up, two_disks};
use super::{backup_of, settings_of};
use crate::harness::{Process, Site, assert_has, names_in};

#[test]
fn it_has_the_variables_the_tpm_and_the_serials_that_the_guest_knows() {
    let site = Site::new("");
    let settings = "tpm = true\n[[disk]]\npath = 'a.raw'\n[[cdrom]]\npath = 'gone.iso'\n";
    fs::write(site.file("vm.toml"), settings).unwrap();
    fs::create_dir(site.file("tpm")).unwrap();
    let files = ["a.raw", "uefi-vars.fd", "tpm/tpm2-00.permall"];
    for (name, byte) in files.into_iter().zip(1..) {
        fs::write(site.file(name), [byte; 4096]).unwrap();
    }
    let copy = backup_of(&site);
    for (name, byte) in ["disk0.raw", files[1], files[2]].into_iter().zip(1..) {
        assert_eq!(fs::read(copy.file(name)).unwrap(), [byte; 4096]);
    }
    let places = |site: &Site| {
        let drives = stent::Config::load(&site.directory)
            .unwrap()
            .drives()
            .unwrap();
        Vec::from_iter(drives.into_iter().map(|it| (it.serial, it.bus, it.number)))
    };
    assert_eq!(places(&copy), places(&site));
    assert!(settings_of(&copy).contains_key("generation-id"));
    copy.stent("verify", &[]).expect(0, &[]);
}

#[test]
fn the_vm_cannot_start_meanwhile_and_ctrl_c_keeps_nothing() {
    let site = two_disks();
    let mut command = site.command("backup", &["slow", "--bandwidth=64K"]);
    let mut backup = Process(command.stderr(Stdio::null()).spawn().unwrap());
    let has_begun = |it: &String| site.root.path().join(it).join("disk1.raw").exists();
    wait_until(|| names_in(site.root.path()).iter().any(has_begun));
    let words = ["a backup of the VM", "is under way"];
    site.stent("backup", &["second"]).refused(5, &words);
    if require_kvm() {
        site.stent("run", &[]).refused(5, &words);
    }
    backup.signal(Signal::INT);
    assert_ne!(backup.wait(), Some(0));
    assert_eq!(names_in(site.root.path()), ["vm"]);
    back_up(&site, "again");
}

#[test]
fn its_consistency_follows_from_how_the_guest_ended() {
    if !require_kvm() {
        return;
    }
    let site = two_disks();
    let expect = |name: &str, consistency: &str, note: &[&str]| {
        let backup: Value = back_up(&site, name);
        assert_eq!(backup["consistency"], consistency);
        assert_has(backup["notes"].to_string(), note);
        let required = format!("{name}-required");
        let code = if consistency == "stopped" { 0 } else { 4 };
        (site.stent("backup", &[&required, "--freeze=required"])).expect(code, note);
    };
    site.start(&[]).power_off();
    expect("off", "stopped", &[]);
    let mut vm = site.start(&[]);
    site.stent("stop", &["--force"]).expect(0, &[]);
    vm.process.wait();
    expect("cut", "crash", &["did not shut down"]);
    let mut vm = site.start(&[]);
    site.stent("save", &["snapshot"]).expect(0, &[]);
    vm.process.wait();
    expect("saved", "crash", &["was saved", "memory"]);
    fs::write(site.file("migrated"), "").unwrap();
    site.stent("backup", &["gone"])
        .refused(2, &["migrated away"]);
}

#[test]
fn what_root_backs_up_or_restores_belongs_to_the_vms_owner() {
    if !rustix::process::geteuid().is_root() {
        return stent_testkit::skip("only root can give a file away");
    }
    let site = Site::new("tpm = true\n[[disk]]\npath = 'a.raw'\nserial = 'A'\n");
    fs::create_dir(site.file("tpm")).unwrap();
    for name in ["a.raw", "tpm/tpm2-00.permall"] {
        fs::write(site.file(name), [1; 4096]).unwrap();
    }
    chown(&site.directory, Some(4242), None).unwrap();
    let copy = backup_of(&site);
    fs::remove_file(site.file("a.raw")).unwrap();
    let vm = site.directory.to_str().unwrap();
    copy.stent("restore", &[vm, "--disk", "A"]).expect(0, &[]);
    let names = ["", "backup.json", "disk0.raw", "tpm", "tpm/tpm2-00.permall"];
    for path in names
        .map(|it| copy.file(it))
        .iter()
        .chain([&site.file("a.raw")])
    {
        assert_eq!(path.metadata().unwrap().uid(), 4242, "{path:?}");
    }
}
