//! The MSI-X table and pending bits (PCI 3.0, section 6.8.2).
//!
//! Each vector has its own lock, so queues that interrupt at once don't contend.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::MsixLayout;
use crate::bus::Doorbell;
use crate::irq::{InterruptController, Message, MessageSender};
use crate::registers::{half_of, read_dwords, write_dwords};
use crate::state::{StateError, require};

pub(super) const ID: u8 = 0x11;
pub(super) const CONTROL: usize = 2;
pub(super) const ENABLE: u16 = 1 << 15;
pub(super) const FUNCTION_MASK: u16 = 1 << 14;

const ENTRY_SIZE: u64 = 16;
const ENTRY_DATA: u64 = 8;
const ENTRY_CONTROL: u64 = 12;

#[derive(Clone, Serialize, Deserialize, SmartDefault)]
pub(super) struct MsixEntry {
    message: Message,
    #[default = true]
    masked: bool,
    pending: bool,
}

struct Vector {
    entry: MsixEntry,
    sender: Box<dyn MessageSender>,
    /// These send the message themselves, unless it is masked.
    triggers: Vec<Arc<Doorbell>>,
}

pub(super) struct Msix {
    /// The capability's offset in configuration space.
    pub capability: usize,
    layout: MsixLayout,
    control: AtomicU16,
    vectors: Vec<Mutex<Vector>>,
}

impl Msix {
    pub fn new(
        capability: usize,
        layout: MsixLayout,
        interrupts: &Arc<dyn InterruptController>,
    ) -> Self {
        let vector = |_| {
            Mutex::new(Vector {
                entry: MsixEntry::default(),
                sender: interrupts.clone().message_sender(),
                triggers: Vec::new(),
            })
        };
        Self {
            capability,
            layout,
            control: AtomicU16::new(0),
            vectors: (0..layout.vectors).map(vector).collect(),
        }
    }

    pub fn reset(&self) {
        for vector in &self.vectors {
            vector.lock().entry = MsixEntry::default();
        }
    }

    pub fn save(&self) -> Vec<MsixEntry> {
        let entry = |vector: &Mutex<Vector>| vector.lock().entry.clone();
        self.vectors.iter().map(entry).collect()
    }

    pub fn restore(&self, entries: &[MsixEntry]) -> Result<(), StateError> {
        require(entries.len() == self.vectors.len(), "MSI-X table")?;
        for (vector, entry) in self.vectors.iter().zip(entries) {
            vector.lock().entry = entry.clone();
        }
        Ok(())
    }

    pub fn is_enabled(&self) -> bool {
        self.control.load(Ordering::Acquire) & ENABLE != 0
    }

    pub fn set_control(&self, control: u16) {
        if self.control.swap(control, Ordering::AcqRel) != control {
            for vector in &self.vectors {
                self.deliver(&mut vector.lock());
            }
        }
    }

    pub fn send(&self, vector: u16) {
        if let Some(vector) = self.vectors.get(usize::from(vector)) {
            let mut vector = vector.lock();
            vector.entry.pending = true;
            self.deliver(&mut vector);
        }
    }

    pub fn move_trigger(&self, doorbell: &Arc<Doorbell>, from: u16, to: u16) {
        if let Some(vector) = self.vectors.get(usize::from(from)) {
            let vector = &mut *vector.lock();
            vector.triggers.retain(|one| !Arc::ptr_eq(one, doorbell));
            vector.sender.set_triggers(&[], vector.entry.message);
            self.deliver(vector);
        }
        if let Some(vector) = self.vectors.get(usize::from(to)) {
            let vector = &mut *vector.lock();
            vector.triggers.push(doorbell.clone());
            self.deliver(vector);
        }
    }

    fn deliver(&self, vector: &mut Vector) {
        let open = self.control.load(Ordering::Acquire) & (ENABLE | FUNCTION_MASK) == ENABLE;
        if !vector.triggers.is_empty() {
            let live = if open && !vector.entry.masked {
                &vector.triggers[..]
            } else {
                &[]
            };
            vector.sender.set_triggers(live, vector.entry.message);
        }
        if open && vector.entry.pending && !vector.entry.masked {
            vector.entry.pending = false;
            vector.sender.send(vector.entry.message);
        }
    }

    /// Whether an access at this place is for the table or the pending bits.
    pub fn claims(&self, bar: usize, offset: u64) -> bool {
        bar == self.layout.bar
            && (self.table_entry(offset).is_some() || self.pending_bits(offset).is_some())
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        read_dwords(offset, data, |offset| {
            if let Some(vector) = self.table_entry(offset) {
                let entry = &vector.lock().entry;
                return match offset % ENTRY_SIZE {
                    ENTRY_CONTROL => entry.masked.into(),
                    ENTRY_DATA => entry.message.data,
                    _ => half_of(entry.message.address, offset),
                };
            }
            let vectors = self.pending_bits(offset).unwrap_or_default();
            vectors.iter().take(32).rev().fold(0, |bits, vector| {
                bits << 1 | u32::from(vector.lock().entry.pending)
            })
        });
    }

    pub fn write(&self, offset: u64, data: &[u8]) {
        write_dwords(offset, data, |offset, write| {
            let Some(vector) = self.table_entry(offset) else {
                return;
            };
            let mut vector = vector.lock();
            let entry = &mut vector.entry;
            match offset % ENTRY_SIZE {
                ENTRY_CONTROL => entry.masked = write.merge(entry.masked.into()) & 1 != 0,
                ENTRY_DATA => write.apply(&mut entry.message.data, u32::MAX),
                _ => write.apply_to_half(&mut entry.message.address, offset),
            }
            self.deliver(&mut vector);
        });
    }

    fn table_entry(&self, offset: u64) -> Option<&Mutex<Vector>> {
        let index = offset.checked_sub(self.layout.table_offset.into())? / ENTRY_SIZE;
        self.vectors.get(index as usize)
    }

    /// The vectors from the one whose pending bit is first at `offset`.
    fn pending_bits(&self, offset: u64) -> Option<&[Mutex<Vector>]> {
        let first = offset.checked_sub(self.layout.pending_offset.into())? as usize * 8;
        (first < self.vectors.len().next_multiple_of(64))
            .then(|| self.vectors.get(first..).unwrap_or_default())
    }
}
