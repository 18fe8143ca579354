//! A request's part in a copy: taking the old data of what it is about to change.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{MutexGuard, RwLock};

use super::state::{CopyState, InMemory, State};
use super::{Buffer, CHUNK, Image};
use crate::host::is_zero;
use crate::operation::total_length;
use crate::{Operation, Segment};

/// A discard is a hint, and one of more uncopied chunks than this is not worth their copying.
const MOST_CHUNKS_DISCARDED: usize = (8 << 20) / CHUNK as usize;
/// What a large write reads at a time.
const LONGEST_READ: u64 = 4 * CHUNK;

/// An image's copy in progress, if any.
#[derive(Debug, Default)]
pub(in crate::image) struct Watch {
    /// Spares requests the lock.
    is_on: AtomicBool,
    copy: RwLock<(Weak<CopyState>, usize)>,
}

/// A disk of a copy.
struct Watched {
    shared: Arc<CopyState>,
    disk: usize,
}

impl Watch {
    pub(super) fn begin(&self, shared: &Arc<CopyState>, disk: usize) {
        *self.copy.write() = (Arc::downgrade(shared), disk);
        self.is_on.store(true, Ordering::Release);
    }

    /// The copy, if it has yet to take something that the request would change.
    fn concerned(&self, operation: &Operation, length: impl FnOnce() -> u64) -> Option<Watched> {
        if !self.is_on.load(Ordering::Acquire) || !operation.writes() {
            return None;
        }
        let (shared, index) = {
            let (shared, index) = &*self.copy.read();
            (shared.upgrade(), *index)
        };
        let is_wanted = shared.as_ref().and_then(|shared| {
            let disk = &shared.state.lock().disks[index];
            let mut ranges = operation.changes(length());
            (disk.passed < disk.size).then(|| ranges.any(|it| disk.first_wanted(&it).is_some()))
        });
        if is_wanted.is_none() {
            // The next copy can't begin while this request is in flight.
            self.is_on.store(false, Ordering::Release);
        }
        let (shared, disk) = (shared?, index);
        is_wanted?.then_some(Watched { shared, disk })
    }

    /// Whether the request has to go through [`Self::preserve`]. This neither waits for I/O nor
    /// allocates.
    pub fn holds_back(&self, operation: &Operation, length: u64) -> bool {
        self.concerned(operation, || length).is_some()
    }

    /// Takes whatever the request would change. Returns whether it is still to be carried out.
    pub fn preserve(&self, image: &Image, operation: &Operation, segments: &[Segment]) -> bool {
        let Some(copy) = self.concerned(operation, || total_length(segments)) else {
            return true;
        };
        let preserved = copy.preserve(image, operation, total_length(segments));
        preserved.unwrap_or_else(|error| {
            copy.shared.fail(error);
            true
        })
    }
}

impl Watched {
    fn first_wanted(&self, range: &Range<u64>) -> Option<u64> {
        self.shared.state.lock().disks[self.disk].first_wanted(range)
    }

    fn preserve(&self, image: &Image, operation: &Operation, length: u64) -> io::Result<bool> {
        let is_discard = matches!(operation, Operation::Discard { .. });
        let keeps_holes = is_discard || matches!(operation, Operation::WriteZeroes { .. });
        let deadline = Instant::now() + self.shared.backlog.patience;
        let wanted = |range| self.wanted(image, range, keeps_holes);
        if is_discard {
            let chunks = operation.changes(length).flat_map(wanted);
            let mut chunks = chunks.take(MOST_CHUNKS_DISCARDED + 1);
            if chunks.try_fold(0, |count, it| it.map(|_| count + 1))? > MOST_CHUNKS_DISCARDED {
                return Ok(false);
            }
        }
        for range in operation.changes(length) {
            for offset in wanted(range.clone()) {
                self.take(image, offset?..range.end, deadline)?;
            }
        }
        Ok(true)
    }

    /// The chunks of `rest` that have yet to be taken, less those in holes if they stay zeros.
    fn wanted(
        &self,
        image: &Image,
        mut rest: Range<u64>,
        keeps_holes: bool,
    ) -> impl Iterator<Item = io::Result<u64>> {
        let mut data_end = if keeps_holes { 0 } else { u64::MAX };
        std::iter::from_fn(move || {
            loop {
                let chunk = self.first_wanted(&rest)?;
                let start = chunk.max(rest.start);
                if start < data_end {
                    rest.start = chunk + CHUNK;
                    return Some(Ok(chunk));
                }
                match image.extent_at(start) {
                    Ok(extent) if extent.allocated => data_end = start + extent.length,
                    Ok(extent) => rest.start = start + extent.length,
                    Err(error) => return Some(Err(io::Error::other(error))),
                }
            }
        })
    }

    /// Each worker may overshoot the limit by one read.
    fn wait_for_room(
        &self,
        state: &mut MutexGuard<'_, State>,
        deadline: Instant,
    ) -> io::Result<()> {
        let CopyState {
            backlog, changed, ..
        } = &*self.shared;
        changed.wait_while_until(state, |it| it.memory_used() >= backlog.memory, deadline);
        if Instant::now() < deadline {
            return state.check();
        }
        Err(io::Error::other(format!(
            "a write of the guest's had waited {:?} for its old data to be put aside in {}; check \
             that storage and the destination, or try when the guest writes less",
            backlog.patience,
            backlog.directory.display()
        )))
    }

    /// Takes the chunk at the start of `range`, and maybe some that follow.
    fn take(&self, image: &Image, range: Range<u64>, deadline: Instant) -> io::Result<()> {
        let (shared, index, start) = (&*self.shared, self.disk, range.start);
        let mut state = shared.state.lock();
        self.wait_for_room(&mut state, deadline)?;
        (shared.changed).wait_while(&mut state, |it| it.disks[index].is_claimed(start));
        let disk = &mut state.disks[index];
        let limit = (range.end.next_multiple_of(CHUNK)).min(start + LONGEST_READ);
        let mut chunks = (start..limit).step_by(CHUNK as usize);
        let end = chunks.find(|&at| !disk.wants(at) || disk.is_claimed(at));
        let end = end.unwrap_or(limit).min(disk.size);
        if start == end {
            return Ok(());
        }
        disk.claims.push(start..end);
        let buffer = state.buffers.pop();
        drop(state);

        let mut buffer = buffer.unwrap_or_else(|| Buffer::new(LONGEST_READ as usize));
        let bytes = &mut buffer[..(end - start) as usize];
        let read = image.read_at(start, bytes).map_err(io::Error::other);
        let mut olds = [const { None }; (LONGEST_READ / CHUNK) as usize];
        let chunks = (start..)
            .step_by(CHUNK as usize)
            .zip(bytes.chunks(CHUNK as usize));
        for ((offset, bytes), old) in chunks.zip(&mut olds) {
            let keep = || Arc::new(InMemory::new(index, offset, bytes));
            *old = (!is_zero(bytes)).then(keep);
        }

        let mut state = shared.state.lock();
        state.buffers.push(buffer);
        state.disks[index].claims.retain(|it| it.start != start);
        for (offset, old) in (start..end).step_by(CHUNK as usize).zip(olds) {
            let disk = &mut state.disks[index];
            match old {
                _ if read.is_err() || !disk.wants(offset) => {}
                None => disk.blank.insert(offset),
                Some(old) => {
                    disk.saved.insert(offset);
                    state.in_memory.push_back(old);
                }
            }
        }
        let overflows = state.overflows(&shared.backlog);
        drop(state);
        shared.changed.notify_all();
        if overflows {
            shared.overflowed.notify_one();
        }
        read
    }
}
