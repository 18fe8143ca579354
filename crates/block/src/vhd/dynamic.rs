//! A dynamic VHD: a block allocation table (BAT), and blocks that each follow a bitmap of sectors.
//!
//! A sector whose bit is clear must hold zeros, so reads ignore the bitmap, and a block is written
//! only once all its bits are set. The file grows by writing a new footer beyond the old one,
//! which stays. So whichever length a crash leaves it with, it ends in a footer.

use std::io;
use std::ops::Range;

use rustix::io::Errno;
use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use super::footer::{DIFFERENCING, DynamicHeader, Footer};
use super::{MAX_DISK_SIZE, TOO_LARGE, damaged, differencing};
use crate::host::Host;
use crate::mapped::{
    Access, Allocation, Changes, Driver, Entry, Layout, Opened, Pages, check_size, count_empty,
};
use crate::raw::PAGE_SIZE;
use crate::{OpenErrorKind, SECTOR_SIZE};

const BLOCK_SIZE: u32 = 2 << 20;
const BLOCK_SIZES: std::ops::RangeInclusive<u64> = 4 << 10..=256 << 20;
const ENTRY_SIZE: u64 = 4;
const ABSENT: u32 = u32::MAX;
/// Enough for the largest disk in blocks of 512 KiB, which early writers used.
const MAX_BLOCKS: u64 = 4 << 20;
/// Small, as loading an entry for writing reads its bitmap.
const SLICE_LENGTH: u64 = 16;

#[derive(Debug)]
pub(super) struct Dynamic {
    footer: Footer,
    pub header: DynamicHeader,
    /// How many have valid entries. That is more than the disk has while it grows.
    blocks: u64,
    /// Nothing from here on is in use.
    end: u64,
    is_writable: bool,
}

pub(super) fn open(host: &Host, footer: Footer, access: Access) -> Result<Opened, OpenErrorKind> {
    host.require(
        footer.header_offset.get(),
        size_of::<DynamicHeader>() as u64,
    )?;
    let header: DynamicHeader = host.read_value(footer.header_offset.get())?;
    let (size, block_size) = (footer.size.get(), u64::from(header.block_size.get()));
    if !header.is_valid() {
        return Err(damaged("its header fails its checksum"));
    }
    if !block_size.is_power_of_two()
        || !BLOCK_SIZES.contains(&block_size)
        || size.div_ceil(block_size) > MAX_BLOCKS
    {
        return Err(damaged(format_args!(
            "it claims blocks of {block_size} bytes"
        )));
    }
    let mut image = Dynamic {
        footer,
        header,
        blocks: size.div_ceil(block_size),
        end: host.length().next_multiple_of(SECTOR_SIZE),
        is_writable: access.writable,
    };
    if image.blocks > header.bat_entries.get().into() {
        return Err(damaged("its BAT is too small for its size"));
    }
    if access.locked {
        image.end = image.end.max(image.check(host)?);
    }
    let layout = Layout {
        size,
        cluster_size: block_size,
        slice_length: SLICE_LENGTH,
        variant: "dynamic",
        ..Layout::default()
    };
    if footer.kind == DIFFERENCING {
        return Ok(differencing::open(host, image, layout)?);
    }
    Ok((layout, Box::new(image)))
}

pub(super) fn create(host: &Host, footer: Footer) -> io::Result<()> {
    let blocks = footer.size.get().div_ceil(BLOCK_SIZE.into());
    let bat = footer.header_offset.get() + size_of::<DynamicHeader>() as u64;
    let header = DynamicHeader::new(BLOCK_SIZE).with_bat(bat, blocks);
    let footer = footer.as_bytes();
    let bytes = [footer, header.as_bytes(), &empty_bat(blocks), footer].concat();
    host.write(0, &bytes[..])
}

fn empty_bat(blocks: u64) -> Vec<u8> {
    vec![0xff; (blocks * ENTRY_SIZE).next_multiple_of(SECTOR_SIZE) as usize]
}

