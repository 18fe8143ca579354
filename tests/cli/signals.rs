//! How a run ends, and what it does while it waits.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use stent_testkit::{Thread, activity};

use crate::support::{Running, folder, wait_until};

#[test]
fn a_request_to_end_presses_the_power_button() {
    let folder = folder!();
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        let (mut stent, mut console) = Running::ready(folder.boot("power-button", ""));
        stent.signal(signal);
        console.until("PASS");
        assert_eq!(stent.status(), Some(0));
    }
}

#[test]
fn a_hangup_leaves_a_vm_under_nohup_alone() {
    let folder = folder!();
    let plain = folder.boot("spin", "");
    let mut command = Command::new("nohup");
    command.arg(plain.get_program()).args(plain.get_args());
    command.current_dir(folder.path());
    let (stent, _console) = Running::ready(command);
    let status = fs::read_to_string(format!("/proc/{}/status", stent.id())).unwrap();
    let ignored = status.split_once("SigIgn:\t").unwrap().1;
    assert_eq!(u64::from_str_radix(&ignored[..16], 16).unwrap() & 1, 1);
}

#[test]
fn a_guest_that_ignores_the_button_can_be_forced() {
    let folder = folder!();
    let (mut stent, _console) = Running::ready(folder.boot("spin", "--cpus 2"));
    stent.signal(Signal::QUIT);
    assert_eq!(stent.status(), Some(1));

    let (mut stent, _console) = Running::ready(folder.boot("spin", ""));
    wait_until(|| {
        let ended = stent.has_ended();
        if !ended {
            stent.signal(Signal::INT);
        }
        ended
    });
    assert_eq!(stent.status(), Some(1));
}

#[test]
fn threads_are_named_by_role_and_sleep_while_the_guest_is_idle() {
    let folder = folder!();
    let command = folder.boot("power-button", "--cpus 2 --disk disk.img --vnc vnc.sock");
    let (stent, _console) = Running::ready(command);
    let threads = || activity(stent.id(), "");
    for role in ["vcpu0", "vcpu1", "scsi0", "serial", "supervisor"] {
        wait_until(|| !Thread::named(stent.id(), role).is_empty());
    }
    wait_until(|| {
        let before = threads();
        std::thread::sleep(std::time::Duration::from_millis(1500));
        threads() == before
    });
}
