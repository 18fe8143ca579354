//! Memory that direct I/O can fill without a copy.

use std::ops::{Deref, DerefMut, Range};

use crate::raw::PAGE_SIZE;

pub(crate) struct Buffer {
    padded: Vec<u8>,
    range: Range<usize>,
}

impl Buffer {
    pub fn new(length: usize) -> Self {
        let padded = vec![0; length + PAGE_SIZE];
        let address = padded.as_ptr().addr();
        let start = address.next_multiple_of(PAGE_SIZE) - address;
        let range = start..start + length;
        Self { padded, range }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.padded[self.range.clone()]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.padded[self.range.clone()]
    }
}
