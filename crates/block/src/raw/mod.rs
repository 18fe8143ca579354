//! Blocking I/O on a host file or block device: every operation, in every awkward case.
//!
//! The engine's worker threads run this. io_uring takes only the reads and writes that need
//! nothing but one system call.

#![expect(unsafe_code, reason = "vectored I/O on guest memory, and block ioctls")]

mod bounce;
mod cache;
mod durability;
pub(crate) mod recent;
mod space;
mod sysfs;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use crate::operation::{consume, total_length};
use crate::{Operation, SECTOR_SIZE, Segment, lock};
pub use cache::Direct;
use durability::Durability;
pub(crate) use space::device_is_read_only;

pub(crate) const PAGE_SIZE: usize = 4096;
/// The most segments that one system call takes.
pub(crate) const IOV_MAX: usize = libc::UIO_MAXIOV as usize;

/// What direct I/O requires.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Alignment {
    /// Of each segment's address.
    pub memory: usize,
    /// Of the offset and of each segment's length.
    pub block: usize,
}

#[derive(Debug)]
pub(crate) struct RawFile {
    file: File,
    length: AtomicU64,
    /// Where in the file it begins, if it is only a part of that, for reading.
    window: Option<u64>,
    is_device: bool,
    /// By other hosts.
    is_reachable: bool,
    /// io_uring can write to its cached pages without a worker.
    takes_writes_at_once: bool,
    direct: Option<Alignment>,
    /// Direct writes go through a buffer of ours, which stays the same until they are done.
    copies_writes: bool,
    /// Held exclusively to rewrite part of a host block, and shared by every other change, which
    /// the rewrite would otherwise undo. Only needed where host blocks are larger than sectors.
    rewrite: RwLock<()>,
    durability: Durability,
    pub recent_writes: recent::RecentWrites,
}

impl Drop for RawFile {
    fn drop(&mut self) {
        // The next to get the lock may be another host.
        if self.is_reachable && !self.is_device && !self.is_direct() {
            _ = self.file.sync_data();
        }
        lock::release(&self.file);
    }
}

impl RawFile {
    pub fn new(file: File, length: u64, is_device: bool, direct: Option<Alignment>) -> Self {
        Self {
            is_reachable: cache::is_reachable(&file, is_device),
            takes_writes_at_once: cache::takes_writes_at_once(&file),
            file,
            length: length.into(),
            window: None,
            is_device,
            direct,
            copies_writes: false,
            rewrite: RwLock::new(()),
            durability: Durability::default(),
            recent_writes: recent::RecentWrites::new(is_device),
        }
    }

    pub fn fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    pub fn length(&self) -> u64 {
        self.length.load(Ordering::Acquire)
    }

    /// Takes note that the file's length has changed.
    pub fn set_length(&self, length: u64) {
        self.length.store(length, Ordering::Release);
    }

    /// Hides all but these bytes of a file that is cached and only read.
    pub fn narrow_to(&mut self, range: Range<u64>) {
        self.window = Some(range.start);
        self.set_length(range.end - range.start);
    }

