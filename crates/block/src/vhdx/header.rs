//! The header section: two headers that are written in turn, and two copies of the region table.

use std::io;
use std::ops::Range;

use uuid::{Uuid, uuid};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{COPY_IT, Guid, KIB, MIB, damaged, unsupported};
use crate::host::Host;
use crate::{Format, OpenErrorKind};

pub(super) const FILE_SIGNATURE: [u8; 8] = *b"vhdxfile";
pub(super) const HEADER_OFFSETS: [u64; 2] = [64 * KIB, 128 * KIB];
pub(super) const REGION_TABLE_OFFSETS: [u64; 2] = [192 * KIB, 256 * KIB];
const HEADER_SIZE: u64 = 4 * KIB;
const REGION_TABLE_SIZE: u64 = 64 * KIB;
/// Where every structure that has a checksum keeps it.
const CHECKSUM: Range<usize> = 4..8;

pub(super) const BAT: Guid = uuid!("2DC27766-F623-4200-9D64-115E9BFD4A08").to_bytes_le();
pub(super) const METADATA: Guid = uuid!("8B7CA206-4790-4B9A-B8FE-575F050F886E").to_bytes_le();
const REQUIRED: u32 = 1;

pub(super) fn new_guid() -> Guid {
    Uuid::new_v4().to_bytes_le()
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let start = crc32c::crc32c(&[&bytes[..CHECKSUM.start], &[0; 4]].concat());
    crc32c::crc32c_append(start, &bytes[CHECKSUM.end..]).to_le_bytes()
}

/// Pads a structure to its size, and fills in its checksum.
pub(super) fn seal(mut bytes: Vec<u8>, size: u64) -> Vec<u8> {
    bytes.resize(size as usize, 0);
    let sum = checksum(&bytes);
    bytes[CHECKSUM].copy_from_slice(&sum);
    bytes
}

