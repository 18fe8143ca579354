//! Reading disks as they were at one instant, while a guest goes on writing to them.
//!
//! Each disk is cut into chunks, and each chunk is taken once: by the sweep, or by the first request
//! that would change it. Such a request leaves the old data in a backlog in memory, which overflows
//! into a scratch file. So it never waits for the copy's destination, and only briefly for the
//! scratch file. If it can't wait, the copy fails, and requests go on as before.
//!
//! Nobody holds a lock on the state during I/O. Whoever wants a chunk reads it first, and then sees
//! whether it is still to be had. If so, no request has changed it, as that would have taken it.

mod buffer;
mod scratch;
mod state;
mod watch;

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Image;
pub(crate) use buffer::Buffer;
use scratch::Scratch;
use state::{CALLED_OFF, CopyState, Disk};
pub(super) use watch::Watch;

/// What a small write reads, the first time.
const CHUNK: u64 = 128 << 10;
/// What the sweep reads at a time.
const STRIDE: u64 = 1 << 20;
/// How long [`CopyHandle::close`] waits for a disk that doesn't answer.
const READ_PATIENCE: Duration = Duration::from_secs(10);

/// Where old data waits until the copy takes it, and how much of it may.
#[derive(Clone, Debug)]
pub struct Backlog {
    /// Where the scratch file is made, if it is needed. It has no name.
    pub directory: PathBuf,
    /// The most bytes in memory. From half of this on, they move to the scratch file.
    pub memory: usize,
    /// The most bytes in the scratch file.
    pub scratch: u64,
    /// What that leaves free on its file system. It also leaves as much as it takes.
    pub reserve: u64,
    /// How long a request may be held up.
    pub patience: Duration,
}

impl Backlog {
    pub fn within(directory: PathBuf) -> Self {
        Self {
            directory,
            memory: 32 << 20,
            scratch: 64 << 30,
            reserve: 1 << 30,
            patience: Duration::from_secs(5),
        }
    }
}

/// Part of a disk as it was. What is in no piece was zeros.
#[derive(Debug)]
pub struct Piece<'a> {
    /// Disks count from 0, in the order in which they were added.
    pub disk: usize,
    /// A multiple of [`Self::UNIT`].
    pub offset: u64,
    /// Whole units, unless the disk ends here. There may be none.
    pub bytes: &'a [u8],
}

impl Piece<'_> {
    pub const UNIT: u64 = CHUNK;
}

/// The reading end of a copy. Between its steps it holds no image and no lock, so its thread may hang
/// there. Dropping it ends the copy.
pub struct InstantCopy {
    shared: Arc<CopyState>,
    scratch: Arc<Scratch>,
    buffer: Buffer,
    /// The disk that the sweep has come to, and the end of the data that it is known to be in.
    disk: usize,
    data_end: u64,
    from_backlog: u64,
}

/// Begins and ends a copy from other threads. It never waits for the destination or the scratch file.
#[derive(Clone)]
pub struct CopyHandle(Arc<CopyState>);

impl CopyHandle {
    /// Adds a disk as it is now, and returns its size. No request may be in flight, and no other copy.
    pub fn add(&self, image: &Image) -> u64 {
        let (size, mut state) = (image.size(), self.0.state.lock());
        if state.failure.is_none() {
            image.0.watch.begin(&self.0, state.disks.len());
            state.disks.push(Disk::new(image.clone(), size));
        }
        size
    }

    /// Fails the copy, and lets requests go on unhindered.
    pub fn abandon(&self) {
        self.0.abandon();
    }

    /// Like [`Self::abandon`], and waits until the copy has let go of every image.
    pub fn close(&self) {
        self.0.state.lock().is_closed = true;
        self.abandon();
        let state = &mut self.0.state.lock();
        (self.0.changed).wait_while_for(state, |it| it.is_reading, READ_PATIENCE);
    }

    pub fn is_closed(&self) -> bool {
        self.0.state.lock().is_closed
    }

    /// What has gone wrong with the disks or the backlog, even while nobody steps the copy.
    pub fn failure(&self) -> Option<String> {
        let failure = self.0.state.lock().failure.clone();
        failure.filter(|it| it != CALLED_OFF)
    }
}

impl InstantCopy {
    /// A copy of no disk yet. This starts the thread that writes the scratch file.
    pub fn new(backlog: Backlog) -> io::Result<Self> {
        let shared = Arc::new(CopyState::new(backlog));
        Ok(Self {
            scratch: Scratch::start(&shared)?,
            shared,
            buffer: Buffer::new(STRIDE as usize),
            disk: 0,
            data_end: 0,
            from_backlog: 0,
        })
    }

