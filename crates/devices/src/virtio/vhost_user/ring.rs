//! A split ring as it looks from outside, while a backend serves it (Virtio 1.2, section 2.7).

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use vm_memory::{Bytes, GuestAddress};

use crate::memory::Memory;

const INDEX: u64 = 2;
const ENTRIES: u64 = 4;
const AVAILABLE_ENTRY_SIZE: u64 = 2;
const USED_ENTRY_SIZE: u64 = 8;

/// The transport has checked that it lies in RAM.
pub(super) struct Ring<'a> {
    pub memory: &'a Memory,
    pub queue: u16,
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

impl Ring<'_> {
    pub fn used_index(&self) -> u16 {
        self.load(self.used + INDEX)
    }

    /// A backend that polled leaves kicks suppressed, and the next one may need them.
    pub fn allow_kicks(&self) {
        let flags = GuestAddress(self.used);
        _ = self.memory.store(0u16, flags, Ordering::Release);
    }

    /// Whether the unanswered requests are the newest ones, as far as the rings still show. Only
    /// then can a backend that knows nothing of them go on from the used index.
    pub fn is_answered_in_order(&self) -> bool {
        let end = self.used_index();
        // For each head, how much more often it was offered than answered in the part looked at.
        let mut surplus = HashMap::<u16, i32>::new();
        for back in 1..self.size {
            let slot = u64::from(end.wrapping_sub(back) % self.size);
            let offered = self.load(self.available + ENTRIES + slot * AVAILABLE_ENTRY_SIZE);
            let answered = self.load(self.used + ENTRIES + slot * USED_ENTRY_SIZE);
            // The guest runs on, and overwrites the oldest entries.
            let unanswered = self.load(self.available + INDEX).wrapping_sub(end);
            if unanswered == 0 {
                return true;
            }
            if unanswered >= self.size - back {
                return back == 1;
            }
            *surplus.entry(offered).or_default() += 1;
            *surplus.entry(answered).or_default() -= 1;
            surplus.retain(|_, count| *count != 0);
            if surplus.is_empty() {
                return true;
            }
        }
        true
    }

    fn load(&self, address: u64) -> u16 {
        let loaded = self.memory.load(GuestAddress(address), Ordering::Acquire);
        loaded.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIZE: u16 = 16;

    /// Offers `offered` and answers `answered`, both from the index `start` on.
    fn in_order(start: u16, offered: &[u16], answered: &[u16]) -> bool {
        let memory = crate::memory::allocate(std::slice::from_ref(&(0..0x2000))).unwrap();
        let ring = Ring {
            memory: &memory,
            queue: 0,
            size: SIZE,
            descriptors: 0,
            available: 0x400,
            used: 0x800,
        };
        let put = |address, value: u16| memory.write_obj(value, GuestAddress(address)).unwrap();
        for (base, stride, heads) in [
            (ring.available, AVAILABLE_ENTRY_SIZE, offered),
            (ring.used, USED_ENTRY_SIZE, answered),
        ] {
            for (count, &head) in (0..).zip(heads) {
                let slot = u64::from(start.wrapping_add(count) % SIZE);
                put(base + ENTRIES + slot * stride, head);
            }
            put(base + INDEX, start.wrapping_add(heads.len() as u16));
        }
        ring.is_answered_in_order()
    }

    proptest! {
        #![proptest_config(stent_testkit::seeded(200))]

        #[test]
        fn order_means_that_the_oldest_were_answered(
            start in prop_oneof![0..SIZE, u16::MAX - SIZE..],
            shuffled in Just((1..=10).collect::<Vec<u16>>()).prop_shuffle(),
            count in 0..=10usize,
        ) {
            let offered: Vec<_> = (1..=10).collect();
            prop_assert!(in_order(start, &offered, &offered[..count]));

            let mut oldest = shuffled.clone();
            oldest.retain(|&head| usize::from(head) <= count);
            prop_assert!(in_order(start, &offered, &oldest));

            // The first stays unanswered, and the rest come in order.
            prop_assert_eq!(in_order(start, &offered, &offered[1..count.max(1)]), count < 2);
        }
    }
}
