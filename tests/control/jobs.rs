//! Long work that outlives its client.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::ops::ControlFlow;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;

use serde_json::{Value, json};
use stent::control::Client;
use stent::control::api::{self, JobResult, JobState};
use stent::{Config, ErrorKind, JobKind, JobOutput, Migration, Vm};
use stent_testkit::{require_kvm, wait_until};

use crate::harness::{Process, Site, assert_has, json};
use crate::incoming::{address, await_guest};

/// Gives the job's id.
#[track_caller]
fn detach(site: &Site, verb: &str, arguments: &[&str]) -> String {
    let outcome = site.stent(verb, &[arguments, &["--detach"]].concat());
    let output = String::from_utf8(outcome.expect(0, &[]).output).unwrap();
    output.trim_end().into()
}

#[track_caller]
fn jobs(site: &Site, arguments: &[&str], status: i32) -> Value {
    let outcome = site.stent("jobs", &[arguments, &["--json"]].concat());
    outcome.expect(status, &[]).json()
}

/// A destination that never answers, so that a migration lasts for as long as a test needs.
fn silent_destination(site: &Site) -> UnixListener {
    UnixListener::bind(site.root.path().join("in.sock")).unwrap()
}

fn start_endless_job(site: &Site) -> String {
    detach(site, "migrate", &[&address(site), "--timeout", "3600"])
}

#[test]
fn each_kind_is_listed_with_its_outcome_however_it_was_begun() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    assert_eq!(jobs(&site, &[], 0), json!([]));
    site.stent("dump", &["core", "--detach"])
        .refused(6, &["not running"]);
    let mut vm = site.start(&[]);
    site.stent("jobs", &["--follow"]).refused(2, &["no job"]);

    let backup = detach(&site, "backup", &["b"]);
    let job = jobs(&site, &[&backup, "--follow"], 0);
    assert_eq!(job["result"]["consistency"], "crash");
    assert_eq!(job["target"], json!(site.root.path().join("b")));
    assert!(job["ended_at"].as_str() >= job["started_at"].as_str());
    assert!(site.root.path().join("b/backup.json").exists());

    let dumped = site.stent("dump", &["core", "--json"]).json();
    detach(&site, "dump", &["core"]);
    let refusal = site.stent("jobs", &["--follow"]);
    refusal.refused(2, &["name another file"]);
    let save = detach(&site, "save", &["s", "--keep-running"]);
    let client = Client::new(&site.directory).unwrap();
    let job = client.follow_job(&save, |_| ControlFlow::Continue(()));
    assert!(matches!(job.unwrap().result, Some(JobResult::Save(_))));

    let all = jobs(&site, &[], 0);
    let brief = |job: &Value| json!([job["kind"], job["state"]]);
    assert_eq!(
        Value::from_iter(all.as_array().unwrap().iter().map(brief)),
        json!([
            ["backup", "succeeded"],
            ["dump", "succeeded"],
            ["dump", "failed"],
            ["save", "succeeded"]
        ])
    );
    assert_eq!(all[1]["result"], dumped);
    assert_eq!(json(&site.curl(&format!("/v1/jobs/{save}"), &[]).1), all[3]);
    assert_has(site.stent("jobs", &[]).output, &[&backup, "failed"]);
    site.stent("jobs", &[&save, "--cancel"])
        .refused(2, &["already ended"]);
    for id in ["0123456789abcdef", "../status", "a b\r\n", ""] {
        site.stent("jobs", &[id])
            .refused(2, &["no job with that id"]);
    }
    for (path, status) in [("0", 404), ("0/follow", 404), ("0/cancel", 405), ("", 404)] {
        assert_eq!(site.curl(&format!("/v1/jobs/{path}"), &[]).0, status);
    }
    assert_eq!(
        site.curl("/v1/jobs/dump", &["-d", r#"{"path":"x"}"#]).0,
        422
    );
    vm.power_off();
    assert_eq!(jobs(&site, &[], 0), all);
}

#[test]
fn followers_come_and_go_and_any_client_cancels() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let (mut vm, _destination) = (site.start(&[]), silent_destination(&site));
    let id = start_endless_job(&site);
    site.stent("backup", &["b", "--detach"])
        .refused(5, &["a migration of this VM is under way"]);
    assert_eq!(site.status(0)["job"]["id"], id);

    let mut leaver = UnixStream::connect(site.file("control.sock")).unwrap();
    let head = "HTTP/1.1\r\nAccept: application/x-ndjson\r\n\r\n";
    write!(leaver, "GET /v1/jobs/{id}/follow {head}").unwrap();
    let mut lines = BufReader::new(leaver).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("\"progress\"")));
    drop(lines);
    let client = Client::new(&site.directory).unwrap();
    let job = client.follow_job(&id, |_| ControlFlow::Break(())).unwrap();
    assert_eq!((job.state, job.ended_at), (JobState::Running, None));
    assert_eq!(job.progress.unwrap().step, "connecting");

    let mut follow = site.command("jobs", &[&id, "--follow"]);
    let follow = follow.stdout(Stdio::null()).stderr(Stdio::null());
    let mut follower = Process(follow.spawn().unwrap());
    assert_eq!(jobs(&site, &["--cancel"], 0)["state"], "cancelled");
    assert_eq!(follower.wait(), Some(2));
    assert_eq!(site.status(0)["job"], Value::Null);

    // A client that waits for its own work hears of another's cancel.
    let mut migrate = site.command("migrate", &[&address(&site), "--timeout", "3600"]);
    let mut waiter = Process(migrate.stderr(Stdio::null()).spawn().unwrap());
    wait_until(|| client.jobs().unwrap().len() == 2);
    jobs(&site, &["--cancel"], 0);
    assert_eq!(waiter.wait(), Some(2));
    vm.power_off();
}