    pub fn handle(&self) -> CopyHandle {
        CopyHandle(self.shared.clone())
    }

    /// The bytes that are done, and the bytes in all. Both grow by what comes from the backlog.
    pub fn progress(&self) -> (u64, u64) {
        let state = self.shared.state.lock();
        let add = |(done, total), disk: &Disk| (done + disk.passed, total + disk.size);
        (state.disks.iter()).fold((self.from_backlog, self.from_backlog), add)
    }

    /// The next piece, in no particular order, or none once the copy is whole.
    pub fn step(&mut self) -> io::Result<Option<Piece<'_>>> {
        let found = self.find().inspect_err(|error| self.shared.fail(error))?;
        Ok(found.map(|(disk, range)| Piece {
            disk,
            offset: range.start,
            bytes: &self.buffer[..(range.end - range.start) as usize],
        }))
    }

    /// Fills the buffer. The backlog comes first, as that keeps it short.
    fn find(&mut self) -> io::Result<Option<(usize, Range<u64>)>> {
        let mut state = self.shared.state.lock();
        state.check()?;
        if let Some(old) = state.take_from_memory() {
            self.shared.changed.notify_all();
            drop(state);
            self.buffer[..old.bytes.len()].copy_from_slice(&old.bytes);
            self.from_backlog += CHUNK;
            return Ok(Some((old.disk, old.range())));
        }
        if let Some(old) = state.in_scratch.pop_front() {
            drop(state);
            let bytes = &mut self.buffer[..(old.range.end - old.range.start) as usize];
            self.scratch.read(old.slot, bytes, &self.shared.backlog)?;
            let mut state = self.shared.state.lock();
            state.free_slots.push(old.slot);
            self.from_backlog += CHUNK;
            // A failure empties the file.
            return state.check().map(|()| Some((old.disk, old.range)));
        }
        let Some(disk) = state.disks.get(self.disk) else {
            return Ok(None);
        };
        let (index, rest) = (self.disk, disk.passed..disk.size);
        let image = disk.image.clone().expect("only a failure takes it early");
        state.is_reading = true;
        drop(state);

        let swept = self.sweep(&image, rest);
        drop(image);
        self.shared.state.lock().is_reading = false;
        self.shared.changed.notify_all();
        Ok(Some((index, swept?)))
    }

    /// Passes the start of `rest`, and returns the part of it that is now in the buffer.
    fn sweep(&mut self, image: &Image, rest: Range<u64>) -> io::Result<Range<u64>> {
        let start = rest.start;
        if start == 0 || rest.is_empty() {
            check_is_sound(image)?;
        }
        if rest.is_empty() {
            let _image = self.shared.state.lock().disks[self.disk].image.take();
            (self.disk, self.data_end) = (self.disk + 1, 0);
            return Ok(0..0);
        }
        if start >= self.data_end {
            let extent = image.extent_at(start).map_err(io::Error::other)?;
            let end = start + extent.length;
            if extent.allocated {
                self.data_end = end;
            } else if extent.length >= CHUNK {
                // A chunk that was emptied after the instant was taken first.
                self.shared.state.lock().disks[self.disk].pass(end - end % CHUNK);
                return Ok(0..0);
            }
        }
        // Reading on over a small hole is cheaper than asking where each one is.
        let end = (start + 1).next_multiple_of(STRIDE).min(rest.end);
        let bytes = &mut self.buffer[..(end - start) as usize];
        let first = self.shared.state.lock().disks[self.disk].first_wanted(&(start..end));
        if first.is_some() {
            image.read_at(start, bytes).map_err(io::Error::other)?;
        }
        let disk = &mut self.shared.state.lock().disks[self.disk];
        let mut wanted = (start..end).step_by(CHUNK as usize);
        // Pieces don't overlap, so this one is the first run that no request has taken.
        let first = wanted.find(|&at| disk.wants(at)).unwrap_or(end);
        let last = wanted.find(|&at| !disk.wants(at)).unwrap_or(end);
        disk.pass(last);
        if first != start {
            bytes.copy_within((first - start) as usize..(last - start) as usize, 0);
        }
        Ok(first..last)
    }
}

/// Linux forgets a page whose write-back has failed, and reads then give older data. Only a flush
/// tells.
fn check_is_sound(image: &Image) -> io::Result<()> {
    if image.is_dormant() {
        return Err(io::Error::other("another host has the disk now"));
    }
    image.flush().map_err(|error| {
        io::Error::other(format!(
            "the copy might lack some of the guest's writes: {error}"
        ))
    })
}

impl Drop for InstantCopy {
    fn drop(&mut self) {
        self.shared.abandon();
    }
}
