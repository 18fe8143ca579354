//! When to stop copying rounds, and how far to slow a guest that outruns them.

use std::time::Duration;

/// So few pages cost about as much as the devices' state, whatever the limit.
const NEGLIGIBLE: u64 = 256 << 10;
/// A smaller round mostly measures the link's latency.
const MEANINGFUL: u64 = 1 << 20;
const FULL_SPEED: u32 = 100;
const SLOWEST: u32 = 1;
/// One round that does not shrink may be a burst.
const STALLS_TOLERATED: u32 = 1;

/// Its sizes are in bytes.
pub(super) struct Round {
    /// What there was to send at its start.
    pub waiting: u64,
    /// That, and what the guest wrote to its disks meanwhile.
    pub sent: u64,
    pub took: Duration,
    /// What there is to send now.
    pub dirtied: u64,
}

pub(super) struct Pace {
    limit: Duration,
    pub may_throttle: bool,
    seconds_per_byte: f64,
    stalls: u32,
    /// The percentage of the time for which the vCPUs run.
    pub speed: u32,
}

impl Pace {
    pub fn new(limit: Duration, may_throttle: bool) -> Self {
        Self {
            limit,
            may_throttle,
            seconds_per_byte: 0.0,
            stalls: 0,
            speed: FULL_SPEED,
        }
    }

    pub fn is_throttling(&self) -> bool {
        self.speed < FULL_SPEED
    }

    /// How many bytes can be sent within the limit, once a round has shown that.
    pub fn budget(&self) -> u64 {
        #[expect(clippy::cast_sign_loss, reason = "times are positive")]
        let bytes = (self.limit.as_secs_f64() / self.seconds_per_byte) as u64;
        bytes.max(NEGLIGIBLE)
    }

    /// Takes in a round, and says whether to pause now. Within the limit, rounds still go on for as
    /// long as they shorten the pause.
    pub fn is_done_after(&mut self, round: &Round) -> bool {
        let &Round {
            waiting,
            sent,
            took,
            dirtied,
        } = round;
        if sent >= MEANINGFUL || self.seconds_per_byte == 0.0 || took > self.limit {
            self.seconds_per_byte = took.as_secs_f64() / sent.max(1) as f64;
        }
        let shrinks = dirtied < waiting - waiting / 4;
        let fits = dirtied as f64 * self.seconds_per_byte <= self.limit.as_secs_f64();
        if dirtied <= NEGLIGIBLE || fits && !shrinks {
            return true;
        }
        self.stalls = if shrinks { 0 } else { self.stalls + 1 };
        if self.may_throttle && self.stalls > STALLS_TOLERATED {
            self.speed = (self.speed / 2).max(SLOWEST);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MIB: f64 = (1 << 20) as f64;
    const LIMIT: Duration = Duration::from_millis(100);

    /// The pause that a guest gets, with rates in MiB/s, and its speed by then.
    fn simulate(link: f64, dirtying: f64, may_throttle: bool) -> Option<(f64, u32)> {
        const WORKING_SET: f64 = 1024.0;
        let (mut pace, mut left) = (Pace::new(LIMIT, may_throttle), 4096.0);
        (0..100).find_map(|_| {
            let (sent, took) = (left, left / link);
            left = (took * dirtying * f64::from(pace.speed) / 100.0).min(WORKING_SET);
            #[expect(clippy::cast_sign_loss, reason = "sizes are positive")]
            let [sent, dirtied] = [sent, left].map(|size| (size * MIB) as u64);
            let done = pace.is_done_after(&Round {
                waiting: sent,
                sent,
                took: Duration::from_secs_f64(took),
                dirtied,
            });
            done.then_some((left / link, pace.speed))
        })
    }

    proptest! {
        #![proptest_config(stent_testkit::seeded(256))]

        #[test]
        fn throttling_meets_the_limit_and_spares_a_guest_that_the_link_outruns(
            link in 50.0..5000.0,
            ratio in 0.0..50.0f64,
        ) {
            let (pause, speed) = simulate(link, link * ratio, true).unwrap();
            prop_assert!(pause <= LIMIT.as_secs_f64() * 1.001);
            prop_assert!(speed < FULL_SPEED || ratio < 1.0);
            prop_assert_eq!(simulate(link, link * ratio / 100.0, true).unwrap().1, FULL_SPEED);
            prop_assert_eq!(simulate(link, link * (1.0 + ratio), false), None);
        }
    }
}
