//! The log: a ring of entries, each of which changes some 4 KiB sectors of the file at once.
//!
//! An entry is a header, descriptors and then data sectors. It counts only if it is whole and
//! carries the GUID that the file's header names. Its tail says which earlier ones go with it.

use std::collections::BTreeMap;
use std::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::header::{REGION_TABLE_OFFSETS, VhdxHeader, is_sealed, seal};
use super::{Guid, MAX_FILE_SIZE, MIB, damaged, unsupported};
use crate::OpenErrorKind;
use crate::host::{Host, Patch};

pub(super) const SECTOR: u64 = 4096;
/// As many descriptors as share a sector with the entry's header.
pub(super) const MAX_SECTORS: usize = 126;
/// Hyper-V's logs are 1 MiB, and hold far fewer changes.
const MAX_LOG_SIZE: u64 = 16 * MIB;
const MAX_PATCHES: usize = 8192;

const ENTRY: [u8; 4] = *b"loge";
const DATA_DESCRIPTOR: [u8; 4] = *b"desc";
const ZERO_DESCRIPTOR: [u8; 4] = *b"zero";
const DATA: [u8; 4] = *b"data";

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EntryHeader {
    signature: [u8; 4],
    checksum: U32,
    length: U32,
    tail: U32,
    sequence: U64,
    descriptors: U32,
    reserved: U32,
    log: Guid,
    /// The file was durably this long.
    flushed_length: U64,
    /// The file must be made this long.
    needed_length: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Descriptor {
    signature: [u8; 4],
    trailing_bytes: [u8; 4],
    /// For zeros, their length.
    leading_bytes: [u8; 8],
    offset: U64,
    sequence: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct DataSector {
    signature: [u8; 4],
    sequence_high: U32,
    middle_bytes: [u8; 4084],
    sequence_low: U32,
}

/// The first entry of a log, with up to [`MAX_SECTORS`] by their offsets.
pub(super) fn encode(log: Guid, file_length: u64, sectors: &[(u64, Vec<u8>)]) -> Vec<u8> {
    const SEQUENCE: u32 = 1;
    let length = (1 + sectors.len() as u64) * SECTOR;
    let header = EntryHeader {
        signature: ENTRY,
        length: (length as u32).into(),
        sequence: u64::from(SEQUENCE).into(),
        descriptors: (sectors.len() as u32).into(),
        log,
        flushed_length: file_length.into(),
        needed_length: file_length.into(),
        ..EntryHeader::new_zeroed()
    };
    let (mut entry, mut data) = (header.as_bytes().to_vec(), Vec::new());
    for (offset, bytes) in sectors {
        let mut descriptor = Descriptor {
            signature: DATA_DESCRIPTOR,
            offset: U64::new(*offset),
            sequence: header.sequence,
            ..Descriptor::new_zeroed()
        };
        let mut sector = DataSector {
            signature: DATA,
            sequence_low: SEQUENCE.into(),
            ..DataSector::new_zeroed()
        };
        let (leading, rest) = bytes.split_at(descriptor.leading_bytes.len());
        let (middle, trailing) = rest.split_at(sector.middle_bytes.len());
        descriptor.leading_bytes.copy_from_slice(leading);
        sector.middle_bytes.copy_from_slice(middle);
        descriptor.trailing_bytes.copy_from_slice(trailing);
        entry.extend(descriptor.as_bytes());
        data.extend(sector.as_bytes());
    }
    entry.resize(SECTOR as usize, 0);
    entry.append(&mut data);
    seal(entry, length)
}

/// Has the host's file read as the log says that it should, and returns the length it should have.
pub(super) fn replay(host: &Host, header: &VhdxHeader) -> Result<u64, OpenErrorKind> {
    let range = header.log_range();
    let length = range.end - range.start;
    host.require(range.start, length)?;
    if length > MAX_LOG_SIZE {
        return Err(too_long());
    }
    let log = Log {
        bytes: host.read_list(range.start, length)?,
        guid: header.log,
    };
    // QEMU names a log before it writes the first entry, so there may be none.
    let sequence = log.active_sequence();
    let Some((_, head)) = sequence.last() else {
        return Ok(host.length());
    };
    host.require(0, head.flushed_length.get())?;
    let needed = head.needed_length.get().max(host.length());

    let mut patches = Vec::new();
    for &(start, header) in &sequence {
        if patches.len() + header.descriptors.get() as usize > MAX_PATCHES {
            return Err(too_long());
        }
        patches.extend(decode(&log.entry(start, &header), &header).unwrap_or_default());
    }
    let is_misplaced = |Range { start, end }: &Range<u64>| {
        *start < REGION_TABLE_OFFSETS[0]
            || *end > needed
            || *start < range.end && range.start < *end
    };
    if needed > MAX_FILE_SIZE || patches.iter().any(|patch| is_misplaced(&patch.range)) {
        return Err(damaged("its log would write where nothing may"));
    }
    host.set_patches(patches);
    Ok(needed)
}

fn too_long() -> OpenErrorKind {
    unsupported(
        "a huge log to replay".into(),
        "let Hyper-V replay it, with `Mount-VHD` and `Dismount-VHD`, and copy it again",
    )
}

struct Log {
    bytes: Vec<u8>,
    guid: Guid,
}

impl Log {
    fn sector(&self, position: usize) -> &[u8] {
        &self.bytes[position % self.bytes.len()..][..SECTOR as usize]
    }

    fn entry(&self, start: usize, header: &EntryHeader) -> Vec<u8> {
        let positions = (start..start + header.length.get() as usize).step_by(SECTOR as usize);
        let sectors: Vec<_> = positions.map(|position| self.sector(position)).collect();
        sectors.concat()
    }

    /// The header of the valid entry that starts here.
    fn header_at(&self, start: usize) -> Option<EntryHeader> {
        let (header, _) = EntryHeader::read_from_prefix(self.sector(start)).ok()?;
        let (length, step) = (header.length.get() as usize, SECTOR as usize);
        // No entry has another's header in it. Looking for one first keeps the search linear.
        let mut inside = (start + step..start + length).step_by(step);
        let is_plausible = header.signature == ENTRY
            && header.log == self.guid
            && header.sequence != 0
            && (step..=self.bytes.len()).contains(&length)
            && length.is_multiple_of(step)
            && !inside.any(|position| self.sector(position).starts_with(&ENTRY));
        let entry = is_plausible.then(|| self.entry(start, &header))?;
        (is_sealed(&entry, ENTRY) && descriptors(&entry, &header).is_some()).then_some(header)
    }

    /// The newest entry that can be reached from its tail, and those on the way, oldest first.
    fn active_sequence(&self) -> Vec<(usize, EntryHeader)> {
        let starts = (0..self.bytes.len()).step_by(SECTOR as usize);
        let by_end: BTreeMap<_, _> = starts
            .filter_map(|start| Some((start, self.header_at(start)?)))
            .map(|it| ((it.0 + it.1.length.get() as usize) % self.bytes.len(), it))
            .collect();
        let mut heads: Vec<_> = by_end.values().copied().collect();
        heads.sort_by_key(|(_, header)| header.sequence.get());
        while let Some(head) = heads.pop() {
            let mut sequence = vec![head];
            while let Some(&(start, header)) = sequence.last() {
                if start == head.1.tail.get() as usize {
                    sequence.reverse();
                    return sequence;
                }
                match by_end.get(&start) {
                    Some(&earlier) if earlier.1.sequence == header.sequence - 1 => {
                        sequence.push(earlier);
                    }
                    _ => break,
                }
            }
        }
        Vec::new()
    }
}

/// An entry's descriptors and data sectors, if they are all its own.
fn descriptors<'a>(
    entry: &'a [u8],
    header: &EntryHeader,
) -> Option<(&'a [Descriptor], &'a [DataSector])> {
    let count = header.descriptors.get() as usize;
    let rest = &entry[size_of::<EntryHeader>()..];
    let (descriptors, rest) = <[Descriptor]>::ref_from_prefix_with_elems(rest, count).ok()?;
    let with_data = descriptors
        .iter()
        .filter(|it| it.signature == DATA_DESCRIPTOR);
    let rest = &rest[rest.len() % SECTOR as usize..];
    let (sectors, _) = <[DataSector]>::ref_from_prefix_with_elems(rest, with_data.count()).ok()?;
    let are_valid = descriptors.iter().all(|descriptor| {
        [DATA_DESCRIPTOR, ZERO_DESCRIPTOR].contains(&descriptor.signature)
            && descriptor.sequence == header.sequence
            && descriptor.offset.get().is_multiple_of(SECTOR)
    }) && sectors.iter().all(|sector| {
        let [high, low] = [sector.sequence_high, sector.sequence_low].map(u64::from);
        sector.signature == DATA && header.sequence == high << 32 | low
    });
    are_valid.then_some((descriptors, sectors))
}

fn decode(entry: &[u8], header: &EntryHeader) -> Option<Vec<Patch>> {
    let (descriptors, mut sectors) = descriptors(entry, header)?;
    let patches = descriptors.iter().map(|it| {
        let (length, bytes) = if it.signature == DATA_DESCRIPTOR {
            let middle = &sectors.split_off_first()?.middle_bytes;
            let bytes = [&it.leading_bytes[..], middle, &it.trailing_bytes].concat();
            (SECTOR, Some(bytes))
        } else {
            (u64::from_le_bytes(it.leading_bytes), None)
        };
        let range = it.offset.get()..it.offset.get().saturating_add(length);
        Some(Patch { range, bytes })
    });
    patches.collect()
}
