//! `cargo xtask lab-test --intel`: the tests that can show something on `kvm_intel`, in one boot.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::workspace::TestPrograms;
use crate::{lab, process};

/// Each test program, and how the names of its chosen tests start. A stock guest would take too
/// long, and the lab has neither other programs, such as QEMU, nor room for memory above 4 GiB.
const SUITES: &[(&str, &[&str])] = &[
    ("kvm", &[""]),
    (
        "machine",
        &[
            "apicv::",
            "bus::",
            "cpu::",
            "disk::",
            "lifecycle::",
            "timers::",
        ],
    ),
    ("stent_vmm", &["vcpu::state::", "operations::admit::"]),
    ("lab", &["bench::bare_metal", "enlightenments::"]),
];
const LEFT_OUT: &[&str] = &[
    // These move so much data that each would take minutes.
    "disk::requests_of_515",
    "disk::the_event_index",
    "lifecycle::many_vms",
    // Its guest nests by AMD-V.
    "enlightenments::a_snapshot_keeps_a_running_nested",
];
/// Each argument is a program and its tests, a line each. With CI set, a test fails and doesn't skip.
const SCRIPT: &str = "export CI=1; IFS='\n'; set -f; failed=0
    for suite; do $suite --exact --include-ignored --nocapture --test-threads=1 || failed=1; done
    exit $failed";

/// Builds the tests, and runs those that the test harness's `filters` leave.
pub fn run(filters: &[OsString]) -> Result<()> {
    let targets = SUITES.iter().map(|&(name, _)| match name {
        "stent_vmm" => "--lib".into(),
        _ => format!("--test={name}"),
    });
    let programs = TestPrograms::build(&targets.collect::<Vec<_>>())?;
    let shell = ["sh", "-c", SCRIPT, "sh"].map(OsString::from);
    let mut suites = Vec::new();
    for (name, chosen) in SUITES {
        let program = programs.path(name)?;
        let listing = process::output(Command::new(&program).arg("--list").args(filters))?;
        let tests: Vec<_> = listing
            .lines()
            .filter_map(|line| line.strip_suffix(": test"))
            .filter(|test| chosen.iter().any(|start| test.starts_with(start)))
            .filter(|test| !LEFT_OUT.iter().any(|start| test.starts_with(start)))
            .collect();
        if !tests.is_empty() {
            suites.push(format!("{program}\n{}", tests.join("\n")).into());
        }
    }
    ensure!(!suites.is_empty(), "no test for the Intel lab matches");

    let job = lab::Job {
        command: [&shell[..], &suites].concat(),
        ..lab::Job::default()
    };
    let status = lab::run(lab::Machine::Intel, &job)?;
    ensure!(status == 0, "tests failed in the Intel lab");
    Ok(())
}
