//! Telling whether a block device has changed, when it has no time of last change and is too large
//! to read.

use std::collections::BTreeSet;

use super::Image;
use crate::IoError;
use crate::raw::recent::{SLOTS, WINDOW};

/// A disk up to this size is read whole.
const SMALL: u64 = 128 << 20;
/// These hold the partition tables, and the first file system's superblock.
const HEAD: u64 = 4 << 20;
const TAIL: u64 = 1 << 20;
const SPREAD: u64 = 256;

/// The kernel's count of the sectors that this host has changed on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteCount {
    /// The device's number and its medium's, which name it until the host reboots.
    pub device: [u64; 2],
    pub sectors: u64,
}

impl Image {
    /// Places where the guest has lately written to a device.
    pub fn recent_writes(&self) -> Vec<u64> {
        self.raw().recent_writes.offsets()
    }

    /// A checksum of the disk's ends, of places all over it, and of what lies at and just after
    /// `recent_writes`. Snapshots and overlays store it, so its recipe never changes.
    pub fn sample(&self, recent_writes: &[u64]) -> Result<u32, IoError> {
        self.sample_of_first(self.size(), recent_writes)
    }

    /// The [sample](Self::sample) that the disk gave before it grew from `size`.
    pub fn sample_of_first(&self, size: u64, recent_writes: &[u64]) -> Result<u32, IoError> {
        let count = size.div_ceil(WINDOW);
        let head = if size <= SMALL { count } else { HEAD / WINDOW };
        let mut windows = BTreeSet::from_iter(0..head);
        windows.extend(count.saturating_sub(TAIL / WINDOW)..count);
        windows.extend((0..SPREAD).map(|index| index * count / SPREAD));
        let recent = recent_writes.iter().take(SLOTS).map(|it| it / WINDOW);
        windows.extend(recent.flat_map(|window| [window, window + 1]));

        let (mut checksum, mut buffer) = (0, vec![0; WINDOW as usize]);
        for offset in windows.range(..count).map(|window| window * WINDOW) {
            let bytes = &mut buffer[..WINDOW.min(size - offset) as usize];
            self.read_at(offset, bytes)?;
            checksum = crc32c::crc32c_append(checksum, bytes);
        }
        Ok(checksum)
    }

    /// Linux tells since 5.15: see its `Documentation/ABI/stable/sysfs-block`.
    pub fn write_count(&self) -> Option<WriteCount> {
        const WRITTEN: usize = 6;
        const DISCARDED: usize = 13;
        let raw = self.raw();
        let number = raw.is_device().then(|| raw.device_number())??;
        let numbers = |name| {
            let text = raw.device_attribute(name)?;
            let numbers = text.split_whitespace().map(|word| word.parse().ok());
            numbers.collect::<Option<Vec<u64>>>()
        };
        let (medium, counts) = (numbers("diskseq")?, numbers("stat")?);
        Some(WriteCount {
            device: [number, *medium.first()?],
            sectors: counts.get(WRITTEN)?.wrapping_add(*counts.get(DISCARDED)?),
        })
    }
}
