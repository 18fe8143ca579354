//! Disks that change while their guest is saved or stopped.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use stent_testkit::{LoopDevice, require_program};

use crate::harness::Site;

const CHANGED: [&str; 2] = ["has changed", "--trust-disks"];
const OVERLAY: &str = "qemu-img create -q -f qcow2 -F raw -b disk.img top.qcow2";
const CHANGE_THE_BASE: &str = "printf new | dd of=disk.img bs=1k seek=100 conv=notrunc status=none";

fn save(site: &Site) {
    let mut vm = site.boot("a");
    vm.work();
    site.expect("save a snapshot", 0, &[]);
    vm.expect(0, &[]);
}

#[test]
fn a_device_that_another_host_has_written_is_not_restored_onto() {
    let Some(site) = Site::new("") else { return };
    let Some(_devices) = site.two_hosts("") else {
        return;
    };
    save(&site);
    let mut vm = site.resume("a --restore snapshot");
    vm.writes();
    site.expect("save a snapshot", 0, &[]);

    let (before, mut other) = (site.disk_count(), site.boot("b"));
    other.work();
    while other.writes() <= before + 1 {}
    site.cut_power("b", other);
    site.expect("run a --restore snapshot", 2, &CHANGED);
    site.expect("run a", 2, &CHANGED);
}

#[test]
fn any_write_by_this_host_to_a_large_device_is_noticed() {
    let Some(site) = Site::new("") else { return };
    site.shell("truncate -s 64G disk.img");
    let Some(device) = LoopDevice::attach(&site.path("disk.img"), &[]) else {
        return;
    };
    site.use_disk("a", &device.path, "");
    save(&site);
    let writer = File::options().write(true).open(&device.path).unwrap();
    writer
        .write_all_at(b"new", (33 << 30) + (100 << 20))
        .unwrap();
    drop(writer);
    site.expect("run a --restore snapshot", 2, &CHANGED);
    site.resume("a --trust-disks").writes();
}

fn with_overlay() -> Option<Site> {
    require_program("qemu-img", "qemu-utils")?;
    let site = Site::new("")?;
    site.shell(OVERLAY);
    site.use_disk("a", &site.path("top.qcow2"), "backing = true");
    Some(site)
}

#[test]
fn a_snapshot_is_not_restored_over_a_backing_file_that_has_changed() {
    let Some(site) = with_overlay() else { return };
    save(&site);
    site.shell(CHANGE_THE_BASE);
    site.expect("run a --restore snapshot", 2, &CHANGED);
}

#[test]
fn an_overlay_is_refused_once_its_golden_image_has_changed() {
    let Some(site) = with_overlay() else { return };
    let mut vm = site.boot("a");
    vm.work();
    site.cut_power("a", vm);
    site.shell("qemu-img check top.qcow2; cp -p disk.img golden; cp disk.img newer");
    for change in [CHANGE_THE_BASE, "mv newer disk.img"] {
        site.shell(change);
        site.expect(
            "run a",
            2,
            &["disk.img has changed", "cp -p", "--trust-disks"],
        );
        site.expect("disk convert top.qcow2 flat.raw --backing", 2, &CHANGED);
        site.shell("cp -p golden disk.img");
        site.cut_power("a", site.boot("a"));
    }

    // The overlay's own record goes where it goes, with or without a directory.
    site.shell("touch disk.img; cp top.qcow2 copy.qcow2");
    site.expect(
        "run --kernel guest.elf --disk copy.qcow2,backing=true",
        2,
        &CHANGED,
    );
    site.cut_power("a", site.boot("a --trust-disks"));
    site.cut_power("a", site.boot("a"));
}

#[test]
fn a_disc_that_has_been_swapped_is_not_restored_with() {
    let Some(site) = Site::new("[[cdrom]]\npath = '../disc.iso'") else {
        return;
    };
    let press = |label: u8| {
        let mut disc = vec![label; 64 << 10];
        disc[32 << 10..].fill(0);
        disc[32 << 10..][..7].copy_from_slice(b"\x01CD001\x01");
        fs::write(site.path("disc.iso"), disc).unwrap();
    };
    press(1);
    save(&site);
    press(2);
    site.expect("run a --restore snapshot", 2, &CHANGED);
    press(1);
    site.resume("a --restore snapshot").writes();
}
