//! How long a busy 4 GiB guest stands still when it migrates, under stent and under QEMU.
//!
//!     cargo bench --bench migration [-- [--quick] [--limit=MS] [--no-qemu]]
//!
//! `docs/performance.md` gives the method. The run fails if stent clearly misses a target.
//!
//! A VMM can hide a pause from the TSC, so the guest reads the host's time through KVM's clock every
//! millisecond. The stall is its longest gap from the start until 250 ms after the end. The guest checks
//! each page before it rewrites it, and all of them after each migration.

mod ours;
mod qemu;
#[path = "../support/qmp.rs"]
mod qmp;

use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use stent_bench::{Estimate, Turns, Verdict, interleave};
use stent_guests::{BENCH_GUEST, Console, Qemu};

const MEMORY: &str = "4G";
/// 1 GiB, of which it rewrites 100 MiB each second.
const WORKLOAD: &str = "dirty 1024 100 0";
const TARGET_MS: f64 = 30.0;
/// With eight or fewer, the interval is the whole range, and one slow boot leaves it undecided.
const BOOTS: usize = 21;
const DEFAULT_LIMIT_MS: u64 = 5;
/// Before and after a migration, so that the slow start on new page tables counts too.
const MARGIN: Duration = Duration::from_millis(250);
const PAGES_PER_MIB: f64 = 256.0;

/// A VMM with a running guest.
trait Contestant {
    fn console(&mut self) -> &mut Console;

    fn set_paused(&mut self, paused: bool);

    /// Starts the destination.
    fn prepare(&mut self);

    /// Moves the guest there, and gives the downtime as the VMM sees it.
    fn migrate(&mut self) -> f64;
}

struct Sample {
    longest_stall_ms: f64,
    reported_ms: f64,
    seconds: f64,
    mib_per_second: f64,
}

/// A process with COM1 on its standard streams. Dropping it kills it.
struct Process {
    child: Child,
    console: Console,
}

impl Process {
    fn spawn(command: &mut Command, messages: Stdio) -> Self {
        let (console, port) = Console::pair();
        let port = std::os::fd::OwnedFd::from(port);
        command.stdin(port.try_clone().unwrap()).stdout(port);
        let child = command.stderr(messages).spawn().expect("the VMM starts");
        Self { child, console }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(start.elapsed().as_secs() < 60, "{what} never came");
        thread::sleep(Duration::from_millis(20));
    }
}

/// The pages that the guest has written, and its longest stall since it was last asked.
fn ask(contestant: &mut dyn Contestant, request: &str) -> [f64; 2] {
    contestant.console().send(request);
    let answer = contestant.console().line();
    let mut numbers = answer.split(' ').map(|word| word.parse().unwrap());
    [(); 2].map(|()| numbers.next().unwrap())
}

fn measure(contestant: &mut dyn Contestant) -> Sample {
    contestant.prepare();
    contestant.set_paused(false);
    ask(contestant, "report");
    thread::sleep(MARGIN);
    let (start, [pages_before, _]) = (Instant::now(), ask(contestant, "report"));
    let reported_ms = contestant.migrate();
    let seconds = start.elapsed().as_secs_f64();
    thread::sleep(MARGIN);
    let (watched, [pages, stall_us]) = (start.elapsed(), ask(contestant, "check"));
    contestant.set_paused(true);
    Sample {
        longest_stall_ms: stall_us / 1000.0,
        reported_ms,
        seconds,
        mib_per_second: (pages - pages_before) / PAGES_PER_MIB / watched.as_secs_f64(),
    }
}

fn boot(directory: &Path, limit_ms: u64, with_qemu: bool) -> Vec<Box<dyn Contestant>> {
    let start_work = |mut contestant: Box<dyn Contestant>| {
        contestant.console().until("ready");
        contestant.console().send(WORKLOAD);
        contestant.console().until("working");
        contestant.set_paused(true);
        contestant
    };
    let ours = start_work(Box::new(ours::Stent::start(directory, limit_ms)));
    let theirs = with_qemu.then(|| start_work(Box::new(qemu::Peer::start(directory, limit_ms))));
    [Some(ours), theirs].into_iter().flatten().collect()
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let given = |flag| arguments.iter().any(|argument| argument == flag);
    // `cargo test --benches` and `--list` want no measurement.
    if !given("--bench") || given("--test") || given("--list") {
        return ExitCode::SUCCESS;
    }
    let limit = arguments.iter().find_map(|it| it.strip_prefix("--limit="));
    let limit_ms = limit.map_or(DEFAULT_LIMIT_MS, |it| it.parse().expect("milliseconds"));
    let has_qemu = Command::new(Qemu::PROGRAM)
        .arg("--version")
        .output()
        .is_ok();
    let with_qemu = has_qemu && !given("--no-qemu");
    let (boots, turns) = if given("--quick") { (1, 2) } else { (BOOTS, 2) };

    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("guest.elf"), BENCH_GUEST).unwrap();
    let mut booted = 0;
    let start = || {
        booted += 1;
        eprintln!("boot {booted} of {boots}");
        Ok::<_, ()>(boot(directory.path(), limit_ms, with_qemu))
    };
    let results = interleave(boots, turns, start, |it| Ok(measure(&mut **it))).unwrap();
    report(&results, limit_ms)
}

fn report(results: &[Turns<Sample>], limit_ms: u64) -> ExitCode {
    let stall = |sample: &Sample| sample.longest_stall_ms;
    println!(
        "With a downtime limit of {limit_ms} ms, and the guest's memory verified each time:\n"
    );
    println!("VMM    stall (ms)   worst   VMM's own figure   seconds   dirtied (MiB/s)");
    for (name, turns) in ["stent", "QEMU"].iter().zip(results) {
        println!(
            "{name:<6} {:>10.1} {:>7.1} {:>18.1} {:>9.2} {:>17.0}",
            turns.median(stall),
            turns.0.iter().flatten().map(stall).fold(0.0, f64::max),
            turns.median(|it| it.reported_ms),
            turns.median(|it| it.seconds),
            turns.median(|it| it.mib_per_second),
        );
    }
    let ours = Estimate::of(&results[0].per_boot(stall));
    let mut verdicts = vec![ours.at_most(TARGET_MS)];
    println!(
        "\nstent's stall in ms: {ours}. Under {TARGET_MS}: {}",
        verdicts[0]
    );
    match results.get(1) {
        Some(qemu) => {
            let ratio = results[0].ratio_to(qemu, stall);
            verdicts.push(ratio.at_most(1.0));
            println!("Times QEMU's: {ratio}. Under 1: {}", verdicts[1]);
        }
        None => println!("QEMU was not measured."),
    }
    ExitCode::from(u8::from(verdicts.contains(&Verdict::Missed)))
}
