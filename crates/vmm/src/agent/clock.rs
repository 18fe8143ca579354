//! Setting the guest's time of day, when its own clocks can't have it right.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stent_sandbox::Role;

use super::{AgentChannel, RETRY};
use crate::{Error, ErrorKind};

/// For an agent that has yet to start, or whose guest is frozen.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(crate) struct ClockSetter {
    channel: AgentChannel,
    /// When the latest request that is still open came. While there is one, a thread works on it.
    wanted: Arc<Mutex<Option<Instant>>>,
}

impl ClockSetter {
    pub fn new(channel: AgentChannel) -> Self {
        Self {
            channel,
            wanted: Arc::default(),
        }
    }

    /// Returns at once.
    pub fn request(&self) {
        if self.wanted.lock().replace(Instant::now()).is_some() {
            return;
        }
        let this = self.clone();
        if let Err(error) = stent_sandbox::spawn("guest-clock", Role::Stream, move || this.work()) {
            *self.wanted.lock() = None;
            give_up(&Error::host("start a thread")(error));
        }
    }

    fn work(&self) {
        let mut pause = RETRY;
        loop {
            let request = *self.wanted.lock();
            let outcome = self.channel.agent().set_clock();
            let mut wanted = self.wanted.lock();
            let has_patience = wanted.is_some_and(|since| since.elapsed() < PATIENCE);
            match outcome {
                Err(error) if error.kind() == ErrorKind::Ended => return,
                // The guest may have stood still again, with that time on its way.
                _ if *wanted != request => {}
                Err(_) if has_patience => {
                    drop(wanted);
                    thread::sleep(pause);
                    pause = (2 * pause).min(10 * RETRY);
                }
                outcome => {
                    *wanted = None;
                    return outcome.unwrap_or_else(|error| give_up(&error));
                }
            }
        }
    }
}

fn give_up(error: &Error) {
    tracing::warn!("the guest's time of day may be wrong, and stent can't set it: {error}");
}
