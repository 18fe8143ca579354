//! The host's end of a guest's serial port.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// Longer than a guest's own patience, so that its report is the one that shows.
const PATIENCE: Duration = Duration::from_secs(60);

/// Exchanges lines with a guest. Each method but the `try_` ones panics, with the transcript, if the
/// guest does or if it falls silent.
pub struct Console {
    stream: BufReader<UnixStream>,
    transcript: String,
}

impl Console {
    /// Returns a console and the socket to connect to COM1.
    pub fn pair() -> (Self, UnixStream) {
        Self::try_pair().expect("a socket pair")
    }

    pub fn try_pair() -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        let console = Self {
            stream: BufReader::new(ours),
            transcript: String::new(),
        };
        Ok((console, theirs))
    }

    /// Starts a VMM that has COM1 on its standard input and output.
    pub fn spawn(command: &mut Command) -> io::Result<(Child, Self)> {
        let (console, serial) = Self::try_pair()?;
        let serial = OwnedFd::from(serial);
        let child = command.stdin(serial.try_clone()?).stdout(serial).spawn();
        // So that the socket closes with the child.
        command.stdin(Stdio::null()).stdout(Stdio::null());
        Ok((child?, console))
    }

    /// How long the guest may be silent from now on.
    pub fn set_patience(&self, patience: Duration) -> io::Result<()> {
        self.stream.get_ref().set_read_timeout(Some(patience))
    }

    #[track_caller]
    pub fn send(&mut self, line: &str) {
        self.try_send(line).expect("the serial port is open");
    }

    pub fn try_send(&mut self, line: &str) -> io::Result<()> {
        let stream = self.stream.get_mut();
        stream.write_all(format!("{line}\n").as_bytes())
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        match self.try_line() {
            Ok(line) if !line.contains("PANIC") => line,
            Ok(_) => {
                // A failed comparison goes on for two more lines.
                let _ = self.set_patience(Duration::from_secs(1));
                for _ in 0..2 {
                    let _ = self.try_line();
                }
                panic!("the guest failed:\n{}", self.transcript)
            }
            Err(error) => panic!("the guest fell silent ({error}):\n{}", self.transcript),
        }
    }

    pub fn try_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        let result = self.stream.read_line(&mut line);
        self.transcript += &line;
        result?;
        let line = line.strip_suffix('\n').map(String::from);
        line.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    /// Checks that the other end closes with nothing more to say.
    #[track_caller]
    pub fn expect_closed(&mut self) {
        let rest = self.stream.fill_buf().expect("the serial port closes");
        assert_eq!(String::from_utf8_lossy(rest), "");
    }

    /// Waits for the line `last`, and returns the lines before it.
    #[track_caller]
    pub fn until(&mut self, last: &str) -> Vec<String> {
        let mut lines = Vec::new();
        loop {
            let line = self.line();
            if line == last {
                return lines;
            }
            lines.push(line);
        }
    }
}
