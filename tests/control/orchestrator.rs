//! The example that runs a process for each VM.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use stent::control::Client;
use stent_testkit::{require_kvm, skip, wait_until};

use crate::harness::{Process, STENT, Site};
use crate::incoming::{address, await_guest};

fn example() -> PathBuf {
    Path::new(STENT).with_file_name("examples/orchestrator")
}

struct Orchestrator {
    process: Process,
    log: PathBuf,
}

impl Orchestrator {
    fn start(sites: &[Site]) -> Self {
        let log = sites[0].root.path().join("orchestrator.log");
        let mut command = Command::new(example());
        command.args(sites.iter().map(|site| &site.directory));
        command.env("STENT", STENT).stdin(Stdio::piped());
        command.stdout(File::create(&log).unwrap());
        let process = Process(command.spawn().unwrap());
        Self { process, log }
    }

    /// What follows `news` on each of its lines about this VM.
    fn said(&self, site: &Site, news: &str) -> Vec<String> {
        let start = format!("{} {news}", site.directory.display());
        let log = fs::read_to_string(&self.log).unwrap();
        let whole = log
            .split_inclusive('\n')
            .flat_map(|it| it.strip_suffix('\n'));
        Vec::from_iter(whole.filter_map(|line| Some(line.strip_prefix(&start)?.into())))
    }

    /// Waits for so many such lines, and gives the last.
    #[track_caller]
    fn hear(&self, site: &Site, news: &str, count: usize) -> String {
        wait_until(|| self.said(site, news).len() >= count);
        self.said(site, news).swap_remove(count - 1)
    }
}

/// The VMs outlive the orchestrator, and must not outlive a test that fails.
struct Fleet([Site; 4]);

impl Drop for Fleet {
    fn drop(&mut self) {
        (self.0.iter()).for_each(|site| _ = site.stent("stop", &["--force"]));
    }
}

/// Returns once the VM's files are free.
fn kill_vm(site: &Site, pid: &str) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    let client = Client::new(&site.directory).unwrap();
    wait_until(|| !client.status().is_ok_and(|it| it.pid.to_string() == pid));
}

#[test]
fn it_restarts_what_fails_and_picks_up_its_vms_and_jobs_after_a_kill() {
    if !example().exists() {
        return skip("the example is not built; run `cargo test` without `--test`");
    } else if !require_kvm() {
        return;
    }
    let fleet = Fleet([(); 4].map(|()| Site::new("")));
    let [steady, moving, failing, stopped] = &fleet.0;
    let mut first = Orchestrator::start(&fleet.0);
    let pids = (fleet.0.each_ref()).map(|site| first.hear(site, "started as process ", 1));
    kill_vm(failing, &pids[2]);
    first.hear(failing, "failed: its process was killed", 1);
    let restarted = first.hear(failing, "started as process ", 2);

    // The job lasts for as long as its destination is suspended.
    let elsewhere = Site::new("");
    let destination = await_guest(&elsewhere);
    destination.signal(Signal::STOP);
    let (input, from) = (first.process.0.stdin.as_mut(), moving.directory.display());
    writeln!(input.unwrap(), "migrate {from} {}", address(&elsewhere)).unwrap();
    let job = first.hear(moving, "follows job ", 1);
    first.process.kill();

    kill_vm(failing, &restarted);
    stopped.stent("stop", &["--force"]).expect(0, &[]);
    let mut second = Orchestrator::start(&fleet.0);
    assert_eq!(second.hear(steady, "picked up as process ", 1), pids[0]);
    assert_eq!(second.hear(moving, "picked up as process ", 1), pids[1]);
    assert_eq!(second.hear(moving, "follows job ", 1), job);
    destination.signal(Signal::CONT);
    assert_eq!(second.hear(moving, &format!("job {job}: "), 1), "Succeeded");
    second.hear(moving, "ended: the guest moved", 1);
    assert_eq!(elsewhere.status(0)["pid"], destination.id());
    second.hear(failing, "started as process ", 1);
    second.hear(stopped, "ended: the power was cut", 1);

    let status = steady.status(0);
    assert_eq!(status["pid"].to_string(), pids[0]);
    assert_eq!(status["reboots"], 0);
    for site in [steady, failing] {
        site.stent("stop", &["--force"]).expect(0, &[]);
    }
    drop(second.process.0.stdin.take());
    assert_eq!(second.process.wait(), Some(0));
    for site in [steady, moving, stopped] {
        assert_eq!(second.said(site, "started"), [""; 0]);
    }
}
