//! `stent status`.

use serde_json::json;
use stent::Size;
use stent::control::ClientError;
use stent::control::api::{self, State};
use stent_host::text::printable;

use crate::control::Question;
use crate::failure::{Failure, Status};
use crate::output;

/// Show whether a VM is running, or how it last ended
///
/// The exit status is 0 if it is running or paused, and 6 if it is not.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    question: Question,
}

pub fn run(Arguments { question }: Arguments) -> Result<(), Failure> {
    let client = question.target.client()?;
    let (state, details) = match client.status() {
        Ok(status) => (status.state, Some(status)),
        Err(ClientError::NotRunning(_)) => {
            let last = client.last_status();
            let last = last.inspect_err(|error| tracing::warn!("{error}"));
            (State::Stopped, last.ok().flatten())
        }
        Err(error @ ClientError::NoSocket(_)) => {
            tracing::warn!("{error}");
            (State::Running, None)
        }
        Err(error) => return Err(error.into()),
    };
    let text = match (details, question.json) {
        (Some(status), true) => format!("{:#}\n", json!(status)),
        (None, true) => format!("{:#}\n", json!({ "state": state })),
        (Some(status), false) => describe(&status),
        (None, false) => row("State", name(state)),
    };
    output::print(text.as_bytes())?;
    match state {
        State::Stopped => Err(Failure::silent(Status::NotRunning)),
        _ => Ok(()),
    }
}

pub fn describe(status: &api::Status) -> String {
    let mut text = row("State", name(status.state));
    let mut add = |label, value: &str| text += &row(label, value);
    if let Some(pause) = &status.pause {
        add("Paused", &pause.message);
    }
    (status.stuck.iter()).for_each(|stuck| add("Stuck", &stuck.message));
    match &status.end {
        Some(end) => {
            let at = end.at.as_ref().map(|at| format!("{at}, "));
            add("Ended", &(at.unwrap_or_default() + &end.message));
        }
        None => add("Process", &status.pid.to_string()),
    }
    add("Started", &status.started_at);
    // A killed VM's record stops short.
    if status.end.as_ref().is_none_or(|end| end.at.is_some()) {
        add("Uptime", &duration(status.uptime_seconds));
        let api::Exits { port, mmio, .. } = status.exits;
        add("Exits", &format!("{port} for ports, {mmio} for memory"));
    }
    add("Reboots", &status.reboots.to_string());
    let crash = status.last_crash.as_ref().map(describe_crash);
    add("Last crash", &crash.unwrap_or_default());
    add("vCPUs", &status.vcpus.to_string());
    add("Memory", &Size::from_bytes(status.memory_bytes).to_string());
    add("Firmware", status.firmware.as_deref().unwrap_or_default());
    add("Enlightenments", &status.enlightenments.join(", "));
    if status.state != State::Stopped {
        add("VNC", status.vnc_address.as_deref().unwrap_or_default());
    }
    status.notes.iter().for_each(|note| add("Note", note));
    text
}

pub fn describe_crash(crash: &api::Crash) -> String {
    format!("stop code {} ({})", crash.code, crash.parameters.join(", "))
}

fn name(state: State) -> &'static str {
    match state {
        State::Stopped => "not running",
        State::Paused => "paused",
        _ => "running",
    }
}

pub fn row(label: &str, value: &str) -> String {
    let value = if value.is_empty() { "none" } else { value };
    format!("{:<15} {}\n", printable(label), printable(value))
}

fn duration(seconds: u64) -> String {
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    match (days, hours, minutes) {
        (_, _, 0) => format!("{seconds} s"),
        (_, 0, _) => format!("{minutes} min {} s", seconds % 60),
        (0, _, _) => format!("{hours} h {} min", minutes % 60),
        _ => format!("{days} d {} h", hours % 24),
    }
}
