//! The counters, which stop at their highest value and clear when they are read (section 10.2.7).

use super::registers::{Registers, STATISTICS, STATISTICS_END};
use crate::net::MacAddress;
use crate::net::packet::SHORTEST_FRAME;

pub const MISSED: u32 = 0x4010;
pub const OVERSIZE: u32 = 0x40AC;
pub const SEGMENTED: u32 = 0x40F8;
pub const NOT_SEGMENTED: u32 = 0x40FC;

pub const CRC_SIZE: usize = 4;
/// The longest frame in each counter by size, but the last.
const SIZES: [usize; 5] = [64, 127, 255, 511, 1023];

/// The counters of one direction. Those of bytes have 64 bits.
pub struct Counters {
    packets: [u32; 2],
    bytes: [u32; 2],
    by_size: u32,
    broadcasts: u32,
    multicasts: u32,
}

/// The good ones, and all.
pub const RECEIVED: Counters = Counters {
    packets: [0x4074, 0x40D0],
    bytes: [0x4088, 0x40C0],
    by_size: 0x405C,
    broadcasts: 0x4078,
    multicasts: 0x407C,
};
pub const SENT: Counters = Counters {
    packets: [0x4080, 0x40D4],
    bytes: [0x4090, 0x40C8],
    by_size: 0x40D8,
    broadcasts: 0x40F4,
    multicasts: 0x40F0,
};

pub fn is_counter(offset: u32) -> bool {
    (STATISTICS..STATISTICS_END).contains(&offset)
}

impl Registers {
    pub fn count(&mut self, counter: u32, more: usize) {
        self[counter] = self[counter].saturating_add(more as u32);
    }

    /// Counts `number` frames that start like `frame`, and have `length` bytes.
    pub fn count_frames(&mut self, way: &Counters, frame: &[u8], length: usize, number: usize) {
        let length = length.max(SHORTEST_FRAME) + CRC_SIZE;
        let size = SIZES.partition_point(|&longest| longest < length) as u32;
        let kind = match frame.first_chunk().copied().map(MacAddress) {
            Some(MacAddress::BROADCAST) => Some(way.broadcasts),
            Some(address) if address.is_multicast() => Some(way.multicasts),
            _ => None,
        };
        for counter in way
            .packets
            .into_iter()
            .chain([way.by_size + 4 * size])
            .chain(kind)
        {
            self.count(counter, number);
        }
        for low in way.bytes {
            let bytes = u64::from(self[low + 4]) << 32 | u64::from(self[low]);
            let bytes = bytes.saturating_add((length * number) as u64);
            (self[low], self[low + 4]) = (bytes as u32, (bytes >> 32) as u32);
        }
    }

    /// A counter of bytes clears only when its upper half is read.
    pub fn read_counter(&mut self, offset: u32) -> u32 {
        let is_bytes = |low| RECEIVED.bytes.contains(&low) || SENT.bytes.contains(&low);
        if is_bytes(offset) {
            return self[offset];
        } else if is_bytes(offset - 4) {
            self[offset - 4] = 0;
        }
        std::mem::take(&mut self[offset])
    }
}