impl Dynamic {
    pub fn block_size(&self) -> u64 {
        self.header.block_size.get().into()
    }

    pub fn bitmap_size(&self) -> u64 {
        (self.block_size() / SECTOR_SIZE / 8).next_multiple_of(SECTOR_SIZE)
    }

    /// Checks that all lies within the file, and apart. Returns where the last block ends.
    fn check(&self, host: &Host) -> Result<u64, OpenErrorKind> {
        let (header, bat) = (
            self.footer.header_offset.get(),
            self.header.bat_offset.get(),
        );
        let bat_bytes = u64::from(self.header.bat_entries.get()) * ENTRY_SIZE;
        host.require(bat, bat_bytes)?;
        let tables = [
            0..SECTOR_SIZE,
            header..header + size_of::<DynamicHeader>() as u64,
            bat..bat + bat_bytes,
        ];
        let overlaps =
            |start, end| (tables.iter()).filter(move |it| start < it.end && it.start < end);
        if !(header | bat).is_multiple_of(SECTOR_SIZE)
            || (tables.iter()).any(|it| overlaps(it.start, it.end).count() > 1)
        {
            return Err(damaged("its header or its BAT is misplaced"));
        }

        let mut sectors: Vec<u32> = host.read_list(bat, self.blocks)?;
        let last_block = sectors.last().map(|&sector| u32::from_be(sector));
        sectors.retain(|&sector| sector != ABSENT);
        sectors.iter_mut().for_each(|it| *it = u32::from_be(*it));
        sectors.sort_unstable();
        let (mut end, size) = (0, self.block_size());
        for sector in sectors {
            let start = u64::from(sector) * SECTOR_SIZE;
            let next = start + self.bitmap_size() + size;
            // The file may end where the disk does.
            let unused = match Some(sector) == last_block {
                true => self.blocks * size - self.footer.size.get(),
                false => 0,
            };
            host.require(0, next - unused)?;
            if start < end || overlaps(start, next).count() != 0 {
                return Err(damaged(format_args!("two things lie at byte {start}")));
            }
            end = next;
        }
        Ok(end)
    }

    /// Returns where `length` bytes of zeros now are, on a page, and after `before` more.
    fn append(&mut self, host: &Host, before: u64, length: u64) -> io::Result<u64> {
        let unit = host.raw.block_size().max(PAGE_SIZE as u64);
        let offset = (self.end + before).next_multiple_of(unit);
        if offset / SECTOR_SIZE >= ABSENT.into() {
            return Err(Errno::FBIG.into());
        }
        self.end_with(host, self.footer, offset + length)?;
        Ok(offset)
    }

    fn end_with(&mut self, host: &Host, footer: Footer, offset: u64) -> io::Result<()> {
        // A footer whose write failed may be there all the same.
        if host.measure()? > self.end {
            host.set_length(self.end)?;
        }
        self.end = footer.write(host, offset)?;
        Ok(())
    }

    /// Has the header on disk name the BAT that is in use, even if that failed before, and syncs.
    fn write_header(&self, host: &Host) -> io::Result<()> {
        let offset = self.footer.header_offset.get();
        if host.read_value::<DynamicHeader>(offset)?.as_bytes() != self.header.as_bytes() {
            // All that changes is in its first sector.
            host.write(offset, &self.header.as_bytes()[..SECTOR_SIZE as usize])?;
        }
        host.sync()
    }

    fn fill_bitmap(&self, host: &Host, block: u64) -> io::Result<()> {
        let bitmap = vec![0xff; self.bitmap_size() as usize];
        host.write(block - self.bitmap_size(), &bitmap[..])
    }
}

