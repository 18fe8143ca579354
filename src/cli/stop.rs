//! `stent stop`.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use stent::Timeout;
use stent::control::api::{Code, Reason, Stop};
use stent::control::{Client, ClientError};

use crate::control::Target;
use crate::failure::{Failure, Status, bail};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// Shut a VM down, and wait until its files are free
///
/// It presses the power button every five seconds, and asks the guest's agent too. At the timeout
/// it cuts the power, and the exit status is then 1. Ctrl-C calls the cut off. Where no guest runs,
/// it ends a destination that waits for one.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// How long the guest has to shut down, such as 90s or 10min [default: its stop-timeout]
    #[arg(long, value_name = "TIME")]
    timeout: Option<Timeout>,
    /// Cut the power at once. What the guest has not written is lost
    #[arg(long)]
    force: bool,
    /// End only a destination that waits for a guest, and not a source in the same directory
    #[arg(long, conflicts_with_all = ["timeout", "force"])]
    incoming: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let client = arguments.target.client()?;
    if arguments.incoming {
        let message =
            "no destination waits for a guest there; start one with `stent run --incoming`";
        let stopped = stop_destination(&client)?.then_some(());
        return stopped.ok_or_else(|| Failure::new(Status::NotRunning, message));
    }
    if let Ok(Some(_)) = client.incoming()
        && let Err(ClientError::NotRunning(_) | ClientError::NoSocket(_)) = client.status()
    {
        match stop_destination(&client) {
            // Otherwise another host runs the guest, which is for the rest to explain.
            Ok(true) if matches!(client.status(), Err(ClientError::NotRunning(_))) => return Ok(()),
            // The guest has just arrived.
            Err(ClientError::Refused(problem)) if problem.error == Code::Busy => {}
            other => _ = other?,
        }
    }
    stop_guest(&client, &arguments)
}

fn stop_destination(client: &Client) -> Result<bool, ClientError> {
    let is_stopped = client.stop_incoming()?;
    if is_stopped {
        tracing::info!("the destination has ended, and the guest never ran there");
    }
    Ok(is_stopped)
}

fn stop_guest(client: &Client, arguments: &Arguments) -> Result<(), Failure> {
    let (mut timeout_seconds, force) = (0, arguments.force);
    let (waiting, done) = mpsc::channel();
    if !force {
        let status = client.status()?;
        let own = status.stop_timeout_seconds;
        timeout_seconds = arguments
            .timeout
            .map_or(own, |it| Duration::from(it).as_secs());
        tracing::info!("asking the guest to shut down, and waiting up to {timeout_seconds} s");
        thread::spawn(move || show_progress(&done, timeout_seconds));
    }
    let mut stop = Stop::default();
    (stop.timeout_seconds, stop.force) = (Some(timeout_seconds), force);
    let status = client.stop(stop);
    drop(waiting);
    match status?.end {
        Some(end) if end.reason == Reason::PowerCut && end.unsettled => {
            let message = "this copy's power was cut at once, as its migration was unsettled, but \
                the guest may be running at the destination; see whether it is, and stop it there";
            return Err(match force {
                true => Failure::new(Status::Unsettled, message),
                false => Failure::new(Status::Forced, message),
            });
        }
        Some(end) if end.reason == Reason::PowerCut && !force => {
            bail!(
                Forced,
                "the power was cut before the guest had shut down; if it needs more than \
                 {timeout_seconds} s, raise `--timeout`"
            );
        }
        Some(end) if end.reason == Reason::Migrated => {
            let message = "the guest migrated before it had shut down; stop it where it runs now";
            return Err(Failure::new(Status::Busy, message));
        }
        Some(end) => tracing::info!("{}", end.message),
        None => {}
    }
    Ok(())
}

fn show_progress(done: &Receiver<()>, timeout_seconds: u64) {
    let start = Instant::now();
    while done.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        match timeout_seconds.saturating_sub(start.elapsed().as_secs()) {
            0 => tracing::info!("waiting for the VM's disks to close"),
            left => tracing::info!("still waiting; the power will be cut in {left} s"),
        }
    }
}
