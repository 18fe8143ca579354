//! Boots the test guest.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use stent::{Config, ConfigBuilder, Disk, Exit, Serial, Vm};
use stent_guests::{Console, TEST_GUEST};
use tempfile::TempDir;

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const MIB: usize = 1 << 20;

/// A VM that has yet to start: by default one vCPU, 64 MiB and no disk.
pub struct Scenario {
    config: ConfigBuilder,
    files: TempDir,
    disks: usize,
}

impl Scenario {
    /// Takes the scenario's name and options. Without KVM, it skips the test and returns `None`.
    pub fn new(cmdline: &str) -> Option<Self> {
        if !stent_testkit::require_kvm() {
            return None;
        }
        let files = TempDir::new().unwrap();
        let kernel = files.path().join("guest.elf");
        fs::write(&kernel, TEST_GUEST).unwrap();
        let config = Config::builder()
            .kernel(kernel)
            .cmdline(cmdline)
            .cpus("1".parse().unwrap())
            .sandbox(stent::Sandbox::Strict)
            .memory("64M".parse().unwrap());
        Some(Self {
            config,
            files,
            disks: 0,
        })
    }

    pub fn configure(mut self, change: impl FnOnce(ConfigBuilder) -> ConfigBuilder) -> Self {
        self.config = change(self.config);
        self
    }

    pub fn cpus(self, topology: &str) -> Self {
        self.configure(|config| config.cpus(topology.parse().unwrap()))
    }

    /// The way to hand the guest bytes to compare against.
    pub fn initrd(self, contents: &[u8]) -> Self {
        let path = self.files.path().join("initrd");
        fs::write(&path, contents).unwrap();
        self.configure(|config| config.initrd(path))
    }

    /// Adds a raw disk at the next target.
    pub fn disk(mut self, contents: &[u8]) -> Self {
        let path = disk_path(&self.files, self.disks);
        fs::write(&path, contents).unwrap();
        self.disks += 1;
        self.configure(|config| config.disk(Disk::new(path)))
    }

    pub fn blank_disk(self) -> Self {
        self.disk(&vec![0; MIB])
    }

    pub fn start(self) -> Guest {
        let (console, serial) = Console::pair();
        let config = self.config.serial(Serial::stream(serial)).build();
        Guest {
            vm: Vm::start(config).unwrap(),
            console,
            files: self.files,
        }
    }

    /// Why the VM does not start.
    #[track_caller]
    pub fn refusal(self) -> stent::Error {
        Vm::start(self.config.build()).unwrap_err()
    }

    /// Starts the guest and waits for it to [`pass`](Guest::pass).
    #[track_caller]
    pub fn pass(self) -> Vec<String> {
        self.start().pass()
    }
}

/// A running VM.
pub struct Guest {
    pub vm: Vm,
    pub console: Console,
    files: TempDir,
}

impl Guest {
    /// Waits for the guest to pass and power off, and returns the lines that it printed first.
    #[track_caller]
    pub fn pass(&mut self) -> Vec<String> {
        let lines = self.console.until("PASS");
        assert_eq!(self.exit(), Exit::PoweredOff);
        lines
    }

    #[track_caller]
    pub fn exit(&self) -> Exit {
        self.vm
            .wait_timeout(PATIENCE)
            .unwrap()
            .expect("the VM ends")
    }

    /// What a disk's image now holds.
    pub fn disk(&self, target: usize) -> Vec<u8> {
        fs::read(self.disk_path(target)).unwrap()
    }

    pub fn disk_path(&self, target: usize) -> PathBuf {
        disk_path(&self.files, target)
    }

    /// Checks that the 200 requests of the guest's `disk::between_counts` stay in the kernel.
    #[track_caller]
    pub fn expect_exitless_io(&mut self) {
        self.console.until("before");
        let before = self.vm.stats();
        self.console.send("");
        self.console.until("after");
        let after = self.vm.stats();
        self.console.send("");
        assert!(before.mmio_exits > 0, "MMIO exits are not counted");
        assert_eq!(after.mmio_exits, before.mmio_exits);
        // The question and the answer themselves take some.
        let port_exits = after.port_exits - before.port_exits;
        assert!((1..50).contains(&port_exits), "{port_exits} port exits");
    }
}

fn disk_path(files: &TempDir, target: usize) -> PathBuf {
    files.path().join(format!("disk{target}.raw"))
}

/// Bytes that never repeat, so that any misplaced range shows. They differ for each `seed`.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(length + 8);
    let mut state = 2 * seed + 1;
    while bytes.len() < length {
        // Marsaglia's xorshift64.
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

/// Like `assert_eq!`, but names the first difference and does not print megabytes.
#[track_caller]
pub fn assert_same_bytes(found: &[u8], expected: &[u8]) {
    if found != expected {
        let offset = found.iter().zip(expected).position(|(a, b)| a != b);
        panic!(
            "{} bytes differ from {} at {offset:?}",
            found.len(),
            expected.len()
        );
    }
}

/// A [`Scenario`], or a return from the calling test if it is skipped.
macro_rules! scenario {
    ($($cmdline:tt)*) => {
        match $crate::harness::Scenario::new(&format!($($cmdline)*)) {
            Some(scenario) => scenario,
            None => return,
        }
    };
}
pub(crate) use scenario;
