//! A request's memory, handed out piece by piece as a format finds where each piece belongs.

#![expect(unsafe_code, reason = "segments point into memory that a guest shares")]

use std::io;
use std::marker::PhantomData;

use crate::operation::{consume, total_length};
use crate::raw::RawFile;
use crate::{Operation, Segment};

/// Memory that a read fills.
pub(crate) type Sink<'a> = Memory<'a, true>;
/// Memory that a write stores.
pub(crate) type Source<'a> = Memory<'a, false>;

pub(crate) struct Memory<'a, const WRITABLE: bool> {
    segments: Vec<Segment>,
    /// How many of them have been handed out.
    used: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<const WRITABLE: bool> Memory<'_, WRITABLE> {
    /// # Safety
    ///
    /// The segments must stay valid memory, and writable for a [`Sink`], while this lives.
    pub unsafe fn new(segments: &[Segment]) -> Self {
        let mut segments = segments.to_vec();
        segments.retain(|segment| segment.length != 0);
        Self {
            segments,
            used: 0,
            borrow: PhantomData,
        }
    }

    pub fn length(&self) -> u64 {
        total_length(&self.segments[self.used..])
    }

    /// Splits off the first `length` bytes.
    pub fn take(&mut self, length: u64) -> Self {
        let mut taken = Vec::new();
        let count = self.segments.len();
        let mut rest = &mut self.segments[self.used..];
        consume(&mut rest, length as usize, |piece| taken.push(piece));
        self.used = count - rest.len();
        Self {
            segments: taken,
            used: 0,
            borrow: PhantomData,
        }
    }

    fn run(mut self, file: &RawFile, operation: &Operation) -> io::Result<()> {
        match &mut self.segments[self.used..] {
            [] => Ok(()),
            // SAFETY: `new`'s caller vouches for them, none is empty, and only a sink is read into.
            segments => unsafe { file.run(operation, segments) },
        }
    }
}

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the bytes are borrowed exclusively for as long.
        unsafe { Self::new(&[bytes.into()]) }
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        let segment = Segment {
            address: bytes.as_ptr().cast_mut(),
            length: bytes.len(),
        };
        // SAFETY: the bytes are borrowed for as long, and a source is only read.
        unsafe { Self::new(&[segment]) }
    }
}

impl Sink<'_> {
    pub fn read_from(self, file: &RawFile, offset: u64) -> io::Result<()> {
        self.run(file, &Operation::Read { offset })
    }

    pub fn zero(self) {
        for segment in &self.segments[self.used..] {
            // SAFETY: `new`'s caller vouches for the segment.
            unsafe { segment.address.write_bytes(0, segment.length) };
        }
    }

    /// `bytes` must be enough to fill it.
    pub fn copy_from(self, mut bytes: &[u8]) {
        for segment in &self.segments[self.used..] {
            let piece;
            (piece, bytes) = bytes.split_at(segment.length);
            // SAFETY: `new`'s caller vouches for the segment, which is as long as the piece.
            unsafe { segment.address.copy_from(piece.as_ptr(), piece.len()) };
        }
    }
}

impl Source<'_> {
    pub fn write_to(self, file: &RawFile, offset: u64) -> io::Result<()> {
        self.run(file, &Operation::Write { offset, fua: false })
    }
}

/// Runs an operation that takes no memory.
pub(crate) fn run_bare(file: &RawFile, operation: &Operation) -> io::Result<()> {
    // SAFETY: there are no segments.
    unsafe { file.run(operation, &mut []) }
}
