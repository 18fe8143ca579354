//! The high precision event timer (IA-PC HPET specification 1.0a).
//!
//! One counter runs at 100 MHz, and each of three comparators interrupts when the counter reaches
//! it. In legacy replacement mode the first two take the interrupts of the PIT and the RTC.
//!
//! Nothing ticks here: the counter is the host's clock plus an offset, and each comparator knows
//! when it is next due.

mod comparator;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::bus::{Access, BusDevice};
use crate::irq::{GSI_COUNT, IrqLine};
use crate::registers::{answer, value_of};
use crate::state::{Outline, Saved, StateError, require};
use crate::time::{Clock, Timer, time_of_tick};
use crate::{Device, Platform};
use comparator::{Comparator, Moment, ROUTES};

const BASE: u64 = 0xFED0_0000;
const SIZE: u64 = 0x400;
const HERTZ: u64 = 100_000_000;
const NANOS_PER_TICK: u32 = 10;
const FEMTOS_PER_TICK: u64 = 10_000_000;
/// Intel's vendor id, legacy replacement, a 64-bit counter, three comparators and revision 1.
const BLOCK_ID: u64 = 0x8086_A201;
const COMPARATORS: usize = 3;
/// The host's timer expires at most once in this many ticks, 100 µs. Matches in between merge.
const SHORTEST_SLEEP: u64 = 10_000;

mod register {
    pub const CAPABILITIES: u64 = 0x00;
    pub const CONFIG: u64 = 0x10;
    pub const STATUS: u64 = 0x20;
    pub const COUNTER: u64 = 0xF0;
    pub const COMPARATORS: u64 = 0x100;
    pub const COMPARATOR_STRIDE: u64 = 0x20;
}

const ENABLE: u64 = 1 << 0;
const LEGACY: u64 = 1 << 1;

/// The PIT's ISA interrupt, 0, is this input of the I/O APIC.
const PIT_INPUT: u8 = 2;
const RTC_INPUT: u8 = 8;
const LEGACY_INPUTS: [u8; 2] = [PIT_INPUT, RTC_INPUT];

/// A write to all or part of a 64-bit register.
#[derive(Clone, Copy)]
struct Write {
    value: u64,
    mask: u64,
}

impl Write {
    fn merge(self, old: u64) -> u64 {
        old & !self.mask | self.value
    }
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    config: u64,
    /// The counter when it last started or stopped, or was written.
    counter: u64,
    /// The clock's ticks at that time.
    counter_time: u64,
    comparators: [Comparator; COMPARATORS],
    last_expiry: Option<u64>,
}

impl State {
    fn moment(&self, time: u64) -> Moment {
        let running = self.config & ENABLE != 0;
        let elapsed = if running { time - self.counter_time } else { 0 };
        Moment {
            time,
            counter: self.counter.wrapping_add(elapsed),
            running,
        }
    }

    /// The I/O APIC input that a comparator drives.
    fn input(&self, index: usize) -> u8 {
        match LEGACY_INPUTS.get(index) {
            Some(&input) if self.config & LEGACY != 0 => input,
            _ => self.comparators[index].route(),
        }
    }
}

/// A copy of the counter's state that any number of vCPUs read without a lock. Each value is
/// stored before the flag that selects it.
#[derive(Default)]
struct SharedCounter {
    running: AtomicBool,
    offset: AtomicU64,
    stopped_at: AtomicU64,
}

pub struct Hpet {
    state: Mutex<State>,
    counter: SharedCounter,
    clock: Arc<dyn Clock>,
    timer: Box<dyn Timer>,
    /// A match then waits, as its edge could fall between the saving of one part and the next.
    is_quiesced: AtomicBool,
    /// For each comparator, a line to each input that it can drive.
    lines: [Vec<(u8, IrqLine)>; COMPARATORS],
    legacy_route: Box<dyn Fn(bool) + Send + Sync>,
}

