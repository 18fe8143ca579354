//! Keeps VMs running, each in a `stent run` of its own, and starts again any that fails.
//!
//!     cargo run --example orchestrator -- DIR...
//!
//! A line such as `backup DIR /backups/monday` or `migrate DIR unix:/run/in.sock` on standard input
//! starts a job. `$STENT` names the command, if it is not on the `PATH`. It ends once its input has,
//! and every VM has ended on purpose.
//!
//! It may be killed at any time. The VMs and their jobs go on, and the next run finds them through
//! their directories. Under systemd, that needs `KillMode=process`.

use std::error::Error;
use std::fmt::Display;
use std::fs::{self, File};
use std::ops::ControlFlow;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use stent::control::api::{Backup, End, Job, Migrate, Reason, State};
use stent::control::{Client, ClientError};

/// All that the orchestrator remembers: this file says that it has seen the VM run. Remove it to have
/// a VM started that has ended on purpose.
const SEEN_RUNNING: &str = "orchestrated";
/// The wait before a restart doubles with each failure in a row.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);

fn main() -> Result<(), Box<dyn Error>> {
    let vms = env::args_os().skip(1).map(|it| Client::new(it.as_ref()));
    let vms = vms.collect::<Result<Vec<_>, _>>()?;
    if vms.is_empty() {
        return Err("usage: orchestrator DIR...".into());
    }
    thread::scope(|scope| {
        for vm in &vms {
            scope.spawn(move || keep_running(vm));
            // An earlier run of ours may have begun it, and not seen it end.
            scope.spawn(move || match vm.jobs() {
                Ok(jobs) => jobs.last().into_iter().for_each(|job| follow(vm, job)),
                Err(error) => say(vm, error),
            });
        }
        for line in io::stdin().lines().map_while(Result::ok) {
            match start_job(&vms, &line) {
                Ok((vm, job)) => _ = scope.spawn(move || follow(vm, &job)),
                Err(error) => eprintln!("{error}"),
            }
        }
    });
    Ok(())
}

/// Returns once the VM has ended on purpose.
fn keep_running(vm: &Client) {
    let mut wait = FIRST_WAIT;
    loop {
        let since = Instant::now();
        match next_end(vm) {
            // Starting a guest that may be running elsewhere would wreck its disks.
            Ok(end) if end.unsettled => return say(vm, "needs a person: its guest may have moved"),
            Ok(end) if is_failure(&end) => say(vm, format_args!("failed: {}", end.message)),
            Ok(end) => return say(vm, format_args!("ended: {}", end.message)),
            Err(error) => say(vm, format_args!("failed: {error}")),
        }
        if since.elapsed() > LONGEST_WAIT {
            wait = FIRST_WAIT;
        }
        thread::sleep(wait);
        wait = LONGEST_WAIT.min(2 * wait);
    }
}

fn is_failure(end: &End) -> bool {
    use Reason::{Crashed, Failed, Killed, Rebooted};
    matches!(end.reason, Crashed | Failed | Killed | Rebooted)
}

/// Picks the VM up, or starts it if it should run, and waits for it to end.
fn next_end(vm: &Client) -> Result<End, Box<dyn Error>> {
    let seen_running = vm.directory().join(SEEN_RUNNING);
    let (mut child, mut has_run) = (None, false);
    loop {
        match vm.status() {
            Ok(status) if status.state != State::Stopped => {
                fs::write(&seen_running, "")?;
                let is_ours = child.as_ref().map(Child::id) == Some(status.pid);
                let news = if is_ours { "started" } else { "picked up" };
                say(vm, format_args!("{news} as process {}", status.pid));
                has_run = true;
                // They end when the VM or its process does. A migration may leave another here.
                for event in vm.events().into_iter().flatten().flatten() {
                    if let Some(crash) = event.crash {
                        say(vm, format_args!("crashed with stop code {}", crash.code));
                    }
                }
            }
            Err(ClientError::NotRunning(_)) if child.is_none() => {
                let end = vm.last_status()?.and_then(|status| status.end);
                let is_final =
                    |end: &End| end.unsettled || seen_running.exists() && !is_failure(end);
                match end.filter(|end| has_run || is_final(end)) {
                    Some(end) => return Ok(end),
                    None => child = Some(launch(vm)?),
                }
            }
            // It is starting, ending or stuck. None of those is a reason to start another.
            _ => thread::sleep(POLL),
        }
        if let Some(process) = &mut child
            && let Some(exit) = process.try_wait()?
        {
            // A start that is refused leaves the record of the run before.
            if vm
                .last_status()?
                .is_none_or(|last| last.pid != process.id())
            {
                return Err(format!("`stent run` ended with {exit}; see its stent.log").into());
            }
            fs::write(&seen_running, "")?;
            (child, has_run) = (None, true);
        }
    }
}

/// The process shares no pipe and no Ctrl-C with this one, so that it outlives it.
fn launch(vm: &Client) -> io::Result<Child> {
    let log = vm.directory().join("stent.log");
    let log = File::options().append(true).create(true).open(log)?;
    let mut command = Command::new(env::var_os("STENT").unwrap_or("stent".into()));
    command.arg("run").arg(vm.directory()).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    command.stderr(log).spawn()
}

fn start_job<'a>(vms: &'a [Client], line: &str) -> Result<(&'a Client, Job), Box<dyn Error>> {
    let usage =
        "say `backup DIR BACKUP` or `migrate DIR ADDRESS`, with one of the VMs' directories";
    let [verb, directory, target] = Vec::from_iter(line.split_whitespace())[..] else {
        return Err(usage.into());
    };
    let vm = vms.iter().find(|vm| vm.directory() == directory);
    match (verb, vm) {
        ("backup", Some(vm)) => Ok((vm, vm.start_backup(&Backup::new(target))?)),
        ("migrate", Some(vm)) => Ok((vm, vm.start_migration(&Migrate::to(target))?)),
        _ => Err(usage.into()),
    }
}

fn follow(vm: &Client, job: &Job) {
    say(vm, format_args!("follows job {}", job.id));
    match vm.follow_job(&job.id, |_| ControlFlow::Continue(())) {
        Ok(job) => {
            let problem = job.problem.map(|it| format!(": {it}")).unwrap_or_default();
            say(vm, format_args!("job {}: {:?}{problem}", job.id, job.state));
        }
        Err(error) => say(vm, format_args!("lost sight of job {}: {error}", job.id)),
    }
}

fn say(vm: &Client, news: impl Display) {
    println!("{} {news}", vm.directory().display());
}
