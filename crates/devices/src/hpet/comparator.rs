//! One of the HPET's timers (sections 2.3.8 and 2.3.9).

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::{HERTZ, Write};

/// The I/O APIC inputs that a comparator can drive: 2, 8, and 16 to 23.
pub const ROUTES: u64 = 0x00FF_0104;

const CONFIG: u64 = 0;
const VALUE: u64 = 8;

const LEVEL: u64 = 1 << 1;
const INTERRUPT: u64 = 1 << 2;
const PERIODIC: u64 = 1 << 3;
const CAN_BE_PERIODIC: u64 = 1 << 4;
const HAS_64_BITS: u64 = 1 << 5;
/// The next write to a periodic comparator sets its value as well as its period.
const SET_VALUE: u64 = 1 << 6;
const USE_32_BITS: u64 = 1 << 8;
const ROUTE_SHIFT: u32 = 9;
const ROUTE: u64 = 0x1F << ROUTE_SHIFT;
const WRITABLE: u64 = LEVEL | INTERRUPT | PERIODIC | SET_VALUE | USE_32_BITS | ROUTE;

/// A vCPU can be preempted between reading the counter and arming a comparator. A value missed by
/// less than this matches at once, where hardware would wait for the counter to come round.
const GRACE: u64 = HERTZ;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Moment {
    /// The clock's ticks, which never stop or go back.
    pub time: u64,
    pub counter: u64,
    pub running: bool,
}

#[derive(Serialize, Deserialize, SmartDefault)]
pub struct Comparator {
    config: u64,
    #[default(u64::MAX)]
    value: u64,
    period: u64,
    /// The time of the next match.
    due: Option<u64>,
    /// A level-triggered match that the guest has not acknowledged.
    pub active: bool,
}

impl Comparator {
    fn has(&self, bit: u64) -> bool {
        self.config & bit != 0
    }

    fn width_mask(&self) -> u64 {
        u64::MAX >> if self.has(USE_32_BITS) { 32 } else { 0 }
    }

    pub fn route(&self) -> u8 {
        ((self.config & ROUTE) >> ROUTE_SHIFT) as u8
    }

    pub fn holds_line(&self) -> bool {
        self.active && self.has(INTERRUPT)
    }

    /// The time of the next match that would change an interrupt line.
    pub fn next_interrupt(&self) -> Option<u64> {
        self.due.filter(|_| self.has(INTERRUPT) && !self.active)
    }

    pub fn read(&self, offset: u64) -> u64 {
        match offset {
            CONFIG => ROUTES << 32 | HAS_64_BITS | CAN_BE_PERIODIC | self.config,
            VALUE => self.value,
            _ => 0,
        }
    }

    pub(super) fn write(&mut self, offset: u64, write: Write, now: Moment) {
        let old = self.config;
        match offset {
            CONFIG => {
                self.config = write.merge(old) & WRITABLE;
                if ROUTES >> self.route() & 1 == 0 {
                    self.config = self.config & !ROUTE | old & ROUTE;
                }
                self.active &= self.has(LEVEL);
            }
            VALUE => {
                if !self.has(PERIODIC) || self.has(SET_VALUE) {
                    self.value = write.merge(self.value);
                }
                self.period = write.merge(self.period);
                self.config &= !SET_VALUE;
            }
            _ => return,
        }
        self.value &= self.width_mask();
        self.period &= self.width_mask();
        if offset == VALUE || !old & self.config & INTERRUPT != 0 {
            self.arm(now);
        } else if (old ^ self.config) & (PERIODIC | USE_32_BITS) != 0 {
            self.due = self.next_match(now);
        }
    }

    /// Works out the next match after the guest has changed the value or the counter.
    pub fn arm(&mut self, now: Moment) {
        let missed_by = now.counter.wrapping_sub(self.value) & self.width_mask();
        self.due = if now.running && missed_by < GRACE && missed_by <= now.counter {
            Some(now.time.saturating_sub(missed_by))
        } else {
            self.next_match(now)
        };
    }

    fn next_match(&self, now: Moment) -> Option<u64> {
        let ticks_before = |value: u64| !now.counter.wrapping_sub(value) & self.width_mask();
        let mut wait = ticks_before(self.value);
        // A 32-bit one-shot timer also interrupts when the counter wraps.
        if self.has(USE_32_BITS) && !self.has(PERIODIC) {
            wait = wait.min(ticks_before(0));
        }
        // Half of the 64-bit range takes millennia.
        (now.running && wait < u64::MAX / 2).then(|| now.time + wait + 1)
    }

    /// Accounts for the matches up to `now`, and returns whether to send an edge for them.
    pub fn catch_up(&mut self, now: Moment) -> bool {
        let Some(late) = self.due.and_then(|due| now.time.checked_sub(due)) else {
            return false;
        };
        if self.has(PERIODIC) && self.period != 0 {
            let ahead = self.period - late % self.period;
            self.value = now.counter.wrapping_add(ahead) & self.width_mask();
        }
        self.due = self.next_match(now);
        self.active = self.has(LEVEL);
        self.has(INTERRUPT) && !self.has(LEVEL)
    }
}
