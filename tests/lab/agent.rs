//! Debian's qemu-guest-agent, and the backups that it freezes. e2fsprogs judges those.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::process::Command;
use std::time::SystemTime;

use serde_json::Value;
use stent::{Config, Freeze, Vm};
use stent_testkit::wait_until;

use crate::support::{Debian, assert_has, on_host};

const SETTINGS: &str = "agent = true\nuuid = '0a6e1c1e-5d0b-4c43-9d55-3f1b7a9c2e10'\n";
/// The agent runs this before each freeze, and gives up if it fails.
const HOOK: &str = "[ $1 = thaw ] && touch /tmp/thawed && exit; touch /tmp/freezing; \
    while [ -e /tmp/wait ]; do sleep 0.2; done; [ ! -e /tmp/refuse ]";
const CHURN: &str = "cd /tmp/data; while :; do for n in 1 2 3 4 5 6 7 8; do \
    rm -rf $n; mkdir $n; echo $n >$n/file; sleep 0.3; done; done >/dev/null 2>&1 &";

#[test]
#[ignore = "needs a KVM that can run a stock kernel; run `cargo xtask lab-test`"]
fn the_stock_agent_freezes_backups_and_shuts_the_guest_down() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("vm.toml"), SETTINGS).unwrap();
    let data = directory.path().join("data.raw");
    File::create(&data).unwrap().set_len(64 << 20).unwrap();
    on_host(Command::new("/usr/sbin/mkfs.ext4").arg(data));
    // A backup leaves out a shared disk, and the lab would take minutes to copy the root.
    let mut command =
        Debian::command_with_root("vmlinux", "", ",shared=on,reservations=root.reservations");
    command.args([".", "--disk", "data.raw"]);
    Debian::boot(&mut command, directory).check(&[
        ("the port", finds_its_port),
        ("addresses", lists_addresses),
        ("clock", sets_the_clock),
        ("a frozen backup", a_frozen_backup_is_clean),
        ("a failed freeze", a_failed_freeze_is_told),
        ("a client that dies", thaws_although_the_client_dies),
        ("shutdown", stops_a_frozen_guest_that_ignores_the_button),
    ]);
}

#[test]
#[ignore = "needs a KVM that can run firmware; run `cargo xtask lab-test`"]
fn a_backup_has_the_uefi_variables_wherever_they_were() {
    let directory = tempfile::tempdir().unwrap();
    let file = |name| directory.path().join(name);
    fs::write(file("vm.toml"), "firmware = 'auto'\nuefi-vars = 'own.fd'\n").unwrap();
    let vm = Vm::start(Config::load(&directory).unwrap()).unwrap();
    vm.pause().unwrap();
    vm.backup(file("b"), Freeze::Off, |_| ControlFlow::Continue(()))
        .unwrap();
    assert!(fs::read(file("b/uefi-vars.fd")).unwrap() == fs::read(file("own.fd")).unwrap());
    // The original is still locked.
    Vm::start(Config::load(file("b")).unwrap()).unwrap();
}

fn command(guest: &Debian, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
    command
        .args(arguments.split(' '))
        .current_dir(&guest.directory);
    command
}

