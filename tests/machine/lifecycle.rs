//! Starting, rebooting, powering off and dropping VMs.

use std::thread;
use std::time::Duration;

use stent::{ErrorKind, Exit, OnReboot};

use crate::harness::{MIB, PATIENCE, assert_same_bytes, noise, scenario};

const WAYS_TO_RESET: [&str; 4] = ["cf9", "fadt", "keyboard", "triple-fault"];

#[test]
fn the_guest_powers_off() {
    assert_eq!(scenario!("hello").pass(), ["Hello from the guest"]);
}

#[test]
fn the_power_button_raises_the_sci() {
    let mut guest = scenario!("power-button").start();
    guest.console.until("ready");
    guest.vm.press_power_button();
    guest.pass();
}

#[test]
fn shutdown_lets_a_willing_guest_power_off() {
    let mut guest = scenario!("power-button").start();
    guest.console.until("ready");
    guest.vm.shutdown(PATIENCE).unwrap();
    guest.pass();
}

#[test]
fn every_reset_restores_the_power_on_state() {
    let mut guest = scenario!("power-on-state").cpus("3").blank_disk().start();
    let power_on = guest.console.until("how?");
    for cpu in ["boot", "other"] {
        for way in WAYS_TO_RESET {
            guest.console.send(&format!("{cpu} {way}"));
            let state = guest.console.until("how?");
            let pairs = power_on.iter().zip(&state);
            let changes: Vec<_> = pairs.filter(|(first, now)| first != now).collect();
            assert!(
                changes.is_empty(),
                "after {way} on the {cpu} CPU: {changes:#?}"
            );
            assert_eq!(state.len(), power_on.len());
        }
    }
    guest.console.send("off");
    guest.pass();
}

#[test]
fn every_reset_can_end_the_vm_instead() {
    for way in WAYS_TO_RESET {
        let mut guest = scenario!("reboot by={way}")
            .cpus("2")
            .configure(|config| config.on_reboot(OnReboot::Stop))
            .start();
        guest.console.until("rebooting");
        assert_eq!(guest.exit(), Exit::Rebooted, "{way}");
    }
}

#[test]
fn many_vms_share_one_process() {
    const VMS: u64 = 8;
    let mut waiting = Vec::new();
    for _ in 0..VMS {
        waiting.push(scenario!("power-button").start());
    }
    // Others come and go meanwhile, from other threads.
    thread::scope(|scope| {
        for seed in 0..VMS {
            let image = noise(seed, MIB);
            let copier = scenario!("copy-disks bytes={MIB}")
                .disk(&image)
                .blank_disk();
            scope.spawn(move || {
                let mut guest = copier.start();
                guest.pass();
                assert_same_bytes(&guest.disk(1), &image);
            });
        }
    });
    for mut guest in waiting {
        guest.console.until("ready");
        assert_eq!(guest.vm.wait_timeout(Duration::ZERO).unwrap(), None);
        guest.vm.press_power_button();
        guest.pass();
    }
}

#[test]
fn drop_stops_a_spinning_guest() {
    let mut guest = scenario!("spin").cpus("2").blank_disk().start();
    guest.console.until("ready");
    drop(guest.vm);
    // The socket closes only when no thread of the VM holds it any more.
    guest.console.expect_closed();
}

#[test]
fn keys_for_a_vm_that_has_ended_are_refused_for_that_reason() {
    let guest = scenario!("spin").start();
    guest.vm.stop().unwrap();
    let error = guest.vm.press_keys("enter").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Ended);
}
