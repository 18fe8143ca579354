//! Giving each chunk of an instant once: from the backlog, or by a sweep over the disks.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::scratch::Scratch;
use super::state::{CopyState, Disk};
use super::{Backlog, Buffer, CHUNK, CopyHandle, DirtyMap, Image, check_is_sound};
use crate::host::is_zero;

/// What the sweep reads at a time. A guest's request may queue behind that read, and behind what
/// the processor then does with it.
const STRIDE: u64 = 512 << 10;

/// Part of a disk as it was. Each byte that is to be copied is in exactly one piece.
#[derive(Debug)]
pub struct Piece<'a> {
    /// Disks count from 0, in the order in which they were added.
    pub disk: usize,
    /// A multiple of [`Self::UNIT`].
    pub offset: u64,
    /// Whole units, unless the disk ends here. There may be none, and they may be zeros.
    pub bytes: &'a [u8],
    /// In a piece without bytes, how many were zeros.
    pub zeros: u64,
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
    sweep: Sweep,
    /// What the sweep has passed of all that is to be copied.
    swept: u64,
    from_backlog: u64,
    /// What [`Self::narrow`] has left out.
    spared: u64,
}

/// Where the sweep is in one disk.
#[derive(Default)]
struct Sweep {
    disk: usize,
    has_begun: bool,
    /// The end of the run that is to be copied, and of the data that the image is known to have.
    run_end: u64,
    data_end: u64,
    has_just_found_zeros: bool,
}

enum Found {
    /// At the start of the buffer.
    Bytes(Range<u64>),
    Zeros(Range<u64>),
}

const NOTHING: Found = Found::Bytes(0..0);

impl InstantCopy {
    /// A copy of no disk yet. This starts the thread that writes the scratch file.
    pub fn new(backlog: Backlog) -> io::Result<Self> {
        let shared = Arc::new(CopyState::new(backlog));
        Ok(Self {
            scratch: Scratch::start(&shared)?,
            shared,
            buffer: Buffer::new(STRIDE as usize),
            sweep: Sweep::default(),
            swept: 0,
            from_backlog: 0,
            spared: 0,
        })
    }

    pub fn handle(&self) -> CopyHandle {
        CopyHandle(self.shared.clone())
    }

    /// Copies only these granules of a disk, so that a request for any other is not held up. Call it
    /// once at most, before the first step.
    pub fn narrow(&mut self, disk: usize, changes: Arc<DirtyMap>) {
        let Some(size) = self.shared.state.lock().disks.get(disk).map(|it| it.size) else {
            return;
        };
        let lengths = changes
            .ranges()
            .map(|it| whole(it.end, size) - it.start.min(size));
        self.spared += size - lengths.sum::<u64>();
        self.shared.state.lock().disks[disk].scope = Some(changes);
    }

    /// The bytes that are done, and the bytes in all. Both grow by what comes from the backlog.
    pub fn progress(&self) -> (u64, u64) {
        let state = self.shared.state.lock();
        let total = state.disks.iter().map(|it| it.size).sum::<u64>() - self.spared;
        (self.swept + self.from_backlog, total + self.from_backlog)
    }

