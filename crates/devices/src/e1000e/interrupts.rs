//! From causes to interrupts (section 7.4).
//!
//! A cause stays in `ICR` until the driver or `EIAC` clears it, and interrupts once while it is also
//! in `IMS`. With MSI-X, `IVAR` gives a vector to each queue and to all other causes together. `ITR`
//! or the vector's `EITR` keeps interrupts apart. The delays of `RDTR` and `TIDV` are not waited out.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::registers::*;
use crate::pci::Function;

const INTERVAL_UNIT_NANOS: u64 = 256;
const IVAR_VALID: u32 = 8;
const IVAR_VECTOR: u32 = 7;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Interrupts {
    /// The causes that have had their interrupt.
    signalled: u32,
    /// Those that have raised [`cause::OTHER`].
    summed_up: u32,
    /// Those whose vector is throttled. It fires even if a read for another vector has cleared them.
    #[serde(default)]
    owed: u32,
    /// When each vector last fired, if it is throttled. Only the first counts without MSI-X.
    fired: [Option<Duration>; VECTORS],
}

impl Registers {
    pub fn raise(&mut self, causes: u32) {
        self[ICR] |= causes & cause::ALL;
    }

    /// `ICR`, as `ICS` shows it without any effect.
    pub fn causes(&self) -> u32 {
        self[ICR] | if self[ICR] == 0 { 0 } else { cause::ASSERTED }
    }

    pub fn read_causes(&mut self, has_msix: bool) -> u32 {
        let causes = self.causes();
        // With MSI-X, the vector for other causes may have masked itself.
        let is_asserted = causes & (self[IMS] | cause::OTHER | cause::OTHERS) != 0;
        if is_asserted || !has_msix || self[IMS] == 0 {
            self.acknowledge(cause::ALL);
        }
        causes
    }

    pub fn acknowledge(&mut self, causes: u32) {
        if self.has(ICR, self[IMS]) && self.has(CTRL_EXT, ctrl_ext::MASK_ON_ACKNOWLEDGE) {
            self[IMS] &= !self[IAM];
        }
        // Windows' driver counts on the summary taking what it sums up with it.
        let others = cause::OTHERS * u32::from(causes & cause::OTHER != 0);
        self[ICR] &= !(causes | others);
    }
}

impl Interrupts {
    /// Sends what is due. Returns when to call again, if throttling has held anything back.
    pub fn deliver(
        &mut self,
        registers: &mut Registers,
        function: &Function,
        has_msix: bool,
        now: impl Fn() -> Duration,
    ) -> Option<Duration> {
        if has_msix && registers.has(ICR, cause::OTHERS & !self.summed_up) {
            registers.raise(cause::OTHER);
        }
        self.summed_up = registers[ICR] & if has_msix { cause::OTHERS } else { 0 };
        let was_raised = self.signalled != 0;
        self.signalled &= registers[ICR] & registers[IMS];
        let fresh = registers[ICR] & registers[IMS] & !self.signalled;
        if has_msix {
            let fresh = fresh | self.owed & registers[IMS];
            return self.deliver_vectors(registers, function, fresh, now);
        }
        let mut due = None;
        if fresh != 0 {
            due = self.throttle(0, registers[ITR], &now);
            if due.is_none() {
                self.signalled |= fresh;
                if function.sends_messages() {
                    function.send_message(0);
                }
            }
        }
        if was_raised != (self.signalled != 0) {
            function.set_intx(!was_raised && !function.sends_messages());
        }
        due
    }

    /// The guest has changed the kind of interrupt, so what is pending must be signalled again.
    pub fn rewire(&mut self, function: &Function) {
        (self.signalled, self.owed) = (0, 0);
        function.set_intx(false);
    }

    fn deliver_vectors(
        &mut self,
        registers: &mut Registers,
        function: &Function,
        fresh: u32,
        now: impl Fn() -> Duration,
    ) -> Option<Duration> {
        let mut by_vector = [0; VECTORS];
        for source in 0..VECTORS {
            let entry = registers[IVAR] >> (4 * source);
            let causes = by_vector.get_mut((entry & IVAR_VECTOR) as usize);
            if let Some(causes) = causes.filter(|_| entry & IVAR_VALID != 0) {
                *causes |= fresh & cause::RX_QUEUE << source;
            }
        }
        let send = |(vector, causes): (usize, u32)| {
            let due = self.throttle(vector, registers[EITR + 4 * vector as u32], &now);
            self.owed |= causes;
            if due.is_none() {
                self.owed &= !causes;
                function.send_message(vector as u16);
                let cleared = causes & registers[EIAC];
                if registers.has(CTRL_EXT, ctrl_ext::MASK_ON_MESSAGE) {
                    registers[IMS] &= !(causes & registers[IAM]);
                }
                if !registers.has(CTRL_EXT, ctrl_ext::MASK_ON_ACKNOWLEDGE) {
                    registers[IMS] &= !cleared;
                }
                registers[ICR] &= !cleared;
                self.signalled |= causes & registers[ICR] & registers[IMS];
            }
            due
        };
        let vectors = by_vector.into_iter().enumerate();
        (vectors.filter(|&(_, causes)| causes != 0))
            .filter_map(send)
            .min()
    }

    /// Notes that the vector fires, or else gives the time at which it may.
    fn throttle(
        &mut self,
        vector: usize,
        interval: u32,
        now: impl Fn() -> Duration,
    ) -> Option<Duration> {
        let interval = Duration::from_nanos(u64::from(interval as u16) * INTERVAL_UNIT_NANOS);
        if interval.is_zero() {
            return None;
        }
        let (now, fired) = (now(), &mut self.fired[vector]);
        let last = fired.filter(|&last| last <= now);
        let due = last.map(|last| last + interval).filter(|&due| now < due);
        if due.is_none() {
            *fired = Some(now);
        }
        due
    }
}
