//! `cargo xtask demo`: Debian under stent, from nothing.

use std::ffi::OsString;
use std::fs;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Result, ensure};

use crate::{debian, guest, lab, process, workspace};

/// The panic that follows any failure to boot reboots the guest, which stops the VM.
const CMDLINE: &str = "console=ttyS0 root=LABEL=root rw quiet panic=-1 cryptomgr.notests run=demo";

/// Builds stent and the guest, and boots the one on the other.
pub fn run() -> Result<()> {
    debian::install_image_tools()?;
    thread::scope(|scope| {
        scope.spawn(guest::prefetch);
        process::run(workspace::cargo().args(["build", "--package=stent", "--bin=stent"]))
    })?;
    boot()
}

/// Boots the guest on the stent that cargo last built.
pub fn boot() -> Result<()> {
    let guest = guest::build()?;
    let target = workspace::target()?;
    let disk = target.join("demo/root.img");
    fs::create_dir_all(target.join("demo"))?;
    process::run(
        Command::new("cp")
            .args(["--sparse=always", "--remove-destination"])
            .args([&guest.join("root.img"), &disk]),
    )?;

    let mut command: Vec<OsString> = vec![target.join("debug/stent").into(), "run".into()];
    for (option, value) in [
        ("--kernel", guest.join("vmlinuz").into()),
        ("--initrd", guest.join("initrd").into()),
        ("--cmdline", CMDLINE.into()),
        ("--cpus", "2".into()),
        ("--memory", "1G".into()),
        ("--disk", disk.clone().into()),
        ("--on-reboot", "stop".into()),
    ] {
        command.extend([option.into(), value]);
    }
    let line = process::describe(Command::new(&command[0]).args(&command[1..]));

    match stent_host::stock_kernel_support() {
        Ok(()) => {
            eprintln!("xtask: running {line} on this machine's KVM");
            process::run(
                Command::new(&command[0])
                    .args(&command[1..])
                    .stdin(Stdio::null()),
            )?;
        }
        Err(reason) => {
            eprintln!("xtask: {reason}");
            eprintln!("xtask: so the demo runs in the AMD lab, on an emulated and slow processor");
            eprintln!("xtask: running {line} there; it takes about a minute");
            let job = lab::Job {
                command,
                ..lab::Job::default()
            };
            let status = lab::run(lab::Machine::Amd, &job)?;
            ensure!(status == 0, "stent exited with status {status}");
        }
    }

    let verdict = process::output(
        process::system("debugfs")
            .args(["-R", "cat /demo-passed"])
            .arg(&disk),
    )?;
    ensure!(
        verdict.trim() == "passed",
        "the guest stopped without passing its checks; its output is above"
    );
    eprintln!("xtask: the guest passed its checks and powered off");
    Ok(())
}
