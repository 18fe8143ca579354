//! What the messages say of disks that are copied.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The disks that a source could copy, by their serials.
pub(super) type Stock = BTreeMap<String, StockedDisk>;

#[derive(Serialize, Deserialize)]
pub(super) struct StockedDisk {
    pub size: u64,
    /// Unless it is a file.
    pub device: Option<OfferedDevice>,
}

/// What can tell the source's device from one that the destination might fill.
#[derive(Serialize, Deserialize)]
pub(super) struct OfferedDevice {
    pub identity: Option<String>,
    pub has_file_lock: bool,
    pub is_blank: bool,
}

/// A disk that the destination asks for. Its place in the list is its number.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Wanted {
    pub serial: String,
    /// The copy starts out as zeros, so it needn't be told of holes.
    pub is_empty: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct CopyPlace {
    pub disk: U64,
    pub offset: U64,
    pub length: U64,
}

impl CopyPlace {
    pub fn new(disk: usize, range: &Range<u64>) -> Self {
        Self {
            disk: (disk as u64).into(),
            offset: range.start.into(),
            length: (range.end - range.start).into(),
        }
    }
}
