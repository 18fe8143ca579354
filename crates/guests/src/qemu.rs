//! QEMU's q35 machine, as a second opinion on what a guest expects and as a yardstick.

use std::io;
use std::path::Path;
use std::process::{Child, Command};

use crate::Console;

/// A QEMU process on KVM with 64 MiB of memory. Dropping it kills it.
pub struct Qemu {
    process: Child,
    pub console: Console,
}

impl Qemu {
    pub const PROGRAM: &str = "qemu-system-x86_64";

    pub fn start(kernel: &Path, cmdline: &str, arguments: &[&str]) -> io::Result<Self> {
        let mut command = Command::new(Self::PROGRAM);
        Self::spawn(Self::configure(&mut command, kernel, cmdline).args(arguments))
    }

    /// Runs a command that has been through [`Qemu::configure`].
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let (process, console) = Console::spawn(command)?;
        Ok(Self { process, console })
    }

    /// Adds the options for this machine, with COM1 on standard input and output.
    pub fn configure<'a>(
        command: &'a mut Command,
        kernel: &Path,
        cmdline: &str,
    ) -> &'a mut Command {
        command
            .args([
                "-accel",
                "kvm",
                "-cpu",
                "host",
                "-M",
                "q35,smm=off",
                "-m",
                "64",
            ])
            // SeaBIOS takes seconds where ring 0 is emulated. qboot is quick, but places no BARs.
            .args(["-bios", "qboot.rom"])
            .args(["-append", &format!("{cmdline} place-bars=true")])
            .args(["-global", "kvm-pit.lost_tick_policy=discard"])
            .args(["-nodefaults", "-display", "none", "-serial", "stdio"])
            .arg("-kernel")
            .arg(kernel)
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
