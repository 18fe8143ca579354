//! Counting a card's packets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{MacAddress, packet};
use crate::activity::Card;

/// A card's counts, which any thread may read.
#[derive(Clone)]
pub struct Traffic {
    mac: MacAddress,
    pub(crate) pairs: Arc<[PairTraffic]>,
}

/// On a cache line of its own, as each pair has its thread.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct PairTraffic {
    pub received: Flow,
    pub sent: Flow,
}

#[derive(Default)]
pub struct Flow {
    packets: AtomicU64,
    bytes: AtomicU64,
}

impl Flow {
    /// `length` includes the virtio header, which doesn't count. Only the pair's thread calls this.
    pub(crate) fn count(&self, length: usize) {
        let bytes = length.saturating_sub(packet::HEADER_SIZE);
        for (counter, more) in [(&self.packets, 1), (&self.bytes, bytes as u64)] {
            // An atomic addition would wait for the writes to the driver's buffers.
            counter.store(
                counter.load(Ordering::Relaxed).wrapping_add(more),
                Ordering::Relaxed,
            );
        }
    }
}

impl Traffic {
    pub(crate) fn new(mac: MacAddress, pairs: u16) -> Self {
        let pairs = (0..pairs).map(|_| PairTraffic::default()).collect();
        Self { mac, pairs }
    }

    pub fn read(&self) -> Card {
        let total = |counter: fn(&PairTraffic) -> &AtomicU64| {
            let counts = self.pairs.iter().map(counter);
            counts.map(|count| count.load(Ordering::Relaxed)).sum()
        };
        Card {
            mac: self.mac.to_string(),
            received_packets: total(|pair| &pair.received.packets),
            received_bytes: total(|pair| &pair.received.bytes),
            sent_packets: total(|pair| &pair.sent.packets),
            sent_bytes: total(|pair| &pair.sent.bytes),
        }
    }
}
