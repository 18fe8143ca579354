//! Copying a disk as it was at one instant, while a guest goes on writing to it.
//!
//! The disk is cut into chunks. Each is copied once: by the sweep, or by the first request that would
//! change it, which waits for that. If the copy fails, it alone does, and requests go on as before.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};

use super::Image;
use crate::host::is_zero;
use crate::operation::total_length;
use crate::{Operation, Segment};

/// What a small write waits for, the first time.
const MIN_CHUNK: u64 = 128 << 10;
/// Keeps the map within 16 MiB.
const MAX_CHUNKS: u64 = 1 << 27;
const LOCKS: usize = 64;
/// Runs of zeros of this size become holes.
const HOLE: usize = 4096;
/// How many chunks that take no space the sweep passes in a step.
const EMPTY_CHUNKS_PER_STEP: u64 = 1 << 14;

/// An image's copy in progress, if any.
#[derive(Debug, Default)]
pub(super) struct Watch {
    /// Spares requests the lock.
    is_on: AtomicBool,
    copy: RwLock<Option<Arc<Chunks>>>,
}

#[derive(Debug)]
struct Chunks {
    target: File,
    size: u64,
    chunk: u64,
    copied: Vec<AtomicU64>,
    /// A chunk is read and marked under one of these.
    locks: [Mutex<()>; LOCKS],
    failure: OnceLock<io::Error>,
}

impl Watch {
    fn current(&self, operation: &Operation) -> Option<Arc<Chunks>> {
        let matters = self.is_on.load(Ordering::Acquire) && operation.writes();
        matters.then(|| self.copy.read().clone())?
    }

    /// Whether the request has to go through [`Self::preserve`]. This never waits for I/O.
    pub fn holds_back(&self, operation: &Operation, length: u64) -> bool {
        self.current(operation).is_some_and(|chunks| {
            let mut touched = chunks.touched(operation, length);
            touched.any(|index| chunks.is_wanted(index))
        })
    }

    /// Copies whatever the request would change.
    pub fn preserve(&self, image: &Image, operation: &Operation, segments: &[Segment]) {
        if let Some(chunks) = self.current(operation) {
            let touched = chunks.touched(operation, total_length(segments));
            touched.for_each(|index| chunks.copy(image, index));
        }
    }
}

impl Chunks {
    fn touched(&self, operation: &Operation, length: u64) -> impl Iterator<Item = u64> {
        let ranges = match operation {
            Operation::Write { offset, .. } => Vec::from([*offset..offset + length; 1]),
            Operation::Discard { ranges } => ranges.clone(),
            Operation::WriteZeroes { range, .. } | Operation::Fill { range, .. } => {
                Vec::from([range.clone()])
            }
            Operation::Read { .. } | Operation::Flush | Operation::Call(_) => Vec::new(),
        };
        // The disk may have grown since.
        let chunks =
            |it: Range<u64>| it.start / self.chunk..it.end.min(self.size).div_ceil(self.chunk);
        ranges.into_iter().flat_map(chunks)
    }

    fn is_wanted(&self, index: u64) -> bool {
        let word = self.copied[(index / 64) as usize].load(Ordering::Acquire);
        word >> (index % 64) & 1 == 0 && self.failure.get().is_none()
    }

    fn settle(&self, index: u64, work: impl FnOnce() -> io::Result<()>) {
        if !self.is_wanted(index) {
            return;
        }
        let _turn = self.locks[index as usize % LOCKS].lock();
        if self.is_wanted(index) {
            if let Err(error) = work() {
                _ = self.failure.set(error);
            }
            self.copied[(index / 64) as usize].fetch_or(1 << (index % 64), Ordering::Release);
        }
    }

    fn copy(&self, image: &Image, index: u64) {
        self.settle(index, || {
            let start = index * self.chunk;
            let mut bytes = vec![0; self.chunk.min(self.size - start) as usize];
            image.read_at(start, &mut bytes).map_err(io::Error::other)?;
            self.write_sparsely(start, &bytes)
        });
    }

    fn write_sparsely(&self, start: u64, bytes: &[u8]) -> io::Result<()> {
        let are_zero: Vec<_> = bytes.chunks(HOLE).map(is_zero).collect();
        let mut at = 0;
        for run in are_zero.chunk_by(bool::eq) {
            let end = bytes.len().min(at + run.len() * HOLE);
            if !run[0] {
                self.target
                    .write_all_at(&bytes[at..end], start + at as u64)?;
            }
            at = end;
        }
        Ok(())
    }
}

/// A copy in progress. Dropping it lets requests go on unhindered.
#[derive(Debug)]
pub struct InstantCopy {
    image: Image,
    chunks: Arc<Chunks>,
    /// The chunk that the sweep has come to, and the end of the data that it is known to be in.
    next: u64,
    data_end: u64,
}

impl Image {
    /// Starts to copy the disk as it is now to an empty file, as a sparse raw image. No request may
    /// be in flight, and no other copy.
    pub fn copy_instant(&self, target: File) -> io::Result<InstantCopy> {
        let size = self.size();
        target.set_len(size)?;
        let chunk = size.div_ceil(MAX_CHUNKS).next_power_of_two().max(MIN_CHUNK);
        let words = size.div_ceil(chunk).div_ceil(64);
        let chunks = Arc::new(Chunks {
            target,
            size,
            chunk,
            copied: (0..words).map(|_| AtomicU64::new(0)).collect(),
            locks: [const { Mutex::new(()) }; LOCKS],
            failure: OnceLock::new(),
        });
        *self.0.watch.copy.write() = Some(chunks.clone());
        self.0.watch.is_on.store(true, Ordering::Release);
        Ok(InstantCopy {
            image: self.clone(),
            chunks,
            next: 0,
            data_end: 0,
        })
    }
}

impl InstantCopy {
    /// The disk's size at the instant.
    pub fn size(&self) -> u64 {
        self.chunks.size
    }

    /// How much of the disk the sweep has passed. At [`Self::size`], the copy is whole, but not yet
    /// durable.
    pub fn done(&self) -> u64 {
        self.size().min(self.next * self.chunks.chunk)
    }

    /// Copies a little more.
    pub fn step(&mut self) -> io::Result<()> {
        let (start, chunks) = (self.done(), &self.chunks);
        let mut empty = 0;
        if (self.data_end..chunks.size).contains(&start) {
            let extent = self.image.extent_at(start).map_err(io::Error::other)?;
            match extent.allocated {
                true => self.data_end = start + extent.length,
                false => empty = extent.length.min(chunks.size - start) / chunks.chunk,
            }
        }
        // A chunk that was emptied after the instant was copied first.
        let passed = self.next..self.next + empty.min(EMPTY_CHUNKS_PER_STEP);
        self.next = passed.end;
        passed.for_each(|index| chunks.settle(index, || Ok(())));
        if empty == 0 && start < chunks.size {
            chunks.copy(&self.image, self.next);
            self.next += 1;
        }
        match chunks.failure.get() {
            Some(error) => Err(io::Error::new(error.kind(), error.to_string())),
            None if self.image.is_dormant() => {
                Err(io::Error::other("another host has the disk now"))
            }
            None => Ok(()),
        }
    }
}

impl Drop for InstantCopy {
    fn drop(&mut self) {
        self.image.0.watch.is_on.store(false, Ordering::Release);
        *self.image.0.watch.copy.write() = None;
    }
}
