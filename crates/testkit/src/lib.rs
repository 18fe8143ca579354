//! What the tests of every crate share.

pub mod acpica;
mod bridges;
pub mod faults;
mod loop_device;
mod network;
pub mod ovmf;
mod process;
pub mod snapshots;
mod threads;
mod vhost_user;
mod virt_firmware;
mod volume;

use std::env;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use proptest::test_runner::{Config, RngSeed};

pub use bridges::{OpenVswitch, filtering_bridge, shell};
pub use loop_device::LoopDevice;
pub use network::{in_private_network, ip, lend_device};
pub use process::Process;
pub use threads::{Thread, activity};
pub use vhost_user::VhostDeviceScsi;
pub use virt_firmware::{BOTH_GENERATIONS, VirtFirmware};
pub use volume::{Frozen, Volume};

/// Reports that the calling test can't run here. The caller then returns.
///
/// # Panics
///
/// Under CI, where every test must run.
pub fn skip(reason: &str) {
    assert!(
        env::var_os("CI").is_none(),
        "this test must run in CI, but {reason}"
    );
    let thread = thread::current();
    let test = thread.name().unwrap_or("a test");
    // Unlike `eprintln!`, this gets past the harness's capture of passing tests.
    let _ = writeln!(io::stderr(), "SKIPPED {test}: {reason}");
}

/// Finds a program, or [`skip`]s the test and names the Debian package that has it.
#[must_use]
pub fn require_program(name: &str, package: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|directory| directory.join(name))
        .find(|candidate| candidate.is_file());
    if found.is_none() {
        skip(&format!("{name} is missing; install {package}"));
    }
    found
}

/// Whether `/dev/kvm` opens. If not, the test is [`skip`]ped.
#[must_use]
pub fn require_kvm() -> bool {
    OpenOptions::new()
        .read(true)
        .write(true)
        .open("/dev/kvm")
        .inspect_err(|error| skip(&format!("/dev/kvm does not open: {error}")))
        .is_ok()
}

/// Runs a command that must succeed, and returns all that it printed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{text}");
    text
}

/// Checks that `text` has each of the phrases.
#[track_caller]
pub fn assert_has(text: impl AsRef<[u8]>, phrases: &[&str]) {
    let text = String::from_utf8_lossy(text.as_ref());
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

/// A directory's entries, sorted.
pub fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

/// Waits for another thread or process to make `condition` true.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
        thread::sleep(Duration::from_millis(1));
    }
}

/// A property-test configuration that draws the same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x57e47),
        failure_persistence: None,
        ..Config::default()
    }
}
