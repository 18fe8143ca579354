//! What a backup and a conversion of vast, empty disks cost, with `qemu-img` beside them.
//!
//!     cargo bench --bench backup [-- [--quick] [empty] [full]]
//!
//! `docs/performance.md` gives the method. The run fails if stent misses a target.

#![expect(unsafe_code, reason = "only wait4 gives one child's peak of memory")]

#[path = "support/arguments.rs"]
#[expect(dead_code, reason = "this benchmark passes stent no flags")]
mod arguments;

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use stent_guests::{Console, TEST_GUEST};
use stent_testkit::{Process, output, require_program, wait_until};
use tempfile::TempDir;

use arguments::Arguments;

const STENT: &str = env!("CARGO_BIN_EXE_stent");
const OVERLAYS: usize = 16;
const TARGET_MIB: f64 = 100.0;
const DATA: u64 = 1 << 30;

#[derive(Clone, Copy, Default)]
struct Cost {
    seconds: f64,
    peak_mib: f64,
}

impl Cost {
    fn then(self, next: Self) -> Self {
        Self {
            seconds: self.seconds + next.seconds,
            peak_mib: self.peak_mib.max(next.peak_mib),
        }
    }
}

fn command(directory: &Path, line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(match words.next().unwrap() {
        "stent" => STENT,
        other => other,
    });
    command.args(words).current_dir(directory);
    command
}

#[expect(clippy::zombie_processes, reason = "wait4 reaps it")]
fn run(directory: &Path, line: &str) -> Cost {
    let (start, mut command) = (Instant::now(), command(directory, line));
    let child = command.stdout(Stdio::null()).spawn().unwrap();
    // SAFETY: all zeros are a valid `rusage`, and wait4 stores one of those and one `int`.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (-1, std::mem::zeroed::<libc::rusage>());
        libc::wait4(child.id() as i32, &raw mut status, 0, &raw mut usage);
        (status, usage)
    };
    assert_eq!(status, 0, "{line}");
    Cost {
        seconds: start.elapsed().as_secs_f64(),
        peak_mib: usage.ru_maxrss as f64 / 1024.0,
    }
}

/// The memory is that of the VM's whole process, its guest included.
fn back_up(directory: &Path, disks: &[String]) -> Cost {
    fs::write(directory.join("guest.elf"), TEST_GUEST).unwrap();
    let disks = (disks.iter()).map(|name| format!("[[disk]]\npath = '{name}'\nbacking = true\n"));
    let common = "kernel = 'guest.elf'\ncmdline = 'desktop'\nmemory = '64M'\n";
    let settings = format!("{common}{}", String::from_iter(disks));
    fs::write(directory.join("vm.toml"), settings).unwrap();
    let mut start = command(directory, "stent run .");
    let (child, mut console) = Console::spawn(start.stderr(Stdio::null())).unwrap();
    let mut vm = Process(child);
    console.until("ready");
    wait_until(|| directory.join("control.sock").exists());
    let seconds = run(directory, "stent backup . out/backup --freeze=off").seconds;
    let status = fs::read_to_string(format!("/proc/{}/status", vm.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib: f64 = peak
        .unwrap()
        .trim_matches([' ', '\t', 'k', 'B'])
        .parse()
        .unwrap();
    console.send("off");
    vm.wait();
    Cost {
        seconds,
        peak_mib: kib / 1024.0,
    }
}

/// Prints each one's median time and its worst peak, and returns the worst of stent's.
fn compare(directory: &Path, disks: &[String], rounds: usize) -> f64 {
    let each = |line: fn(&str) -> String| {
        let costs = disks.iter().map(|name| run(directory, &line(name)));
        costs.fold(Cost::default(), Cost::then)
    };
    let round = |_| {
        fs::create_dir(directory.join("out")).unwrap();
        let costs = [
            back_up(directory, disks),
            run(directory, "stent verify out/backup"),
            each(|it| format!("stent disk convert --backing {it} out/{it}.raw")),
            // As durable as stent's copies.
            each(|it| format!("qemu-img convert -t writeback -O raw {it} out/{it}.qemu")),
        ];
        fs::remove_dir_all(directory.join("out")).unwrap();
        costs
    };
    let rounds = Vec::from_iter((0..rounds).map(round));
    println!("{:<20} {:>9} {:>11}", "", "seconds", "peak (MiB)");
    let names = [
        "stent backup",
        "stent verify",
        "stent disk convert",
        "qemu-img convert",
    ];
    let mut worst = 0.0f64;
    for (index, name) in names.into_iter().enumerate() {
        let mut costs = Vec::from_iter(rounds.iter().map(|round| round[index]));
        costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let peak = costs.iter().map(|it| it.peak_mib).fold(0.0, f64::max);
        println!(
            "{name:<20} {:>9.3} {peak:>11.1}",
            costs[costs.len() / 2].seconds
        );
        if name.starts_with("stent") {
            worst = worst.max(peak);
        }
    }
    worst
}

fn main() -> ExitCode {
    let arguments = match Arguments::read(&["empty", "full"]) {
        Ok(arguments) => arguments,
        Err(status) => return status,
    };
    if require_program("qemu-img", "qemu-utils").is_none() {
        return ExitCode::FAILURE;
    }
    let rounds = if arguments.has("--quick") { 1 } else { 5 };
    let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let directory = directory.path();
    let overlay = |name: &str, base: &str| {
        let line = format!("qemu-img create -f qcow2 -b {base} {name} 600G");
        output(&mut command(directory, &line));
        name.to_owned()
    };
    let mut peak = 0.0f64;
    if arguments.wants("empty") {
        println!("{OVERLAYS} empty overlays of 600G, on one empty qcow2 image:\n");
        output(&mut command(
            directory,
            "qemu-img create -f qcow2 base.qcow2 600G",
        ));
        let name = |index| overlay(&format!("{index}.qcow2"), "base.qcow2 -F qcow2");
        peak = compare(directory, &Vec::from_iter((0..OVERLAYS).map(name)), rounds);
    }
    if arguments.wants("full") {
        println!(
            "\nOne overlay of 600G, on {} GiB of random data:\n",
            DATA >> 30
        );
        let mut noise = fs::File::open("/dev/urandom").unwrap().take(DATA);
        let mut data = fs::File::create(directory.join("data.raw")).unwrap();
        io::copy(&mut noise, &mut data).unwrap();
        data.sync_all().unwrap();
        let disks = [overlay("full.qcow2", "data.raw -F raw")];
        peak = peak.max(compare(directory, &disks, rounds));
    }
    let is_met = peak < TARGET_MIB;
    let verdict = if is_met { "met" } else { "missed" };
    println!("\nstent's peak in MiB: {peak:.1}. Under {TARGET_MIB}: {verdict}");
    ExitCode::from(u8::from(!is_met))
}
