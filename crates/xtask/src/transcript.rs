//! Running a check whose output goes to a log, so that its error can repeat why it failed.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::process;

const LAST_LINES: usize = 15;
const LINES_OF_A_PANIC: usize = 8;
const LINES_OF_ALL_PANICS: usize = 40;
/// A daemon that the check left behind may keep the pipes open for good.
const DRAIN_TIME: Duration = Duration::from_secs(2);

/// Like [`process::run`]. A terminal is left to the command, which then has colours and progress.
pub fn run(command: &mut Command) -> Result<()> {
    if io::stderr().is_terminal() {
        return process::run(command);
    }
    run_into(command, io::stdout(), io::stderr())
}

fn run_into(
    command: &mut Command,
    stdout: impl Write + Send + 'static,
    stderr: impl Write + Send + 'static,
) -> Result<()> {
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = (child.spawn()).with_context(|| process::not_started(command))?;
    let streams: [(Box<dyn Read + Send>, Box<dyn Write + Send>); 2] = [
        (
            Box::new(child.stdout.take().expect("piped")),
            Box::new(stdout),
        ),
        (
            Box::new(child.stderr.take().expect("piped")),
            Box::new(stderr),
        ),
    ];
    let (open, drained) = mpsc::channel::<()>();
    let excerpts = streams.map(|(from, to)| {
        let excerpt = Arc::<Mutex<Excerpt>>::default();
        let (shared, open) = (excerpt.clone(), open.clone());
        thread::spawn(move || {
            pass_on(from, to, &shared);
            drop(open);
        });
        excerpt
    });
    drop(open);

    let status = child.wait()?;
    _ = drained.recv_timeout(DRAIN_TIME);
    let [stdout, stderr] = excerpts.map(|it| it.lock().expect("no reader panics").text());
    ensure!(
        status.success(),
        "{} failed ({status}):\n{stdout}{stderr}",
        process::describe(command)
    );
    Ok(())
}

fn pass_on(from: impl Read, mut to: impl Write, excerpt: &Mutex<Excerpt>) {
    let (mut from, mut line) = (BufReader::new(from), Vec::new());
    while from.read_until(b'\n', &mut line).is_ok_and(|size| size > 0) {
        _ = to.write_all(&line);
        let mut excerpt = excerpt.lock().expect("no reader panics");
        excerpt.add(String::from_utf8_lossy(&line).trim_end());
        line.clear();
    }
}

/// The end of a stream, and the failed tests' messages, which may be far from it.
#[derive(Default)]
struct Excerpt {
    panics: Vec<String>,
    left_of_panic: usize,
    last: VecDeque<String>,
}

impl Excerpt {
    fn add(&mut self, line: &str) {
        self.last.push_back(format!("    {line}\n"));
        if self.last.len() <= LAST_LINES {
            return;
        }
        let Some(old) = self.last.pop_front() else {
            return;
        };
        if old.contains(" panicked at ") {
            self.left_of_panic = LINES_OF_A_PANIC;
        }
        if self.left_of_panic > 0 && self.panics.len() < LINES_OF_ALL_PANICS {
            self.left_of_panic -= 1;
            self.panics.push(old);
        }
    }

    fn text(&self) -> String {
        self.panics.iter().chain(&self.last).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]);
        shell
    }

    #[test]
    fn a_failure_repeats_an_early_panic_and_the_end_of_both_streams() {
        let script = "seq 100 199; echo \"thread 'a' panicked at a.rs\"; echo the cause
            seq 200 299; echo the complaint >&2; exit 3";
        let log = tempfile::NamedTempFile::new().unwrap();
        let error = run_into(&mut shell(script), log.reopen().unwrap(), io::sink());
        let error = error.unwrap_err().to_string();
        for kept in ["status: 3", "a.rs\n    the cause", "299", "the complaint"] {
            assert!(error.contains(kept), "{kept} is not in {error}");
        }
        assert!(!error.contains("199") && !error.contains("250"), "{error}");
        let passed_on = std::fs::read_to_string(log).unwrap();
        assert_eq!(passed_on.lines().count(), 202);
    }

    #[test]
    fn a_process_that_outlives_the_check_does_not_hold_it_up() {
        let (reader, _writer) = io::pipe().unwrap();
        let mut check = shell("exec 3<&0; cat <&3 &");
        run_into(check.stdin(reader), io::sink(), io::sink()).unwrap();
    }
}
