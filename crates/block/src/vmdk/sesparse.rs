//! A space-efficient sparse extent, which holds a snapshot on VMFS 6. VMware has not published the
//! format, so whatever is not known to be harmless is refused.

use std::io;
use std::ops::Range;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::{COPY_IT, bytes, damaged, unsupported};
use crate::host::Host;
use crate::mapped::{Driver, Entry, Layout, MAX_SIZE, Opened, count_empty};
use crate::{Format, OpenErrorKind};

pub(super) const MAGIC: [u8; 4] = 0xcafe_babe_u32.to_le_bytes();
const STATE_MAGIC: u64 = 0xcafe_cafe;
const VERSION: u64 = 0x2_0000_0001;
const GRAIN_SIZE: u64 = 4096;
const ENTRY_SIZE: u64 = 8;
const TABLE_LENGTH: u64 = 4096;
const TABLE_SIZE: u64 = TABLE_LENGTH * ENTRY_SIZE;

/// The upper half of a directory's entry whose lower half is a table's number.
const HAS_TABLE: u64 = 0x1000_0000;
/// The top four bits of a table's entry.
const UNMAPPED: u64 = 1;
const ZEROED: u64 = 2;
const ALLOCATED: u64 = 3;

#[derive(Debug, FromBytes, IntoBytes)]
#[repr(C)]
struct Region {
    start: U64,
    length: U64,
}

/// Places and sizes are in sectors.
#[derive(Debug, FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U64,
    capacity: U64,
    grain_size: U64,
    table_size: U64,
    flags: U64,
    reserved: [U64; 4],
    state: Region,
    journal_header: Region,
    journal: Region,
    directory: Region,
    tables: Region,
    free_bitmap: Region,
    back_map: Region,
    grains: Region,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct State {
    magic: U64,
    free_table: U64,
    next_transaction: U64,
    needs_replay: U64,
}

pub(super) fn open(host: &Host) -> Result<Opened, OpenErrorKind> {
    let header: Header = host.read_value(0)?;
    if !header.magic.starts_with(&MAGIC) {
        return Err(OpenErrorKind::NotOfFormat(Format::Vmdk));
    }
    let sizes = [header.grain_size, header.table_size].map(bytes);
    if header.version != VERSION || header.flags != 0 || sizes != [GRAIN_SIZE, TABLE_SIZE] {
        return Err(unsupported("an unknown kind of SESparse extent", COPY_IT));
    }
    let size = bytes(header.capacity);
    let directory_size = size.div_ceil(GRAIN_SIZE * TABLE_LENGTH) * ENTRY_SIZE;
    if !(1..=MAX_SIZE).contains(&size) || directory_size > bytes(header.directory.length) {
        return Err(damaged("its size, or that of its directory, is absurd"));
    }
    host.require(bytes(header.directory.start), directory_size)?;
    let state: State = host.read_value(bytes(header.state.start))?;
    if state.magic != STATE_MAGIC {
        return Err(damaged("its second header is missing"));
    } else if state.needs_replay != 0 {
        return Err(unsupported(
            "a journal to replay, as it was in use when it was copied",
            "shut the VM down in VMware, and copy it again",
        ));
    }
    let layout = Layout {
        size,
        cluster_size: GRAIN_SIZE,
        slice_length: TABLE_LENGTH,
        variant: "SESparse",
        ..Layout::default()
    };
    Ok((layout, Box::new(header)))
}

impl Header {
    fn directory_entry_at(&self, table: u64) -> u64 {
        bytes(self.directory.start) + table * ENTRY_SIZE
    }
}

impl Driver for Header {
    fn load(&self, host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind> {
        let invalid = || damaged("one of its tables has an invalid entry");
        let table: U64 = host.read_value(self.directory_entry_at(first / TABLE_LENGTH))?;
        let number = match (table.get() >> 32, table.get() as u32) {
            (0, 0) => return Ok(()),
            (HAS_TABLE, number) => u64::from(number),
            _ => return Err(invalid()),
        };
        let table = bytes(self.tables.start).saturating_add(number * TABLE_SIZE);
        host.require(table, TABLE_SIZE)?;
        for (entry, found) in (entries.iter_mut()).zip(host.read_list::<U64>(table, TABLE_LENGTH)?)
        {
            let found = found.get();
            *entry = match found >> 60 {
                _ if found == 0 => continue,
                UNMAPPED | ZEROED => Entry(Entry::ZERO),
                ALLOCATED => {
                    // The lowest 12 bits of the grain's number lie above the other 48.
                    let grain = (found >> 48 & 0xfff) | (found & 0xffff_ffff_ffff) << 12;
                    let offset = grain.saturating_mul(GRAIN_SIZE);
                    let offset = offset.saturating_add(bytes(self.grains.start));
                    host.require(offset, GRAIN_SIZE)?;
                    Entry(offset)
                }
                _ => return Err(invalid()),
            };
        }
        Ok(())
    }

    fn skip_absent(&self, host: &Host, grains: Range<u64>) -> io::Result<u64> {
        let (first, end) = (
            grains.start / TABLE_LENGTH,
            grains.end.div_ceil(TABLE_LENGTH),
        );
        let entries = self.directory_entry_at(first)..self.directory_entry_at(end);
        Ok((first + count_empty(host, entries, ENTRY_SIZE, 0)?) * TABLE_LENGTH)
    }
}
