//! Where a mirror puts its copy.

use std::io;
use std::ops::Range;

use crate::{Image, IoError};

/// Takes a disk's contents. Calls take effect in order, and cover whole sectors.
pub trait MirrorTarget {
    /// There are at most [`Mirror::LARGEST_WRITE`](super::Mirror::LARGEST_WRITE) bytes.
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()>;

    /// Makes the range read as zeros, by freeing it if that can be done.
    fn zero(&mut self, range: Range<u64>) -> io::Result<()>;

    /// Makes all that came before durable.
    fn flush(&mut self) -> io::Result<()>;
}

impl MirrorTarget for Image {
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.write_at(offset, data).map_err(keeping_kind)
    }

    fn zero(&mut self, range: Range<u64>) -> io::Result<()> {
        self.zero_at(range).map_err(keeping_kind)
    }

    fn flush(&mut self) -> io::Result<()> {
        Self::flush(self).map_err(keeping_kind)
    }
}

pub(super) fn keeping_kind(error: IoError) -> io::Error {
    io::Error::new(error.cause.kind(), error)
}
