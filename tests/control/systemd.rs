//! What `stent run` tells systemd, and the units.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use stent_testkit::{output, require_kvm, require_program};

use crate::harness::{STENT, Site, assert_has};

#[test]
fn it_hears_of_readiness_pauses_and_the_deadline_at_which_sigterm_forces() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("stop-timeout = 1\nagent = true");
    let path = site.root.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    let hear = |phrases: &[&str]| {
        let mut message = [0; 1024];
        let length = systemd.recv(&mut message).unwrap();
        assert_has(&message[..length], phrases);
    };
    let mut vm = site.launch(site.command("run", &[]).env("NOTIFY_SOCKET", &path));
    hear(&["READY=1\n"]);
    assert!(site.file("control.sock").exists());
    site.stent("pause", &[]).expect(0, &[]);
    hear(&["STATUS=Paused"]);
    site.stent("resume", &[]).expect(0, &[]);
    hear(&["STATUS=Running"]);

    vm.process.signal(Signal::TERM);
    hear(&["STOPPING=1\n", "EXTEND_TIMEOUT_USEC=31000000\n"]);
    assert_eq!(vm.process.wait(), Some(1));
}

#[test]
fn systemd_finds_no_fault_in_the_units() {
    let Some(analyze) = require_program("systemd-analyze", "systemd") else {
        return;
    };
    let directory = tempfile::tempdir().unwrap();
    for (name, unit) in [
        (
            "stent@ehr1.service",
            include_str!("../../resources/systemd/stent@.service"),
        ),
        (
            "stent-metrics.service",
            include_str!("../../resources/systemd/stent-metrics.service"),
        ),
    ] {
        let path = directory.path().join(name);
        fs::write(&path, unit.replace("/usr/bin/stent", STENT)).unwrap();
        // A misspelt key is only a warning.
        let said = output(
            Command::new(&analyze)
                .args(["verify", "--man=no"])
                .arg(&path),
        );
        assert!(!said.contains(name), "{said}");
    }
}

/// Such a filter lacks `SPEC_ALLOW`, and every vCPU would inherit it.
#[test]
fn the_vms_unit_has_no_option_for_which_systemd_installs_a_seccomp_filter() {
    let unit = include_str!("../../resources/systemd/stent@.service");
    for start in [
        "DynamicUser",
        "LockPersonality",
        "MemoryDenyWriteExecute",
        "PrivateDevices",
        "ProtectClock",
        "ProtectHostname",
        "ProtectKernel",
        "Restrict",
        "SystemCall",
    ] {
        assert_eq!(unit.lines().find(|line| line.starts_with(start)), None);
    }
}
