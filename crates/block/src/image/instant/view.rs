//! Reading an instant anywhere, and as often as one likes.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::scratch::Scratch;
use super::state::CopyState;
use super::{Backlog, CHUNK, CopyHandle, Image, check_is_sound};
use crate::{Extent, IoError, SECTOR_SIZE};

/// About one for each reader.
const REMEMBERED_RUNS: usize = 32;

/// Disks as they were, for any number of threads. They count from 0, in the order in which they
/// were added. Dropping it frees the backlog.
pub struct InstantView {
    shared: Arc<CopyState>,
    scratch: Arc<Scratch>,
    /// The latest runs of data, each with its disk. Finding one's end walks all its extents.
    data: Mutex<VecDeque<(usize, Range<u64>)>>,
}

impl InstantView {
    /// A view of no disk yet. This starts the thread that writes the scratch file.
    pub fn new(backlog: Backlog) -> io::Result<Self> {
        let shared = Arc::new(CopyState::new(backlog));
        let scratch = Scratch::start(&shared)?;
        let data = Mutex::default();
        Ok(Self {
            shared,
            scratch,
            data,
        })
    }

    pub fn handle(&self) -> CopyHandle {
        CopyHandle(self.shared.clone())
    }

    /// Fails if a disk has lost a write, so that what it gives may be older than the instant.
    pub fn check(&self) -> io::Result<()> {
        let count = self.shared.state.lock().disks.len();
        (0..count).try_for_each(|disk| self.shared.with_image(disk, check_is_sound))?;
        self.shared.state.lock().check()
    }

    /// The range may have any alignment, and must lie within the disk as it was.
    pub fn read_at(&self, disk: usize, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.ask_image(disk, |it| it.read_at(offset, buffer))?;
        let (mut at, mut rest) = (offset, buffer);
        while !rest.is_empty() {
            let length = rest.len().min((CHUNK - at % CHUNK) as usize);
            let (part, later) = rest.split_at_mut(length);
            self.put_back(disk, at, part)?;
            (at, rest) = (at + length as u64, later);
        }
        // After a failure, requests no longer take what they change.
        self.shared.state.lock().check()
    }

    /// An error fails the view, as its reader can no longer get all of the instant.
    fn ask_image<T>(
        &self,
        disk: usize,
        ask: impl FnOnce(&Image) -> Result<T, IoError>,
    ) -> io::Result<T> {
        let answer = (self.shared).with_image(disk, |it| ask(it).map_err(io::Error::other));
        answer.inspect_err(|error| self.shared.fail(error))
    }

    /// It may call a hole data, if that has been made since an earlier answer.
    fn extent_now(&self, disk: usize, start: u64) -> io::Result<Extent> {
        let has_it = |(index, run): &&(usize, Range<u64>)| *index == disk && run.contains(&start);
        if let Some((_, run)) = self.data.lock().iter().find(has_it) {
            let (length, allocated) = (run.end - start, true);
            return Ok(Extent { length, allocated });
        }
        let extent = self.ask_image(disk, |it| it.extent_at(start))?;
        if extent.allocated {
            let mut data = self.data.lock();
            data.truncate(REMEMBERED_RUNS - 1);
            data.push_front((disk, start..start + extent.length));
        }
        Ok(extent)
    }

    /// Replaces what has been read of one chunk, if a request has taken that.
    fn put_back(&self, index: usize, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let (state, start) = (self.shared.state.lock(), offset - offset % CHUNK);
        let disk = &state.disks[index];
        if disk.blank.contains(start) {
            drop(state);
            bytes.fill(0);
        } else if let Some(&slot) = disk.in_scratch.get(&start) {
            drop(state);
            let read = self.scratch.read(slot, offset, bytes, &self.shared.backlog);
            read.unwrap_or_else(|error| self.shared.fail(error));
        } else if disk.saved.contains(start) {
            state.check()?;
            let mut olds = state.in_memory.iter();
            let old = olds.find(|it| (it.disk, it.offset) == (index, start));
            let old = old.expect("a view forgets nothing").clone();
            drop(state);
            bytes.copy_from_slice(&old.bytes[(offset - start) as usize..][..bytes.len()]);
        }
        Ok(())
    }

    /// What may have held data from `offset` on, which must lie within the disk as it was. Zeros
    /// can go from one kind of run to the other as the guest writes, and data never does.
    pub fn extent_at(&self, disk: usize, offset: u64) -> io::Result<Extent> {
        let (start, chunk_end) = (
            offset - offset % SECTOR_SIZE,
            (offset + 1).next_multiple_of(CHUNK),
        );
        // The guest may have filled many chunks in a row, which need no look at the image.
        let is_blank = self.shared.state.lock().disks[disk].blank.contains(offset);
        let now = match is_blank {
            true => Extent {
                length: chunk_end - start,
                allocated: false,
            },
            false => self.extent_now(disk, start)?,
        };
        let state = self.shared.state.lock();
        state.check()?;
        let disk = &state.disks[disk];
        let end = start + now.length;
        let until = |next: Option<u64>| next.map_or(end, |it| it.min(end));
        let (end, allocated) = match now.allocated {
            _ if disk.blank.contains(offset) => (chunk_end, false),
            false if disk.saved.contains(offset) => (chunk_end, true),
            false => (until(disk.saved.first_after(offset)), false),
            true => (until(disk.blank.first_after(offset)), true),
        };
        let length = end.min(disk.size) - offset;
        Ok(Extent { length, allocated })
    }
}

impl Drop for InstantView {
    fn drop(&mut self) {
        self.shared.abandon();
    }
}
