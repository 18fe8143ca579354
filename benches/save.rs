//! What it costs to save a 16 GiB guest that has touched 64 MiB, under stent and under QEMU, beside
//! writing as much to a file.
//!
//!     cargo bench --bench save
//!
//! The run fails if stent takes a second of CPU time.

#[path = "support/qmp.rs"]
mod qmp;

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use serde_json::json;
use stent_guests::{BENCH_GUEST, Console, Qemu};
use stent_testkit::{Process, output, wait_until};

const STENT: &str = env!("CARGO_BIN_EXE_stent");
const MEMORY: &str = "16G";
const TOUCHED_MIB: usize = 64;
const RUNS: usize = 5;
const TARGET_SECONDS: f64 = 1.0;

/// Seconds of the process's CPU time, and of the clock's.
fn time(process: u32, work: impl FnOnce()) -> [f64; 2] {
    let used = || {
        let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
        let ticks = stat.rsplit_once(')').unwrap().1.split(' ').skip(12).take(2);
        ticks.map(|it| it.parse::<f64>().unwrap()).sum::<f64>() / 100.0
    };
    let (before, start) = (used(), Instant::now());
    work();
    [used() - before, start.elapsed().as_secs_f64()]
}

fn boot(command: &mut Command, directory: &Path) -> (Process, Console) {
    let command = command.current_dir(directory).stderr(Stdio::null());
    let (child, mut console) = Console::spawn(command).expect("the VMM starts");
    console.until("ready");
    console.send(&format!("dirty {TOUCHED_MIB} 0 0"));
    console.until("working");
    (Process(child), console)
}

fn ours(directory: &Path) -> [f64; 2] {
    let stent = |words: &str| {
        output(
            Command::new(STENT)
                .args(words.split(' '))
                .current_dir(directory),
        )
    };
    let (vm, _console) = boot(Command::new(STENT).args(["run", "."]), directory);
    stent("pause .");
    time(vm.id(), || _ = stent("save . snapshot --keep-running"))
}

fn qemu(directory: &Path) -> [f64; 2] {
    let mut command = Command::new(Qemu::PROGRAM);
    Qemu::configure(&mut command, Path::new("guest.elf"), "");
    command.args(["-m", MEMORY, "-qmp", "unix:qmp.sock,server=on,wait=off"]);
    let (vm, _console) = boot(&mut command, directory);
    let mut monitor = qmp::Monitor::new(UnixStream::connect(directory.join("qmp.sock")).unwrap());
    monitor.execute("stop", json!({}));
    monitor.execute(
        "migrate-set-parameters",
        json!({ "max-bandwidth": 1u64 << 40 }),
    );
    time(vm.id(), || {
        monitor.execute(
            "migrate",
            json!({ "uri": "exec:cat >theirs && sync theirs" }),
        );
        wait_until(|| monitor.execute("query-migrate", json!({}))["status"] == "completed");
    })
}

fn floor(directory: &Path) -> [f64; 2] {
    let (mut file, mib) = (
        File::create(directory.join("floor")).unwrap(),
        vec![1; 1 << 20],
    );
    time(std::process::id(), || {
        (0..TOUCHED_MIB).for_each(|_| file.write_all(&mib).unwrap());
        file.sync_all().unwrap();
    })
}

fn main() -> ExitCode {
    let given = |flag| env::args().any(|argument| argument == flag);
    // `cargo test --benches` and `--list` want no measurement.
    if !given("--bench") || given("--test") || given("--list") {
        return ExitCode::SUCCESS;
    }
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let directory = directory.path();
    fs::write(directory.join("guest.elf"), BENCH_GUEST).unwrap();
    let settings = format!("kernel = \"guest.elf\"\nmemory = \"{MEMORY}\"\n");
    fs::write(directory.join("vm.toml"), settings).unwrap();

    let runs = [(); RUNS].map(|()| [ours, qemu, floor].map(|it| it(directory)));
    let median = |contestant: usize, figure: usize| {
        let mut figures = runs.map(|run| run[contestant][figure]);
        figures.sort_by(f64::total_cmp);
        figures[RUNS / 2]
    };
    println!("Saving {MEMORY} with {TOUCHED_MIB} MiB touched, the median of {RUNS}:\n");
    println!("              CPU (s)   elapsed (s)");
    for (index, name) in ["stent", "QEMU", "write + fsync"].iter().enumerate() {
        println!(
            "{name:<13} {:>7.2} {:>13.2}",
            median(index, 0),
            median(index, 1)
        );
    }
    let is_met = median(0, 0) < TARGET_SECONDS;
    let verdict = if is_met { "met" } else { "missed" };
    println!("\nUnder {TARGET_SECONDS} s of CPU: {verdict}");
    ExitCode::from(u8::from(!is_met))
}
