//! A hosted sparse extent: a directory of tables of grains. A stream-optimised one compresses each
//! grain, and may have its directory at the end, where a copy of the header says.

use std::io;
use std::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::{damaged, unsupported};
use crate::host::Host;
use crate::mapped::{CHECKED_TABLE_BYTES, Compression, Driver, Entry, Layout, MAX_SIZE, Opened};
use crate::{Format, OpenErrorKind, SECTOR_SIZE};

pub(super) const MAGIC: [u8; 4] = *b"KDMV";
const MAX_VERSION: u32 = 3;
const CHECKS_LINE_ENDS: u32 = 1 << 0;
const HAS_ZERO_GRAINS: u32 = 1 << 2;
const COMPRESSED: u32 = 1 << 16;
const DEFLATE: u16 = 1;
const LINE_ENDS: [u8; 4] = *b"\n \r\n";
const DIRECTORY_AT_END: u64 = u64::MAX;
/// The footer is followed by the marker that ends the stream.
const FOOTER_FROM_END: u64 = 2 * SECTOR_SIZE;

const ENTRY_SIZE: u64 = 4;
const ZERO_GRAIN: u32 = 1;
const MAX_GRAIN_SECTORS: u64 = 4096;
const MAX_TABLE_ENTRIES: u64 = 512;
const MAX_TABLES: u64 = 4 << 20;
/// How much of the directory one search for data reads.
const TABLES_PER_STEP: u64 = 4096;

/// Places and sizes are in sectors.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct SparseHeader {
    magic: [u8; 4],
    version: U32,
    flags: U32,
    capacity: U64,
    grain_size: U64,
    descriptor_offset: U64,
    descriptor_size: U64,
    table_entries: U32,
    spare_directory: U64,
    directory: U64,
    overhead: U64,
    unclean: u8,
    line_ends: [u8; 4],
    compression: U16,
}

fn bytes(sectors: U64) -> u64 {
    sectors.get().saturating_mul(SECTOR_SIZE)
}

impl SparseHeader {
    pub fn read(host: &Host) -> Result<Self, OpenErrorKind> {
        let mut header: Self = host.read_value(0)?;
        if header.magic != MAGIC {
            return Err(OpenErrorKind::NotOfFormat(Format::Vmdk));
        }
        if header.flags & CHECKS_LINE_ENDS != 0 && header.line_ends != LINE_ENDS {
            return Err(damaged("it was transferred as text"));
        }
        if header.directory == DIRECTORY_AT_END {
            header = host.read_value(host.length().saturating_sub(FOOTER_FROM_END))?;
            if header.magic != MAGIC {
                return Err(damaged(
                    "its footer is missing, so it is probably truncated",
                ));
            }
        }
        let remedy = "convert it with `qemu-img convert`";
        if header.version > MAX_VERSION {
            return Err(unsupported(&format!("version {}", header.version), remedy));
        }
        if header.compression > DEFLATE {
            return Err(unsupported("an unknown compression type", remedy));
        }
        let (grain, entries) = (header.grain_size.get(), header.table_entries.get().into());
        if !grain.is_power_of_two()
            || grain > MAX_GRAIN_SECTORS
            || !(1..=MAX_TABLE_ENTRIES).contains(&entries)
            || !(1..=MAX_SIZE).contains(&header.size())
        {
            return Err(damaged(
                "its size, or that of its grains or tables, is absurd",
            ));
        }
        Ok(header)
    }

    pub fn size(&self) -> u64 {
        bytes(self.capacity)
    }

    pub fn descriptor(&self) -> Range<u64> {
        let start = bytes(self.descriptor_offset);
        start..start.saturating_add(bytes(self.descriptor_size))
    }

    fn table_length(&self) -> u64 {
        self.table_entries.get().into()
    }

    fn tables(&self) -> u64 {
        self.size()
            .div_ceil(bytes(self.grain_size) * self.table_length())
    }

    fn is_compressed(&self) -> bool {
        self.flags & COMPRESSED != 0 || self.compression == DEFLATE
    }

    /// Checks the last tables, which are the first to suffer if the file is cut short. A disk's
    /// `parts` share the limits, or a descriptor could multiply the work.
    pub fn open(self, host: &Host, parts: u64) -> Result<Opened, OpenErrorKind> {
        if self.tables() > MAX_TABLES / parts {
            return Err(damaged("the number of its tables is absurd"));
        }
        host.require(bytes(self.directory), self.tables() * ENTRY_SIZE)?;
        let directory: Vec<U32> = host.read_list(bytes(self.directory), self.tables())?;
        let present = directory.iter().enumerate().rev().filter(|it| *it.1 != 0);
        let mut entries = vec![Entry::default(); self.table_length() as usize];
        let budget = CHECKED_TABLE_BYTES / (MAX_TABLE_ENTRIES * ENTRY_SIZE);
        for (index, _) in present.take(budget.div_ceil(parts) as usize) {
            self.load(host, index as u64 * self.table_length(), &mut entries)?;
        }
        let layout = Layout {
            size: self.size(),
            cluster_size: bytes(self.grain_size),
            slice_length: self.table_length(),
            compression: self.is_compressed().then_some(Compression::Grain),
            variant: if self.is_compressed() {
                "stream-optimised"
            } else {
                "sparse"
            },
            is_unclean: self.unclean != 0,
            ..Layout::default()
        };
        Ok((layout, Box::new(self)))
    }
}

impl Driver for SparseHeader {
    fn skip_absent(&self, host: &Host, grains: Range<u64>) -> io::Result<u64> {
        let length = self.table_length();
        let (first, end) = (grains.start / length, grains.end.div_ceil(length));
        let start = bytes(self.directory) + first * ENTRY_SIZE;
        let tables: Vec<U32> = host.read_list(start, (end - first).min(TABLES_PER_STEP))?;
        // A new image has all its tables, in one hole of the file.
        let (mut hole, mut index) = (0..0, first);
        for sector in tables {
            let table = u64::from(sector.get()) * SECTOR_SIZE;
            if table != 0 && table < host.length() && !hole.contains(&table) {
                let extent = host.extent(table, host.length() - table)?;
                hole = table..table + if extent.allocated { 0 } else { extent.length };
            }
            if table != 0 && !(hole.contains(&table) && table + length * ENTRY_SIZE <= hole.end) {
                break;
            }
            index += 1;
        }
        Ok(index * length)
    }

    fn load(&self, host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind> {
        let is_empty =
            |sector: U32| sector == 0 || sector == ZERO_GRAIN && self.flags & HAS_ZERO_GRAINS != 0;
        let index = first / self.table_length();
        let table: U32 = host.read_value(bytes(self.directory) + index * ENTRY_SIZE)?;
        if is_empty(table) {
            return Ok(());
        }
        let table = u64::from(table.get()) * SECTOR_SIZE;
        host.require(table, self.table_length() * ENTRY_SIZE)?;
        let sectors: Vec<U32> = host.read_list(table, self.table_length())?;
        let grain_size = bytes(self.grain_size);
        for ((grain, entry), sector) in (first..).zip(entries).zip(sectors) {
            let within_disk = self.size().saturating_sub(grain * grain_size);
            let offset = u64::from(sector.get()) * SECTOR_SIZE;
            if is_empty(sector) || within_disk == 0 {
                continue;
            } else if self.is_compressed() {
                host.require(offset, 1)?;
                *entry = Entry(Entry::COMPRESSED | offset);
            } else {
                host.require(offset, within_disk.min(grain_size))?;
                *entry = Entry(offset);
            }
        }
        Ok(())
    }
}
