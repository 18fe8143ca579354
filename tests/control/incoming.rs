//! A migration's destination, before its guest has arrived.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::process::{Command, Stdio};
use std::thread;

use stent::control::Client;
use stent::{Config, ErrorKind, Incoming, MigrationAddress};
use stent_testkit::{Thread, require_kvm, wait_until};

use crate::harness::{Outcome, Process, Site, assert_has, json, names_in};

pub fn address(site: &Site) -> String {
    format!("unix:{}", site.root.path().join("in.sock").display())
}

/// Starts a destination at [`address`], and returns once it says that it waits.
pub fn await_guest(site: &Site) -> Process {
    let mut command = site.command("run", &["--incoming", &address(site)]);
    let log = File::create(site.root.path().join("destination.log")).unwrap();
    command.stdin(Stdio::null()).stdout(Stdio::null());
    let process = Process(command.stderr(log).spawn().unwrap());
    let client = Client::new(&site.directory).unwrap();
    wait_until(|| (client.incoming().unwrap()).is_some_and(|it| it.progress.is_some()));
    process
}

#[test]
fn it_says_that_it_waits_and_can_be_stopped() {
    let site = Site::new("");
    site.stent("stop", &["--incoming"])
        .refused(6, &["no destination waits"]);
    // The next one takes the socket that this leaves.
    await_guest(&site).kill();
    assert_eq!(site.status(6)["state"], "stopped");

    let mut destination = await_guest(&site);
    let status = site.status(6);
    assert_eq!(status["state"], "waiting");
    assert_eq!(status["incoming"]["address"], address(&site));
    assert_eq!(status["incoming"]["destination_pid"], destination.id());
    // Pacemaker's agent takes that for a guest that has arrived.
    assert!(!status.to_string().contains("\"pid\""));
    let text = site.stent("status", &[]).expect(6, &[]).output;
    assert_has(text, &["waiting for a guest", &address(&site)]);
    site.stent("pause", &[]).refused(6, &["not running"]);

    let curl = |path: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-q", "-sS", "--noproxy", "*", "--unix-socket"]);
        curl.arg("waiting.sock").current_dir(&site.directory);
        json(&Outcome::of(curl.arg(format!("http://localhost{path}")), b"").output)
    };
    assert_eq!(curl("/v1/incoming"), status["incoming"]);
    assert_eq!(curl("/v1/status")["error"], "not_found");

    // The main thread has yet to start swtpm and passt.
    let filters = |name: &str| {
        let mut threads = Thread::all(destination.id(), "").into_iter();
        let thread = threads.find(|it| it.name() == name).unwrap();
        thread.field("Seccomp_filters").parse::<u32>().unwrap()
    };
    assert!(filters("control") > filters("stent"));

    site.stent("stop", &[]).expect(0, &["never ran there"]);
    assert_eq!(names_in(&site.directory), ["guest.elf", "vm.toml"]);
    assert_eq!(destination.wait(), Some(3));
    let log = fs::read(site.root.path().join("destination.log")).unwrap();
    assert_has(log, &["The guest never ran here"]);
}

#[test]
fn a_source_in_the_same_directory_keeps_its_socket() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let mut source = site.start(&[]);
    let mut first = await_guest(&site);
    let status = site.status(0);
    assert_eq!(status["state"], "running");
    assert_eq!(status["pid"], source.process.id());
    assert_eq!(status["incoming"]["destination_pid"], first.id());
    assert_eq!(site.curl("/v1/incoming", &[]).0, 404);
    site.stent("stop", &["--incoming"]).expect(0, &[]);

    let mut second = await_guest(&site);
    assert_eq!(first.wait(), Some(3));
    source.tell("probe");
    site.stent("migrate", &[&address(&site)]).expect(0, &[]);
    assert_eq!(source.process.wait(), Some(0));
    site.wait_for_the_socket(&second);
    let status = site.status(0);
    assert_eq!(status["pid"], second.id());
    assert_eq!(status.get("incoming"), None);
    assert!(!site.file("waiting.sock").exists());
    // The destination has replaced the source's record.
    let job = &site.stent("jobs", &["--json"]).json()[0];
    assert_eq!(job["state"], "succeeded", "{job}");

    // A plain stop is for the guest.
    let mut third = await_guest(&site);
    site.stent("stop", &["--force"]).expect(0, &["power"]);
    assert_eq!(second.wait(), Some(1));
    assert!(!third.has_ended());
    assert_eq!(site.status(6)["state"], "waiting");
}

#[test]
fn an_embedded_destination_is_reached_the_same_way() {
    let site = Site::new("");
    let address: MigrationAddress = address(&site).parse().unwrap();
    let incoming = Incoming::listen(&address, None).unwrap();
    let config = Config::load(&site.directory).unwrap();
    let quietly = |_| ControlFlow::Continue(());
    let waiting = thread::spawn(move || stent::control::receive(incoming, config, quietly));
    let client = Client::new(&site.directory).unwrap();
    wait_until(|| client.incoming().unwrap().is_some());
    assert!(client.stop_incoming().unwrap());
    let error = waiting.join().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert!(!client.stop_incoming().unwrap());
}
