//! The two ends of a device that is being filled, which are written last.
//!
//! Until then the device is blank. So nothing takes half a copy for a disk, and the next try can tell
//! it from a device that has been put to another use.

use std::ops::Range;

use stent_block::{Image, IoError};

use super::END;

pub(super) struct Ends {
    /// Each with its offset.
    held: [(u64, Vec<u8>); 2],
    middle: Range<u64>,
}

impl Ends {
    pub fn of(size: u64) -> Self {
        let start = END.min(size);
        let middle = start..size.saturating_sub(END).max(start);
        let zeros = |range: Range<u64>| (range.start, vec![0; (range.end - range.start) as usize]);
        let held = [0..middle.start, middle.end..size].map(zeros);
        Self { held, middle }
    }

    /// Keeps what of `range` lies in the ends, from `data` or else as zeros. Gives the rest of it.
    pub fn divert(&mut self, range: &Range<u64>, data: Option<&[u8]>) -> Range<u64> {
        for (offset, held) in &mut self.held {
            let start = range.start.max(*offset);
            let end = range.end.min(*offset + held.len() as u64);
            if start < end {
                let from = |base: u64| (start - base) as usize..(end - base) as usize;
                let part = &mut held[from(*offset)];
                match data {
                    Some(data) => part.copy_from_slice(&data[from(range.start)]),
                    None => part.fill(0),
                }
            }
        }
        let within = |offset: u64| offset.clamp(range.start, range.end);
        within(self.middle.start)..within(self.middle.end)
    }

    pub fn write(&self, image: &Image) -> Result<(), IoError> {
        let mut held = self.held.iter().filter(|(_, bytes)| !bytes.is_empty());
        held.try_for_each(|(offset, bytes)| image.write_at(*offset, bytes))?;
        image.flush()
    }

    pub fn erase(image: &Image) -> Result<(), IoError> {
        Self::of(image.size()).write(image)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(stent_testkit::seeded(32))]

        #[test]
        fn each_byte_goes_to_an_end_or_to_the_middle(
            size in 1..=12u64,
            changes in prop::collection::vec((0..12u64, 1..=12u64, 0..3u8), 1..6),
        ) {
            const UNIT: u64 = END / 4;
            let mut ends = Ends::of(size * UNIT);
            let mut twin = vec![0; (size * UNIT) as usize];
            let mut device = twin.clone();
            for (start, length, byte) in changes {
                let range = start % size * UNIT..size.min(start % size + length) * UNIT;
                let data = vec![byte; (range.end - range.start) as usize];
                twin[range.start as usize..range.end as usize].fill(byte);
                let rest = ends.divert(&range, (byte != 0).then_some(&data));
                device[rest.start as usize..rest.end as usize].fill(byte);
            }
            for (offset, held) in &ends.held {
                let place = &mut device[*offset as usize..][..held.len()];
                prop_assert!(stent_block::is_zero(place));
                place.copy_from_slice(held);
            }
            prop_assert!(device == twin);
        }
    }
}
