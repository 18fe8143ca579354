//! A running `stent run`, whatever its guest.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// How long any one wait may take: several times an emulated boot on a busy machine.
const PATIENCE: Duration = Duration::from_secs(400);
/// How much of the console a failure shows.
const TAIL_BYTES: usize = 4000;
const ESCAPE: u8 = 0x1B;

/// The process ends with this value.
pub struct Run {
    child: Child,
    output: Receiver<Vec<u8>>,
    stderr: NamedTempFile,
    console: Vec<u8>,
    /// How much of `console` has been waited for.
    consumed: usize,
}

impl Run {
    /// `stent run`, to which the caller adds options.
    pub fn command() -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
        command.arg("run");
        command
    }

    /// Starts a command that has the guest's console on its standard input and output.
    pub fn start(command: &mut Command) -> Self {
        let stderr = NamedTempFile::new().unwrap();
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .expect("stent starts");
        let mut stdout = child.stdout.take().unwrap();
        let (sender, output) = mpsc::channel();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = stdout.read(&mut buffer)
                && sender.send(buffer[..length].to_vec()).is_ok()
            {}
        });
        Self {
            child,
            output,
            stderr,
            console: Vec::new(),
            consumed: 0,
        }
    }

    /// Types on the console.
    #[track_caller]
    pub fn send(&mut self, text: &str) {
        let stdin = self.child.stdin.as_mut().unwrap();
        if let Err(error) = stdin.write_all(text.as_bytes()) {
            self.fail(&format!("stent takes no input: {error}"));
        }
    }

    /// Waits for `text` on the console, and returns what came between the last wait and it.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        let mut searched = self.consumed;
        loop {
            let mut windows = self.console[searched..].windows(text.len());
            let count = windows.len();
            if let Some(offset) = windows.position(|window| window == text.as_bytes()) {
                let before = &self.console[self.consumed..searched + offset];
                self.consumed = searched + offset + text.len();
                return String::from_utf8_lossy(before).into_owned();
            }
            searched += count;
            if !self.receive(deadline, text) {
                self.fail(&format!("stent exited before the guest said {text:?}"));
            }
        }
    }

    /// Waits for `text` as a terminal would show it. SeaBIOS moves the cursor even within a word.
    #[track_caller]
    pub fn wait_for_shown(&mut self, text: &str) {
        let deadline = Instant::now() + PATIENCE;
        let (mut shown, mut is_escaped) = (Vec::new(), false);
        while !shown.ends_with(text.as_bytes()) {
            let Some(&byte) = self.console.get(self.consumed) else {
                if !self.receive(deadline, text) {
                    self.fail(&format!("stent exited before the guest showed {text:?}"));
                }
                continue;
            };
            self.consumed += 1;
            match is_escaped || byte == ESCAPE {
                true => is_escaped = !byte.is_ascii_alphabetic(),
                // Such a move may begin with a return to the first column.
                false => shown.extend((byte != b'\r').then_some(byte)),
            }
        }
    }

    /// Waits for stent to exit, and asserts that it does so with status 0.
    #[track_caller]
    pub fn expect_clean_exit(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        while self.receive(deadline, "stent's exit") {}
        let status = self.child.wait().unwrap();
        if !status.success() {
            self.fail(&format!("stent ended with {status}"));
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends stent SIGTERM.
    pub fn terminate(&mut self) {
        // Once the child is reaped, its id may be another process's.
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        }
    }

    /// Sends stent SIGKILL, and waits until it is gone.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// What stent itself has said so far.
    pub fn messages(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.stderr.path()).unwrap()).into_owned()
    }

    /// Takes more of the console's output, or returns false at its end.
    #[track_caller]
    fn receive(&mut self, deadline: Instant, awaited: &str) -> bool {
        // A guest that never stops talking must run out of time too.
        let left = deadline.checked_duration_since(Instant::now());
        match left.map_or(Err(RecvTimeoutError::Timeout), |left| {
            self.output.recv_timeout(left)
        }) {
            Ok(bytes) => {
                self.console.extend(bytes);
                true
            }
            Err(RecvTimeoutError::Disconnected) => false,
            Err(RecvTimeoutError::Timeout) => {
                // Later checks on this guest then fail at once.
                let _ = self.child.kill();
                self.fail(&format!("waited {PATIENCE:?} for {awaited:?}"));
            }
        }
    }

    #[track_caller]
    fn fail(&self, reason: &str) -> ! {
        let tail = &self.console[self.console.len().saturating_sub(TAIL_BYTES)..];
        let (tail, messages) = (String::from_utf8_lossy(tail), self.messages());
        panic!("{reason}\n-- the console ends:\n{tail}\n-- stent said:\n{messages}");
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
