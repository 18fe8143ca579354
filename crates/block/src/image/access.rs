//! Reading, writing and growing an image: for the engine, and for callers that can wait.

#![expect(unsafe_code, reason = "operations take their memory as segments")]

use std::io;
use std::ops::Range;

use super::{Body, Image};
use crate::error::{check_whole, invalid};
use crate::mapped::{Mapped, Zeroing};
use crate::memory::{Sink, Source};
use crate::raw::RawFile;
use crate::{IoError, Operation, SECTOR_SIZE, Segment};

/// A run of the disk that is stored in one way. The next one may be stored in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// In bytes: not 0, and whole sectors if the run starts on one.
    pub length: u64,
    /// If not, the run reads as zeros and takes no space.
    pub allocated: bool,
}

/// Where a whole read or write lies in one host file.
pub(crate) struct Route<'a> {
    /// For a write, always [`Image::raw`].
    pub file: &'a RawFile,
    pub offset: u64,
}

impl Image {
    /// Where a checked read or write of `length` bytes can go with no more ado. Without a route,
    /// it needs [`Self::execute`]. This never waits.
    pub(crate) fn route(&self, operation: &Operation, length: u64) -> Option<Route<'_>> {
        if self.0.watch.holds_back(operation, length) || self.host().tap.holds_back(operation) {
            return None;
        }
        let (Operation::Read { offset } | Operation::Write { offset, .. }) = *operation else {
            return None;
        };
        match &self.0.body {
            Body::Raw => Some(Route {
                file: self.raw(),
                offset,
            }),
            Body::Mapped(mapped) => mapped.route(operation, length),
            Body::Vmdk(_) => None,
        }
    }

    /// Runs any checked and admitted operation and waits for it, using up `segments`.
    ///
    /// # Safety
    ///
    /// The segments must be valid memory, not empty, and writable for a read.
    pub(crate) unsafe fn execute(
        &self,
        operation: &Operation,
        segments: &mut [Segment],
    ) -> io::Result<()> {
        if let Operation::Call(call) = operation {
            call.run(self);
            return Ok(());
        }
        if !self.0.watch.preserve(self, operation, segments) {
            return Ok(());
        }
        // A read-only image has nothing to flush, and its file system may refuse to.
        if self.is_read_only() && *operation == Operation::Flush {
            return Ok(());
        }
        match (&self.0.body, operation) {
            // SAFETY: the caller's promise.
            (Body::Raw, _) => unsafe { self.raw().run(operation, segments) },
            (_, &Operation::Read { offset }) => {
                // SAFETY: the caller's promise.
                self.read_into(offset, unsafe { Sink::new(segments) })
            }
            (Body::Mapped(mapped), _) => {
                // SAFETY: the caller's promise.
                change(mapped, operation, unsafe { Source::new(segments) })
            }
            (Body::Vmdk(_), _) => self.check_writable(),
        }
    }

    /// The range must lie within the disk.
    pub(crate) fn read_into(&self, offset: u64, sink: Sink<'_>) -> io::Result<()> {
        match &self.0.body {
            Body::Raw => sink.read_from(self.raw(), offset),
            Body::Mapped(mapped) => mapped.read(offset, sink),
            Body::Vmdk(vmdk) => vmdk.read(offset, sink),
        }
    }

    /// Reads any range of the disk and waits for it: for inspection, not for guest requests.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<(), IoError> {
        // SAFETY: the segment is a live, exclusive borrow.
        unsafe { self.run(&Operation::Read { offset }, Some(buffer.into())) }
    }

    /// Writes whole sectors and waits for that, but not until they are durable.
    pub fn write_at(&self, offset: u64, data: &[u8]) -> Result<(), IoError> {
        let segment = Segment {
            address: data.as_ptr().cast_mut(),
            length: data.len(),
        };
        // SAFETY: the segment is a live borrow, which a write only reads.
        unsafe { self.run(&Operation::Write { offset, fua: false }, Some(segment)) }
    }

    /// Makes whole sectors read as zeros, by freeing them if the host can.
    pub fn zero_at(&self, range: Range<u64>) -> Result<(), IoError> {
        let operation = Operation::WriteZeroes {
            range,
            unmap: true,
            fua: false,
        };
        // SAFETY: there is no memory.
        unsafe { self.run(&operation, None) }
    }

    /// Makes every completed write durable.
    pub fn flush(&self) -> Result<(), IoError> {
        // SAFETY: there is no memory.
        unsafe { self.run(&Operation::Flush, None) }
    }

    /// # Safety
    ///
    /// The segment must be valid memory, and writable for a read.
    unsafe fn run(&self, operation: &Operation, segment: Option<Segment>) -> Result<(), IoError> {
        let mut segment = segment.filter(|segment| segment.length != 0);
        let length = segment.map_or(0, |segment| segment.length as u64);
        let result = self.check(operation, length).and_then(|()| {
            if !self.host().tap.admit(operation) {
                return Ok(());
            }
            // SAFETY: the caller's promise.
            let result = unsafe { self.execute(operation, segment.as_mut_slice()) };
            self.host().tap.note(operation, length);
            result
        });
        result.map_err(|cause| self.error(operation, cause))
    }

    /// How the disk is stored from `offset` on. This may read the image's tables.
    pub fn extent_at(&self, offset: u64) -> Result<Extent, IoError> {
        let operation = Operation::Read { offset };
        self.check(&operation, 1)
            .and_then(|()| self.extent(offset))
            .map_err(|cause| self.error(&operation, cause))
    }

    /// Whether the file holds internal snapshots, which no copy of the disk has.
    pub fn has_snapshots(&self) -> bool {
        self.layout().is_some_and(|layout| layout.snapshots != 0)
    }

    /// Like [`Self::extent_at`], but a run is `allocated` if the image hides its backing file
    /// there, even with zeros.
    pub fn own_extent_at(&self, offset: u64) -> Result<Extent, IoError> {
        let operation = Operation::Read { offset };
        let found = self.check(&operation, 1).and_then(|()| match &self.0.body {
            Body::Mapped(mapped) => mapped.own_extent(offset),
            Body::Raw | Body::Vmdk(_) => Ok(Extent {
                length: self.size() - offset,
                allocated: true,
            }),
        });
        found.map_err(|cause| self.error(&operation, cause))
    }

    pub(crate) fn extent(&self, offset: u64) -> io::Result<Extent> {
        match &self.0.body {
            Body::Raw => self.host().extent(offset, self.size() - offset),
            Body::Mapped(mapped) => mapped.extent(offset),
            Body::Vmdk(vmdk) => vmdk.extent(offset),
        }
    }

    /// Makes the disk at least `new_size` bytes, durably, even while it is in use, and returns its
    /// size. If a raw image's file or device has been made larger than that, the disk takes all
    /// of it, so `grow(size())` just looks. It never shrinks.
    pub fn grow(&self, new_size: u64) -> Result<u64, IoError> {
        let _changing = self.0.changing.lock();
        let size = self.size();
        let result = if new_size < size {
            Err(invalid(format!(
                "it has {size} bytes, and shrinking it to {new_size} would lose data; ask for more"
            )))
        } else {
            match &self.0.body {
                Body::Raw => self.grow_file(new_size),
                _ if new_size == size => Ok(()),
                Body::Mapped(mapped) => self.grow_tables(mapped, new_size),
                Body::Vmdk(_) => self.check_writable(),
            }
        };
        result.map_err(|cause| self.failure("grow", cause))?;
        Ok(self.size())
    }

    fn grow_tables(&self, mapped: &Mapped, new_size: u64) -> io::Result<()> {
        self.check_writable()?;
        let sector_size = mapped.layout.logical_block_size;
        check_whole(new_size, sector_size.map_or(SECTOR_SIZE, u64::from))?;
        mapped.grow(new_size)
    }

    fn grow_file(&self, new_size: u64) -> io::Result<()> {
        let raw = self.raw();
        let unit = raw.block_size();
        let found = self.host().measure()?;
        // A partial last block can't be written.
        let mut length = raw.length().max(found - found % unit);
        if length.next_multiple_of(SECTOR_SIZE) < new_size {
            self.check_writable()?;
            if raw.is_device() {
                return Err(invalid(format!(
                    "the device has only {found} bytes; extend it first, with `lvextend` or the like"
                )));
            }
            check_whole(new_size, unit)?;
            self.host().set_length(new_size)?;
            self.host().sync()?;
            length = new_size;
        }
        raw.set_length(length);
        Ok(())
    }
}

/// Runs an operation other than a read.
fn change(mapped: &Mapped, operation: &Operation, data: Source<'_>) -> io::Result<()> {
    let flush = match operation {
        Operation::Read { .. } | Operation::Call(_) => false,
        Operation::Flush => true,
        Operation::Write { offset, fua } => mapped.write(*offset, data).map(|()| *fua)?,
        Operation::Fill {
            range,
            pattern,
            fua,
        } => mapped.fill(range, pattern).map(|()| *fua)?,
        Operation::WriteZeroes { range, unmap, fua } => {
            let zeroing = if *unmap {
                Zeroing::Unmap
            } else {
                Zeroing::Keep
            };
            mapped.zero(range.clone(), zeroing).map(|()| *fua)?
        }
        Operation::Discard { ranges } => {
            for range in ranges {
                mapped.zero(range.clone(), Zeroing::Discard)?;
            }
            false
        }
    };
    if flush { mapped.flush() } else { Ok(()) }
}
