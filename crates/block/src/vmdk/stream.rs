//! A stream-optimised VMDK, read from its start to its end.
//!
//! Each grain follows a marker that says where it belongs, so the tables are not needed to place
//! it. They come before the grains or after them, and serve to tell that none is missing.

use std::io::{self, Read};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::descriptor::{self, Descriptor};
use super::sparse::{Grains, SparseHeader};
use super::{bytes, damaged};
use crate::host::is_zero;
use crate::mapped::Layout;
use crate::{OpenErrorKind, SECTOR_SIZE};

const END: u32 = 0;
const TABLE: u32 = 1;
const DIRECTORY: u32 = 2;
const FOOTER: u32 = 3;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Marker {
    /// A grain's place on the disk, or else how many sectors of metadata follow.
    sectors: U64,
    /// Of a grain's data. Without any, the kind of metadata comes next.
    length: U32,
}

/// Stands for a set of grains, by their places in the file.
#[derive(Default, PartialEq)]
struct Tally {
    count: u64,
    sum: u64,
}

impl Tally {
    fn add(&mut self, sector: u64) {
        self.count += 1;
        self.sum = self.sum.wrapping_add(sector);
    }
}

pub(crate) struct GrainStream<R> {
    pub layout: Layout,
    reader: R,
    position: u64,
    grains: Grains,
    /// The directory, or the footer if the header promises one, is yet to come.
    awaits: Option<u32>,
    /// A bit for each grain of the disk.
    seen: Vec<u64>,
    found: Tally,
    listed: Tally,
}

/// Whether a file that starts so can be read by its markers.
pub(crate) fn is_stream(start: &[u8]) -> bool {
    SparseHeader::read_from_prefix(start).is_ok_and(|(header, _)| header.has_markers())
}

fn cut_short() -> OpenErrorKind {
    damaged("it ends too soon, so it is probably truncated")
}

impl<R: Read> GrainStream<R> {
    /// Reads all that comes before the first grain.
    pub fn open(mut reader: R, max_size: u64) -> Result<Self, OpenErrorKind> {
        let mut header = SparseHeader::new_zeroed();
        reader.read_exact(header.as_mut_bytes())?;
        let grains = header.grains()?;
        if grains.size > max_size {
            return Err(OpenErrorKind::TooLarge(max_size));
        }
        grains.check_tables(1)?;
        let mut stream = Self {
            layout: grains.layout(),
            reader,
            position: size_of::<SparseHeader>() as u64,
            grains,
            awaits: Some(if header.has_footer() {
                FOOTER
            } else {
                DIRECTORY
            }),
            seen: vec![0; grains.size.div_ceil(grains.grain_size * 64) as usize],
            found: Tally::default(),
            listed: Tally::default(),
        };
        stream.read_descriptor(&header)?;
        if grains.directory < header.overhead() {
            stream.skip_to(grains.directory)?;
            let mut tables = stream.read_entries(grains.tables())?;
            tables.sort_unstable();
            for table in tables {
                stream.skip_to(table * SECTOR_SIZE)?;
                stream.read_table()?;
            }
            stream.awaits = None;
        }
        // Some writers count only their header as overhead.
        let start = stream.position.next_multiple_of(SECTOR_SIZE);
        stream.skip_to(start.max(header.overhead()))?;
        Ok(stream)
    }

