//! The footer that ends every VHD, and the header that a dynamic one has too.

use std::io;
use std::time::{Duration, SystemTime};

use uuid::Uuid;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::SECTOR_SIZE;
use crate::host::Host;

pub(crate) const COOKIE: [u8; 8] = *b"conectix";
pub(super) const FIXED: u32 = 2;
pub(super) const DYNAMIC: u32 = 3;
pub(super) const DIFFERENCING: u32 = 4;

const VERSION: u32 = 0x0001_0000;
const RESERVED_FEATURE: u32 = 2;
const NO_OFFSET: u64 = u64::MAX;
/// 65535 cylinders, 16 heads and 255 sectors. Readers that go by the geometry, and would so cut a
/// disk short, go by its size when they see the largest one.
const MAX_GEOMETRY: [u8; 4] = [0xff, 0xff, 16, 255];
const YEAR_2000: Duration = Duration::from_secs(946_684_800);

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Footer {
    pub cookie: [u8; 8],
    features: U32,
    version: U32,
    pub header_offset: U64,
    created: U32,
    creator: [u8; 4],
    creator_version: U32,
    creator_system: [u8; 4],
    original_size: U64,
    pub size: U64,
    geometry: [u8; 4],
    pub kind: U32,
    checksum: U32,
    pub id: [u8; 16],
    reserved: [u8; 428],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct DynamicHeader {
    cookie: [u8; 8],
    next_offset: U64,
    pub bat_offset: U64,
    version: U32,
    pub bat_entries: U32,
    pub block_size: U32,
    checksum: U32,
    pub parent_id: [u8; 16],
    parent_modified: U32,
    reserved: U32,
    pub parent_name: [u8; 512],
    pub locators: [Locator; 8],
    padding: [u8; 256],
}

/// Where in the file a path of the parent is.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Locator {
    pub platform: [u8; 4],
    space: U32,
    pub length: U32,
    reserved: U32,
    pub offset: U64,
}

/// The complement of the sum of a structure's bytes, but for those of the checksum that it has.
fn checksum(bytes: &[u8], recorded: U32) -> U32 {
    let sum = |bytes: &[u8]| bytes.iter().map(|&byte| u32::from(byte)).sum::<u32>();
    U32::new(!(sum(bytes) - sum(recorded.as_bytes())))
}

impl Footer {
    pub fn new(kind: u32, size: u64) -> Self {
        let age = (SystemTime::UNIX_EPOCH + YEAR_2000).elapsed();
        let footer = Self {
            cookie: COOKIE,
            features: RESERVED_FEATURE.into(),
            version: VERSION.into(),
            header_offset: U64::new(if kind == FIXED {
                NO_OFFSET
            } else {
                SECTOR_SIZE
            }),
            created: (age.unwrap_or_default().as_secs() as u32).into(),
            creator: *b"stnt",
            creator_version: VERSION.into(),
            // The format knows only Windows and Macintosh.
            creator_system: *b"Wi2k",
            kind: kind.into(),
            id: Uuid::new_v4().into_bytes(),
            ..Self::new_zeroed()
        };
        footer.with_size(size)
    }

    pub fn is_valid(&self) -> bool {
        self.cookie == COOKIE && self.checksum == checksum(self.as_bytes(), self.checksum)
    }

    pub fn with_size(mut self, size: u64) -> Self {
        // Some readers go by the original size.
        (self.size, self.original_size) = (size.into(), size.into());
        self.geometry = MAX_GEOMETRY;
        self.checksum = checksum(self.as_bytes(), self.checksum);
        self
    }

    /// Writes it at `offset`, and again up to the end of the host's block, which is all that
    /// direct I/O can write. Returns where that is.
    pub fn write(&self, host: &Host, offset: u64) -> io::Result<u64> {
        let end = (offset + SECTOR_SIZE).next_multiple_of(host.raw.block_size());
        let copies = self
            .as_bytes()
            .repeat(((end - offset) / SECTOR_SIZE) as usize);
        host.write(offset, &copies[..])?;
        Ok(end)
    }
}

impl DynamicHeader {
    const COOKIE: [u8; 8] = *b"cxsparse";

    pub fn new(block_size: u32) -> Self {
        Self {
            cookie: Self::COOKIE,
            next_offset: NO_OFFSET.into(),
            version: VERSION.into(),
            block_size: block_size.into(),
            ..Self::new_zeroed()
        }
    }

    pub fn is_valid(&self) -> bool {
        self.cookie == Self::COOKIE && self.checksum == checksum(self.as_bytes(), self.checksum)
    }

    pub fn with_bat(mut self, offset: u64, entries: u64) -> Self {
        (self.bat_offset, self.bat_entries) = (offset.into(), (entries as u32).into());
        self.checksum = checksum(self.as_bytes(), self.checksum);
        self
    }
}
