//! A sparse extent: a directory of tables of grains. A stream-optimised one compresses each grain,
//! and may have its directory at the end, where a copy of the header says. ESXi's `vmfsSparse`
//! differs from the hosted kind in its header and the length of its tables.

use std::io;
use std::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::{COPY_IT, bytes, damaged, unsupported};
use crate::host::Host;
use crate::mapped::{CHECKED_TABLE_BYTES, Compression, Driver, Entry, Layout, MAX_SIZE, Opened};
use crate::{Format, OpenErrorKind, SECTOR_SIZE};

pub(super) const MAGIC: [u8; 4] = *b"KDMV";
const MAX_VERSION: u32 = 3;
const CHECKS_LINE_ENDS: u32 = 1 << 0;
const HAS_ZERO_GRAINS: u32 = 1 << 2;
const COMPRESSED: u32 = 1 << 16;
const HAS_MARKERS: u32 = 1 << 17;
const DEFLATE: u16 = 1;
const LINE_ENDS: [u8; 4] = *b"\n \r\n";
const DIRECTORY_AT_END: u64 = u64::MAX;
/// The footer is followed by the marker that ends the stream.
const FOOTER_FROM_END: u64 = 2 * SECTOR_SIZE;

pub(super) const VMFS_MAGIC: [u8; 4] = *b"COWD";
const VMFS_VERSION: u32 = 1;
const VMFS_TABLE_ENTRIES: u64 = 4096;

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

/// ESXi's header. Places and sizes are in sectors.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct VmfsHeader {
    magic: [u8; 4],
    version: U32,
    flags: U32,
    capacity: U32,
    grain_size: U32,
    directory: U32,
    tables: U32,
}

/// What either header says. Places and sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grains {
    pub size: u64,
    pub grain_size: u64,
    pub directory: u64,
    pub table_length: u64,
    has_zero_grains: bool,
    is_compressed: bool,
    is_unclean: bool,
}

impl SparseHeader {
    pub fn read(host: &Host) -> Result<Self, OpenErrorKind> {
        let header: Self = host.read_value(0)?;
        if header.magic != MAGIC {
            return Err(OpenErrorKind::NotOfFormat(Format::Vmdk));
        } else if !header.has_footer() {
            return Ok(header);
        }
        header.grains()?;
        let footer: Self = host.read_value(host.length().saturating_sub(FOOTER_FROM_END))?;
        if footer.magic != MAGIC {
            return Err(damaged(
                "its footer is missing, so it is probably truncated",
            ));
        }
        Ok(footer)
    }

    pub fn has_footer(&self) -> bool {
        self.directory == DIRECTORY_AT_END
    }

    pub fn has_markers(&self) -> bool {
        self.magic == MAGIC && self.flags & HAS_MARKERS != 0 && self.is_compressed()
    }

    fn is_compressed(&self) -> bool {
        self.flags & COMPRESSED != 0 || self.compression == DEFLATE
    }

    /// What comes before the first grain.
    pub fn overhead(&self) -> u64 {
        bytes(self.overhead)
    }

    pub fn descriptor(&self) -> Range<u64> {
        let start = bytes(self.descriptor_offset);
        start..start.saturating_add(bytes(self.descriptor_size))
    }

    pub fn grains(&self) -> Result<Grains, OpenErrorKind> {
        let remedy = "convert it with `qemu-img convert`";
        if self.flags & CHECKS_LINE_ENDS != 0 && self.line_ends != LINE_ENDS {
            return Err(damaged("it was transferred as text"));
        } else if self.version > MAX_VERSION {
            return Err(unsupported(&format!("version {}", self.version), remedy));
        } else if self.compression > DEFLATE {
            return Err(unsupported("an unknown compression type", remedy));
        }
        let grains = Grains {
            size: bytes(self.capacity),
            grain_size: bytes(self.grain_size),
            directory: bytes(self.directory),
            table_length: self.table_entries.get().into(),
            has_zero_grains: self.flags & HAS_ZERO_GRAINS != 0,
            is_compressed: self.is_compressed(),
            is_unclean: self.unclean != 0,
        };
        grains.checked(MAX_TABLE_ENTRIES)
    }
}

