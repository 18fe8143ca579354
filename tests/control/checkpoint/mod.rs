//! `stent checkpoint`. qemu-img judges each disk against a twin in memory.

mod faults;
mod guards;
mod lasting;
mod model;
mod state;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use stent_block::{Image, OpenOptions};
use stent_testkit::{LoopDevice, output, require_kvm, require_program};

use crate::harness::{Outcome, Running, STENT, Site, assert_has, json, names_in};

const PAGE: usize = 4096;
const MIB: usize = 1 << 20;

fn can_run() -> bool {
    require_kvm() && require_program("qemu-img", "qemu-utils").is_some()
}

fn command(site: &Site, verb: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(STENT);
    command
        .args(["checkpoint", verb])
        .arg(&site.directory)
        .args(arguments);
    command
}

fn attempt(site: &Site, verb: &str, arguments: &[&str]) -> Outcome {
    Outcome::of(&mut command(site, verb, arguments), b"")
}

#[track_caller]
fn checkpoint(site: &Site, verb: &str, name: &str) {
    attempt(site, verb, &[name]).expect(0, &[]);
}

fn list(site: &Site) -> Vec<Value> {
    let listed = attempt(site, "list", &["--json"]).expect(0, &[]).json();
    listed["checkpoints"].as_array().unwrap().clone()
}

fn settings(site: &Site) -> String {
    fs::read_to_string(site.file("vm.toml")).unwrap()
}

/// The file that `vm.toml` names for a disk.
fn top(site: &Site, disk: usize) -> PathBuf {
    let config = stent::Config::load(&site.directory).unwrap();
    config.drives().unwrap().remove(disk).path.unwrap()
}

fn is_like(site: &Site, disk: usize, twin: &[u8]) -> bool {
    is_file_like(site, &top(site, disk), twin)
}

fn is_file_like(site: &Site, file: &Path, twin: &[u8]) -> bool {
    let path = site.root.path().join("twin.raw");
    fs::write(&path, twin).unwrap();
    let mut compare = Command::new("qemu-img");
    compare
        .args(["compare", "-U", "-f", "raw"])
        .args([&path, file]);
    let compared = compare.output().unwrap();
    assert!(
        matches!(compared.status.code(), Some(0 | 1)),
        "{compared:?}"
    );
    compared.status.success()
}

/// A VM whose disks are empty, with their twins.
fn site_with(disks: &[&str], size: usize) -> (Site, Vec<Vec<u8>>) {
    let table = |name| format!("\n# The disk {name}.\n[[disk]]\npath = \"{name}\"\n");
    let site = Site::new(&String::from_iter(disks.iter().map(table)));
    for name in disks {
        let mut create = Command::new(STENT);
        create.args(["disk", "create"]).arg(site.file(name));
        output(create.arg(format!("{}K", size >> 10)));
    }
    (site, vec![vec![0; size]; disks.len()])
}

/// Fills a page of a disk and of its twin, through the guest if one runs.
fn write(
    site: &Site,
    vm: Option<&mut Running>,
    twins: &mut [Vec<u8>],
    disk: usize,
    page: usize,
    byte: u8,
) {
    twins[disk][page * PAGE..][..PAGE].fill(byte);
    if let Some(vm) = vm {
        vm.tell(&format!("write {byte:02x}{disk:x}{page:05x}"));
        return;
    }
    let options = OpenOptions {
        backing: true,
        ..OpenOptions::default()
    };
    let image = Image::open(top(site, disk), &options).unwrap();
    image.write_at((page * PAGE) as u64, &[byte; PAGE]).unwrap();
    image.flush().unwrap();
}

fn grow(site: &Site, twins: &mut [Vec<u8>], disk: usize) {
    let mut grow = Command::new(STENT);
    grow.args(["disk", "grow"]).arg(&site.directory);
    output(grow.args([&format!("scsi:{disk}"), "--by", "1M"]));
    twins[disk].extend(vec![0; MIB]);
}

#[track_caller]
fn assert_like(site: &Site, twins: &[Vec<u8>]) {
    for (disk, twin) in twins.iter().enumerate() {
        assert!(is_like(site, disk, twin), "{:?}", top(site, disk));
    }
}

#[track_caller]
fn assert_no_trace(site: &Site) {
    let names = names_in(&site.directory);
    assert!(
        !names.iter().any(|it| it.contains("checkpoint")),
        "{names:?}"
    );
}

#[test]
fn every_format_goes_through_checkpoints_and_growth_and_ends_on_its_own_file() {
    if !can_run() {
        return;
    }
    let names = ["a.raw", "b.qcow2", "c.vhdx", "d.vhd"];
    let (site, mut twins) = site_with(&names, 4 * MIB);
    let (before, mut vm) = (settings(&site), site.start(&[]));
    let drives = || {
        let config = stent::Config::load(&site.directory).unwrap();
        Vec::from_iter(
            config
                .drives()
                .unwrap()
                .into_iter()
                .map(|it| (it.serial, it.number)),
        )
    };
    let places = drives();
    for (round, name) in (1..).zip(["oldest", "middle", "newest"]) {
        checkpoint(&site, "create", name);
        for disk in 0..names.len() {
            grow(&site, &mut twins, disk);
            for page in [0, 20 * round, twins[disk].len() / PAGE - 1] {
                write(&site, Some(&mut vm), &mut twins, disk, page, round as u8);
            }
        }
    }
    assert_eq!(drives(), places);
    assert_eq!(fs::metadata(site.file("a.raw")).unwrap().blocks(), 0);
    for name in ["middle", "oldest", "newest"] {
        checkpoint(&site, "delete", name);
        for disk in 0..names.len() {
            write(
                &site,
                Some(&mut vm),
                &mut twins,
                disk,
                1,
                name.as_bytes()[0],
            );
        }
    }
    assert_eq!(vm.tell("read 20003c"), "03");
    vm.power_off();
    assert_like(&site, &twins);
    assert_eq!(settings(&site), before);
    assert_no_trace(&site);
    assert!(fs::metadata(site.file("a.raw")).unwrap().blocks() * 512 < MIB as u64);
}

