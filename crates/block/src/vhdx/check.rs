//! Whether the regions and the blocks lie within the file, and apart.

use std::ops::Range;

use super::header::Region;
use super::{
    BLOCK_OFFSET, ENTRY_SIZE, FULLY_PRESENT, LAST_EMPTY_STATE, MAX_FILE_SIZE, MIB, OLD_UNMAPPED,
    PARTLY_PRESENT, STATE, Vhdx, damaged,
};
use crate::OpenErrorKind;
use crate::host::{Host, is_zero};

/// A bit for each MiB of the file.
#[derive(Default)]
struct Occupancy {
    words: Vec<u64>,
    end: u64,
}

impl Occupancy {
    fn occupy(&mut self, bytes: Range<u64>) -> Result<(), OpenErrorKind> {
        let overlap = || damaged(format_args!("two things lie at byte {}", bytes.start));
        if bytes.end > MAX_FILE_SIZE {
            return Err(damaged("it is impossibly long"));
        }
        self.end = self.end.max(bytes.end);
        let needed = (self.end / MIB).div_ceil(u64::BITS.into()) as usize;
        self.words.resize(needed, 0);
        for index in bytes.start / MIB..bytes.end / MIB {
            let (word, bit) = (&mut self.words[index as usize / 64], 1 << (index % 64));
            if *word & bit != 0 {
                return Err(overlap());
            }
            *word |= bit;
        }
        Ok(())
    }
}

/// `size` is the file's, once the log has been replayed.
pub(super) fn require(bytes: &Range<u64>, size: u64) -> Result<(), OpenErrorKind> {
    let needed = bytes.end;
    if size < needed {
        return Err(OpenErrorKind::Truncated { size, needed });
    }
    Ok(())
}

impl Vhdx {
    /// Returns where the last thing in the file ends.
    pub(super) fn check(&self, host: &Host, length: u64) -> Result<u64, OpenErrorKind> {
        let mut occupancy = Occupancy::default();
        let regions = self.regions.list.iter().map(Region::range);
        for region in regions.chain([0..MIB, self.headers.current.log_range()]) {
            require(&region, length)?;
            occupancy.occupy(region)?;
        }

        let (block_size, per_chunk) = (self.metadata.block_size, self.metadata.blocks_per_chunk());
        let bat_bytes = self.metadata.used_bat_bytes();
        let (mut done, mut kept_end) = (0, 0);
        while done < bat_bytes {
            let extent = host.extent(self.bat.start + done, bat_bytes - done)?;
            if !extent.allocated {
                done += extent.length;
                continue;
            }
            let bytes: Vec<u8> = host.read_list(self.bat.start + done, extent.length.min(MIB))?;
            let first = done / ENTRY_SIZE;
            done += bytes.len() as u64;
            if is_zero(&bytes) {
                continue;
            }
            for (index, entry) in (first..).zip(bytes.as_chunks::<{ ENTRY_SIZE as usize }>().0) {
                let entry = u64::from_le_bytes(*entry);
                let is_bitmap = || index % (per_chunk + 1) == per_chunk;
                let start = entry & BLOCK_OFFSET;
                match entry & STATE {
                    // It may still name the space that it had, which Hyper-V could use again.
                    0..=LAST_EMPTY_STATE | OLD_UNMAPPED if start != 0 && start < length => {
                        kept_end = kept_end.max(start + block_size);
                    }
                    0..=LAST_EMPTY_STATE | OLD_UNMAPPED => {}
                    FULLY_PRESENT if is_bitmap() => {
                        require(&(start..start.saturating_add(MIB)), length)?;
                        occupancy.occupy(start..start + MIB)?;
                    }
                    state @ (FULLY_PRESENT | PARTLY_PRESENT)
                        if state == FULLY_PRESENT || self.metadata.has_parent && !is_bitmap() =>
                    {
                        // The file may end where the disk does.
                        let block = index - index / (per_chunk + 1);
                        let used =
                            block_size.min(self.metadata.size.saturating_sub(block * block_size));
                        require(&(start..start.saturating_add(used)), length)?;
                        occupancy.occupy(start..start + block_size)?;
                    }
                    state => return Err(damaged(format_args!("a block is in state {state}"))),
                }
            }
        }
        Ok(occupancy.end.max(kept_end))
    }
}
