//! Memory in a snapshot: a record for each run of pages that are not all zeros.

use std::io;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::file::{Flaw, Writer, kind};
use crate::plan::Blueprint;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RunHeader {
    /// An index into the blueprint's regions.
    region: U32,
    offset: U64,
}

pub(super) fn write(
    writer: &mut Writer<impl io::Write>,
    region: usize,
    offset: usize,
    run: &[u8],
) -> io::Result<()> {
    let header = RunHeader {
        region: (region as u32).into(),
        offset: (offset as u64).into(),
    };
    writer.record(kind::PAGES, &[header.as_bytes(), run])
}

/// A record's region, the offset in that, and the bytes that belong there.
pub(super) fn parse<'a>(
    record: &'a [u8],
    blueprint: &Blueprint,
) -> Result<(usize, usize, &'a [u8]), Flaw> {
    let parsed = RunHeader::ref_from_prefix(record)
        .ok()
        .and_then(|(header, bytes)| {
            let (region, offset) = (header.region.get() as usize, header.offset.get());
            let room = blueprint.regions.get(region)?.bytes.checked_sub(offset)?;
            (bytes.len() as u64 <= room).then_some((region, offset as usize, bytes))
        });
    parsed.ok_or_else(|| Flaw::Corrupt("it has pages outside the guest's memory".into()))
}
