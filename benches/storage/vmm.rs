//! The benchmark guest under `stent run` and under each QEMU that can be found.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, fs};

use rustix::thread::{Pid, sched_setaffinity};
use stent_guests::{Console, Qemu};

use crate::cases::Case;
use crate::cpus::Cpus;
use crate::image::Image;
use crate::load::Tally;
use crate::report::Role;
use crate::{Contestant, Field, Outcome};

pub struct Launcher {
    kernel: PathBuf,
    stent_flags: Vec<String>,
    /// Each one's version, and the words that start it.
    qemus: Vec<(String, Vec<PathBuf>)>,
}

impl Launcher {
    pub fn new(kernel: PathBuf, stent_flags: Vec<String>, with_qemu: bool) -> Self {
        let candidates = [Some(vec![Qemu::PROGRAM.into()]), lab_qemu()];
        let wanted = candidates.into_iter().flatten().filter(|_| with_qemu);
        let qemus = wanted.filter_map(|words| {
            let output = command(&words).arg("--version").output().ok()?;
            let text = String::from_utf8(output.stdout).ok()?;
            Some((text.split(' ').nth(3)?.trim().into(), words))
        });
        Self {
            kernel,
            stent_flags,
            qemus: qemus.collect(),
        }
    }

    pub fn start_all(&self, case: &Case, image: &Image, cpus: Cpus) -> Field {
        let mut commands = vec![("stent".into(), Role::Stent, self.stent(case, image))];
        // Native AIO needs direct I/O.
        let engines = ["io_uring", if case.direct { "native" } else { "threads" }];
        for (version, words) in &self.qemus {
            for aio in engines {
                let qemu = self.qemu(command(words), aio, case, image);
                commands.push((format!("QEMU {version}, {aio}"), Role::Qemu, qemu));
            }
        }
        let mut field = Field::new();
        for (name, role, command) in commands {
            field.push((name, role, Box::new(Vmm::start(command, case, cpus))));
        }
        field
    }

    fn stent(&self, case: &Case, image: &Image) -> Command {
        let disk = format!("{},direct={}", image.path.display(), case.direct);
        let mut stent = Command::new(env!("CARGO_BIN_EXE_stent"));
        stent
            .args(["run", "--cpus", "1", "--memory", "64M", "--hyperv", "off"])
            .args(["--disk", &disk, "--kernel"])
            .arg(&self.kernel)
            .args(&self.stent_flags)
            .env("STENT_LOG", "warn")
            // A VM that is killed leaves its entry behind.
            .env("STENT_RUNTIME_DIR", self.kernel.with_file_name("run"));
        stent
    }

    fn qemu(&self, mut qemu: Command, aio: &str, case: &Case, image: &Image) -> Command {
        // The shortest chain of block drivers. An I/O thread polls by default.
        let file = format!(
            "file,node-name=disk,locking=off,aio={aio},cache.direct={},filename={}",
            if case.direct { "on" } else { "off" },
            image.path.display()
        );
        Qemu::configure(&mut qemu, &self.kernel, "");
        qemu.args([
            "-name",
            "qemu,debug-threads=on",
            "-object",
            "iothread,id=io",
        ])
        .args(["-blockdev", &file])
        .args(["-device", "virtio-scsi-pci,iothread=io,disable-legacy=on"])
        .args(["-device", "scsi-hd,drive=disk"]);
        qemu
    }
}

fn command(words: &[PathBuf]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// The newer QEMU of the AMD lab, if `cargo xtask` has unpacked it.
fn lab_qemu() -> Option<Vec<PathBuf>> {
    let cache = match env::var_os("STENT_CACHE") {
        Some(cache) => cache.into(),
        None => env::home_dir()?.join(".cache/stent"),
    };
    let entries = fs::read_dir(cache.join("qemu")).ok()?.flatten();
    let program = Path::new("usr/bin").join(Qemu::PROGRAM);
    let mut roots = entries.map(|entry| entry.path().join("root"));
    let root = roots.find(|root| root.join(&program).exists())?;
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    Some(vec![
        libraries.join("ld-linux-x86-64.so.2"),
        "--library-path".into(),
        libraries,
        root.join(program),
        "-L".into(),
        root.join("usr/share/qemu"),
    ])
}

struct Vmm {
    process: Child,
    console: Console,
}

impl Vmm {
    fn start(mut command: Command, case: &Case, cpus: Cpus) -> Self {
        let (console, serial) = Console::pair();
        command.stdin(OwnedFd::from(serial.try_clone().unwrap()));
        let process = command.stdout(OwnedFd::from(serial)).spawn().unwrap();
        drop(command);
        let mut this = Self { process, console };
        this.console.until("ready");
        let load = &case.load;
        let [writes, scattered, halts] = [load.writes, load.scattered, case.halts].map(u8::from);
        let (size, depth) = (load.size, load.depth);
        this.console
            .send(&format!("disk {writes} {size} {depth} {scattered} {halts}"));
        this.console.until("ready");
        for (id, thread) in this.threads() {
            let own = if thread.is_vcpu { cpus.vcpu } else { cpus.io };
            // The thread may have ended, or be one of the kernel's.
            _ = sched_setaffinity(Pid::from_raw(id), &own);
        }
        this
    }

    fn threads(&self) -> BTreeMap<i32, Thread> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.process.id())).unwrap();
        let read = |task: fs::DirEntry| {
            let text = |file| fs::read_to_string(task.path().join(file)).ok();
            let name = text("comm")?;
            let thread = Thread {
                is_vcpu: name.starts_with("vcpu") || name.starts_with("CPU "),
                running_ns: text("schedstat")?.split(' ').next()?.parse().ok()?,
            };
            Some((task.file_name().to_str()?.parse().ok()?, thread))
        };
        tasks.flatten().filter_map(read).collect()
    }
}

struct Thread {
    is_vcpu: bool,
    running_ns: u64,
}

impl Contestant for Vmm {
    fn run(&mut self, cycles: u64, seed: u64, thorough: bool) -> Outcome {
        let before = self.threads();
        self.console
            .send(&format!("{cycles} {seed} {}", u8::from(thorough)));
        let line = self.console.line();
        let mut numbers = line.split(' ').map(|word| word.parse().expect(&line));
        let mut number = || numbers.next().expect(&line);
        let helpers = self.threads().into_iter().filter(|(_, it)| !it.is_vcpu);
        let earlier = |id| before.get(&id).map_or(0, |thread| thread.running_ns);
        let growth = helpers.map(|(id, thread)| thread.running_ns - earlier(id));
        Outcome {
            tally: Tally {
                requests: number(),
                cycles: number(),
                median: number(),
                p99: number(),
            },
            kicks: number(),
            cpu: Duration::from_nanos(growth.sum()),
        }
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
