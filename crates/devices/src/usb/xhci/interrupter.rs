//! An interrupter and its event ring (sections 4.9.4, 4.17 and 5.5.2).
//!
//! The moderation interval is only remembered. The busy flag already merges bursts, without a timer.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::ring::{Dma, Fault};
use super::trb::{self, Code, Trb, kind};
use crate::registers::{DwordWrite, half_of};

const MANAGEMENT: u64 = 0x00;
const MODERATION: u64 = 0x04;
const TABLE_SIZE: u64 = 0x08;
const TABLE: u64 = 0x10;
const TABLE_HIGH: u64 = 0x14;
const DEQUEUE: u64 = 0x18;
const DEQUEUE_HIGH: u64 = 0x1C;

const PENDING: u32 = 1 << 0;
const ENABLED: u32 = 1 << 1;
const HANDLER_BUSY: u32 = 1 << 3;
const SEGMENT_SIZES: RangeInclusive<u64> = 16..=4096;

/// The capabilities allow one segment.
#[derive(Serialize, Deserialize)]
struct EventRing {
    base: u64,
    size: u64,
    enqueue: u64,
    dequeue: u64,
    cycle: bool,
    /// The driver has been told that the ring is full.
    full: bool,
}

impl EventRing {
    fn load(dma: &Dma, table: u64, segments: u32) -> Result<Self, Fault> {
        let [base, size]: [u64; 2] = dma.read(table)?;
        let size = size & 0xFFFF;
        if segments != 1 || !SEGMENT_SIZES.contains(&size) {
            return Err(Fault::BadEventRing);
        }
        Ok(Self {
            base: base & !(trb::SIZE - 1),
            size,
            enqueue: 0,
            dequeue: 0,
            cycle: true,
            full: false,
        })
    }

    fn unread(&self) -> u64 {
        (self.enqueue + self.size - self.dequeue) % self.size
    }

    /// One entry always stays empty, and one is kept for saying that the ring is full.
    fn has_room(&self) -> bool {
        self.unread() + 2 < self.size
    }

    fn write(&mut self, dma: &Dma, mut event: Trb) -> Result<(), Fault> {
        event.control |= u32::from(self.cycle);
        dma.write_trb(self.base.wrapping_add(self.enqueue * trb::SIZE), event)?;
        self.enqueue = (self.enqueue + 1) % self.size;
        self.cycle ^= self.enqueue == 0;
        Ok(())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Interrupter {
    pending: bool,
    enabled: bool,
    handler_busy: bool,
    moderation: u32,
    table_size: u32,
    table: u64,
    dequeue: u64,
    /// Read from the table at the first event, as drivers write its address in either order.
    ring: Option<EventRing>,
    /// Events that found the ring full. No new work starts until they have gone.
    backlog: VecDeque<Trb>,
}

impl Interrupter {
    pub fn read(&self, offset: u64) -> u32 {
        match offset {
            MANAGEMENT => u32::from(self.pending) * PENDING + u32::from(self.enabled) * ENABLED,
            MODERATION => self.moderation,
            TABLE_SIZE => self.table_size,
            TABLE | TABLE_HIGH => half_of(self.table, offset),
            DEQUEUE => self.dequeue as u32 + u32::from(self.handler_busy) * HANDLER_BUSY,
            DEQUEUE_HIGH => half_of(self.dequeue, offset),
            _ => 0,
        }
    }

    pub fn write(&mut self, offset: u64, write: DwordWrite) {
        match offset {
            MANAGEMENT => {
                self.enabled = write.merge(self.read(offset)) & ENABLED != 0;
                self.pending &= write.value & PENDING == 0;
            }
            MODERATION => write.apply(&mut self.moderation, u32::MAX),
            TABLE_SIZE => write.apply(&mut self.table_size, 0xFFFF),
            TABLE | TABLE_HIGH => {
                write.apply_to_half(&mut self.table, offset);
                self.table &= !(trb::SIZE - 1);
                self.ring = None;
                self.backlog.clear();
            }
            DEQUEUE | DEQUEUE_HIGH => {
                write.apply_to_half(&mut self.dequeue, offset);
                self.dequeue &= !u64::from(HANDLER_BUSY);
                self.handler_busy &= offset != DEQUEUE || write.value & HANDLER_BUSY == 0;
                if let Some(ring) = &mut self.ring {
                    // A half-written pointer may lie outside the ring.
                    let index = self.dequeue.wrapping_sub(ring.base) / trb::SIZE;
                    if index < ring.size {
                        ring.dequeue = index;
                    }
                }
            }
            _ => {}
        }
    }

    pub fn is_possible(&self) -> bool {
        self.ring.as_ref().is_none_or(|ring| {
            SEGMENT_SIZES.contains(&ring.size) && ring.enqueue.max(ring.dequeue) < ring.size
        })
    }

    pub fn has_ring(&self) -> bool {
        self.table_size != 0
    }

    pub fn is_full(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn queue(&mut self, event: Trb) {
        if self.has_ring() {
            self.backlog.push_back(event);
        }
    }

    /// Writes the queued events that fit, and returns whether it wrote any.
    pub fn flush(&mut self, dma: &Dma) -> Result<bool, Fault> {
        let mut wrote = false;
        while let Some(&event) = self.backlog.front() {
            let ring = match &mut self.ring {
                Some(ring) => ring,
                none => none.insert(EventRing::load(dma, self.table, self.table_size)?),
            };
            if ring.has_room() {
                ring.write(dma, event)?;
                ring.full = false;
                self.backlog.pop_front();
            } else if !ring.full {
                ring.write(
                    dma,
                    Trb::event(kind::CONTROLLER_EVENT, Code::EventRingFull, 0),
                )?;
                ring.full = true;
            } else {
                break;
            }
            wrote = true;
        }
        self.pending |= wrote && !self.handler_busy;
        Ok(wrote)
    }

    /// Calls the handler if there are events that it doesn't know of, and returns whether it did.
    pub fn call_handler(&mut self) -> bool {
        let unread = self.ring.as_ref().is_some_and(|ring| ring.unread() != 0);
        let calls = unread && self.enabled && !self.handler_busy;
        self.handler_busy |= calls;
        self.pending |= calls;
        calls
    }

    pub fn is_interrupting(&self) -> bool {
        self.pending && self.enabled
    }

    /// A message, unlike a pin, needs no acknowledgement.
    pub fn message_sent(&mut self) {
        self.pending = false;
    }
}
