//! Tables that point at each other, before anyone knows where they will lie.
//!
//! A pointer starts as an offset into its target, and a checksum as zero. Whoever places the blobs
//! adds each target's address and then sums, in the order given here.

use std::ops::Range;

use crate::layout::PAGE;

/// Where in guest memory a blob must lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Zone {
    /// Anywhere below 4 GiB.
    High = 1,
    /// In the BIOS's segment, where a scan finds it.
    Bios = 2,
}

#[derive(Clone, Copy)]
pub(crate) struct BlobId(pub usize);

/// A place in a blob.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    pub blob: BlobId,
    pub offset: usize,
}

impl Location {
    pub fn plus(self, bytes: usize) -> Self {
        Self {
            offset: self.offset + bytes,
            ..self
        }
    }

    pub fn address(self, placed: &[Blob]) -> u64 {
        placed[self.blob.0].address + self.offset as u64
    }
}

pub(crate) struct Blob {
    /// Its name as a fw_cfg file.
    pub name: &'static str,
    pub zone: Zone,
    pub alignment: u32,
    pub bytes: Vec<u8>,
    /// Zero until it is placed.
    pub address: u64,
}

pub(crate) enum Patch {
    Pointer {
        at: Location,
        width: usize,
        target: BlobId,
    },
    Checksum {
        at: Location,
        over: Range<usize>,
    },
}

#[derive(Default)]
pub(crate) struct Linker {
    pub blobs: Vec<Blob>,
    pub patches: Vec<Patch>,
}

impl Linker {
    /// Starts an empty blob.
    pub fn blob(&mut self, name: &'static str, zone: Zone, alignment: u32) -> BlobId {
        self.blobs.push(Blob {
            name,
            zone,
            alignment,
            bytes: Vec::new(),
            address: 0,
        });
        BlobId(self.blobs.len() - 1)
    }

    /// Adds `bytes` to a blob, at the next multiple of 8.
    pub fn append(&mut self, blob: BlobId, bytes: &[u8]) -> Location {
        let contents = &mut self.blobs[blob.0].bytes;
        let offset = contents.len().next_multiple_of(8);
        contents.resize(offset, 0);
        contents.extend(bytes);
        Location { blob, offset }
    }

    /// Makes the `width` bytes `at` a place hold the address of `target`.
    pub fn pointer(&mut self, at: Location, width: usize, target: Location) {
        self.blobs[at.blob.0].bytes[at.offset..][..width]
            .copy_from_slice(&(target.offset as u64).to_le_bytes()[..width]);
        self.patches.push(Patch::Pointer {
            at,
            width,
            target: target.blob,
        });
    }

    /// Makes `length` bytes from `start` sum to zero, by way of the byte at offset `field` in them.
    /// Call it after adding the pointers that they hold.
    pub fn checksum(&mut self, start: Location, length: usize, field: usize) {
        self.patches.push(Patch::Checksum {
            at: start.plus(field),
            over: start.offset..start.offset + length,
        });
    }

    /// The memory that [`Self::place`] takes for [`Zone::High`], where no two blobs share a page.
    pub fn high_size(&self) -> u64 {
        let high = self.blobs.iter().filter(|blob| blob.zone == Zone::High);
        high.map(|blob| (blob.bytes.len() as u64).next_multiple_of(PAGE))
            .sum()
    }

    /// Places the blobs of each zone upwards from its start, and applies the patches.
    pub fn place(mut self, bios_start: u64, high_start: u64) -> Vec<Blob> {
        let (mut bios, mut high) = (bios_start, high_start);
        for blob in &mut self.blobs {
            let (next, alignment) = match blob.zone {
                Zone::High => (&mut high, PAGE),
                Zone::Bios => (&mut bios, blob.alignment.into()),
            };
            blob.address = next.next_multiple_of(alignment);
            *next = blob.address + blob.bytes.len() as u64;
        }
        for patch in self.patches {
            match patch {
                Patch::Pointer { at, width, target } => {
                    let base = self.blobs[target.0].address;
                    let field = &mut self.blobs[at.blob.0].bytes[at.offset..][..width];
                    let mut offset = [0; 8];
                    offset[..width].copy_from_slice(field);
                    let address = base + u64::from_le_bytes(offset);
                    field.copy_from_slice(&address.to_le_bytes()[..width]);
                }
                Patch::Checksum { at, over } => {
                    let bytes = &mut self.blobs[at.blob.0].bytes;
                    bytes[at.offset] = checksum(&bytes[over]);
                }
            }
        }
        self.blobs
    }
}

/// The byte that brings the sum of `bytes` to zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_sub(*byte))
}
