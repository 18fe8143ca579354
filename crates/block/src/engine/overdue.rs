//! Noticing requests that the host does not answer, without a time for each or a thread.

use std::time::{Duration, Instant};

/// Work that has not moved for this long counts as stuck.
pub const OVERDUE: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);

/// Counts the requests in flight by whether they began in this period or in an earlier one.
pub(super) struct Watchdog {
    pub alarm: Box<dyn FnMut() + Send>,
    period: u64,
    ends: Instant,
    young: usize,
    old: usize,
}

impl Watchdog {
    pub fn new() -> Self {
        Self {
            alarm: Box::new(|| ()),
            period: 0,
            ends: Instant::now(),
            young: 0,
            old: 0,
        }
    }

    /// Gives the request's period.
    pub fn begin(&mut self) -> u64 {
        self.young += 1;
        self.period
    }

    pub fn end(&mut self, period: u64) {
        match period == self.period {
            true => self.young -= 1,
            false => self.old -= 1,
        }
    }

    /// Gives the time until it must look again.
    pub fn look(&mut self) -> Duration {
        let now = Instant::now();
        if now >= self.ends {
            if self.old > 0 {
                (self.alarm)();
            }
            self.old += std::mem::take(&mut self.young);
            (self.period, self.ends) = (self.period + 1, now + PERIOD);
        }
        self.ends - now
    }
}
