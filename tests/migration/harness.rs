//! Two directories for one VM, and the processes that run it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use stent_guests::{BENCH_GUEST, Console};
use stent_testkit::{assert_has, output, require_kvm, require_program, wait_until};
use tempfile::{NamedTempFile, TempDir};

pub const STENT: &str = env!("CARGO_BIN_EXE_stent");
/// 8 MiB of memory, 4 MiB rewritten each second, and 64 pages that only the disk writes.
pub const WORKLOAD: &str = "dirty 8 4 64";

/// The VM's directories are `a` and `b`. Both name the same disk.
pub struct Site(TempDir);

impl Site {
    pub fn new(settings: &str) -> Option<Self> {
        let site = Self(require_kvm().then(|| TempDir::new().unwrap())?);
        fs::write(site.path("guest.elf"), BENCH_GUEST).unwrap();
        fs::write(site.path("disk.img"), vec![0; 1 << 20]).unwrap();
        let start = "kernel = \"../guest.elf\"\nmemory = \"64M\"\n";
        let disk = "[[disk]]\npath = \"../disk.img\"\n";
        for directory in ["a", "b"].map(|name| site.path(name)) {
            fs::create_dir(&directory).unwrap();
            let settings = format!("{start}{settings}\n{disk}");
            fs::write(directory.join("vm.toml"), settings).unwrap();
        }
        Some(site)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs stent with arguments that have no spaces.
    pub fn spawn(&self, arguments: &str) -> Process {
        self.spawn_as(Command::new(STENT), arguments)
    }

    /// `command` ends by becoming stent.
    pub fn spawn_as(&self, mut command: Command, arguments: &str) -> Process {
        let log = NamedTempFile::new_in(self.0.path()).unwrap();
        command.args(arguments.split_whitespace());
        command.current_dir(self.0.path());
        let (child, console) = Console::spawn(command.stderr(log.reopen().unwrap())).unwrap();
        Process {
            child: stent_testkit::Process(child),
            console,
            log,
        }
    }

    #[track_caller]
    pub fn expect(&self, arguments: &str, status: i32, phrases: &[&str]) {
        self.spawn(arguments).expect(status, phrases);
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        let mut command = Command::new(STENT);
        command.args(arguments.split_whitespace()).arg("--json");
        let done = command.current_dir(self.0.path()).output().unwrap();
        let messages = String::from_utf8_lossy(&done.stderr);
        serde_json::from_slice(&done.stdout).unwrap_or_else(|_| panic!("{messages}"))
    }

    pub fn start(&self, workload: &str) -> Process {
        self.start_with("", workload)
    }

    pub fn start_with(&self, flags: &str, workload: &str) -> Process {
        let mut vm = self.spawn(&format!("run a {flags}"));
        vm.console.until("ready");
        vm.console.send(workload);
        vm.console.until("working");
        // A guest runs before its VM has a control socket.
        self.status_of(&vm, "a");
        vm
    }

    /// `arguments` follow `stent run`.
    pub fn await_guest(&self, arguments: &str) -> Process {
        let mut vm = self.spawn(&format!("run {arguments}"));
        vm.wait_to_say("waiting for the guest at");
        vm
    }

    /// Waits until this process answers in `directory`, and gives its status.
    #[track_caller]
    pub fn status_of(&self, vm: &Process, directory: &str) -> Value {
        let mut status = Value::Null;
        wait_until(|| {
            let mut command = Command::new(STENT);
            command.args(["status", "--json"]).arg(self.path(directory));
            status = serde_json::from_slice(&command.output().unwrap().stdout).unwrap_or_default();
            status["pid"] == vm.child.id()
        });
        status
    }

    /// The number of the guest's latest write.
    pub fn disk_count(&self) -> u64 {
        let (disk, mut word) = (File::open(self.path("disk.img")).unwrap(), [0; 8]);
        disk.read_exact_at(&mut word, 0).unwrap();
        u64::from_le_bytes(word)
    }

    /// Waits for one that also shows in the file's time, which moves in ticks.
    pub fn wait_for_a_write(&self) {
        let time = || {
            fs::metadata(self.path("disk.img"))
                .unwrap()
                .modified()
                .unwrap()
        };
        let before = (self.disk_count(), time());
        wait_until(|| self.disk_count() > before.0 && time() != before.1);
    }

    /// Checks that the guest runs in `vm` with nothing lost, and that the disk is locked.
    #[track_caller]
    pub fn check(&self, vm: &mut Process) {
        self.wait_for_a_write();
        let written = self.disk_count();
        vm.console.send("check");
        let answer = vm.console.line();
        let writes: u64 = answer.rsplit(' ').next().unwrap().parse().unwrap();
        assert!(writes >= written, "another guest wrote the disk");
        let rival = stent_block::Image::open(self.path("disk.img"), &Default::default());
        assert!(rival.is_err(), "the disk is not locked");
    }

    /// Makes `ca.pem`, `cert.pem` and `key.pem` in a new directory, for these names.
    pub fn certify(&self, directory: &str, authority: &str, names: &str) -> Option<()> {
        let openssl = require_program("openssl", "openssl")?;
        let request = |arguments: String| {
            let common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
            let mut command = Command::new(&openssl);
            command.args(common.split(' ')).args(arguments.split(' '));
            output(command.current_dir(self.0.path()));
        };
        let (certificate, key) = (format!("{authority}.pem"), format!("{authority}.key"));
        if !self.path(&key).exists() {
            request(format!(
                "-subj /CN={authority} -keyout {key} -out {certificate}"
            ));
        }
        fs::create_dir(self.path(directory)).unwrap();
        fs::copy(self.path(&certificate), self.path(directory).join("ca.pem")).unwrap();
        request(format!(
            "-subj /CN=host -CA {certificate} -CAkey {key} -keyout {directory}/key.pem \
             -out {directory}/cert.pem -addext subjectAltName={names} \
             -addext basicConstraints=CA:FALSE"
        ));
        Some(())
    }
}

/// A run of stent, whose log a failed test shows.
pub struct Process {
    child: stent_testkit::Process,
    pub console: Console,
    log: NamedTempFile,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    #[track_caller]
    pub fn wait_to_say(&mut self, phrase: &str) {
        wait_until(|| self.child.has_ended() || self.log().contains(phrase));
        assert!(self.log().contains(phrase), "{}", self.log());
    }

    pub fn signal(&self, signal: Signal) {
        self.child.signal(signal);
    }

    pub fn wait_to_end(&mut self) -> Option<i32> {
        self.child.wait()
    }

    pub fn kill(&mut self) {
        self.child.kill();
    }

    /// Waits for the exit, and checks its status and that the log has each phrase.
    #[track_caller]
    pub fn expect(&mut self, status: i32, phrases: &[&str]) {
        assert_eq!(self.child.wait(), Some(status), "{}", self.log());
        assert_has(self.log(), phrases);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("process {} said:\n{}", self.child.id(), self.log());
        }
    }
}
