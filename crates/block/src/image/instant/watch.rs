//! A request's part in a copy: taking the old data of what it is about to change.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::RwLock;

use super::state::{CopyState, InMemory};
use super::{Buffer, CHUNK, Image};
use crate::host::is_zero;
use crate::operation::total_length;
use crate::{Operation, Segment};

/// A discard is a hint, and one of more uncopied chunks than this is not worth their copying.
const MOST_CHUNKS_DISCARDED: usize = 64;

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

    fn current(&self, operation: &Operation) -> Option<Watched> {
        if !self.is_on.load(Ordering::Acquire) || !operation.writes() {
            return None;
        }
        let (shared, disk) = self.copy.read().clone();
        let is_needed = |shared: &Arc<CopyState>| {
            let disk = &shared.state.lock().disks[disk];
            disk.passed < disk.size
        };
        let shared = shared.upgrade().filter(is_needed);
        if shared.is_none() {
            // The next copy can't begin while this request is in flight.
            self.is_on.store(false, Ordering::Release);
        }
        shared.map(|shared| Watched { shared, disk })
    }

    /// Whether the request has to go through [`Self::preserve`]. This never waits for I/O.
    pub fn holds_back(&self, operation: &Operation, length: u64) -> bool {
        self.current(operation).is_some_and(|copy| {
            let ranges = changed_by(operation, length);
            ranges.iter().any(|it| copy.first_wanted(it).is_some())
        })
    }

    /// Takes whatever the request would change. Returns whether it is still to be carried out.
    pub fn preserve(&self, image: &Image, operation: &Operation, segments: &[Segment]) -> bool {
        let Some(copy) = self.current(operation) else {
            return true;
        };
        let preserved = copy.preserve(image, operation, total_length(segments));
        preserved.unwrap_or_else(|error| {
            copy.shared.fail(error);
            true
        })
    }
}

fn changed_by(operation: &Operation, length: u64) -> Vec<Range<u64>> {
    match operation {
        Operation::Write { offset, .. } => Vec::from([*offset..offset + length; 1]),
        Operation::Discard { ranges } => ranges.clone(),
        Operation::WriteZeroes { range, .. } | Operation::Fill { range, .. } => {
            Vec::from([range.clone()])
        }
        Operation::Read { .. } | Operation::Flush | Operation::Call(_) => Vec::new(),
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
        let chunks = changed_by(operation, length).into_iter();
        let mut chunks = chunks.flat_map(|range| self.wanted(image, range, keeps_holes));
        let first = chunks.by_ref().take(MOST_CHUNKS_DISCARDED + 1);
        let first = first.collect::<io::Result<Vec<_>>>()?;
        if is_discard && first.len() > MOST_CHUNKS_DISCARDED {
            return Ok(false);
        }
        for offset in first.into_iter().map(Ok).chain(chunks) {
            self.wait_for_room(deadline)?;
            self.take(image, offset?)?;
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

    /// Each worker may overshoot the limit by a chunk.
    fn wait_for_room(&self, deadline: Instant) -> io::Result<()> {
        let CopyState {
            backlog, changed, ..
        } = &*self.shared;
        let state = &mut self.shared.state.lock();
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

    fn take(&self, image: &Image, offset: u64) -> io::Result<()> {
        let (shared, disk) = (&*self.shared, self.disk);
        let _turn = shared.turns[(offset / CHUNK) as usize % shared.turns.len()].lock();
        let length = match &shared.state.lock().disks[disk] {
            disk if disk.wants(offset) => CHUNK.min(disk.size - offset),
            _ => return Ok(()),
        };
        let mut bytes = Buffer::new(length as usize);
        (image.read_at(offset, &mut bytes)).map_err(io::Error::other)?;
        let old = (!is_zero(&bytes)).then_some(InMemory {
            disk,
            offset,
            bytes,
        });
        let mut state = shared.state.lock();
        if state.disks[disk].wants(offset) {
            state.disks[disk].take(offset);
            state.in_memory.extend(old.map(Arc::new));
            shared.changed.notify_all();
        }
        Ok(())
    }
}
