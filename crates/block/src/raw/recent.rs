//! Where a device was last written. Whoever uses its file systems next writes their journals there.

use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) const WINDOW: u64 = 64 << 10;
pub(crate) const SLOTS: usize = 512;

/// Each slot holds one more than the number of a window. A file has none, as its time tells more.
#[derive(Debug, Default)]
pub(crate) struct RecentWrites(Box<[AtomicU64]>);

impl RecentWrites {
    pub fn new(is_device: bool) -> Self {
        let slots = if is_device { SLOTS } else { 0 };
        Self((0..slots).map(|_| AtomicU64::new(0)).collect())
    }

    pub fn note(&self, offset: u64) {
        let window = offset / WINDOW;
        // Fibonacci hashing, as partitions start at round numbers.
        let slot = window.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOTS.ilog2());
        if let Some(slot) = self.0.get(slot as usize) {
            slot.store(window + 1, Ordering::Relaxed);
        }
    }

    pub fn offsets(&self) -> Vec<u64> {
        let windows = self
            .0
            .iter()
            .filter_map(|it| it.load(Ordering::Relaxed).checked_sub(1));
        windows.map(|window| window * WINDOW).collect()
    }
}
