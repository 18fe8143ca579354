//! Whether a thread that has run out of work looks again, or sleeps.
//!
//! Polling saves the guest a kick and the thread a wake-up, but only if the next work comes soon.
//! So each poll that finds nothing within the limit about doubles how many chances to poll are
//! let go, and each that finds work halves that. This also stops a thread from spinning on a CPU
//! that the guest, or the kernel's own I/O worker, is waiting for.

use std::time::{Duration, Instant};

/// A few times what it costs to kick a sleeping thread awake.
pub(crate) const DEFAULT_POLL_LIMIT: Duration = Duration::from_micros(50);
/// At worst, one wait in this many and one wastes a whole limit.
const MOST_SKIPS: u32 = 127;

pub(crate) struct Polling {
    limit: Duration,
    phase: Phase,
    /// For each thing awaited, as a quick guest may have a slow disk, or the reverse.
    habits: [PollHistory; 3],
}

/// What is likely to bring the next work.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    /// There is no I/O in flight.
    Guest,
    Disk,
    /// There is I/O in flight, and the guest has just had answers.
    Either,
}

#[derive(Clone, Copy)]
enum Phase {
    Working,
    Polling { until: Instant, habit: usize },
    Resting,
}

#[derive(Clone, Copy, Default)]
struct PollHistory {
    penalty: u32,
    skips: u32,
}

impl Polling {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            phase: Phase::Resting,
            habits: Default::default(),
        }
    }

    pub fn found_work(&mut self) {
        if let Phase::Polling { habit, .. } = self.phase {
            self.habits[habit].penalty /= 2;
        }
        self.phase = Phase::Working;
    }

    /// No work is urgent until some has been found. That says nothing of whether polling pays.
    pub fn rest(&mut self) {
        self.phase = Phase::Resting;
    }

    /// There is no work. Returns whether to look again.
    pub fn goes_on(&mut self, awaited: Awaited, now: Instant) -> bool {
        self.phase = match self.phase {
            Phase::Working => {
                let (until, habit) = (now + self.limit, awaited as usize);
                let skips = &mut self.habits[habit].skips;
                let polls = *skips == 0 && !self.limit.is_zero();
                *skips = skips.saturating_sub(1);
                match polls {
                    true => Phase::Polling { until, habit },
                    false => Phase::Resting,
                }
            }
            Phase::Polling { until, habit } if now >= until => {
                let habit = &mut self.habits[habit];
                habit.skips = habit.penalty;
                habit.penalty = (2 * habit.penalty + 1).min(MOST_SKIPS);
                Phase::Resting
            }
            phase => phase,
        };
        matches!(self.phase, Phase::Polling { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::Awaited::{Disk, Guest};
    use super::*;

    const LIMIT: u64 = 50;

    /// The microseconds of polling in 1,000 waits, when work comes after `gap` of them.
    fn polled(polling: &mut Polling, awaited: Awaited, gap: u64) -> u64 {
        let start = Instant::now();
        let wait = |_| {
            polling.found_work();
            let goes_on =
                |&time: &u64| polling.goes_on(awaited, start + Duration::from_micros(time));
            (0..gap).take_while(goes_on).count() as u64
        };
        (0..1000).map(wait).sum()
    }

    #[test]
    fn polling_follows_what_pays() {
        let polling = &mut Polling::new(Duration::from_micros(LIMIT));
        assert_eq!(polled(polling, Guest, 5), 5000);
        assert!(polled(polling, Disk, LIMIT + 1) <= 15 * LIMIT);
        assert_eq!(polled(polling, Guest, 5), 5000, "the disk's habit is apart");
        assert!(polled(polling, Guest, 1000) <= 15 * LIMIT);
        assert!(polled(polling, Guest, 5) >= 5 * (1000 - u64::from(MOST_SKIPS)));
        assert_eq!(polled(&mut Polling::new(Duration::ZERO), Guest, 5), 0);
    }
}
