//! The guest under QEMU, with no cap on bandwidth and no throttling.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use stent_guests::{Console, Qemu};

use crate::{Contestant, MEMORY, Process, wait_for};

const UNLIMITED: u64 = 1 << 40;

pub struct Peer {
    directory: PathBuf,
    limit_ms: u64,
    current: Instance,
    next: Option<Instance>,
}

struct Instance {
    process: Process,
    monitor: BufReader<UnixStream>,
}

impl Instance {
    fn start(directory: &Path, arguments: &[&str]) -> Self {
        let mut command = Command::new(Qemu::PROGRAM);
        Qemu::configure(&mut command, Path::new("guest.elf"), "")
            .args(["-m", MEMORY, "-qmp", "unix:qmp.sock,server=on,wait=off"])
            .args(arguments)
            .current_dir(directory);
        let socket = directory.join("qmp.sock");
        _ = fs::remove_file(&socket);
        let process = Process::spawn(&mut command, Stdio::inherit());
        let monitor = wait_for("QEMU's monitor", || UnixStream::connect(&socket).ok());
        let monitor = BufReader::new(monitor);
        let mut this = Self { process, monitor };
        this.execute("qmp_capabilities", json!({}));
        this
    }

    fn execute(&mut self, command: &str, arguments: Value) -> Value {
        let request = json!({ "execute": command, "arguments": arguments }).to_string();
        self.monitor
            .get_ref()
            .write_all(request.as_bytes())
            .unwrap();
        let answer = self.read_until(|it| it.get("return").or(it.get("error")).is_some());
        assert!(answer.get("error").is_none(), "{answer}");
        answer["return"].clone()
    }

    fn read_until(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let lines = (&mut self.monitor).lines().map(Result::unwrap);
        let mut messages = lines.map(|line| serde_json::from_str(&line).unwrap());
        messages.find(is_wanted).expect("QEMU answers")
    }
}

impl Peer {
    pub fn start(directory: &Path, limit_ms: u64) -> Self {
        Self {
            directory: directory.into(),
            limit_ms,
            current: Instance::start(directory, &[]),
            next: None,
        }
    }
}

impl Contestant for Peer {
    fn console(&mut self) -> &mut Console {
        &mut self.current.process.console
    }

    fn set_paused(&mut self, paused: bool) {
        let command = if paused { "stop" } else { "cont" };
        self.current.execute(command, json!({}));
    }

    fn prepare(&mut self) {
        let arguments = ["-incoming", "unix:qemu.sock"];
        self.next = Some(Instance::start(&self.directory, &arguments));
    }

    fn migrate(&mut self) -> f64 {
        let source = &mut self.current;
        let limits = json!({ "downtime-limit": self.limit_ms, "max-bandwidth": UNLIMITED });
        source.execute("migrate-set-parameters", limits);
        source.execute("migrate", json!({ "uri": "unix:qemu.sock" }));
        let mut next = self.next.take().unwrap();
        let outcome = wait_for("the end of QEMU's migration", || {
            let now = source.execute("query-migrate", json!({}));
            assert_ne!(now["status"], "failed", "{now}");
            (now["status"] == "completed").then_some(now)
        });
        next.read_until(|message| message["event"] == "RESUME");
        self.current = next;
        outcome["downtime"].as_f64().unwrap()
    }
}