impl Hpet {
    /// `legacy_route` hears when the HPET takes over the interrupts of the PIT and the RTC, and
    /// when it gives them back. It runs under the HPET's lock.
    pub fn new(
        platform: &Platform,
        legacy_route: impl Fn(bool) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let line = |input| {
            (
                input,
                platform.irq(if input == PIT_INPUT { 0 } else { input }),
            )
        };
        let inputs = || (0..GSI_COUNT).filter(|input| ROUTES >> input & 1 != 0);
        let this = Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            Self {
                state: Mutex::default(),
                counter: SharedCounter::default(),
                clock: platform.clock.clone(),
                timer: platform.clock.timer(Box::new(move || {
                    if let Some(this) = this.upgrade() {
                        this.expire();
                    }
                })),
                is_quiesced: AtomicBool::new(false),
                lines: std::array::from_fn(|_| inputs().map(line).collect()),
                legacy_route: Box::new(legacy_route),
            }
        });
        platform.mmio.map(BASE, SIZE, this.clone());
        this
    }

    /// As `ticks_in`, without its 128-bit division.
    fn time(&self) -> u64 {
        let now = self.clock.now();
        now.as_secs() * HERTZ + u64::from(now.subsec_nanos() / NANOS_PER_TICK)
    }

    fn read_counter(&self) -> u64 {
        if self.counter.running.load(Ordering::Acquire) {
            let offset = self.counter.offset.load(Ordering::Relaxed);
            offset.wrapping_add(self.time())
        } else {
            self.counter.stopped_at.load(Ordering::Relaxed)
        }
    }

    fn expire(&self) {
        let state = &mut *self.state.lock();
        if !self.is_quiesced.load(Ordering::Relaxed) {
            self.update(state, |state, now| state.last_expiry = Some(now.time));
        }
    }

    fn access<T>(&self, action: impl FnOnce(&mut State, Moment) -> T) -> T {
        self.update(&mut self.state.lock(), action)
    }

    /// Brings the comparators up to date for `action`, and then the world up to date with it.
    fn update<T>(&self, state: &mut State, action: impl FnOnce(&mut State, Moment) -> T) -> T {
        let now = state.moment(self.time());
        for index in 0..COMPARATORS {
            if state.comparators[index].catch_up(now) {
                let input = state.input(index);
                let lines = self.lines[index].iter().filter(|(to, _)| *to == input);
                lines.for_each(|(_, line)| line.pulse());
            }
        }
        let old_config = state.config;
        let result = action(state, now);
        if (old_config ^ state.config) & LEGACY != 0 {
            (self.legacy_route)(state.config & LEGACY != 0);
        }
        self.publish(state);
        result
    }

    fn publish(&self, state: &State) {
        let (shared, running) = (&self.counter, state.config & ENABLE != 0);
        if running {
            let offset = state.counter.wrapping_sub(state.counter_time);
            shared.offset.store(offset, Ordering::Relaxed);
        } else {
            shared.stopped_at.store(state.counter, Ordering::Relaxed);
        }
        shared.running.store(running, Ordering::Release);

        for (index, comparator) in state.comparators.iter().enumerate() {
            let high = (running && comparator.holds_line()).then(|| state.input(index));
            for (input, line) in &self.lines[index] {
                line.set(high == Some(*input));
            }
        }
        let earliest = state.last_expiry.map_or(0, |time| time + SHORTEST_SLEEP);
        let interrupts = state
            .comparators
            .iter()
            .filter_map(Comparator::next_interrupt);
        let deadline = interrupts.min().map(|time| time.max(earliest));
        self.timer
            .set(deadline.map(|time| time_of_tick(time, HERTZ)));
    }
}

/// The comparator that a register belongs to, and the register's offset in it.
fn comparator_at(state: &mut State, register: u64) -> Option<(&mut Comparator, u64)> {
    let offset = register.checked_sub(register::COMPARATORS)?;
    let index = (offset / register::COMPARATOR_STRIDE) as usize;
    let comparator = state.comparators.get_mut(index)?;
    Some((comparator, offset % register::COMPARATOR_STRIDE))
}

fn read_register(state: &mut State, register: u64) -> u64 {
    match register {
        register::CAPABILITIES => FEMTOS_PER_TICK << 32 | BLOCK_ID,
        register::CONFIG => state.config,
        register::STATUS => (state.comparators.iter().rev()).fold(0, |bits, comparator| {
            bits << 1 | u64::from(comparator.active)
        }),
        _ => {
            comparator_at(state, register).map_or(0, |(comparator, offset)| comparator.read(offset))
        }
    }
}

fn write_register(state: &mut State, now: Moment, register: u64, write: Write) {
    match register {
        register::CONFIG => {
            (state.counter, state.counter_time) = (now.counter, now.time);
            state.config = write.merge(state.config) & (ENABLE | LEGACY);
        }
        register::COUNTER => {
            (state.counter, state.counter_time) = (write.merge(now.counter), now.time);
        }
        register::STATUS => {
            for (index, comparator) in state.comparators.iter_mut().enumerate() {
                comparator.active &= write.value >> index & 1 == 0;
            }
        }
        _ => {
            if let Some((comparator, offset)) = comparator_at(state, register) {
                comparator.write(offset, write, now);
            }
        }
    }
    let after = state.moment(now.time);
    if after != now {
        for comparator in &mut state.comparators {
            comparator.arm(after);
        }
    }
}

/// An access that runs past the end of its register is cut short there.
impl BusDevice for Hpet {
    fn read(&self, Access { offset, .. }: Access, data: &mut [u8]) {
        let value = match offset & !7 {
            register::COUNTER => self.read_counter(),
            register => self.access(|state, _| read_register(state, register)),
        };
        answer(data, value >> (8 * (offset & 7)));
    }

    fn write(&self, Access { offset, .. }: Access, data: &[u8]) {
        let shift = 8 * (offset & 7);
        let write = Write {
            value: value_of(data) << shift,
            mask: u64::MAX >> (64 - 8 * data.len()) << shift,
        };
        self.access(|state, now| write_register(state, now, offset & !7, write));
    }
}

impl Device for Hpet {
    fn quiesce(&self) {
        self.access(|_, _| self.is_quiesced.store(true, Ordering::Relaxed));
    }

    fn resume(&self) {
        self.access(|_, _| self.is_quiesced.store(false, Ordering::Relaxed));
    }

    fn reset(&self) {
        self.access(|state, _| *state = State::default());
    }

    fn outline(&self) -> Option<Outline> {
        Some(Outline::new("HPET"))
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&*self.state.lock())
    }

    fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let new: State = saved.read()?;
        let latest = new.counter_time.max(new.last_expiry.unwrap_or(0));
        require(latest <= self.time(), "time")?;
        self.access(|state, _| *state = new);
        Ok(())
    }
}
