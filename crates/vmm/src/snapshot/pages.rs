//! Memory in a snapshot: a record for each run of pages that are not all zeros.

use std::io;

use stent_devices::memory::{HostMemory, PAGE_SIZE, PageMap};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::file::{Flaw, Writer, kind};
use crate::machine::Blueprint;

/// Small enough to stay in the cache from its copying to its writing. A word of a bitmap covers it.
const PIECE: usize = u64::BITS as usize * PAGE_SIZE;
pub(super) const STRETCH: usize = 64 * PIECE;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Place {
    /// An index into the blueprint's regions.
    region: U32,
    offset: U64,
}

pub(super) struct Copier {
    map: PageMap,
    buffer: Vec<u8>,
}

impl Copier {
    pub fn new() -> Self {
        Self {
            map: PageMap::open(),
            buffer: vec![0; PIECE],
        }
    }

    /// Writes what a region holds in the [`STRETCH`] at `offset`, and gives how much it had to read.
    pub fn write(
        &mut self,
        writer: &mut Writer<'_>,
        source: (u32, &HostMemory),
        offset: usize,
    ) -> io::Result<usize> {
        let (mut touched, mut read) = ([u64::MAX; STRETCH / PIECE], 0);
        (self.map).keep_touched(source.1, offset / PAGE_SIZE, &mut touched);
        let pieces = (offset..source.1.size()).step_by(PIECE).zip(touched);
        for (offset, _) in pieces.filter(|&(_, pages)| pages != 0) {
            write_piece(writer, source, offset, &mut self.buffer)?;
            read += PIECE;
        }
        Ok(read)
    }
}

fn write_piece(
    writer: &mut Writer<'_>,
    (region, memory): (u32, &HostMemory),
    offset: usize,
    buffer: &mut [u8],
) -> io::Result<()> {
    static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
    let source = memory.bytes().offset(offset).map_err(io::Error::other)?;
    let length = source.copy_to(buffer);
    let is_used: Vec<_> = (buffer[..length].chunks(PAGE_SIZE).map(|page| page != ZEROS)).collect();
    let mut start = 0;
    for run in is_used.chunk_by(|first, second| first == second) {
        let end = length.min(start + run.len() * PAGE_SIZE);
        if run[0] {
            let place = Place {
                region: region.into(),
                offset: ((offset + start) as u64).into(),
            };
            writer.record(kind::PAGES, &[place.as_bytes(), &buffer[start..end]])?;
        }
        start = end;
    }
    Ok(())
}

/// A record's region, the offset in that, and the bytes that belong there.
pub(super) fn parse<'a>(
    record: &'a [u8],
    blueprint: &Blueprint,
) -> Result<(usize, usize, &'a [u8]), Flaw> {
    let parsed = Place::ref_from_prefix(record)
        .ok()
        .and_then(|(place, bytes)| {
            let (region, offset) = (place.region.get() as usize, place.offset.get());
            let room = blueprint.regions.get(region)?.bytes.checked_sub(offset)?;
            (bytes.len() as u64 <= room).then_some((region, offset as usize, bytes))
        });
    parsed.ok_or_else(|| Flaw::Corrupt("it has pages outside the guest's memory".into()))
}