#[test]
fn a_job_that_ends_the_vm_is_known_afterwards_and_in_the_next_run() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let mut vm = site.start(&[]);
    let save = detach(&site, "save", &["s"]);
    assert_eq!(vm.process.wait(), Some(0));
    let saved = jobs(&site, &[&save, "--follow"], 0);
    assert_eq!(saved["result"]["memory_bytes"], 64 << 20);

    let mut run = site.command("run", &["--serial", "none"]);
    let mut resumed = Process(run.stderr(Stdio::null()).spawn().unwrap());
    site.wait_for_the_socket(&resumed);
    assert_eq!(jobs(&site, &[&save, "--follow"], 0), saved);

    let elsewhere = Site::new("");
    let _destination = await_guest(&elsewhere);
    let migration = detach(&site, "migrate", &[&address(&elsewhere)]);
    let moved = jobs(&site, &[&migration, "--follow"], 0);
    assert!(moved["result"]["rounds"].as_u64() >= Some(2), "{moved}");
    assert_eq!(resumed.wait(), Some(0));
    assert_eq!(jobs(&site, &[], 0), json!([saved, moved]));
}

#[test]
fn a_job_fails_with_its_vm_and_one_that_is_killed_is_unknown() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let (mut vm, _destination) = (site.start(&[]), silent_destination(&site));
    let id = start_endless_job(&site);
    vm.power_off();
    assert_eq!(jobs(&site, &[&id, "--follow"], 6)["state"], "failed");

    let mut vm = site.start(&[]);
    let id = start_endless_job(&site);
    wait_until(|| fs::read_to_string(site.file("last-run.json")).is_ok_and(|it| it.contains(&id)));
    vm.process.kill();
    assert_eq!(jobs(&site, &[&id, "--follow"], 6)["state"], "unknown");
    assert_eq!(site.status(6)["job"], Value::Null);
}

#[test]
fn an_embedded_vm_has_jobs_and_a_status_without_a_socket() {
    if !require_kvm() {
        return;
    }
    let site = Site::named("ehr1", "");
    let kernel = fs::File::open(site.file("guest.elf")).unwrap();
    let config = Config::load(&site.directory).unwrap().into_builder();
    let vm = Vm::start(config.kernel_file(kernel, "/given").build()).unwrap();
    let dump = vm.start_dump(site.root.path().join("core")).unwrap();
    assert!(matches!(dump.wait(), Ok(JobOutput::Dump(_))));
    assert_eq!(vm.job(dump.id()).unwrap().kind(), JobKind::Dump);

    let (socket, _silent) = UnixStream::pair().unwrap();
    let migration = vm.start_migration(Migration::over(socket)).unwrap();
    let refusal = vm.start_dump(site.root.path().join("other")).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Busy);
    let status = api::Status::of(&vm);
    assert_eq!((&*status.name, status.state), ("ehr1", api::State::Running));
    assert_eq!(status.settings["kernel"], "/given");
    assert_eq!(status.job.unwrap().id, migration.id());
    assert!(!site.file("control.sock").exists());

    drop(vm);
    assert!(migration.outcome().unwrap().is_err());
}
