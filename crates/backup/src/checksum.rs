//! A checksum of a sparse file, whose cost follows its data.
//!
//! It is the XOR, over each block that is not all zeros, of the SHA-256 of the block's offset and
//! bytes. So the blocks can come in any order, and it can't tell a hole from written zeros.

use std::fmt;

use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use stent_block::is_zero;

pub(crate) const BLOCK: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Checksum([u8; SHA256_OUTPUT_LEN]);

impl Checksum {
    pub fn parse(text: &str) -> Option<Self> {
        let mut this = Self::default();
        for (index, byte) in this.0.iter_mut().enumerate() {
            *byte = u8::from_str_radix(text.get(2 * index..2 * index + 2)?, 16).ok()?;
        }
        (this.to_string() == text).then_some(this)
    }

    /// Takes whole blocks, or else the end of the file. Adding a block again takes it out.
    pub fn add(&mut self, offset: u64, bytes: &[u8]) {
        let blocks = (offset..).step_by(BLOCK).zip(bytes.chunks(BLOCK));
        for (offset, block) in blocks.filter(|(_, block)| !is_zero(block)) {
            let mut context = Context::new(&SHA256);
            context.update(&offset.to_le_bytes());
            context.update(block);
            for (sum, byte) in self.0.iter_mut().zip(context.finish().as_ref()) {
                *sum ^= byte;
            }
        }
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0.iter()).try_for_each(|byte| write!(formatter, "{byte:02x}"))
    }
}