    /// Where in [`Self::file`] offset 0 is.
    pub fn start(&self) -> u64 {
        self.window.unwrap_or(0)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn has_lost_writes(&self) -> bool {
        self.durability.has_failed()
    }

    pub fn is_device(&self) -> bool {
        self.is_device
    }

    pub fn is_direct(&self) -> bool {
        self.direct.is_some()
    }

    /// The unit in which the file can be written.
    pub fn block_size(&self) -> u64 {
        self.direct
            .map_or(SECTOR_SIZE, |direct| SECTOR_SIZE.max(direct.block as u64))
    }

    /// Whether one `preadv2` can do all of this read.
    pub fn is_one_read(&self, offset: u64, segments: &[Segment]) -> bool {
        self.window.is_none()
            && (1..=IOV_MAX).contains(&segments.len())
            && self.is_aligned(offset, segments)
    }

    /// Whether one `pwritev2` can do all of this write.
    pub fn is_one_write(&self, offset: u64, segments: &[Segment], fua: bool) -> bool {
        // A durable write through the page cache can take an error that is another's to report.
        let is_plain = self.is_direct() || !fua && !self.writes_through();
        is_plain && !self.copies_writes && self.is_one_read(offset, segments)
    }

    fn is_aligned(&self, offset: u64, segments: &[Segment]) -> bool {
        self.direct.is_none_or(|Alignment { memory, block }| {
            offset.is_multiple_of(block as u64)
                && segments.iter().all(|segment| {
                    segment.address.addr().is_multiple_of(memory)
                        && segment.length.is_multiple_of(block)
                })
        })
    }

    /// Admits a write that the caller makes itself, unless part of a block is being rewritten.
    pub fn try_begin_write(&self) -> bool {
        self.block_size() == SECTOR_SIZE || self.rewrite.try_read().map(std::mem::forget).is_some()
    }

    /// # Safety
    ///
    /// Each call must match one successful [`Self::try_begin_write`].
    pub unsafe fn end_write(&self) {
        if self.block_size() != SECTOR_SIZE {
            // SAFETY: `try_begin_write` leaked a read guard.
            unsafe { self.rewrite.force_unlock_read() };
        }
    }

    /// Runs an operation that the image has checked, using up `segments`.
    ///
    /// # Safety
    ///
    /// The segments must be valid memory, not empty, and writable for a read.
    pub unsafe fn run(&self, operation: &Operation, segments: &mut [Segment]) -> io::Result<()> {
        let flush = match operation {
            Operation::Read { offset } => {
                // SAFETY: the caller's promise.
                unsafe { self.read(*offset, segments) }?;
                false
            }
            Operation::Write { offset, fua } => {
                // SAFETY: the caller's promise.
                unsafe { self.write(*offset, segments) }?;
                *fua
            }
            Operation::Flush => true,
            Operation::Call(_) => false,
            Operation::Discard { ranges } => {
                ranges.iter().try_for_each(|range| self.discard(range))?;
                false
            }
            Operation::WriteZeroes { range, unmap, fua } => {
                self.write_zeroes(range, *unmap)?;
                *fua
            }
            Operation::Fill {
                range,
                pattern,
                fua,
            } => {
                self.fill(range, pattern)?;
                *fua
            }
        };
        match (flush, self.is_direct()) {
            (false, _) => Ok(()),
            // No page waits in the cache to be dropped, so a flush that failed can be tried again.
            (true, true) => self.file.sync_data(),
            (true, false) => self.durability.sync(|| self.file.sync_data()),
        }
    }

    pub fn read_bytes(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        // SAFETY: the segment is a live, exclusive borrow.
        unsafe { self.read(offset, &mut [buffer.into()]) }
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    unsafe fn read(&self, offset: u64, segments: &mut [Segment]) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_aligned(offset, segments) {
                self.read_aligned(offset, segments)
            } else {
                self.read_bounced(offset, segments)
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    unsafe fn write(&self, offset: u64, segments: &mut [Segment]) -> io::Result<()> {
        let end = offset + total_length(segments);
        let whole_blocks = (offset | end).is_multiple_of(self.block_size());
        let _shared = whole_blocks.then(|| self.rewrite.read());
        let _exclusive = (!whole_blocks).then(|| self.rewrite.write());
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_aligned(offset, segments) && !self.copies_writes {
                self.write_aligned(offset, segments)
            } else {
                self.write_bounced(offset, segments)
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    unsafe fn read_aligned(&self, mut offset: u64, mut segments: &mut [Segment]) -> io::Result<()> {
        while !segments.is_empty() && offset < self.length() {
            // SAFETY: the caller's promise.
            let mut count =
                unsafe { self.transfer(libc::preadv, self.start() + offset, segments) }?;
            if self.window.is_some() {
                count = count.min((self.length() - offset) as usize);
            }
            if count == 0 {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "the file has shrunk since it was opened; restore it, then restart the VM",
                ));
            }
            offset += count as u64;
            consume(&mut segments, count, |_| ());
        }
        // What is left pads a partial last block.
        for segment in segments {
            // SAFETY: the caller's promise.
            unsafe { segment.address.write_bytes(0, segment.length) };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    unsafe fn write_aligned(
        &self,
        mut offset: u64,
        mut segments: &mut [Segment],
    ) -> io::Result<()> {
        while !segments.is_empty() {
            let count = match self.writes_through() {
                true => self.durability.write_through(|| {
                    // SAFETY: the caller's promise.
                    unsafe { self.transfer(pwritev_durably, offset, segments) }
                }),
                // SAFETY: the caller's promise.
                false => unsafe { self.transfer(pwrite_any, offset, segments) },
            }?;
            if count == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            offset += count as u64;
            consume(&mut segments, count, |_| ());
        }
        Ok(())
    }

    /// Makes one `preadv` or `pwritev`, and returns how many bytes it moved.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    unsafe fn transfer(
        &self,
        call: unsafe extern "C" fn(RawFd, *const libc::iovec, i32, i64) -> isize,
        offset: u64,
        segments: &[Segment],
    ) -> io::Result<usize> {
        let count = segments.len().min(IOV_MAX) as i32;
        loop {
            // SAFETY: a `Segment` is an `iovec`, and the caller vouches for the memory.
            let moved = unsafe { call(self.fd(), segments.as_ptr().cast(), count, offset as i64) };
            if let Ok(moved) = usize::try_from(moved) {
                return Ok(moved);
            }
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
    }
}

/// One segment spares the kernel copying a list.
///
/// # Safety
///
/// As for `pwritev`.
unsafe extern "C" fn pwrite_any(
    fd: RawFd,
    list: *const libc::iovec,
    count: i32,
    offset: i64,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        match count {
            1 => libc::pwrite(fd, (*list).iov_base, (*list).iov_len, offset),
            _ => libc::pwritev(fd, list, count, offset),
        }
    }
}

/// In one call, so that not even a kill leaves a dirty page behind.
///
/// # Safety
///
/// As for `pwritev`.
unsafe extern "C" fn pwritev_durably(
    fd: RawFd,
    list: *const libc::iovec,
    count: i32,
    offset: i64,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe { libc::pwritev2(fd, list, count, offset, libc::RWF_DSYNC) }
}
