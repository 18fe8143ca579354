//! Standard output and error with a reader that has stopped, and text that tries to act.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;

use rustix::io::ioctl_fionbio;
use stent_guests::Console;

use crate::support::{Folder, Running, folder};

/// A pipe in which the next write blocks, and how many bytes it holds.
fn full_pipe() -> (PipeReader, PipeWriter, usize) {
    let (reader, mut writer) = io::pipe().unwrap();
    ioctl_fionbio(&writer, true).unwrap();
    let held = std::iter::from_fn(|| writer.write(&[b'.'; 4096]).ok()).sum();
    ioctl_fionbio(&writer, false).unwrap();
    (reader, writer, held)
}

/// Returns once a guest whose vCPU logs has got to its end.
fn probe_msrs(folder: &Folder, standard_error: PipeWriter) -> Running {
    let (mut console, serial) = Console::pair();
    let mut command = folder.boot("windows-msrs", "");
    let stent = Running::new(command.stdout(OwnedFd::from(serial)).stderr(standard_error));
    drop(command);
    console.until("PASS");
    stent
}

fn of_the_vcpu(messages: &str) -> Vec<&str> {
    let lines = messages.lines();
    lines
        .filter(|it| it.starts_with("stent: vCPU 0 "))
        .collect()
}

#[test]
fn a_blocked_standard_error_stalls_no_vcpu_and_loses_nothing() {
    let folder = folder!();
    let unhindered = folder.boot("windows-msrs", "").output().unwrap().stderr;
    let unhindered = String::from_utf8(unhindered).unwrap();
    assert!(!of_the_vcpu(&unhindered).is_empty(), "{unhindered}");

    let (mut reader, writer, held) = full_pipe();
    let mut stent = probe_msrs(&folder, writer);
    let mut messages = String::new();
    reader.read_to_string(&mut messages).unwrap();
    assert_eq!(of_the_vcpu(&messages[held..]), of_the_vcpu(&unhindered));
    assert_eq!(stent.status(), Some(0));
}

#[test]
fn a_standard_error_that_is_never_read_does_not_keep_the_process() {
    let folder = folder!();
    let (_reader, writer, _) = full_pipe();
    assert_eq!(probe_msrs(&folder, writer).status(), Some(0));
}

#[test]
fn a_console_that_is_never_read_stalls_no_vcpu() {
    let folder = folder!();
    let (_reader, writer, _) = full_pipe();
    let mut stent = Running::new(folder.boot("hello", "").stdout(writer));
    assert_eq!(stent.status(), Some(0));
}

#[test]
fn text_from_a_config_forges_no_message() {
    let folder = folder!();
    let value = r"a\nstent: forged\u001b[2J\u202e";
    folder.write("vm/vm.toml", format!("on-reboot = \"{value}\"\n"));
    let spelt = r"a\nstent: forged\u{1b}[2J\u{202e}";
    folder.expect_refusal(&mut folder.run("vm"), 2, &[spelt]);
}