    /// The next piece, in no particular order, or none once the copy is whole.
    pub fn step(&mut self) -> io::Result<Option<Piece<'_>>> {
        let found = self.find().inspect_err(|error| self.shared.fail(error))?;
        Ok(found.map(|(disk, found)| {
            let (offset, length, zeros) = match found {
                Found::Bytes(range) => (range.start, range.end - range.start, 0),
                Found::Zeros(range) => (range.start, 0, range.end - range.start),
            };
            Piece {
                disk,
                offset,
                bytes: &self.buffer[..length as usize],
                zeros,
            }
        }))
    }

    /// The backlog comes first, as that keeps it short.
    fn find(&mut self) -> io::Result<Option<(usize, Found)>> {
        if let Some((disk, range)) = self.take_from_backlog()? {
            // A request may have come before the copy was narrowed.
            if !self.shared.state.lock().disks[disk].is_in_scope(range.start) {
                return Ok(Some((disk, NOTHING)));
            }
            self.from_backlog += CHUNK;
            return Ok(Some((disk, Found::Bytes(range))));
        }
        let (shared, disk) = (self.shared.clone(), self.sweep.disk);
        if disk == shared.state.lock().disks.len() {
            return Ok(None);
        }
        let found = shared.with_image(disk, |image| self.advance(image))?;
        Ok(Some((disk, found)))
    }

    fn take_from_backlog(&mut self) -> io::Result<Option<(usize, Range<u64>)>> {
        let mut state = self.shared.state.lock();
        state.check()?;
        // The newest, so as not to waste the write of the oldest to the scratch file.
        if let Some(old) = state.in_memory.pop_back() {
            drop(state);
            self.shared.changed.notify_all();
            self.buffer[..old.bytes.len()].copy_from_slice(&old.bytes);
            let end = old.offset + old.bytes.len() as u64;
            return Ok(Some((old.disk, old.offset..end)));
        }
        let mut disks = state.disks.iter_mut().enumerate();
        let first =
            disks.find_map(|(index, it)| Some((index, it.size, it.in_scratch.pop_first()?)));
        drop(state);
        let Some((disk, size, (start, slot))) = first else {
            return Ok(None);
        };
        let end = size.min(start + CHUNK);
        let bytes = &mut self.buffer[..(end - start) as usize];
        (self.scratch).read(slot, start, bytes, &self.shared.backlog)?;
        let mut state = self.shared.state.lock();
        state.free_slots.push(slot);
        // A failure empties the file.
        state.check().map(|()| Some((disk, start..end)))
    }

    fn on_disk<T>(&self, work: impl FnOnce(&mut Disk) -> T) -> T {
        work(&mut self.shared.state.lock().disks[self.sweep.disk])
    }

    /// Takes the sweep a little further.
    fn advance(&mut self, image: &Image) -> io::Result<Found> {
        let (mut start, size, scope) = self.on_disk(|it| (it.passed, it.size, it.scope.clone()));
        if !std::mem::replace(&mut self.sweep.has_begun, true) {
            check_is_sound(image)?;
        }
        if start >= self.sweep.run_end {
            let run = (scope.as_ref()).map_or(Some(start..size), |it| it.next(start));
            let run = run.unwrap_or(size..size);
            (start, self.sweep.run_end) = (run.start.clamp(start, size), whole(run.end, size));
            self.on_disk(|it| it.pass(start));
        }
        if start == size {
            check_is_sound(image)?;
            let _image = self.on_disk(|it| it.image.take());
            self.sweep = Sweep {
                disk: self.sweep.disk + 1,
                ..Sweep::default()
            };
            return Ok(NOTHING);
        }
        // Asking where data ends takes a time that follows the file's size, and not what changed.
        let is_long = start + STRIDE < self.sweep.run_end;
        let may_be_a_hole = scope.is_none() || is_long && self.sweep.has_just_found_zeros;
        if may_be_a_hole && start >= self.sweep.data_end {
            let extent = image.extent_at(start).map_err(io::Error::other)?;
            let end = start + extent.length;
            if extent.allocated {
                self.sweep.data_end = end;
            } else if extent.length >= CHUNK {
                // A chunk that was emptied after the instant was taken first.
                let end = (end - end % CHUNK).min(self.sweep.run_end);
                let zeros = self.on_disk(|it| pass_unsaved(it, start..end));
                self.swept += zeros.end - start;
                return Ok(Found::Zeros(zeros));
            }
        }
        // Reading on over a small hole is cheaper than asking where each one is.
        let end = (start + 1).next_multiple_of(STRIDE).min(self.sweep.run_end);
        self.read(image, start..end).map(Found::Bytes)
    }

    /// Passes the start of `range`, and returns the part of it that is now in the buffer.
    fn read(&mut self, image: &Image, range: Range<u64>) -> io::Result<Range<u64>> {
        let start = range.start;
        let within = |offset: u64| (offset - start) as usize;
        if self.on_disk(|it| it.first_wanted(&range)).is_some() {
            let bytes = &mut self.buffer[..within(range.end)];
            image.read_at(start, bytes).map_err(io::Error::other)?;
        }
        let (given, blanks) = self.on_disk(|disk| {
            let chunks = range.clone().step_by(CHUNK as usize);
            let blanks = Vec::from_iter(chunks.filter(|&at| disk.blank.contains(at)));
            (pass_unsaved(disk, range), blanks)
        });
        for at in blanks {
            self.buffer[within(at)..within(at + CHUNK)].fill(0);
        }
        if given.start != start {
            (self.buffer).copy_within(within(given.start)..within(given.end), 0);
        }
        self.swept += given.end - start;
        let length = (given.end - given.start) as usize;
        self.sweep.has_just_found_zeros = is_zero(&self.buffer[..length]);
        Ok(given)
    }
}

/// A map from before the disk grew may end within a chunk.
fn whole(end: u64, size: u64) -> u64 {
    end.next_multiple_of(CHUNK).min(size)
}

/// Pieces don't overlap, so this passes and returns the first run that is not the backlog's to give.
fn pass_unsaved(disk: &mut Disk, range: Range<u64>) -> Range<u64> {
    let mut chunks = range.clone().step_by(CHUNK as usize);
    let first = chunks.find(|&at| !disk.saved.contains(at));
    let first = first.unwrap_or(range.end);
    let last = disk.saved.first_after(first).unwrap_or(u64::MAX);
    let last = last.min(range.end);
    disk.pass(last);
    first..last
}

impl Drop for InstantCopy {
    fn drop(&mut self) {
        self.shared.abandon();
    }
}
