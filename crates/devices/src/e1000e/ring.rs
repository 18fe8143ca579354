//! A ring of descriptors. The card owns those from the head up to the tail, which the driver moves.

use std::sync::atomic::Ordering;

use vm_memory::{Bytes, GuestAddress};

use super::registers::*;
use crate::memory::Memory;

/// The unit of the head and the tail. A packet-split descriptor takes two.
pub const SLOT_SIZE: usize = 16;

#[derive(Clone, Copy)]
pub struct Ring {
    base: u64,
    pub size: u32,
    pub head: u32,
    tail: u32,
}

impl Ring {
    /// `queue` is where its registers start.
    pub fn of(registers: &Registers, queue: u32) -> Self {
        let [high, low] = [BASE_HIGH, BASE_LOW].map(|it| u64::from(registers[queue + it]));
        Self {
            base: high << 32 | low,
            size: registers[queue + LENGTH] / SLOT_SIZE as u32,
            head: registers[queue + HEAD],
            tail: registers[queue + TAIL],
        }
    }

    /// How many slots the card owns.
    pub fn owned(&self) -> u32 {
        match self.head.max(self.tail) < self.size {
            true => (self.tail + self.size - self.head) % self.size,
            false => 0,
        }
    }

    /// The card must own that many.
    pub fn advance(&mut self, slots: u32) {
        self.head = (self.head + slots) % self.size;
    }

    /// The descriptor at the head. What is not in RAM reads as zeros.
    pub fn read<const N: usize>(&self, memory: &Memory) -> [u64; N] {
        std::array::from_fn(|index| memory.read_obj(self.place(8 * index)).unwrap_or(0))
    }

    /// Writes the descriptor at the head, and last the dword that hands it to the driver.
    pub fn write(&self, memory: &Memory, dwords: &[u32], last: usize) {
        for (index, &dword) in dwords.iter().enumerate().filter(|it| it.0 != last) {
            _ = memory.store(dword, self.place(4 * index), Ordering::Relaxed);
        }
        self.hand_over(memory, last, dwords[last]);
    }

    /// Writes one dword of the descriptor at the head, after all that came before.
    pub fn hand_over(&self, memory: &Memory, index: usize, dword: u32) {
        _ = memory.store(dword, self.place(4 * index), Ordering::Release);
    }

    fn place(&self, offset: usize) -> GuestAddress {
        let offset = self.head as usize * SLOT_SIZE + offset;
        GuestAddress(self.base.wrapping_add(offset as u64))
    }
}
