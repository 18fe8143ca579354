use std::fs::File;
use std::process::Stdio;
use std::thread;

use stent_testkit::{Thread, require_kvm, wait_until};

use crate::harness::{Process, Site};

#[test]
fn it_repeats_the_button_until_the_guest_powers_off() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let mut vm = site.start(&[]);
    thread::scope(|scope| {
        let stop = scope.spawn(|| site.stent("stop", &[]));
        vm.tell("button");
        vm.tell("button");
        assert_eq!(site.status(0)["state"], "running");
        vm.power_off();
        let outcome = stop.join().unwrap();
        outcome.expect(0, &["waiting up to 120 s", "the guest powered off"]);
    });
}

#[test]
fn it_cuts_the_power_at_the_deadline_or_by_force_and_frees_the_files() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("[[disk]]\npath = \"disk.raw\"\n");
    let disk = File::create(site.file("disk.raw")).unwrap();
    disk.set_len(1 << 20).unwrap();
    let mut first = site.start(&[]);
    let outcome = site.stent("stop", &["--timeout", "1"]);
    outcome.expect(1, &["the power was cut", "--timeout"]);

    // Without waiting for the first process.
    let mut second = site.start(&[]);
    assert_eq!(first.process.wait(), Some(1));
    assert_eq!(site.status(0)["pid"], second.process.id());
    let outcome = site.stent("stop", &["--force"]);
    outcome.expect(0, &["the power was cut"]);
    assert_eq!(site.status(6)["end"]["reason"], "power_cut");
    assert_eq!(second.process.wait(), Some(1));
}

#[test]
fn interrupting_it_leaves_the_power_on() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let mut vm = site.start(&[]);
    let mut stop = site.command("stop", &["--timeout", "18446744073709551615"]);
    let stop = Process(stop.stderr(Stdio::null()).spawn().unwrap());
    vm.tell("button");
    drop(stop);
    wait_until(|| Thread::named(vm.process.id(), "control-client").is_empty());
    vm.power_off();
}