impl Driver for Dynamic {
    fn load(&self, host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind> {
        let count = self.blocks.saturating_sub(first).min(entries.len() as u64);
        let offset = self.header.bat_offset.get();
        let sectors: Vec<U32> = host.read_list(offset.saturating_add(first * ENTRY_SIZE), count)?;
        for (entry, sector) in entries.iter_mut().zip(sectors) {
            if sector == ABSENT {
                continue;
            }
            let start = u64::from(sector.get()) * SECTOR_SIZE;
            *entry = Entry(start + self.bitmap_size());
            let bits = self.block_size() / SECTOR_SIZE;
            if self.is_writable
                && (host.read_list::<u8>(start, bits / 8)?.iter()).all(|&it| it == 0xff)
            {
                entry.0 |= Entry::OWNED;
            }
        }
        Ok(())
    }

    fn skip_absent(&self, host: &Host, blocks: Range<u64>) -> io::Result<u64> {
        let at = |block| (self.header.bat_offset.get()).saturating_add(block * ENTRY_SIZE);
        let bytes = at(blocks.start)..at(blocks.end);
        Ok(blocks.start + count_empty(host, bytes, ENTRY_SIZE, ABSENT as u8)?)
    }

    /// Mends a footer that a crash left missing or out of date.
    fn prepare(&mut self, host: &Host) -> io::Result<()> {
        let footer = self.footer;
        let is_there = |offset| {
            let found: Footer = host.read_value(offset)?;
            io::Result::Ok(found.as_bytes() == footer.as_bytes())
        };
        if !self.end.is_multiple_of(host.raw.block_size()) || !is_there(self.end - SECTOR_SIZE)? {
            self.end_with(host, footer, self.end)?;
            host.sync()?;
        }
        if !is_there(0)? {
            host.write(0, self.footer.as_bytes())?;
        }
        Ok(())
    }

    fn allocate(&mut self, host: &Host, _length: u64) -> io::Result<Allocation> {
        let length = self.block_size();
        let end = self.end;
        let offset = self.append(host, self.bitmap_size(), length)?;
        (self.fill_bitmap(host, offset)).inspect_err(|_| self.end = end)?;
        Ok(Allocation {
            offset,
            length,
            is_fresh: true,
        })
    }

    fn own(&mut self, host: &Host, offset: u64) -> io::Result<bool> {
        // Durably, or a crash could leave data in a sector whose bit is clear.
        self.fill_bitmap(host, offset)?;
        host.sync()?;
        Ok(true)
    }

    fn commit(&mut self, host: &Host, changes: &Changes) -> io::Result<()> {
        let mut pages = Pages::new(SECTOR_SIZE);
        for (&block, change) in changes {
            if let Some(space) = change.new.space() {
                let sector = ((space - self.bitmap_size()) / SECTOR_SIZE) as u32;
                let offset = self.header.bat_offset.get() + block * ENTRY_SIZE;
                pages.set(host, offset, &sector.to_be_bytes())?;
            }
        }
        self.write_header(host)?;
        pages.write(host)?;
        host.sync()
    }

    fn make_room(&mut self, host: &Host, size: u64) -> io::Result<u64> {
        check_size(
            size,
            MAX_DISK_SIZE.min(MAX_BLOCKS * self.block_size()),
            TOO_LARGE,
        )?;
        let blocks = size.div_ceil(self.block_size()).max(self.blocks);
        let held = self.blocks * self.block_size();
        if blocks > self.blocks {
            let mut bat = empty_bat(blocks);
            let kept = &mut bat[..(self.blocks * ENTRY_SIZE) as usize];
            host.read(self.header.bat_offset.get(), kept)?;
            let offset = self.append(host, 0, bat.len() as u64)?;
            host.write(offset, &bat[..])?;
            host.sync()?;
            (self.header, self.blocks) = (self.header.with_bat(offset, blocks), blocks);
        }
        self.write_header(host).map(|()| held)
    }

    fn set_size(&mut self, host: &Host, size: u64) -> io::Result<()> {
        let footer = self.footer.with_size(size);
        host.write(0, footer.as_bytes())?;
        host.sync()?;
        self.end_with(host, footer, self.end)?;
        self.footer = footer;
        host.sync()
    }
}
