//! A VM's directory with the test guest in it, and the `stent` command on that.

use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use stent_guests::{Console, TEST_GUEST};
use stent_testkit::wait_until;
pub use stent_testkit::{Process, assert_has, names_in};
use tempfile::TempDir;

pub const STENT: &str = env!("CARGO_BIN_EXE_stent");
pub const SCREEN: &str = "display = \"640x480\"\n";

pub struct Site {
    /// Commands run here.
    pub root: TempDir,
    pub directory: PathBuf,
}

impl Site {
    pub fn new(settings: &str) -> Self {
        Self::named("vm", settings)
    }

    pub fn named(name: &str, settings: &str) -> Self {
        let root = TempDir::new().unwrap();
        let directory = root.path().join(name);
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("guest.elf"), TEST_GUEST).unwrap();
        let common = "kernel = \"guest.elf\"\ncmdline = \"desktop\"\nmemory = \"64M\"\n";
        fs::write(directory.join("vm.toml"), format!("{common}{settings}")).unwrap();
        Self { root, directory }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn command(&self, verb: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(STENT);
        command.arg(verb).arg(&self.directory).args(arguments);
        command.current_dir(self.root.path());
        command
    }

    pub fn stent(&self, verb: &str, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(verb, arguments), b"")
    }

    /// For a command with subcommands, such as `agent`.
    pub fn stent_in(&self, group: &str, verb: &str) -> Outcome {
        Outcome::of(
            Command::new(STENT).args([group, verb]).arg(&self.directory),
            b"",
        )
    }

    #[track_caller]
    pub fn status(&self, code: i32) -> Value {
        self.stent("status", &["--json"]).expect(code, &[]).json()
    }

    pub fn start(&self, arguments: &[&str]) -> Running {
        let running = self.launch(&mut self.command("run", arguments));
        self.wait_for_the_socket(&running.process);
        running
    }

    /// A guest runs before its VM has a control socket. The record comes after that.
    #[track_caller]
    pub fn wait_for_the_socket(&self, vm: &Process) {
        wait_until(|| {
            let record = fs::read_to_string(self.file("last-run.json")).unwrap_or_default();
            record.contains(&format!("\"pid\": {},", vm.id()))
        });
    }

    /// Unlike [`Site::start`], it waits only for the guest.
    pub fn launch(&self, command: &mut Command) -> Running {
        let log = self.root.path().join("run.log");
        command.stderr(File::create(&log).unwrap());
        let (child, mut console) = Console::spawn(command).unwrap();
        let process = Process(child);
        console.until("ready");
        Running {
            process,
            console,
            log,
        }
    }

    /// Returns the HTTP status and the body.
    pub fn curl(&self, path: &str, arguments: &[&str]) -> (u16, Vec<u8>) {
        let mut curl = Command::new("curl");
        curl.args(["-q", "-sS", "--noproxy", "*", "-w", "%{stderr}%{http_code}"]);
        curl.args(["--unix-socket", "control.sock"]).args(arguments);
        curl.arg(format!("http://localhost{path}"));
        let outcome = Outcome::of(curl.current_dir(&self.directory), b"").expect(0, &[]);
        (outcome.messages.parse().unwrap(), outcome.output)
    }
}

pub struct Running {
    pub process: Process,
    pub console: Console,
    log: PathBuf,
}

impl Running {
    /// Has the guest do something, and returns what it prints.
    #[track_caller]
    pub fn tell(&mut self, line: &str) -> String {
        self.console.send(line);
        self.console.until("done").concat()
    }

    #[track_caller]
    pub fn reboot(&mut self) {
        self.console.send("reboot");
        self.console.until("ready");
    }

    #[track_caller]
    pub fn power_off(&mut self) {
        self.console.send("off");
        assert_eq!(self.process.wait(), Some(0), "{}", self.log());
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

pub struct Outcome {
    code: Option<i32>,
    pub output: Vec<u8>,
    pub messages: String,
}

impl Outcome {
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        Self {
            code: output.status.code(),
            output: output.stdout,
            messages: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    /// Checks the exit status, and that standard error has each phrase.
    #[track_caller]
    pub fn expect(self, code: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.messages);
        assert_has(&self.messages, phrases);
        self
    }

    /// Like [`Self::expect`], for a single message.
    #[track_caller]
    pub fn refused(self, code: i32, phrases: &[&str]) {
        assert_eq!(self.messages.lines().count(), 1, "{}", self.messages);
        self.expect(code, phrases);
    }

    pub fn json(&self) -> Value {
        json(&self.output)
    }
}

pub fn json(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap()
}

/// The colour that the guest's `draw` was given, if the picture is one of those.
pub fn drawn_colour(picture: &[u8]) -> Option<u32> {
    let mut reader = png::Decoder::new(Cursor::new(picture)).read_info().unwrap();
    let mut bytes = vec![0; reader.output_buffer_size().unwrap()];
    let frame = reader.next_frame(&mut bytes).unwrap();
    let (pixels, _) = bytes.as_chunks::<3>();
    let [red, green, blue] = pixels[1];
    let is_drawn = (frame.width, frame.height, pixels[0]) == (64, 48, [0xff; 3])
        && pixels[1..].iter().all(|&pixel| pixel == pixels[1]);
    is_drawn.then_some(u32::from_be_bytes([0, red, green, blue]))
}

/// Makes the command subject to files' modes, as root otherwise is not.
pub fn unprivileged(command: Command) -> Option<Command> {
    if !rustix::process::geteuid().is_root() {
        return Some(command);
    }
    let mut wrapper = Command::new(stent_testkit::require_program("setpriv", "util-linux")?);
    wrapper.args(["--bounding-set=-all", "--inh-caps=-all"]);
    wrapper.arg(command.get_program()).args(command.get_args());
    wrapper.current_dir(command.get_current_dir().unwrap());
    Some(wrapper)
}
