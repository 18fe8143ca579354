//! The serial console on pipes and on a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, tcgetattr};

use crate::support::{Running, folder, wait_until};

pub struct Terminal {
    pub user: File,
    pub program: File,
    seen: Vec<u8>,
}

impl Terminal {
    pub fn new() -> Self {
        let user =
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&user).unwrap();
        rustix::io::ioctl_fionbio(&user, true).unwrap();
        let name = pty::ptsname(&user, Vec::new()).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        Self {
            program: rustix::fs::open(name, flags, Mode::empty()).unwrap().into(),
            user: user.into(),
            seen: Vec::new(),
        }
    }

    pub fn modes(&self) -> String {
        format!("{:?}", tcgetattr(&self.program).unwrap())
    }

    /// Returns once the guest is ready and the terminal is raw.
    fn run(&mut self, mut command: Command) -> Running {
        let side = || self.program.try_clone().unwrap();
        let stent = Running::new(command.stdin(side()).stdout(side()).stderr(Stdio::null()));
        self.expect(b"ready");
        let modes = || tcgetattr(&self.program).unwrap().local_modes;
        wait_until(|| !modes().intersects(LocalModes::ICANON | LocalModes::ECHO));
        stent
    }

    #[track_caller]
    pub fn expect(&mut self, bytes: &[u8]) {
        wait_until(|| {
            _ = self.user.read_to_end(&mut self.seen);
            self.seen.windows(bytes.len()).any(|window| window == bytes)
        });
        self.seen.clear();
    }
}

#[test]
fn every_byte_crosses_the_pipes_unchanged() {
    let folder = folder!();
    let bytes: Vec<u8> = (0..=255)
        .filter(|&byte| byte != 0x04)
        .cycle()
        .take(5000)
        .collect();
    folder.write("input", [&bytes[..], &[0x04]].concat());
    let input = File::open(folder.path().join("input")).unwrap();
    let output = folder.boot("echo", "").stdin(input).output().unwrap();
    assert!(output.stdout == [b"ready\n", &bytes[..], b"PASS\n"].concat());
}

#[test]
fn a_private_pty_serves_one_program_after_another() {
    use std::io::{BufRead, BufReader};
    use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

    let folder = folder!();
    let (log, writer) = std::io::pipe().unwrap();
    let mut stent = Running::new(folder.boot("echo", "--serial pty").stderr(writer));
    let mut lines = BufReader::new(log).lines().map(Result::unwrap);
    let line = lines
        .find(|line| line.contains("serial port is on"))
        .unwrap();
    let name = line
        .split([' ', ';'])
        .find(|word| word.starts_with("/dev/pts/"));
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NOCTTY);
    for (typed, shown) in [("", "ready\n"), ("a\x03\r\n", "a\x03\r\n"), ("b\n", "b\n")] {
        let mut port = options.open(name.unwrap()).unwrap();
        assert_eq!(port.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        port.write_all(typed.as_bytes()).unwrap();
        let mut line = String::new();
        BufReader::new(port).read_line(&mut line).unwrap();
        assert_eq!(line, shown);
    }
    options
        .open(name.unwrap())
        .unwrap()
        .write_all(b"\x04")
        .unwrap();
    assert_eq!(stent.status(), Some(0));
    assert!(!folder.path().join("pty").exists());
}

#[test]
fn a_reader_that_has_left_does_not_stop_the_guest() {
    let folder = folder!();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = folder.boot("hello", "");
    command.stderr(writer.try_clone().unwrap()).stdout(writer);
    assert_eq!(Running::new(&mut command).status(), Some(0));
}

#[test]
fn a_terminal_passes_control_keys_on_and_is_restored() {
    let (folder, mut terminal) = (folder!(), Terminal::new());
    let cooked = terminal.modes();
    let mut stent = terminal.run(folder.boot("echo", ""));
    terminal.user.write_all(b"a\x03\x1d\x1d\x1a\rz").unwrap();
    terminal.expect(b"a\x03\x1d\x1a\rz");
    terminal.user.write_all(b"\x04").unwrap();
    assert_eq!((stent.status(), terminal.modes()), (Some(0), cooked));
}

#[test]
fn a_terminal_is_restored_however_the_run_ends() {
    let (folder, mut terminal) = (folder!(), Terminal::new());
    let cooked = terminal.modes();
    for (keys, status) in [(b"\x1dp", 0), (b"\x1dq", 1)] {
        let mut stent = terminal.run(folder.boot("power-button", ""));
        terminal.user.write_all(keys).unwrap();
        assert_eq!((stent.status(), &terminal.modes()), (Some(status), &cooked));
    }
    let mut stent = terminal.run(folder.boot("power-button", ""));
    stent.signal(Signal::TERM);
    assert_eq!((stent.status(), terminal.modes()), (Some(0), cooked));
}