    fn read_descriptor(&mut self, header: &SparseHeader) -> Result<(), OpenErrorKind> {
        let range = header.descriptor();
        let mut text = vec![0; (range.end - range.start).min(descriptor::MAX_LENGTH) as usize];
        if !text.is_empty() {
            self.skip_to(range.start)?;
            self.fill(&mut text)?;
        }
        if is_zero(&text) {
            return Err(OpenErrorKind::UnnamedVmdkPart);
        }
        let descriptor = Descriptor::parse(&text)?;
        if descriptor.parts.len() != 1 {
            return Err(OpenErrorKind::UnnamedVmdkPart);
        } else if descriptor.parent.is_some() {
            return Err(OpenErrorKind::NotAlone);
        }
        self.layout = descriptor.complete(self.grains.layout(), None);
        Ok(())
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<(), OpenErrorKind> {
        self.position += buffer.len() as u64;
        (self.reader.read_exact(buffer)).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => cut_short(),
            _ => error.into(),
        })
    }

    /// Stops at the stream's end, which a last grain's padding may lie beyond.
    fn skip_to(&mut self, position: u64) -> Result<(), OpenErrorKind> {
        let length = position.checked_sub(self.position);
        let length = length.ok_or_else(|| damaged("its parts overlap, or are out of order"))?;
        self.position += io::copy(&mut self.reader.by_ref().take(length), &mut io::sink())?;
        Ok(())
    }

    /// The sectors that some entries name.
    fn read_entries(&mut self, count: u64) -> Result<Vec<u64>, OpenErrorKind> {
        let mut entries = vec![U32::ZERO; count as usize];
        self.fill(entries.as_mut_bytes())?;
        entries.retain(|&entry| self.grains.without_data(entry).is_none());
        Ok(entries.iter().map(|entry| entry.get().into()).collect())
    }

    fn read_table(&mut self) -> Result<(), OpenErrorKind> {
        for sector in self.read_entries(self.grains.table_length)? {
            self.listed.add(sector);
        }
        Ok(())
    }

    /// Appends the next grain, still compressed, and returns its offset on the disk.
    pub fn next_grain(&mut self, packed: &mut Vec<u8>) -> Result<Option<u64>, OpenErrorKind> {
        loop {
            self.skip_to(self.position.next_multiple_of(SECTOR_SIZE))?;
            let (start, mut marker) = (self.position, Marker::new_zeroed());
            let (first, rest) = marker.as_mut_bytes().split_at_mut(1);
            if self.reader.read(first)? == 0 {
                break;
            }
            self.position += 1;
            self.fill(rest)?;
            if marker.length != 0 {
                return self.read_grain(start, &marker, packed).map(Some);
            }
            let mut kind = U32::ZERO;
            self.fill(kind.as_mut_bytes())?;
            self.skip_to(start + SECTOR_SIZE)?;
            let length = match kind.get() {
                FOOTER => SECTOR_SIZE,
                _ => bytes(marker.sectors),
            };
            let end = self.position.saturating_add(length);
            match kind.get() {
                END if self.awaits.is_none() && self.found == self.listed => break,
                // It is all zeros, like the padding that some writers leave between grains.
                END => continue,
                TABLE => self.read_table()?,
                DIRECTORY | FOOTER => _ = self.awaits.take_if(|it| *it == kind.get()),
                _ => {
                    return Err(damaged(format_args!(
                        "the marker at byte {start} is invalid"
                    )));
                }
            }
            self.skip_to(end)?;
            if self.position != end {
                return Err(cut_short());
            }
        }
        if self.awaits.is_some() || self.found.count < self.listed.count {
            return Err(cut_short());
        } else if self.found != self.listed {
            return Err(damaged("its tables don't list the grains that it holds"));
        }
        io::copy(&mut self.reader, &mut io::sink())?;
        Ok(None)
    }

    fn read_grain(
        &mut self,
        start: u64,
        marker: &Marker,
        packed: &mut Vec<u8>,
    ) -> Result<u64, OpenErrorKind> {
        let (offset, length) = (bytes(marker.sectors), marker.length.get() as usize);
        let grain = offset / self.grains.grain_size;
        let (word, bit) = (grain as usize / 64, 1 << (grain % 64));
        if offset >= self.grains.size
            || !offset.is_multiple_of(self.grains.grain_size)
            || length as u64 > 2 * self.grains.grain_size
            || self.seen[word] & bit != 0
        {
            return Err(damaged(format_args!(
                "the grain at byte {start} is invalid"
            )));
        }
        self.seen[word] |= bit;
        self.found.add(start / SECTOR_SIZE);
        let used = packed.len();
        packed.resize(used + length, 0);
        self.fill(&mut packed[used..])?;
        Ok(offset)
    }
}
