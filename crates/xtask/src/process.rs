//! Running other programs, and showing progress while they work.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);
const TAIL_LINES: usize = 50;

/// A command for a program that may be in `sbin`, which Debian leaves out of a user's `PATH`.
pub fn system(program: &str) -> Command {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    let mut command = Command::new(program);
    command.env("PATH", path);
    command
}

/// Runs a command that speaks for itself.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| not_started(command))?;
    ensure!(status.success(), "{} failed ({status})", describe(command));
    Ok(())
}

/// Runs a command and returns its standard output. Its diagnostics show only if it fails.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| not_started(command))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    ensure!(
        output.status.success(),
        "{} failed ({}):\n{}",
        describe(command),
        output.status,
        tail(&format!(
            "{stdout}{}",
            String::from_utf8_lossy(&output.stderr)
        )),
    );
    Ok(stdout.into_owned())
}

/// Does silent work, saying now and then that it goes on.
pub fn with_progress<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    eprintln!("xtask: {what}");
    let start = Instant::now();
    let (working, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while finished.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                eprintln!("xtask: still {what} ({} s)", start.elapsed().as_secs());
            }
        });
        let _working = working;
        work().with_context(|| format!("while {what}"))
    })
}

/// The last lines of a log.
pub fn tail_of(log: &Path) -> String {
    tail(&String::from_utf8_lossy(&fs::read(log).unwrap_or_default()))
}

fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

/// The command as a user would type it, less any quoting.
pub fn describe(command: &Command) -> String {
    let words: Vec<_> = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.to_string_lossy())
        .map(|word| {
            if word.contains('\n') {
                "SCRIPT".into()
            } else {
                word
            }
        })
        .collect();
    format!("`{}`", words.join(" "))
}

pub fn not_started(command: &Command) -> String {
    format!("can't start {}", command.get_program().display())
}
