//! VHDX, as Microsoft's [MS-VHDX] describes it.
//!
//! A block allocation table (BAT) gives each block's place in the file. Every change to what a
//! reader can see of it, or of the metadata, goes through the log. The log is emptied again before
//! the commit ends, as most tools refuse a file whose log isn't empty.
//!
//! A log that a crash left behind is replayed in memory on opening, and in the file before the
//! first write. So reading such an image gives the right data and leaves it as it was.

mod check;
mod create;
mod differencing;
mod header;
mod log;
mod metadata;

use std::fmt::Display;
use std::io;
use std::ops::Range;

use uuid::Uuid;
use zerocopy::little_endian::U64;

use crate::host::{Host, Patch};
use crate::mapped::{
    Access, Allocation, Changes, Driver, Entry, Ids, Layout, Opened, Pages, Space, check_size,
    copy_table, count_empty,
};
use crate::{Format, OpenErrorKind};
pub(crate) use create::create;
use differencing::Differencing;
use header::{BAT, Headers, METADATA, REGION_TABLE_OFFSETS, Region, Regions, new_guid};
use metadata::{Extras, MAX_DISK_SIZE, Metadata};

type Guid = [u8; 16];

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const MAX_FILE_SIZE: u64 = 2 * MAX_DISK_SIZE;

const ENTRY_SIZE: u64 = 8;
const STATE: u64 = 0b111;
const NOT_PRESENT: u64 = 0;
/// The four states below this one all read as zeros, where there is no parent.
const LAST_EMPTY_STATE: u64 = 3;
/// What early drafts of the format called "unmapped", and old QEMU wrote.
const OLD_UNMAPPED: u64 = 5;
const FULLY_PRESENT: u64 = 6;
const PARTLY_PRESENT: u64 = 7;
const BLOCK_OFFSET: u64 = !(MIB - 1);

const COPY_IT: &str = "on Hyper-V, make a plain copy of it with `Convert-VHD`";
const TOO_LARGE: &str = "use several disks, or qcow2";

#[derive(Debug)]
struct Vhdx {
    headers: Headers,
    regions: Regions,
    bat: Range<u64>,
    metadata: Metadata,
    /// Where in the file the disk's size is.
    size_at: u64,
    /// How many have valid entries. That is more than the disk has while it grows.
    blocks: u64,
    space: Space,
    /// The log's entry, which the host's patches mirror, until it has been applied and emptied.
    unsettled: Option<Guid>,
}

pub(crate) fn open(host: &Host, access: Access) -> Result<Opened, OpenErrorKind> {
    let headers = Headers::read(host)?;
    let unsettled = Some(headers.current.log).filter(|&log| log != Guid::default());
    let mut length = host.length();
    if unsettled.is_some() && access.locked {
        length = log::replay(host, &headers.current)?;
    }
    let regions = Regions::read(host)?;
    let (bat, metadata_region) = (regions.find(BAT)?, regions.find(METADATA)?);
    check::require(&metadata_region, length)?;
    let (
        metadata,
        Extras {
            size_at,
            disk_id,
            parent,
        },
    ) = Metadata::read(host, metadata_region)?;
    if metadata.used_bat_bytes() > bat.end - bat.start {
        return Err(damaged("its BAT is too small for its size"));
    }
    let mut image = Vhdx {
        headers,
        regions,
        bat,
        metadata,
        size_at,
        blocks: metadata.blocks(),
        space: Space { end: length },
        unsettled,
    };
    if access.locked {
        image.space.end = image.check(host, length)?;
    }
    let layout = Layout {
        size: metadata.size,
        cluster_size: metadata.block_size,
        slice_length: log::SECTOR / ENTRY_SIZE,
        is_fixed: metadata.is_fixed,
        logical_block_size: Some(metadata.logical_sector),
        physical_block_size: Some(metadata.physical_sector.max(metadata.logical_sector)),
        variant: if metadata.is_fixed {
            "fixed"
        } else {
            "dynamic"
        },
        is_unclean: unsettled.is_some(),
        parent,
        ids: Ids {
            disk: disk_id.map(|id| Uuid::from_bytes_le(id).into_bytes()),
            link: Some(Uuid::from_bytes_le(image.headers.current.data_write).as_u128()),
        },
        ..Layout::default()
    };
    if metadata.has_parent {
        return Ok(Differencing::open(image, layout));
    }
    Ok((layout, Box::new(image)))
}

fn damaged(reason: impl Display) -> OpenErrorKind {
    OpenErrorKind::Damaged {
        format: Format::Vhdx,
        reason: reason.to_string(),
    }
}

fn unsupported(feature: String, remedy: &'static str) -> OpenErrorKind {
    OpenErrorKind::Unsupported {
        format: Format::Vhdx,
        feature,
        remedy,
    }
}

impl Vhdx {
    /// Makes all earlier writes durable, and puts sectors in the empty log. They then read as
    /// written, and [`Self::settle`] makes them so.
    fn stage(&mut self, host: &Host, sectors: Vec<(u64, Vec<u8>)>) -> io::Result<()> {
        // The entry means nothing until the header names it, so it needs no sync before it.
        let guid = new_guid();
        let entry = log::encode(guid, self.space.end, &sectors);
        host.write(self.headers.current.log_range().start, &entry[..])?;
        host.sync()?;
        let patches = sectors.into_iter().map(|(offset, bytes)| Patch {
            range: offset..offset + log::SECTOR,
            bytes: Some(bytes),
        });
        host.set_patches(patches.collect());
        self.unsettled = Some(guid);
        Ok(())
    }

