//! Split virtqueues (Virtio 1.2, section 2.7). The driver fills a descriptor table and lists the
//! heads of chains in the available ring; the device returns them in the used ring.

use core::sync::atomic::{Ordering, fence};

use crate::io::{read, write};
use crate::memory::{self, Buffer};

const FLAGS: u64 = 0;
const INDEX: u64 = 2;
const RING: u64 = 4;
const NO_INTERRUPT: u16 = 1;
const NO_NOTIFY: u16 = 1;

#[derive(Clone, Copy, Debug)]
pub struct Descriptor {
    pub buffer: Buffer,
    pub flags: u16,
    pub next: u16,
}

impl Descriptor {
    pub const SIZE: u32 = 16;
    pub const NEXT: u16 = 1;
    pub const WRITE: u16 = 2;
    pub const INDIRECT: u16 = 4;

    pub fn new(buffer: Buffer, flags: u16) -> Self {
        Self {
            buffer,
            flags,
            next: 0,
        }
    }

    /// Stores `chain`, as it is, in a new indirect table.
    pub fn indirect(chain: &[Self]) -> Self {
        let table = Buffer::allocate(chain.len() as u32 * Self::SIZE);
        for (descriptor, index) in chain.iter().zip(0..) {
            descriptor.store(table.address, index);
        }
        Self::new(table, Self::INDIRECT)
    }

    pub fn store(&self, table: u64, index: u16) {
        let at = table + u64::from(index) * u64::from(Self::SIZE);
        write(at, self.buffer.address);
        write(at + 8, self.buffer.length);
        write(at + 12, self.flags);
        write(at + 14, self.next);
    }
}

/// Chains descriptors that will be stored from index `first` on.
pub fn link(chain: &mut [Descriptor], first: u16) {
    let links = chain.len() - 1;
    for (descriptor, next) in chain[..links].iter_mut().zip(first + 1..) {
        descriptor.flags |= Descriptor::NEXT;
        descriptor.next = next;
    }
}

/// A chain that the device has finished with.
#[derive(Clone, Copy, Debug)]
pub struct Used {
    pub head: u32,
    pub written: u32,
}

/// After cloning one, use only one of the two.
#[derive(Clone)]
pub struct Queue {
    pub index: u16,
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    pub(super) notify_offset: u16,
    event_index: bool,
    next_available: u16,
    next_used: u16,
}

impl Queue {
    pub fn new(index: u16, size: u16, event_index: bool) -> Self {
        let entries = u64::from(size);
        Self {
            index,
            size,
            descriptors: memory::allocate(entries * u64::from(Descriptor::SIZE)),
            available: memory::allocate(RING + entries * 2 + 2),
            used: memory::allocate(RING + entries * 8 + 2),
            notify_offset: 0,
            event_index,
            next_available: 0,
            next_used: 0,
        }
    }

    /// Stores `chain`, as it is, from index `first` on.
    pub fn store(&self, first: u16, chain: &[Descriptor]) {
        for (descriptor, index) in chain.iter().zip(first..) {
            descriptor.store(self.descriptors, index);
        }
    }

    /// Makes a chain available, and says whether the device asks to be notified of it.
    pub fn offer(&mut self, head: u16) -> bool {
        let position = self.next_available;
        write(
            self.available + RING + u64::from(position % self.size) * 2,
            head,
        );
        self.advance_available(1);
        fence(Ordering::SeqCst);
        if self.event_index {
            read::<u16>(self.used + RING + u64::from(self.size) * 8) == position
        } else {
            read::<u16>(self.used + FLAGS) & NO_NOTIFY == 0
        }
    }

    pub fn advance_available(&mut self, count: u16) {
        self.next_available = self.next_available.wrapping_add(count);
        write(self.available + INDEX, self.next_available);
    }

    pub fn has_used(&self) -> bool {
        read::<u16>(self.used + INDEX) != self.next_used
    }

    pub fn take_used(&mut self) -> Option<Used> {
        if !self.has_used() {
            return None;
        }
        let entry = self.used + RING + u64::from(self.next_used % self.size) * 8;
        self.next_used = self.next_used.wrapping_add(1);
        Some(Used {
            head: read(entry),
            written: read(entry + 4),
        })
    }

    /// With the event index: asks for one interrupt, `count` completions from now.
    pub fn interrupt_after(&self, count: u16) {
        let event = self.available + RING + u64::from(self.size) * 2;
        write(event, self.next_used.wrapping_add(count - 1));
        fence(Ordering::SeqCst);
    }

    /// Without the event index: asks for no interrupts.
    pub fn suppress_interrupts(&self) {
        write(self.available + FLAGS, NO_INTERRUPT);
        fence(Ordering::SeqCst);
    }
}
