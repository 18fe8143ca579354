//! A new, empty image: the header section, the log, the metadata and the BAT, as Hyper-V orders them.

use std::io;
use std::ops::Range;

use zerocopy::IntoBytes;
use zerocopy::little_endian::{U16, U64};

use super::header::{
    BAT, FILE_SIGNATURE, HEADER_OFFSETS, METADATA, REGION_TABLE_OFFSETS, Region, Regions,
    VhdxHeader, new_guid,
};
use super::metadata::{BLOCK_SIZES, MAX_DISK_SIZE, Metadata, SECTOR_SIZES};
use super::{FULLY_PRESENT, MIB, TOO_LARGE};
use crate::NewImage;
use crate::error::invalid;
use crate::host::Host;
use crate::mapped::check_size;

/// Hyper-V's.
const DEFAULT_BLOCK_SIZE: u64 = 32 * MIB;
const LOG: Range<u64> = MIB..2 * MIB;
const METADATA_REGION: Range<u64> = 2 * MIB..3 * MIB;

pub(crate) fn create(host: &Host, size: u64, new: &NewImage) -> io::Result<()> {
    check_size(size, MAX_DISK_SIZE, TOO_LARGE)?;
    let [small, large] = SECTOR_SIZES;
    let logical_sector = new.sector_size.unwrap_or(small);
    let metadata = Metadata {
        size,
        block_size: new.cluster_size.unwrap_or(DEFAULT_BLOCK_SIZE),
        is_fixed: new.fixed,
        has_parent: false,
        logical_sector,
        physical_sector: (new.physical_sector_size.unwrap_or(large)).max(logical_sector),
    };
    let (block_size, blocks) = (metadata.block_size, || metadata.blocks());
    if !block_size.is_power_of_two() || !BLOCK_SIZES.contains(&block_size) {
        return Err(invalid(
            "VHDX has no such blocks; use a power of two from 1M to 256M",
        ));
    }
    let bat_length = metadata.bat_bytes(blocks()).next_multiple_of(MIB);
    let bat = METADATA_REGION.end..METADATA_REGION.end + bat_length;
    let present = if new.fixed { blocks() } else { 0 };
    host.set_length(bat.end + present * block_size)?;

    let creator: Vec<_> = "stent".encode_utf16().map(U16::new).collect();
    host.write(0, &[&FILE_SIGNATURE, creator.as_bytes()].concat()[..])?;
    let (file_write, data_write) = (new_guid(), new_guid());
    for (sequence, offset) in (1..).zip(HEADER_OFFSETS) {
        let mut header = VhdxHeader::new(LOG, sequence);
        (header.file_write, header.data_write) = (file_write, data_write);
        host.write(offset, &header.sealed()[..])?;
    }
    let regions = Regions {
        list: vec![
            Region::new(BAT, bat.clone()),
            Region::new(METADATA, METADATA_REGION),
        ],
        has_both_copies: true,
    };
    for offset in REGION_TABLE_OFFSETS {
        host.write(offset, &regions.sealed()[..])?;
    }
    host.write(METADATA_REGION.start, &metadata.encode()[..])?;

    let per_chunk = metadata.blocks_per_chunk();
    for first in (0..present).step_by(per_chunk as usize) {
        let entries: Vec<_> = (first..present.min(first + per_chunk))
            .map(|block| U64::new((bat.end + block * block_size) | FULLY_PRESENT))
            .collect();
        host.write(bat.start + metadata.entry_at(first), entries.as_bytes())?;
    }
    Ok(())
}
