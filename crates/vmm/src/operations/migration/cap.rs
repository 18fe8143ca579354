//! A cap on what the source sends while its guest runs.

use std::thread;
use std::time::{Duration, Instant};

use super::watch::{TICK, Watch};
use crate::{Error, Size};

/// What is sent between two looks at the clock. The destination must never wait long for more.
pub(super) const BURST: usize = 64 << 10;
const LEAST: Size = Size::from_bytes(256 << 10);

pub(super) struct Cap {
    bytes_per_second: u64,
    due: Instant,
}

impl Cap {
    pub fn new(bandwidth: Size) -> Result<Self, Error> {
        match bandwidth >= LEAST {
            true => Ok(Self {
                bytes_per_second: bandwidth.bytes(),
                due: Instant::now(),
            }),
            false => Err(Error::config(format_args!(
                "a migration would never end at {bandwidth} a second; give a bandwidth of {LEAST} \
                 or more"
            ))),
        }
    }

    /// Waits until so many more bytes may go.
    pub fn spend(&mut self, bytes: usize, watch: &Watch) -> Result<(), Error> {
        // Sleeps last longer than they should, which a little credit makes up for.
        let earliest = Instant::now().checked_sub(TICK / 5).unwrap_or(self.due);
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        self.due = self.due.max(earliest) + cost;
        while let Some(left) = self.due.checked_duration_since(Instant::now()) {
            watch.check()?;
            thread::sleep(left.min(TICK));
        }
        Ok(())
    }
}