impl Grains {
    pub fn read_vmfs(host: &Host) -> Result<Self, OpenErrorKind> {
        let header: VmfsHeader = host.read_value(0)?;
        if header.version != VMFS_VERSION {
            return Err(unsupported(&format!("version {}", header.version), COPY_IT));
        }
        let grains = Self {
            size: bytes(header.capacity),
            grain_size: bytes(header.grain_size),
            directory: bytes(header.directory),
            table_length: VMFS_TABLE_ENTRIES,
            has_zero_grains: false,
            is_compressed: false,
            is_unclean: false,
        };
        if grains.checked(VMFS_TABLE_ENTRIES)?.tables() > header.tables.into() {
            return Err(damaged("its directory is too small for its size"));
        }
        Ok(grains)
    }

    fn checked(self, max_table_length: u64) -> Result<Self, OpenErrorKind> {
        if !self.grain_size.is_power_of_two()
            || self.grain_size > MAX_GRAIN_SECTORS * SECTOR_SIZE
            || !(1..=max_table_length).contains(&self.table_length)
            || !(1..=MAX_SIZE).contains(&self.size)
        {
            return Err(damaged(
                "its size, or that of its grains or tables, is absurd",
            ));
        }
        Ok(self)
    }

    pub fn tables(&self) -> u64 {
        self.size.div_ceil(self.grain_size * self.table_length)
    }

    /// A disk's `parts` share the limits, or a descriptor could multiply the work.
    pub fn check_tables(&self, parts: u64) -> Result<(), OpenErrorKind> {
        if self.tables() > MAX_TABLES / parts {
            return Err(damaged("the number of its tables is absurd"));
        }
        Ok(())
    }

    /// What an entry of a table or of the directory means, unless it names a sector.
    pub fn without_data(&self, sector: U32) -> Option<Entry> {
        match sector.get() {
            0 => Some(Entry::default()),
            ZERO_GRAIN if self.has_zero_grains => Some(Entry(Entry::ZERO)),
            _ => None,
        }
    }

    pub fn layout(&self) -> Layout {
        Layout {
            size: self.size,
            cluster_size: self.grain_size,
            slice_length: self.table_length,
            compression: self.is_compressed.then_some(Compression::Grain),
            variant: if self.is_compressed {
                "stream-optimised"
            } else {
                "sparse"
            },
            is_unclean: self.is_unclean,
            ..Layout::default()
        }
    }

    /// Checks the last tables, which are the first to suffer if the file is cut short.
    pub fn open(self, host: &Host, parts: u64) -> Result<Opened, OpenErrorKind> {
        self.check_tables(parts)?;
        host.require(self.directory, self.tables() * ENTRY_SIZE)?;
        let directory: Vec<U32> = host.read_list(self.directory, self.tables())?;
        let present = directory.iter().enumerate().rev().filter(|it| *it.1 != 0);
        let mut entries = vec![Entry::default(); self.table_length as usize];
        let budget = CHECKED_TABLE_BYTES / (self.table_length.max(MAX_TABLE_ENTRIES) * ENTRY_SIZE);
        for (index, _) in present.take(budget.div_ceil(parts) as usize) {
            self.load(host, index as u64 * self.table_length, &mut entries)?;
        }
        Ok((self.layout(), Box::new(self)))
    }
}

impl Driver for Grains {
    fn skip_absent(&self, host: &Host, grains: Range<u64>) -> io::Result<u64> {
        let length = self.table_length;
        let (first, end) = (grains.start / length, grains.end.div_ceil(length));
        let start = self.directory + first * ENTRY_SIZE;
        let tables: Vec<U32> = host.read_list(start, (end - first).min(TABLES_PER_STEP))?;
        // A new image has all its tables, in one hole of the file.
        let (mut hole, mut index) = (0..0, first);
        for sector in tables {
            if sector == ZERO_GRAIN {
                break;
            }
            let table = bytes(sector);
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
        let index = first / self.table_length;
        let table: U32 = host.read_value(self.directory + index * ENTRY_SIZE)?;
        if let Some(entry) = self.without_data(table) {
            entries.fill(entry);
            return Ok(());
        }
        host.require(bytes(table), self.table_length * ENTRY_SIZE)?;
        let sectors: Vec<U32> = host.read_list(bytes(table), self.table_length)?;
        for ((grain, entry), sector) in (first..).zip(entries).zip(sectors) {
            let within_disk = self.size.saturating_sub(grain * self.grain_size);
            let offset = bytes(sector);
            *entry = match self.without_data(sector) {
                _ if within_disk == 0 => break,
                Some(entry) => entry,
                None if self.is_compressed => {
                    host.require(offset, 1)?;
                    Entry(Entry::COMPRESSED | offset)
                }
                None => {
                    host.require(offset, within_disk.min(self.grain_size))?;
                    Entry(offset)
                }
            };
        }
        Ok(())
    }
}
