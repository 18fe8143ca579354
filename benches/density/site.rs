//! The VMs' files and taps, and the commands that start them.

use std::fmt::{self, Write as _};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit, setrlimit};
use stent_guests::{BENCH_GUEST, Console, Qemu};
use stent_testkit::{Process, output};
use tempfile::TempDir;

pub const MOST_VMS: usize = 320;
pub const VCPUS: usize = 2;
pub const MEMORY: &str = "4G";
pub const PAGE: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Vmm {
    Stent,
    Qemu,
    /// With an I/O thread and io_uring, which is its best for one busy disk.
    TunedQemu,
}

impl fmt::Display for Vmm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Stent => "stent",
            Self::Qemu => "QEMU",
            Self::TunedQemu => "QEMU, I/O thread",
        })
    }
}

pub struct Site {
    files: TempDir,
    stent_flags: Vec<String>,
    has_qemu: bool,
    pub is_quick: bool,
}

impl Site {
    /// It must be in a network namespace of its own.
    pub fn new(stent_flags: Vec<String>, wants_qemu: bool, is_quick: bool) -> Self {
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.maximum;
        setrlimit(Resource::Nofile, limit).unwrap();
        let this = Self {
            files: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
            stent_flags,
            has_qemu: wants_qemu
                && Command::new(Qemu::PROGRAM)
                    .arg("--version")
                    .output()
                    .is_ok(),
            is_quick,
        };
        fs::write(this.kernel(), BENCH_GUEST).unwrap();

        // Router solicitations would wake the idle VMs.
        _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        for scope in ["all", "default"] {
            fs::write(format!("/proc/sys/net/ipv4/conf/{scope}/rp_filter"), "0").unwrap();
        }
        let mut script = String::from("link set lo up\naddress add 192.0.2.1/32 dev lo\n");
        for vm in 0..MOST_VMS {
            _ = writeln!(
                script,
                "tuntap add tap{vm} mode tap multi_queue\nlink set tap{vm} up"
            );
        }
        fs::write(this.path("network"), script).unwrap();
        output(Command::new("ip").arg("-batch").arg(this.path("network")));
        this
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.files.path().join(name)
    }

    pub fn kernel(&self) -> PathBuf {
        self.path("guest.elf")
    }

    pub fn disk(&self, vm: usize) -> PathBuf {
        self.path(format!("{vm}/disk.raw"))
    }

    /// Makes the VM's directory anew. Each page of its disk starts with its own number.
    pub fn prepare(&self, vm: usize, pages: u32) {
        let directory = self.path(vm.to_string());
        _ = fs::remove_dir_all(&directory);
        fs::create_dir(&directory).unwrap();
        let page = |number: u32| [&number.to_le_bytes()[..], &[0; PAGE - 4]].concat();
        fs::write(self.disk(vm), Vec::from_iter((0..pages).flat_map(page))).unwrap();
        let settings = format!(
            "cpus = {VCPUS}\nmemory = '{MEMORY}'\n[[disk]]\npath = 'disk.raw'\n[[net]]\ntap = 'tap{vm}'\n"
        );
        fs::write(directory.join("vm.toml"), settings).unwrap();
    }

    /// stent, and those of `peers` that can run.
    pub fn vmms(&self, peers: &[Vmm]) -> Vec<Vmm> {
        [&[Vmm::Stent][..], if self.has_qemu { peers } else { &[] }].concat()
    }

    /// For a VM that has been prepared.
    pub fn command(&self, vmm: Vmm, vm: usize, kernel: &Path) -> Command {
        if vmm == Vmm::Stent {
            let mut stent = Command::new(env!("CARGO_BIN_EXE_stent"));
            stent.arg("run").arg(self.path(vm.to_string()));
            stent.arg("--kernel").arg(kernel).args(&self.stent_flags);
            stent.env("STENT_LOG", "warn").env_remove("STENT_SANDBOX");
            // A VM that is killed leaves its entry behind.
            stent.env("STENT_RUNTIME_DIR", self.path("run"));
            return stent;
        }
        let mut qemu = Command::new(Qemu::PROGRAM);
        let (aio, thread) = match vmm {
            Vmm::TunedQemu => {
                qemu.args(["-object", "iothread,id=io"]);
                ("io_uring", ",iothread=io")
            }
            _ => ("threads", ""),
        };
        let options = format!(
            "-m {MEMORY} -smp {VCPUS} -device virtio-scsi-pci,disable-legacy=on{thread} \
             -device scsi-hd,drive=disk \
             -netdev tap,id=net,ifname=tap{vm},queues={VCPUS},script=no,downscript=no \
             -device virtio-net-pci,netdev=net,mq=on,vectors=6,disable-legacy=on,romfile="
        );
        let disk = self.disk(vm);
        let disk = format!("file,node-name=disk,aio={aio},filename={}", disk.display());
        Qemu::configure(&mut qemu, kernel, "").args(["-blockdev", &disk]);
        qemu.args(options.split(' '));
        qemu
    }

    pub fn boot(&self, vmm: Vmm, vm: usize) -> Guest {
        Guest::start(&mut self.command(vmm, vm, &self.kernel()))
    }
}

/// A process whose guest has printed its first line. Dropping it kills it.
pub struct Guest {
    pub process: Process,
    pub console: Console,
    pub time_to_speak: Duration,
}

impl Guest {
    pub fn start(command: &mut Command) -> Self {
        let start = Instant::now();
        let (child, mut console) = Console::spawn(command).expect("the VMM starts");
        let process = Process(child);
        console.line();
        Self {
            time_to_speak: start.elapsed(),
            process,
            console,
        }
    }
}
