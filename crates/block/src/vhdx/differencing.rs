//! A differencing disk, such as a checkpoint's `.avhdx`, for reading.
//!
//! A block may be only partly present, and then its chunk's bitmap has a bit for each sector. So
//! each sector is a cluster here.

use std::io;
use std::ops::Range;

use encoding_rs::UTF_16LE;
use uuid::{Uuid, uuid};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::{
    BLOCK_OFFSET, COPY_IT, FULLY_PRESENT, Guid, MIB, NOT_PRESENT, PARTLY_PRESENT, STATE, Vhdx,
    damaged, unsupported,
};
use crate::OpenErrorKind;
use crate::host::Host;
use crate::mapped::{Driver, Entry, Layout, Opened, Parent, enter_sectors};

const VHDX_LOCATOR: Guid = uuid!("B04AEFB7-D19E-4A81-B789-25B8E9445913").to_bytes_le();
/// In the order in which they are to be tried.
const PATH_KEYS: [&str; 3] = ["relative_path", "volume_path", "absolute_win32_path"];
const LINK_KEYS: [&str; 2] = ["parent_linkage", "parent_linkage2"];

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct LocatorHeader {
    kind: Guid,
    reserved: U16,
    count: U16,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Pair {
    key_offset: U32,
    value_offset: U32,
    key_length: U16,
    value_length: U16,
}

/// Reads the metadata's parent locator.
pub(super) fn parent(locator: &[u8]) -> Result<Parent, OpenErrorKind> {
    let invalid = || damaged("its parent locator is invalid");
    let (header, rest) = LocatorHeader::ref_from_prefix(locator).map_err(|_| invalid())?;
    if header.kind != VHDX_LOCATOR {
        return Err(unsupported("an unknown kind of parent".into(), COPY_IT));
    }
    let (pairs, _) = <[Pair]>::ref_from_prefix_with_elems(rest, header.count.get().into())
        .map_err(|_| invalid())?;
    let text = |offset: U32, length: U16| {
        let bytes = locator.get(offset.get() as usize..)?;
        let (text, _) = UTF_16LE.decode_without_bom_handling(bytes.get(..length.get().into())?);
        Some(text.into_owned())
    };
    let value = |key: &&str| {
        let mut pairs = (pairs.iter()).filter(|it| usize::from(it.key_length) == 2 * key.len());
        let pair = pairs.find(|it| text(it.key_offset, it.key_length).as_deref() == Some(key))?;
        text(pair.value_offset, pair.value_length).filter(|it| !it.is_empty())
    };
    let links = LINK_KEYS.iter().filter_map(value);
    let links = Vec::from_iter(links.filter_map(|it| Some(Uuid::try_parse(&it).ok()?.as_u128())));
    if links.is_empty() {
        return Err(invalid());
    }
    let names = PATH_KEYS.iter().filter_map(value).map(Into::into).collect();
    Ok(Parent { names, links })
}

#[derive(Debug)]
pub(super) struct Differencing(Vhdx);

impl Differencing {
    pub fn open(image: Vhdx, layout: Layout) -> Opened {
        let sector = u64::from(image.metadata.logical_sector);
        let layout = Layout {
            cluster_size: sector,
            // No block is smaller.
            slice_length: MIB / sector,
            variant: "differencing",
            ..layout
        };
        (layout, Box::new(Self(image)))
    }

    fn sectors_per_block(&self) -> u64 {
        self.0.metadata.block_size / u64::from(self.0.metadata.logical_sector)
    }

    fn bat_entry(&self, host: &Host, offset: u64) -> io::Result<(u64, u64)> {
        let entry: U64 = host.read_value(self.0.bat.start.saturating_add(offset))?;
        let start = entry.get() & BLOCK_OFFSET & Entry::OFFSET;
        Ok((entry.get() & STATE, start))
    }
}

impl Driver for Differencing {
    fn load(&self, host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind> {
        let (metadata, per_block) = (&self.0.metadata, self.sectors_per_block());
        let (block, sector) = (first / per_block, u64::from(metadata.logical_sector));
        let (state, start) = self.bat_entry(host, metadata.entry_at(block))?;
        let start = start + first % per_block * sector;
        match state {
            NOT_PRESENT => {}
            FULLY_PRESENT => enter_sectors(entries, start, sector, |_| true),
            PARTLY_PRESENT => {
                let (state, bitmap) = self.bat_entry(host, metadata.bitmap_entry_at(block))?;
                if state != FULLY_PRESENT {
                    return Err(damaged("a block lacks its sector bitmap"));
                }
                let within = first % (metadata.blocks_per_chunk() * per_block);
                let bits: Vec<u8> =
                    host.read_list(bitmap + within / 8, entries.len() as u64 / 8)?;
                enter_sectors(entries, start, sector, |at| {
                    bits[at / 8] >> (at % 8) & 1 != 0
                });
            }
            // The guest has zeroed or trimmed it, which hides the parent's.
            _ => entries.fill(Entry(Entry::ZERO)),
        }
        Ok(())
    }

    fn skip_absent(&self, host: &Host, sectors: Range<u64>) -> io::Result<u64> {
        let per_block = self.sectors_per_block();
        let blocks = sectors.start / per_block..sectors.end.div_ceil(per_block);
        Ok(self.0.skip_absent(host, blocks)? * per_block)
    }
}
