//! Running `perf record` and `perf script`.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tempfile::TempDir;

use crate::failure::{Failure, Status, failure};

/// perf opens an event for each thread on each CPU. For more processes than this, root samples
/// every CPU instead, and the other processes' samples are dropped.
const FEW_PROCESSES: usize = 16;
/// In Hz. Primes don't fall in step with timers.
const FREQUENCY: &str = "997";
const FREQUENCY_FOR_MANY: &str = "199";
const CORE_PMUS: [&str; 2] = [
    "/sys/bus/event_source/devices/cpu",
    "/sys/bus/event_source/devices/cpu_core",
];
const DATA: &str = "perf.data";
const MESSAGES: &str = "messages";

pub struct Recording {
    directory: TempDir,
    pub duration: Duration,
}

pub fn record(pids: &BTreeSet<u32>, wanted: Duration, subject: &str) -> Result<Recording, Failure> {
    let directory = tempfile::Builder::new()
        .prefix("stent-profile")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .map_err(no_room)?;
    // The counter's NMI also sees KVM's code that runs with interrupts off, which a timer can't.
    // `:H` leaves guests out, as a mediated PMU demands.
    let has_pmu = CORE_PMUS.iter().any(|pmu| Path::new(pmu).exists());
    let event = if has_pmu { "cycles:H" } else { "cpu-clock" };
    let mut command = Command::new("perf");
    command.args([
        "record",
        "--no-buildid",
        "--no-buildid-cache",
        "-g",
        "-e",
        event,
    ]);
    if pids.len() > FEW_PROCESSES && geteuid().is_root() {
        command.args(["-F", FREQUENCY_FOR_MANY, "-a"]);
    } else {
        let list = Vec::from_iter(pids.iter().map(u32::to_string)).join(",");
        command.args(["-F", FREQUENCY, "-p", &list]);
    }
    command.arg("-o").arg(directory.path().join(DATA));
    command.args(["--", "sleep", &wanted.as_secs_f64().to_string()]);

    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP]).map_err(no_room)?;
    let mut perf = start(command.stdout(Stdio::null()), directory.path())?;
    let (begin, mut cut_at) = (Instant::now(), None);
    let mut progress = Countdown::new(subject, wanted);
    let status = loop {
        let status = perf.try_wait().map_err(no_room)?;
        // A terminal's Ctrl-C reaches perf too, which may have ended already.
        if signals.pending().count() != 0 {
            cut_at.get_or_insert(begin.elapsed());
            if status.is_none() {
                _ = kill_process(Pid::from_child(&perf), Signal::INT);
            }
        }
        if let Some(status) = status {
            break status;
        }
        progress.show(begin.elapsed());
        thread::sleep(Duration::from_millis(50));
    };
    drop(progress);
    if cut_at.is_none() {
        check(status, directory.path())?;
    }
    Ok(Recording {
        directory,
        duration: cut_at.unwrap_or(begin.elapsed()).min(wanted),
    })
}

impl Recording {
    /// Hands `parse` the samples as `perf script` prints them.
    pub fn read<T>(&self, parse: impl FnOnce(&mut dyn BufRead) -> T) -> Result<T, Failure> {
        tracing::info!("looking up the symbols");
        let directory = self.directory.path();
        let mut command = Command::new("perf");
        command.args([
            "script",
            "--no-inline",
            "-F",
            "comm,pid,tid,period,event,ip,sym",
        ]);
        command.arg("-i").arg(directory.join(DATA));
        let mut perf = start(command.stdout(Stdio::piped()), directory)?;
        let script = perf.stdout.take().expect("it is piped");
        let parsed = parse(&mut BufReader::new(script));
        check(perf.wait().map_err(no_room)?, directory)?;
        Ok(parsed)
    }
}

fn start(command: &mut Command, directory: &Path) -> Result<Child, Failure> {
    let messages = File::create(directory.join(MESSAGES)).map_err(no_room)?;
    let started = command.stdin(Stdio::null()).stderr(messages).spawn();
    started.map_err(|error| {
        let remedy = "install it, on Debian with `sudo apt install linux-perf`";
        failure!(Host, "cannot run perf: {}; {remedy}", error.kind())
    })
}

fn check(status: ExitStatus, directory: &Path) -> Result<(), Failure> {
    if status.success() {
        return Ok(());
    }
    let messages = fs::read(directory.join(MESSAGES)).unwrap_or_default();
    let messages = String::from_utf8_lossy(&messages);
    let message = if messages.contains("perf_event_paranoid") {
        let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid");
        format!(
            "the kernel refuses perf, and kernel.perf_event_paranoid is {}; run this as root (in \
             a container, with CAP_PERFMON), or run `sudo sysctl kernel.perf_event_paranoid=1`, \
             which lets every user sample the kernel",
            level.as_deref().map_or("unknown", str::trim)
        )
    } else {
        let lines = messages
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty());
        let words = Vec::from_iter(lines.take(4)).join(" ");
        format!("perf ended with {status}: {words}; check that `perf record true` works")
    };
    Err(Failure::new(Status::Host, message))
}

fn no_room(error: io::Error) -> Failure {
    let remedy = "check the process's limits, and that TMPDIR is writable";
    failure!(Host, "cannot make a recording: {error}; {remedy}")
}

/// One line that a terminal rewrites each second, or a line in a log every ten.
struct Countdown {
    total: u64,
    shown: u64,
    is_terminal: bool,
}

impl Countdown {
    fn new(subject: &str, total: Duration) -> Self {
        tracing::info!("recording {subject} for {} s", total.as_secs_f64());
        Self {
            total: total.as_secs(),
            shown: 0,
            is_terminal: io::stderr().is_terminal(),
        }
    }

    fn show(&mut self, elapsed: Duration) {
        let (seconds, total) = (elapsed.as_secs().min(self.total), self.total);
        if self.is_terminal && seconds > self.shown {
            _ = write!(io::stderr(), "\r{seconds} of {total} s");
            self.shown = seconds;
        } else if seconds >= self.shown + 10 {
            tracing::info!("{seconds} of {total} s");
            self.shown = seconds;
        }
    }
}

impl Drop for Countdown {
    fn drop(&mut self) {
        if self.is_terminal && self.shown != 0 {
            _ = writeln!(io::stderr());
        }
    }
}
