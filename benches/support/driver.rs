//! One of the benchmark guest's drivers, in a VMM's process.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::thread::{Pid, sched_setaffinity};
use stent_guests::Console;
use stent_testkit::Process;

use crate::cpus::Cpus;

/// `stent run` with one device, given as a flag and its value.
pub fn stent(kernel: &Path, device: [&str; 2], flags: &[String]) -> Command {
    let mut stent = Command::new(env!("CARGO_BIN_EXE_stent"));
    stent
        .args(["run", "--cpus", "1", "--memory", "64M", "--hyperv", "off"])
        .args(device)
        .arg("--kernel")
        .arg(kernel)
        .args(flags)
        .env("STENT_LOG", "warn")
        // A VM that is killed leaves its entry behind.
        .env("STENT_RUNTIME_DIR", kernel.with_file_name("run"));
    stent
}

pub struct Driver {
    process: Process,
    console: Console,
}

impl Driver {
    /// Boots the guest, has it take up the load that `line` names, and pins the threads.
    pub fn start(mut command: Command, line: &str, cpus: Cpus) -> Self {
        let (child, console) = Console::spawn(&mut command).unwrap();
        let process = Process(child);
        let mut this = Self { process, console };
        this.console.until("ready");
        this.console.send(line);
        this.console.until("ready");
        for (id, thread) in this.threads() {
            let own = if thread.is_vcpu { cpus.vcpu } else { cpus.io };
            // The thread may have ended, or be one of the kernel's.
            _ = sched_setaffinity(Pid::from_raw(id), &own);
        }
        this
    }

    /// Returns the numbers of the guest's answer, and the time that the VMM spent outside the vCPU.
    pub fn take_turn(&mut self, line: &str) -> ([u64; 5], Duration) {
        let before = self.threads();
        self.console.send(line);
        let line = self.console.line();
        let numbers = Vec::from_iter(line.split(' ').map(|word| word.parse().expect(&line)));
        let helpers = self.threads().into_iter().filter(|(_, it)| !it.is_vcpu);
        let earlier = |id| before.get(&id).map_or(0, |thread| thread.running_ns);
        let growth = helpers.map(|(id, thread)| thread.running_ns - earlier(id));
        (
            numbers.try_into().expect(&line),
            Duration::from_nanos(growth.sum()),
        )
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    fn threads(&self) -> BTreeMap<i32, Thread> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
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
