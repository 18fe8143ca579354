//! What can be asked of an image, and the memory that takes part.

#![expect(unsafe_code, reason = "segments point into memory that a guest shares")]

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Image, SECTOR_SIZE};

/// One request to an image. Offsets are in bytes; whatever writes covers whole sectors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Fills the request's segments.
    Read { offset: u64 },
    /// Stores the request's segments; with `fua`, durably.
    Write { offset: u64, fua: bool },
    /// Makes every completed write durable. After one failure, all later flushes fail.
    Flush,
    /// Lets the host free these ranges. What they then read as is unspecified.
    Discard { ranges: Vec<Range<u64>> },
    /// Makes the range read as zeros; with `unmap`, by freeing it if the host can.
    WriteZeroes {
        range: Range<u64>,
        unmap: bool,
        fua: bool,
    },
    /// Repeats `pattern` over the range.
    Fill {
        range: Range<u64>,
        pattern: Vec<u8>,
        fua: bool,
    },
    /// Runs the submitter's own code where it may block. It never fails, and never reaches a
    /// format or a file but through what that code calls.
    Call(Call),
}

/// Code for [`Operation::Call`]. It runs once, however often it is cloned or submitted.
#[derive(Clone, derive_more::Debug)]
#[debug("Call")]
pub struct Call(Arc<Mutex<Option<Code>>>);

type Code = Box<dyn FnOnce(&Image) + Send>;

impl Call {
    pub fn new(code: impl FnOnce(&Image) + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(code)))))
    }

    pub fn run(&self, image: &Image) {
        let code = self.0.lock().take();
        if let Some(code) = code {
            code(image);
        }
    }
}

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Call {}

impl Operation {
    /// Whether it may change what the disk holds.
    pub fn writes(&self) -> bool {
        !matches!(self, Self::Read { .. } | Self::Flush | Self::Call(_))
    }

    /// The ranges that it may change, if it has this much data.
    pub(crate) fn changes(&self, data_length: u64) -> impl Iterator<Item = Range<u64>> {
        let (one, several) = match self {
            Self::Write { offset, .. } => (Some(*offset..offset + data_length), &[][..]),
            Self::WriteZeroes { range, .. } | Self::Fill { range, .. } => {
                (Some(range.clone()), &[][..])
            }
            Self::Discard { ranges } => (None, &ranges[..]),
            Self::Read { .. } | Self::Flush | Self::Call(_) => (None, &[][..]),
        };
        one.into_iter().chain(several.iter().cloned())
    }

    pub(crate) fn verb(&self) -> &'static str {
        match self {
            Self::Read { .. } => "read",
            Self::Write { .. } | Self::Fill { .. } => "write",
            Self::Flush => "flush",
            Self::Discard { .. } => "discard from",
            Self::WriteZeroes { .. } => "zero",
            Self::Call(_) => "use",
        }
    }

    pub(crate) fn offset(&self) -> Option<u64> {
        match self {
            Self::Read { offset } | Self::Write { offset, .. } => Some(*offset),
            Self::Flush | Self::Call(_) => None,
            Self::Discard { ranges } => ranges.first().map(|range| range.start),
            Self::WriteZeroes { range, .. } | Self::Fill { range, .. } => Some(range.start),
        }
    }

    /// Whether the operation is valid on a disk of `size` bytes, with this much data.
    pub(crate) fn fits(&self, size: u64, data_length: u64) -> bool {
        let whole_sectors = |range: &Range<u64>| {
            range.start <= range.end
                && range.end <= size
                && (range.start | range.end).is_multiple_of(SECTOR_SIZE)
        };
        match self {
            Self::Read { offset } => offset.saturating_add(data_length) <= size,
            Self::Write { offset, .. } => {
                whole_sectors(&(*offset..offset.saturating_add(data_length)))
            }
            Self::Flush | Self::Call(_) => true,
            Self::Discard { ranges } => ranges.iter().all(whole_sectors),
            Self::WriteZeroes { range, .. } => whole_sectors(range),
            Self::Fill { range, pattern, .. } => whole_sectors(range) && !pattern.is_empty(),
        }
    }
}

/// A run of host memory that a request reads or fills. It has the layout of an `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Segment {
    pub address: *mut u8,
    pub length: usize,
}

impl Segment {
    /// A list that is reused keeps room for this many, so that a few large requests don't leave
    /// every list large. Windows' largest request fits, and so allocates nothing.
    pub const KEPT: usize = 520;
}

// SAFETY: a segment is only an address. Whoever submits it vouches for the memory, on any thread.
unsafe impl Send for Segment {}

impl From<&mut [u8]> for Segment {
    fn from(bytes: &mut [u8]) -> Self {
        Self {
            address: bytes.as_mut_ptr(),
            length: bytes.len(),
        }
    }
}

pub(crate) fn total_length(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| segment.length as u64).sum()
}

/// Drops the first `count` bytes of `segments`, showing each dropped piece to `visit`.
pub(crate) fn consume(
    segments: &mut &mut [Segment],
    mut count: usize,
    mut visit: impl FnMut(Segment),
) {
    while count > 0
        && let Some(first) = segments.first_mut()
    {
        let length = first.length.min(count);
        visit(Segment { length, ..*first });
        count -= length;
        first.address = first.address.wrapping_add(length);
        first.length -= length;
        if first.length == 0 {
            segments.split_off_first_mut();
        }
    }
}
