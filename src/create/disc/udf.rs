//! UDF (ECMA-167) as mastering tools write it for a DVD: one plain partition.

use stent_block::Image;

use super::{BLOCK_SIZE, Node, block, extent, from_utf16_be};
use crate::Error;
use crate::new_vm::bytes::{number, slice};

const ANCHOR_BLOCK: u64 = 256;
const MAX_DESCRIPTORS: usize = 64;

// Descriptors' tags.
const ANCHOR: u64 = 2;
const PARTITION: u64 = 5;
const LOGICAL_VOLUME: u64 = 6;
const TERMINATOR: u64 = 8;
const FILE_SET: u64 = 256;
const FILE_IDENTIFIER: u64 = 257;
const FILE_ENTRY: u64 = 261;
const EXTENDED_FILE_ENTRY: u64 = 266;

// Where one descriptor has the block number of the next.
const ANCHOR_SEQUENCE: usize = 20;
const PARTITION_START: usize = 188;
const VOLUME_FILE_SET: usize = 252;
const FILE_SET_ROOT: usize = 404;
const IDENTIFIER_ENTRY: usize = 24;

// In a file identifier.
const CHARACTERISTICS: usize = 18;
const DELETED_OR_PARENT: u64 = 0x0C;
const NAME_LENGTH: usize = 19;
const PRIVATE_LENGTH: usize = 36;
const PRIVATE: usize = 38;
const UTF_16: u8 = 16;

// In a file entry.
const FILE_TYPE: usize = 27;
const DIRECTORY: u8 = 4;
const ALLOCATION_KIND: usize = 34;
const SHORT: u8 = 0;
const LONG: u8 = 1;
const EMBEDDED: u8 = 3;
/// Two lengths come here: of the attributes that follow, and of the allocations after those.
const ENTRY_LENGTHS: usize = 168;
const EXTENDED_ENTRY_LENGTHS: usize = 208;
const EXTENT_LENGTH_MASK: u64 = (1 << 30) - 1;

pub(super) struct Volume {
    partition_start: u64,
}

impl Volume {
    /// The volume and its root, if the image has one that we can read.
    pub fn find(image: &Image) -> Result<Option<(Self, Node)>, Error> {
        let anchor = block(image, ANCHOR_BLOCK)?;
        if tag(&anchor) != ANCHOR {
            return Ok(None);
        }
        let (mut partition_start, mut file_set) = (0, 0);
        for at in (number(&anchor, ANCHOR_SEQUENCE, 4)..).take(MAX_DESCRIPTORS) {
            let descriptor = block(image, at)?;
            match tag(&descriptor) {
                PARTITION => partition_start = number(&descriptor, PARTITION_START, 4),
                LOGICAL_VOLUME => file_set = number(&descriptor, VOLUME_FILE_SET, 4),
                TERMINATOR => break,
                _ => {}
            }
        }
        let file_set = block(image, partition_start + file_set)?;
        if tag(&file_set) != FILE_SET {
            return Ok(None);
        }
        let this = Self { partition_start };
        let root = this.node(image, String::new(), number(&file_set, FILE_SET_ROOT, 4))?;
        Ok(root.map(|root| (this, root)))
    }

    pub fn children(&self, image: &Image, mut records: &[u8]) -> Result<Vec<Node>, Error> {
        let mut nodes = Vec::new();
        while tag(records) == FILE_IDENTIFIER {
            let name_start = PRIVATE + number(records, PRIVATE_LENGTH, 2) as usize;
            let name_length = number(records, NAME_LENGTH, 1) as usize;
            if number(records, CHARACTERISTICS, 1) & DELETED_OR_PARENT == 0 {
                let name = match slice(records, name_start, name_length) {
                    [UTF_16, name @ ..] => from_utf16_be(name),
                    name => name.iter().skip(1).copied().map(char::from).collect(),
                };
                nodes.extend(self.node(image, name, number(records, IDENTIFIER_ENTRY, 4))?);
            }
            let length = (name_start + name_length).next_multiple_of(4);
            records = records.get(length..).unwrap_or_default();
        }
        Ok(nodes)
    }

    fn node(&self, image: &Image, name: String, at: u64) -> Result<Option<Node>, Error> {
        let at = self.partition_start + at;
        let entry = block(image, at)?;
        let lengths = match tag(&entry) {
            FILE_ENTRY => ENTRY_LENGTHS,
            EXTENDED_FILE_ENTRY => EXTENDED_ENTRY_LENGTHS,
            _ => return Ok(None),
        };
        let start = lengths + 8 + number(&entry, lengths, 4) as usize;
        let allocations = slice(&entry, start, number(&entry, lengths + 4, 4) as usize);
        let run = |allocation| {
            let length = number(allocation, 0, 4) & EXTENT_LENGTH_MASK;
            extent(self.partition_start + number(allocation, 4, 4), length)
        };
        let extents = match entry[ALLOCATION_KIND] & 7 {
            SHORT => allocations.chunks(8).map(run).collect(),
            LONG => allocations.chunks(16).map(run).collect(),
            EMBEDDED => {
                let start = at * BLOCK_SIZE as u64 + start as u64;
                let run = start..start + allocations.len() as u64;
                Vec::from([run])
            }
            _ => return Ok(None),
        };
        Ok(Some(Node {
            name,
            is_directory: entry[FILE_TYPE] == DIRECTORY,
            extents,
        }))
    }
}

fn tag(descriptor: &[u8]) -> u64 {
    number(descriptor, 0, 2)
}
