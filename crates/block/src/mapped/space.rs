//! New space at the end of an image, and changes to the tables within it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};
use std::io;

use crate::host::Host;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocation {
    pub offset: u64,
    pub length: u64,
    /// The file has just grown over it, so it reads as zeros.
    pub is_fresh: bool,
}

#[derive(Debug)]
pub(crate) struct Space {
    /// Nothing from here on is in use.
    pub end: u64,
}

impl Space {
    pub fn take(&mut self, host: &Host, length: u64) -> io::Result<Allocation> {
        let offset = self.end;
        let is_fresh = offset >= host.length() && !host.raw.is_device();
        host.extend(offset + length)?;
        self.end += length;
        Ok(Allocation {
            offset,
            length,
            is_fresh,
        })
    }

    /// Returns the offset of space that reads as zeros.
    pub fn take_zeroed(&mut self, host: &Host, length: u64) -> io::Result<u64> {
        let Allocation {
            offset, is_fresh, ..
        } = self.take(host, length)?;
        if !is_fresh {
            (host.zero(offset..self.end, true)).inspect_err(|_| self.end = offset)?;
        }
        Ok(offset)
    }
}

/// Pages of the file that have been read and changed, but not written back.
pub(crate) struct Pages {
    size: u64,
    pub by_offset: BTreeMap<u64, Vec<u8>>,
}

impl Pages {
    pub fn new(size: u64) -> Self {
        Self {
            size,
            by_offset: BTreeMap::new(),
        }
    }

    /// The rest of the page, from this offset of the file.
    pub fn at(&mut self, host: &Host, offset: u64) -> io::Result<&mut [u8]> {
        let within = offset % self.size;
        let page = match self.by_offset.entry(offset - within) {
            Occupied(page) => page.into_mut(),
            Vacant(page) => page.insert(host.read_list(offset - within, self.size)?),
        };
        Ok(&mut page[within as usize..])
    }

    pub fn set(&mut self, host: &Host, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let page = self.at(host, offset)?;
            let count = page.len().min(bytes.len());
            page[..count].copy_from_slice(&bytes[..count]);
            (offset, bytes) = (offset + count as u64, &bytes[count..]);
        }
        Ok(())
    }

    pub fn write(self, host: &Host) -> io::Result<()> {
        (self.by_offset.iter()).try_for_each(|(&offset, page)| host.write(offset, &page[..]))
    }
}

/// Copies part of the file to a place that doesn't overlap it, and that reads as zeros.
pub(crate) fn copy_table(host: &Host, from: u64, to: u64, length: u64) -> io::Result<()> {
    const STEP: u64 = 1 << 20;
    for done in (0..length).step_by(STEP as usize) {
        let bytes: Vec<u8> = host.read_list(from + done, STEP.min(length - done))?;
        if !crate::host::is_zero(&bytes) {
            host.write(to + done, &bytes[..])?;
        }
    }
    Ok(())
}
