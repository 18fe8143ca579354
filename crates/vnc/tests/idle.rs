//! Counts the server's threads and wake-ups, so it has a process to itself.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use stent_vnc::testing::{Picture, Program, Settings};
use stent_vnc::{Input, Options, Server};

/// Longer than any pause between looks at the screen.
const WATCH_TIME: Duration = Duration::from_secs(1);

struct NoInput;

impl Input for NoInput {
    fn key(&self, _: u16, _: bool) {}

    fn pointer(&self, _: u16, _: u16, _: u8, _: i8) {}
}

/// For each of the server's threads: its name, its state and how often it has run.
fn server_threads() -> Vec<Vec<String>> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
    let matters = |line: &&str| ["Name", "State", "ctxt"].iter().any(|it| line.contains(it));
    statuses
        .filter(|status| status.starts_with("Name:\tvnc"))
        .map(|status| status.lines().filter(matters).map(String::from).collect())
        .collect()
}

#[test]
fn nothing_runs_once_the_last_viewer_has_left() {
    let Some(program) = Program::build() else {
        return;
    };
    let options = Options {
        address: "localhost::0".parse().unwrap(),
        name: String::new(),
        tls: None,
        password_file: None,
    };
    let screen = Picture {
        width: 8,
        height: 8,
        pixels: vec![0; 64],
    };
    let mut server = Server::bind(&options).unwrap();
    server.start(Arc::new(screen), Arc::new(NoInput)).unwrap();
    let viewer = program.connect(server.address(), &Settings::default());
    assert_eq!(server_threads().len(), 2);
    drop(viewer.unwrap());

    let falls_silent = (0..120).any(|_| {
        let before = server_threads();
        thread::sleep(WATCH_TIME);
        before.len() == 1 && before[0][1].contains("sleeping") && before == server_threads()
    });
    assert!(falls_silent, "{:?}", server_threads());
}
