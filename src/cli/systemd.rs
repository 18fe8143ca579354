//! Telling systemd how we are (sd_notify(3)). Without it, these do nothing.

use std::time::Duration;

use sd_notify::NotifyState;
use stent::Event;
use stent_host::text::printable;

/// For the disks to close after the power is cut.
const CLOSING: Duration = Duration::from_secs(30);

fn tell(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}; check NOTIFY_SOCKET");
    }
}

pub fn ready() {
    tell(&[NotifyState::Ready]);
}

/// Keeps systemd from giving up on a start that is still making progress.
pub fn still_starting(time: Duration) {
    let extension = format!("EXTEND_TIMEOUT_USEC={}", time.as_micros());
    tell(&[NotifyState::Custom(&extension)]);
}

/// Keeps systemd from killing us before the VM's own deadline.
pub fn stopping(timeout: Duration) {
    let microseconds = timeout.saturating_add(CLOSING).as_micros();
    let extension = format!("EXTEND_TIMEOUT_USEC={}", microseconds.min(i64::MAX as u128));
    tell(&[NotifyState::Stopping, NotifyState::Custom(&extension)]);
}

/// For `systemctl status`.
pub fn show(event: &Event) {
    let status = match event {
        Event::Paused(pause) => format!("Paused, as {pause}"),
        Event::Crashed(crash) => format!("The guest crashed with {crash}"),
        Event::Resumed | Event::Rebooted => "Running".into(),
        _ => return,
    };
    tell(&[NotifyState::Status(&printable(&status))]);
}