fn json(guest: &Debian, arguments: &str) -> Value {
    let output = command(guest, arguments).arg("--json").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn e2fs(guest: &Debian, tool: &str, arguments: &[&str], backup: &str) -> String {
    let image = guest.directory.path().join(backup).join("disk0.raw");
    on_host(
        Command::new(format!("/usr/sbin/{tool}"))
            .args(arguments)
            .arg(image),
    )
}

fn finds_its_port(guest: &mut Debian) {
    let name = guest.run(
        "modprobe virtio_console; \
         until grep . /sys/class/virtio-ports/*/name 2>/dev/null; do sleep 0.2; done",
    );
    assert_eq!(name, "org.qemu.guest_agent.0");
    guest.run(&format!(
        "printf '#!/bin/sh\\n%s\\n' '{HOOK}' >/tmp/hook; chmod +x /tmp/hook"
    ));
    guest.run("mkdir /tmp/data; mount $(disk 1) /tmp/data");
    guest.run("qemu-ga -p /dev/vport*p1 -t /run -F/tmp/hook >/tmp/agent.log 2>&1 &");
    // The agent runs these, and the root has none of them.
    guest.run(
        "mkdir /tmp/sbin; cd /tmp/sbin; ln -s /usr/bin/busybox hwclock; \
         printf '#!/bin/sh\\nbusybox poweroff -f\\n' | tee shutdown >poweroff; \
         chmod +x shutdown poweroff; mount --bind . /usr/sbin",
    );
    wait_until(|| {
        command(guest, "agent status .")
            .output()
            .unwrap()
            .status
            .success()
    });
    let version = json(guest, "agent status .")["version"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_has(
        &guest.run("/proc/$(pidof qemu-ga)/exe --version"),
        &[&version],
    );
}

fn lists_addresses(guest: &mut Debian) {
    guest.run("ip address add 192.0.2.9/27 dev lo");
    assert_has(
        &on_host(&mut command(guest, "agent addresses .")),
        &["lo ", " 192.0.2.9/27"],
    );
}

fn sets_the_clock(guest: &mut Debian) {
    guest.run("date -s 2001-02-03");
    assert_has(
        &json(guest, "agent status .")["time"].to_string(),
        &["2001-02-03T00"],
    );
    let before = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    on_host(&mut command(guest, "agent set-clock ."));
    let (theirs, after) = (
        guest.number("date +%s"),
        SystemTime::UNIX_EPOCH.elapsed().unwrap(),
    );
    assert!(
        (before..=after.as_secs() + 1).contains(&theirs),
        "{before} {theirs}"
    );
}

fn a_frozen_backup_is_clean(guest: &mut Debian) {
    guest.run(CHURN);
    guest.run("echo never synced >/tmp/data/note");
    assert_eq!(
        json(guest, "backup . frozen --freeze required")["consistency"],
        "frozen"
    );
    guest.run("echo later >/tmp/data/note; sync");
    e2fs(guest, "e2fsck", &["-f", "-n"], "frozen");
    assert!(!e2fs(guest, "dumpe2fs", &["-h"], "frozen").contains("needs_recovery"));
    assert_has(
        &e2fs(guest, "debugfs", &["-R", "cat note"], "frozen"),
        &["never synced"],
    );
}

fn a_failed_freeze_is_told(guest: &mut Debian) {
    guest.run("touch /tmp/refuse");
    let got = json(guest, "backup . unfrozen");
    guest.run("rm /tmp/refuse; touch /tmp/data/note");
    assert_eq!(got["consistency"], "crash");
    assert_has(
        &got["notes"].to_string(),
        &["the guest agent refused", "hook", "leaves out"],
    );
    assert_has(
        &e2fs(guest, "dumpe2fs", &["-h"], "unfrozen"),
        &["needs_recovery"],
    );
}

fn thaws_although_the_client_dies(guest: &mut Debian) {
    assert_eq!(json(guest, "agent status .")["frozen"], false);
    guest.run("rm -f /tmp/freezing /tmp/thawed; touch /tmp/wait");
    let mut backup = command(guest, "backup . orphan").spawn().unwrap();
    guest.run("until [ -e /tmp/freezing ]; do sleep 0.2; done");
    backup.kill().unwrap();
    backup.wait().unwrap();
    guest.run("rm /tmp/wait; until [ -e /tmp/thawed ]; do sleep 0.2; done; touch /tmp/data/note");
    assert_eq!(json(guest, "agent status .")["frozen"], false);
}

fn stops_a_frozen_guest_that_ignores_the_button(guest: &mut Debian) {
    guest.run("killall acpid");
    on_host(&mut command(guest, "agent freeze ."));
    assert_eq!(json(guest, "agent status .")["frozen"], true);
    on_host(&mut command(guest, "stop ."));
    guest.stent.expect_clean_exit();
}
