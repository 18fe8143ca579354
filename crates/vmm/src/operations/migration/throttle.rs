//! Slowing a guest, by keeping its vCPUs out for a part of each short period.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::Error;
use crate::supervisor::Queue;

const PERIOD: Duration = Duration::from_millis(20);

/// Dropping it gives the guest its full speed.
pub(super) struct Throttle {
    speeds: Option<Sender<u32>>,
    thread: Option<JoinHandle<()>>,
}

impl Throttle {
    /// `speed` is a percentage.
    pub fn start(queue: Queue, mut speed: u32) -> Result<Self, Error> {
        let (speeds, changes) = mpsc::channel();
        let work = move || {
            loop {
                let running = PERIOD * speed / 100;
                match changes.recv_timeout(running) {
                    Ok(changed) => speed = changed,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                // The supervisor lets the vCPUs back in after each step.
                _ = queue.ask(move |instance| {
                    instance.machine.threads.leave();
                    thread::sleep(PERIOD - running);
                    Ok(())
                });
            }
        };
        let thread = thread::Builder::new().name("throttle".into()).spawn(work);
        Ok(Self {
            speeds: Some(speeds),
            thread: Some(thread.map_err(Error::host("start a thread"))?),
        })
    }

    pub fn set(&self, speed: u32) {
        self.speeds.iter().for_each(|speeds| _ = speeds.send(speed));
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        self.speeds = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}
