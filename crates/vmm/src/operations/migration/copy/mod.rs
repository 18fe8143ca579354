//! Copying the disks to a host that doesn't reach them.
//!
//! The source lists its writable disks in its `Offer`, and the destination's `Accept` asks for those
//! that it lacks. From then on `Blocks` and `Zeros` come among the pages, and are applied in order.
//! Each has a [`CopyPlace`], and the contents of `Blocks` follow the message.

mod ends;
mod landing;
mod receive;
mod send;

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use stent_block::{Image, IoError};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) use receive::Copies;
pub(super) use send::{Mirrors, take_stock};

/// The most that one `Blocks` brings.
const LARGEST_WRITE: usize = 1 << 20;
/// Partition tables, file systems, LVM, RAID and ZFS all leave a mark this near to an end.
const END: u64 = 1 << 20;

/// The disks that a source could copy, by their serials.
pub(super) type Stock = BTreeMap<String, StockedDisk>;

#[derive(Serialize, Deserialize)]
pub(super) struct StockedDisk {
    size: u64,
    /// Unless it is a file.
    device: Option<OfferedDevice>,
}

/// What can tell the source's device from one that the destination might fill.
#[derive(Serialize, Deserialize)]
struct OfferedDevice {
    identity: Option<String>,
    has_file_lock: bool,
    is_blank: bool,
}

/// A disk that the destination asks for. Its place in the list is its number.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Wanted {
    pub serial: String,
    /// The copy starts out as zeros, so it needn't be told of holes.
    is_empty: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct CopyPlace {
    disk: U64,
    offset: U64,
    length: U64,
}

impl CopyPlace {
    fn new(disk: usize, range: &Range<u64>) -> Self {
        Self {
            disk: (disk as u64).into(),
            offset: range.start.into(),
            length: (range.end - range.start).into(),
        }
    }
}

fn is_blank(image: &Image) -> Result<bool, IoError> {
    let length = END.min(image.size());
    let mut bytes = vec![0; length as usize];
    for offset in [0, image.size() - length] {
        image.read_at(offset, &mut bytes)?;
        if !stent_block::is_zero(&bytes) {
            return Ok(false);
        }
    }
    Ok(true)
}
