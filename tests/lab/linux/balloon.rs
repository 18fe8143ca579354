//! Linux's own balloon driver gives memory back, and the host's KSM merges what is left.

use std::fs;
use std::process::Command;
use std::thread;
use std::time::Duration;

use serde_json::Value;
use stent_testkit::{Thread, wait_until};

use crate::support::{Debian, in_lab};

const MIB: u64 = 1 << 20;

fn balloon(guest: &Debian, arguments: &[&str]) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
    command
        .args(["balloon", "--json"])
        .arg(guest.directory.path());
    let output = command.args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// What the guest's memory takes on the host, near enough.
fn resident(guest: &Debian) -> u64 {
    let supervisor = &Thread::named(guest.stent.id(), "supervisor")[0];
    let kib = supervisor.field("RssAnon").trim_end_matches("kB").trim();
    kib.parse::<u64>().unwrap() << 10
}

/// The highest of a few readings, as Linux leaves out the 128 MiB that it is reporting just then.
fn available(guest: &Debian) -> u64 {
    let readings = (0..3).map(|_| {
        thread::sleep(Duration::from_millis(100));
        balloon(guest, &[])["available_bytes"].as_u64().unwrap()
    });
    readings.max().unwrap()
}

pub fn freed_memory_goes_back_unasked(guest: &mut Debian) {
    // Linux keeps many free pages on lists for each CPU, where it neither counts nor reports them.
    guest.run("echo 1000000 >/proc/sys/vm/percpu_pagelist_high_fraction");
    guest.run("dd if=/dev/zero of=/tmp/ballast bs=1M count=96");
    let full = resident(guest);
    guest.run("rm /tmp/ballast && modprobe virtio_balloon");
    wait_until(|| resident(guest) < full - 64 * MIB);
    assert!(balloon(guest, &[])["reported_bytes"].as_u64() >= Some(64 * MIB));
}

pub fn the_guest_follows_the_target(guest: &mut Debian) {
    let before = available(guest);
    for (target, bytes, change) in [("6080M", 6080 * MIB, 32..96), ("6G", 6144 * MIB, 0..32)] {
        balloon(guest, &["--to", target]);
        wait_until(|| balloon(guest, &[])["actual_bytes"] == bytes);
        let lost = before.saturating_sub(available(guest)) / MIB;
        assert!(change.contains(&lost), "{lost} MiB less at {target}");
    }
}

pub fn equal_pages_are_merged(guest: &mut Debian) {
    let setting = |name: &str| format!("/sys/kernel/mm/ksm/{name}");
    if in_lab() {
        fs::write(setting("pages_to_scan"), "1000").unwrap();
        fs::write(setting("run"), "1").unwrap();
    } else if stent_host::merges_pages() != Some(true) {
        return stent_testkit::skip("KSM is not running on this host");
    }
    let merged = format!("/proc/{}/ksm_merging_pages", guest.stent.id());
    wait_until(|| fs::read_to_string(&merged).unwrap().trim() != "0");
    if in_lab() {
        fs::write(setting("run"), "0").unwrap();
    }
    guest.run("dd if=$(disk 0) of=/dev/null bs=1M count=4");
}