#[test]
fn a_guest_that_never_stops_writing_loses_nothing_to_checkpoints_and_merges() {
    const PAGES: usize = 200;
    if !can_run() || require_program("curl", "curl").is_none() {
        return;
    }
    let (site, mut twins) = site_with(&["a.raw"], 16 * MIB);
    let mut vm = site.start(&[]);
    vm.console.send(&format!("churn {PAGES:x}"));
    for order in [["a", "b", "c"], ["c", "b", "a"], ["b", "a", "c"]] {
        for (verb, names) in [("create", ["a", "b", "c"]), ("delete", order)] {
            names.iter().for_each(|name| checkpoint(&site, verb, name));
        }
    }
    let (status, taken) = site.curl("/v1/checkpoints", &["-d", r#"{"name":"it's <1>"}"#]);
    assert_eq!(
        (status, &json(&taken)["consistency"]),
        (200, &"crash".into())
    );
    assert_eq!(
        json(&site.curl("/v1/checkpoints", &[]).1)["checkpoints"][0]["current"],
        true
    );
    attempt(&site, "delete", &["it's <1>", "--detach"]).expect(0, &[]);
    let job = site
        .stent("jobs", &["--follow", "--json"])
        .expect(0, &[])
        .json();
    assert_eq!(
        [&job["kind"], &job["result"]["name"]],
        ["merge", "it's <1>"]
    );

    let steps: usize = vm.tell("off").parse().unwrap();
    assert_eq!(vm.process.wait(), Some(0), "{}", vm.log());
    assert!(steps > PAGES, "{steps}");
    for step in steps - PAGES..steps {
        twins[0][17 * (step % PAGES) * PAGE..][..4].copy_from_slice(&(step as u32).to_le_bytes());
    }
    assert_like(&site, &twins);
    assert_no_trace(&site);
}

#[test]
fn a_device_stays_claimed_beneath_its_overlay_and_takes_the_merge_once_it_is_large_enough() {
    let (site, mut twins) = site_with(&["lun.raw"], 8 * MIB);
    let Some(device) = can_run()
        .then(|| LoopDevice::attach(&site.file("lun.raw"), &[]))
        .flatten()
    else {
        return;
    };
    let before = settings(&site).replace("\"lun.raw\"", &format!("{:?}", device.path));
    fs::write(site.file("vm.toml"), &before).unwrap();
    let mut vm = site.start(&[]);
    write(&site, Some(&mut vm), &mut twins, 0, 0, 1);
    checkpoint(&site, "create", "a");
    assert_eq!(top(&site, 0).parent(), Some(&*site.directory));
    assert_has(settings(&site), &["sector-size = \"512n\""]);
    grow(&site, &mut twins, 0);
    write(&site, Some(&mut vm), &mut twins, 0, 8 * MIB / PAGE + 40, 2);
    attempt(&site, "delete", &["a"]).refused(2, &["extend it first", "No data is lost"]);
    vm.power_off();

    fs::write(site.file("stale.toml"), &before).unwrap();
    let mut stale = Command::new(STENT);
    Outcome::of(stale.arg("run").arg(site.file("stale.toml")), b"")
        .refused(2, &["newest data is in"]);
    let lun = File::options()
        .write(true)
        .open(site.file("lun.raw"))
        .unwrap();
    let mut vm = site.start(&[]);
    // Both the kernel's claim and the fence hold.
    assert!(Image::open(&device.path, &OpenOptions::default()).is_err());
    assert!(Image::open(site.file("lun.raw"), &OpenOptions::default()).is_err());
    lun.write_all_at(&vec![0xee; 2 * MIB], 8 * MIB as u64)
        .unwrap();
    output(
        Command::new("losetup")
            .arg("--set-capacity")
            .arg(&device.path),
    );
    vm.power_off();
    assert_like(&site, &twins);
    let mut vm = site.start(&[]);
    assert_eq!(vm.tell("read 801"), "00");
    checkpoint(&site, "delete", "a");
    write(&site, Some(&mut vm), &mut twins, 0, 3, 3);
    vm.power_off();
    assert_eq!(settings(&site), before);
    assert_like(&site, &twins);
}

#[test]
fn a_checkpoint_after_a_kill_is_not_called_clean() {
    if !can_run() {
        return;
    }
    let (site, _) = site_with(&["a.raw"], MIB);
    let consistency = |name| {
        let taken = attempt(&site, "create", &[name, "--json"]).expect(0, &[]);
        taken.json()["consistency"].clone()
    };
    assert_eq!(consistency("new"), "stopped");
    drop(site.start(&[]));
    assert_eq!(consistency("killed"), "crash");
}