    fn stage_regions(&mut self, host: &Host, regions: &Regions) -> io::Result<()> {
        let mut pages = Pages::new(log::SECTOR);
        for offset in REGION_TABLE_OFFSETS {
            pages.set(host, offset, &regions.sealed())?;
        }
        self.stage(host, pages.by_offset.into_iter().collect())
    }

    /// Applies the log and empties it.
    fn settle(&mut self, host: &Host) -> io::Result<()> {
        let Some(guid) = self.unsettled else {
            return Ok(());
        };
        if self.headers.current.log != guid {
            self.headers.update(host, |header| header.log = guid)?;
        }
        host.apply_patches()?;
        (self.headers).update(host, |header| header.log = Guid::default())?;
        self.unsettled = None;
        Ok(())
    }
}

impl Driver for Vhdx {
    fn load(&self, host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind> {
        let end = self.blocks.min(first + entries.len() as u64);
        if first >= end {
            return Ok(());
        }
        let start = self.metadata.entry_at(first);
        let count = (self.metadata.bat_bytes(end) - start) / ENTRY_SIZE;
        let found: Vec<U64> = host.read_list(self.bat.start.saturating_add(start), count)?;
        for (block, entry) in (first..end).zip(entries) {
            let found =
                found[((self.metadata.entry_at(block) - start) / ENTRY_SIZE) as usize].get();
            if found & STATE == FULLY_PRESENT {
                *entry = Entry::owned(found & BLOCK_OFFSET & Entry::OFFSET);
            }
        }
        Ok(())
    }

    fn skip_absent(&self, host: &Host, blocks: Range<u64>) -> io::Result<u64> {
        let at = |offset| self.bat.start.saturating_add(offset);
        let start = self.metadata.entry_at(blocks.start);
        let bytes = at(start)..at(self.metadata.bat_bytes(blocks.end));
        let index = start / ENTRY_SIZE + count_empty(host, bytes, ENTRY_SIZE, 0)?;
        // Each chunk's entries are followed by that of its bitmap.
        Ok(index - index / (self.metadata.blocks_per_chunk() + 1))
    }

    fn prepare(&mut self, host: &Host) -> io::Result<()> {
        // A differencing disk learns from these that its parent has changed.
        self.headers.update(host, |header| {
            (header.file_write, header.data_write) = (new_guid(), new_guid());
        })?;
        host.extend(self.space.end)?;
        self.settle(host)?;
        if !self.regions.has_both_copies {
            self.stage_regions(host, &self.regions.clone())?;
            self.regions.has_both_copies = true;
        }
        self.settle(host)
    }

    fn allocate(&mut self, host: &Host, length: u64) -> io::Result<Allocation> {
        self.space.take(host, length)
    }

    fn commit(&mut self, host: &Host, changes: &Changes) -> io::Result<()> {
        self.settle(host)?;
        let mut pages = Pages::new(log::SECTOR);
        for (&block, change) in changes {
            let entry = change.new.space().map_or(0, |space| space | FULLY_PRESENT);
            let offset = self.bat.start + self.metadata.entry_at(block);
            pages.set(host, offset, &entry.to_le_bytes())?;
        }
        let mut sectors = pages.by_offset.into_iter();
        while sectors.len() != 0 {
            self.stage(host, sectors.by_ref().take(log::MAX_SECTORS).collect())?;
            self.settle(host)?;
        }
        Ok(())
    }

    fn make_room(&mut self, host: &Host, size: u64) -> io::Result<u64> {
        check_size(size, MAX_DISK_SIZE, TOO_LARGE)?;
        self.settle(host)?;
        let blocks = size.div_ceil(self.metadata.block_size).max(self.blocks);
        let [old, new] = [self.blocks, blocks].map(|blocks| self.metadata.bat_bytes(blocks));
        if new <= self.bat.end - self.bat.start {
            host.zero(self.bat.start + old..self.bat.start + new, false)?;
        } else {
            let length = new.next_multiple_of(MIB);
            let start = self.space.take_zeroed(host, length)?;
            copy_table(host, self.bat.start, start, old)?;
            let mut regions = self.regions.clone();
            regions.list.retain(|region| region.kind != BAT);
            regions
                .list
                .insert(0, Region::new(BAT, start..start + length));
            self.stage_regions(host, &regions)?;
            (self.regions, self.bat) = (regions, start..start + length);
        }
        let held = std::mem::replace(&mut self.blocks, blocks) * self.metadata.block_size;
        self.settle(host).map(|()| held)
    }

    fn set_size(&mut self, host: &Host, size: u64) -> io::Result<()> {
        self.settle(host)?;
        let mut pages = Pages::new(log::SECTOR);
        pages.set(host, self.size_at, &size.to_le_bytes())?;
        self.stage(host, pages.by_offset.into_iter().collect())?;
        self.settle(host)
    }

    fn close(&mut self, host: &Host) -> io::Result<()> {
        self.settle(host)
    }
}
