//! Time that passes only when a test says so.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use crate::time::{Clock, Timer};

/// 2024-02-28 23:59:30 UTC, a Wednesday.
const START: Duration = Duration::from_secs(1_709_164_770);

type Deadline = Arc<Mutex<Option<Duration>>>;
type Expired = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
pub struct ManualClock {
    now: Mutex<Duration>,
    timers: Mutex<Vec<(Deadline, Expired)>>,
}

impl ManualClock {
    /// Moves on, running each timer at its deadline.
    pub fn advance(&self, time: Duration) {
        let end = self.now() + time;
        while let Some((due, deadline, expired)) = self.next().filter(|(due, ..)| *due <= end) {
            *deadline.lock() = None;
            *self.now.lock() = self.now().max(due);
            expired();
        }
        *self.now.lock() = end;
    }

    /// Moves on as after a stall of the host: every timer that fell due meanwhile runs late.
    pub fn jump(&self, time: Duration) {
        *self.now.lock() += time;
        self.advance(Duration::ZERO);
    }

    /// Whether a real clock's thread would sleep for ever.
    pub fn is_idle(&self) -> bool {
        self.next().is_none()
    }

    fn next(&self) -> Option<(Duration, Deadline, Expired)> {
        let timers = self.timers.lock().clone();
        timers
            .into_iter()
            .filter_map(|(deadline, expired)| {
                let due = (*deadline.lock())?;
                Some((due, deadline, expired))
            })
            .min_by_key(|(due, ..)| *due)
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Duration {
        *self.now.lock()
    }

    fn time_of_day(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + START + self.now()
    }

    fn timer(&self, expired: Box<dyn Fn() + Send + Sync>) -> Box<dyn Timer> {
        let deadline = Deadline::default();
        self.timers.lock().push((deadline.clone(), expired.into()));
        Box::new(deadline)
    }
}

impl Timer for Deadline {
    fn set(&self, deadline: Option<Duration>) {
        *self.lock() = deadline;
    }
}