pub(super) fn is_sealed(bytes: &[u8], signature: [u8; 4]) -> bool {
    bytes.starts_with(&signature) && bytes[CHECKSUM] == checksum(bytes)
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct VhdxHeader {
    signature: [u8; 4],
    checksum: U32,
    sequence: U64,
    pub file_write: Guid,
    pub data_write: Guid,
    /// Zero if the log is empty.
    pub log: Guid,
    log_version: U16,
    version: U16,
    log_length: U32,
    log_offset: U64,
}

impl VhdxHeader {
    const SIGNATURE: [u8; 4] = *b"head";

    pub fn new(log: Range<u64>, sequence: u64) -> Self {
        Self {
            signature: Self::SIGNATURE,
            sequence: sequence.into(),
            version: 1.into(),
            log_length: ((log.end - log.start) as u32).into(),
            log_offset: log.start.into(),
            ..Self::new_zeroed()
        }
    }

    pub fn log_range(&self) -> Range<u64> {
        let start = self.log_offset.get();
        start..start.saturating_add(self.log_length.get().into())
    }

    pub fn sealed(&self) -> Vec<u8> {
        seal(self.as_bytes().to_vec(), HEADER_SIZE)
    }
}

#[derive(Debug)]
pub(super) struct Headers {
    pub current: VhdxHeader,
    slot: usize,
}

impl Headers {
    pub fn read(host: &Host) -> Result<Self, OpenErrorKind> {
        if host.read_value::<[u8; 8]>(0)? != FILE_SIGNATURE {
            return Err(OpenErrorKind::NotOfFormat(Format::Vhdx));
        }
        host.require(0, MIB)?;
        let mut valid = Vec::new();
        for (slot, offset) in HEADER_OFFSETS.into_iter().enumerate() {
            let bytes = host.read_list(offset, HEADER_SIZE)?;
            if is_sealed(&bytes, VhdxHeader::SIGNATURE)
                && let Ok((current, _)) = VhdxHeader::read_from_prefix(&bytes)
            {
                valid.push(Self { current, slot });
            }
        }
        let newest = valid.into_iter().max_by_key(|it| it.current.sequence.get());
        let headers = newest.ok_or_else(|| damaged("neither header passes its checksum"))?;
        let header = &headers.current;
        if header.version != 1 {
            return Err(unsupported(format!("version {}", header.version), COPY_IT));
        }
        if header.log_version != 0 && header.log != Guid::default() {
            let feature = format!("log version {}", header.log_version);
            return Err(unsupported(feature, COPY_IT));
        }
        if header.sequence > u64::MAX / 2 {
            return Err(damaged("its header's sequence number is absurd"));
        }
        check_region(&header.log_range())?;
        Ok(headers)
    }

    /// Durably makes a changed header the current one, by overwriting the other.
    pub fn update(&mut self, host: &Host, change: impl FnOnce(&mut VhdxHeader)) -> io::Result<()> {
        let (mut current, slot) = (self.current, 1 - self.slot);
        change(&mut current);
        current.sequence += 1;
        host.write(HEADER_OFFSETS[slot], &current.sealed()[..])?;
        host.sync()?;
        *self = Self { current, slot };
        Ok(())
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RegionTableHeader {
    signature: [u8; 4],
    checksum: U32,
    count: U32,
    reserved: U32,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Region {
    pub kind: Guid,
    offset: U64,
    length: U32,
    flags: U32,
}

impl Region {
    pub fn new(kind: Guid, range: Range<u64>) -> Self {
        Self {
            kind,
            offset: range.start.into(),
            length: ((range.end - range.start) as u32).into(),
            flags: REQUIRED.into(),
        }
    }

    pub fn range(&self) -> Range<u64> {
        let start = self.offset.get();
        start..start.saturating_add(self.length.get().into())
    }
}

#[derive(Clone, Debug)]
pub(super) struct Regions {
    pub list: Vec<Region>,
    /// If not, one is damaged.
    pub has_both_copies: bool,
}

impl Regions {
    const SIGNATURE: [u8; 4] = *b"regi";

    pub fn read(host: &Host) -> Result<Self, OpenErrorKind> {
        let mut copies = Vec::new();
        for offset in REGION_TABLE_OFFSETS {
            copies.push(host.read_list(offset, REGION_TABLE_SIZE)?);
        }
        let valid = copies
            .iter()
            .find(|bytes| is_sealed(bytes, Self::SIGNATURE));
        let (header, rest) = valid
            .and_then(|bytes| RegionTableHeader::read_from_prefix(bytes).ok())
            .ok_or_else(|| damaged("neither region table passes its checksum"))?;
        let count = header.count.get() as usize;
        let (regions, _) = <[Region]>::ref_from_prefix_with_elems(rest, count)
            .map_err(|_| damaged(format_args!("it claims {count} regions")))?;
        for region in regions {
            check_region(&region.range())?;
            if region.flags & REQUIRED != 0 && ![BAT, METADATA].contains(&region.kind) {
                let kind = Uuid::from_bytes_le(region.kind);
                return Err(unsupported(format!("the unknown region {kind}"), COPY_IT));
            }
        }
        Ok(Self {
            list: regions.to_vec(),
            has_both_copies: copies[0] == copies[1],
        })
    }

    pub fn find(&self, kind: Guid) -> Result<Range<u64>, OpenErrorKind> {
        let region = self.list.iter().find(|region| region.kind == kind);
        (region.map(Region::range)).ok_or_else(|| damaged("it lacks its BAT or its metadata"))
    }

    pub fn sealed(&self) -> Vec<u8> {
        let header = RegionTableHeader {
            signature: Self::SIGNATURE,
            count: (self.list.len() as u32).into(),
            ..RegionTableHeader::new_zeroed()
        };
        let bytes = [header.as_bytes(), self.list.as_bytes()].concat();
        seal(bytes, REGION_TABLE_SIZE)
    }
}

fn check_region(range: &Range<u64>) -> Result<(), OpenErrorKind> {
    if range.start == 0 || range.is_empty() || !(range.start | range.end).is_multiple_of(MIB) {
        return Err(damaged("its log or one of its regions is misplaced"));
    }
    Ok(())
}
