//! A directory with the manual's `ehr1` in it, and a shell to paste steps into.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use stent_guests::{BENCH_GUEST, Console, TEST_GUEST};
use stent_testkit::{Process, wait_until};
use tempfile::TempDir;

pub const STENT: &str = env!("CARGO_BIN_EXE_stent");
pub const DISK: &str = "ehr1/system.raw";

/// What stands in for the operating system.
#[derive(Clone, Copy)]
pub enum Guest {
    /// It shuts down when asked.
    Idle,
    /// It keeps writing to its disk, and fails if that is not as it left it.
    Writer,
}

pub struct Host(TempDir);

impl Host {
    /// Without KVM, it skips the test.
    pub fn new(guest: Guest) -> Option<Self> {
        let host = stent_testkit::require_kvm().then(|| Self(TempDir::new().unwrap()))?;
        let (kernel, cmdline) = match guest {
            Guest::Idle => (TEST_GUEST, "power-button"),
            Guest::Writer => (BENCH_GUEST, ""),
        };
        let settings = format!(
            "kernel = 'guest.elf'\ncmdline = '{cmdline}'\nmemory = '64M'\n\
             [[disk]]\npath = 'system.raw'\n"
        );
        fs::create_dir(host.path("ehr1")).unwrap();
        fs::write(host.path("ehr1/vm.toml"), settings).unwrap();
        fs::write(host.path("ehr1/guest.elf"), kernel).unwrap();
        fs::write(host.path(DISK), vec![0; 1 << 20]).unwrap();
        Some(host)
    }

    /// With `ehr1` running.
    pub fn start(guest: Guest) -> Option<(Self, Terminal)> {
        let host = Self::new(guest)?;
        let [run] = crate::manual::recipe("Start and stop a VM");
        let mut vm = host.open(&run);
        vm.console.until("ready");
        if let Guest::Writer = guest {
            vm.console.send("ledger");
            vm.console.until("working");
        }
        host.wait_for("ehr1", &mut vm);
        Some((host, vm))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn shell(&self, script: &str) -> Command {
        let programs = Path::new(STENT).parent().unwrap().display();
        let path = format!("{programs}:{}", std::env::var("PATH").unwrap());
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(self.0.path());
        shell.envs([("PATH", &*path), ("no_proxy", "*"), ("STENT_LOG", "warn")]);
        shell
    }

    /// Runs a step whose every command must succeed, and gives its standard output.
    #[track_caller]
    pub fn paste(&self, step: &str) -> String {
        let output = self.shell(step).output().unwrap();
        let messages = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{step} failed:\n{messages}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.paste(command)).unwrap()
    }

    /// Begins a step that stays in the foreground.
    pub fn open(&self, step: &str) -> Terminal {
        let (child, console) = Console::spawn(self.shell(step).process_group(0)).unwrap();
        let shell = Process(child);
        Terminal { shell, console }
    }

    /// Waits until the VM of that terminal serves its control socket. Any earlier one must have ended.
    #[track_caller]
    pub fn wait_for(&self, directory: &str, vm: &mut Terminal) {
        let mut status = self.shell(&format!("stent status {directory} --json"));
        wait_until(|| {
            assert!(!vm.shell.has_ended(), "the VM has ended");
            let status = serde_json::from_slice::<Value>(&status.output().unwrap().stdout);
            status.is_ok_and(|it| it["state"] == "running" && it["pid"].is_number())
        });
    }
}

pub struct Terminal {
    pub shell: Process,
    pub console: Console,
}

impl Terminal {
    /// Has a [`Guest::Writer`] check its disk, and gives its count of writes. One that has booted
    /// afresh can't answer.
    #[track_caller]
    pub fn writes(&mut self) -> u64 {
        self.console.send("");
        self.console.line().parse().expect("the same guest")
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if !self.shell.has_ended() {
            _ = kill_process_group(Pid::from_child(&self.shell.0), Signal::KILL);
        }
    }
}
