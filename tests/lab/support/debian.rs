//! The Debian guest that xtask builds, with `resources/guest/serve.sh` on its console.

use std::env;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use tempfile::TempDir;

use super::Run;

/// Printing, self-tests and zeroing memory are what an emulated boot would spend its time on.
const CMDLINE: &str = "console=ttyS0 root=LABEL=root ro run=serve quiet panic=-1 \
    cryptomgr.notests init_on_alloc=0";

/// A name, and a function that panics if the guest is not as it should be.
pub type Check = (&'static str, fn(&mut Debian));

/// One of `vmlinuz`, `vmlinux`, `initrd`, `root.img` and `probe`. They must not be changed.
pub fn guest_file(name: &str) -> PathBuf {
    let directory = env::var_os("STENT_GUEST").expect("run this with `cargo xtask lab-test`");
    Path::new(&directory).join(name)
}

/// A guest that takes shell commands.
pub struct Debian {
    pub stent: Run,
    /// Holds the VM's own files, and outlives `stent`.
    pub directory: TempDir,
}

impl Debian {
    /// `stent run` for the guest, with its root read-only on SCSI target 0. The caller adds options.
    pub fn command(kernel: &str, more_cmdline: &str) -> Command {
        Self::command_with_root(kernel, more_cmdline, "")
    }

    /// The same, with more keys for the root's disk.
    pub fn command_with_root(kernel: &str, more_cmdline: &str, keys: &str) -> Command {
        let mut root = guest_file("root.img").into_os_string();
        root.push(format!(",readonly=on{keys}"));
        let mut command = Run::command();
        command.arg("--kernel").arg(guest_file(kernel));
        command.arg("--initrd").arg(guest_file("initrd"));
        command.args(["--cmdline", &format!("{CMDLINE} {more_cmdline}")]);
        command.arg("--disk").arg(root);
        command
    }

    /// Runs `command` in `directory` and waits for the guest's shell.
    #[track_caller]
    pub fn boot(command: &mut Command, directory: TempDir) -> Self {
        let start = Instant::now();
        let stent = Run::start(command.current_dir(&directory));
        let mut guest = Self { stent, directory };
        guest.wait_for_boot();
        println!("booted in {:.0?}", start.elapsed());
        guest
    }

    /// Waits for the guest's shell, as after a reboot.
    #[track_caller]
    pub fn wait_for_boot(&mut self) {
        self.stent.wait_for("@@ready");
        self.stent.wait_for("\n");
    }

    /// Runs one line in a subshell, and returns its status and its output, trimmed.
    #[track_caller]
    pub fn try_run(&mut self, line: &str) -> (u8, String) {
        assert!(!line.contains('\n'), "the guest runs one line at a time");
        self.stent.send(&format!("{line}\n"));
        let output = self.stent.wait_for("@@status ");
        let status = self.stent.wait_for("@@\n").parse().unwrap();
        (status, output.trim().to_owned())
    }

    /// Runs one line, which must succeed, and returns its output, trimmed.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        let (status, output) = self.try_run(line);
        assert_eq!(status, 0, "`{line}` failed:\n{output}");
        output
    }

    /// Runs a line that prints a number.
    #[track_caller]
    pub fn number(&mut self, line: &str) -> u64 {
        let output = self.run(line);
        let Ok(number) = output.parse() else {
            panic!("`{line}` printed no number, but:\n{output}");
        };
        number
    }

    /// How many interrupts the lines of `/proc/interrupts` that match a pattern have had.
    #[track_caller]
    pub fn interrupts(&mut self, pattern: &str) -> u64 {
        let lines = self.run(&format!("grep -E '{pattern}' /proc/interrupts"));
        let counts = |line: &str| -> u64 {
            let columns = line.split_whitespace().skip(1);
            columns.map_while(|count| count.parse::<u64>().ok()).sum()
        };
        lines.lines().map(counts).sum()
    }

    /// Runs every check, as a boot is dear, and then fails if any did.
    #[track_caller]
    pub fn check(&mut self, checks: &[Check]) {
        let failed = self.failed_checks(checks);
        assert!(failed.is_empty(), "failed checks: {failed:?}");
    }

    /// Runs every check, and names those that failed.
    pub fn failed_checks(&mut self, checks: &[Check]) -> Vec<&'static str> {
        let mut failed = Vec::new();
        for (name, check) in checks {
            let start = Instant::now();
            let passed = panic::catch_unwind(AssertUnwindSafe(|| check(self))).is_ok();
            let verdict = if passed { "ok" } else { "FAILED" };
            println!("{name}: {verdict} in {:.0?}", start.elapsed());
            if !passed {
                failed.push(*name);
            }
        }
        failed
    }
}
