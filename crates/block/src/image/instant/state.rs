//! What a copy's threads and the guest's requests share. It holds no file but the images, as closing
//! one can hang.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::{Backlog, Buffer, CHUNK, Image};

pub(super) const CALLED_OFF: &str = "the copy was called off";
const TURNS: usize = 64;
/// What one word of [`Disk::taken`] covers.
const WORD: u64 = CHUNK * u64::BITS as u64;

pub(super) struct CopyState {
    pub backlog: Backlog,
    pub state: Mutex<State>,
    pub changed: Condvar,
    /// Only requests take these, so that those for one chunk read it once.
    pub turns: [Mutex<()>; TURNS],
}

#[derive(Default)]
pub(super) struct State {
    pub disks: Vec<Disk>,
    /// The first stays here while it is being written to the scratch file.
    pub in_memory: VecDeque<Arc<InMemory>>,
    pub in_scratch: VecDeque<InScratch>,
    /// Places in the scratch file that have been read back.
    pub free_slots: Vec<u64>,
    /// Whether the sweep holds an image.
    pub is_reading: bool,
    /// Whether the disks' owner has taken them back.
    pub is_closed: bool,
    pub failure: Option<String>,
}

pub(super) struct Disk {
    /// Until it has been swept, or the copy has failed.
    pub image: Option<Image>,
    /// At the instant.
    pub size: u64,
    /// All before this has been taken.
    pub passed: u64,
    /// A bit for each later chunk that a request has taken. Words of zeros are left out.
    taken: BTreeMap<u64, u64>,
}

/// A chunk's old data.
pub(super) struct InMemory {
    pub disk: usize,
    pub offset: u64,
    pub bytes: Buffer,
}

pub(super) struct InScratch {
    pub disk: usize,
    pub range: Range<u64>,
    pub slot: u64,
}

impl InMemory {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes.len() as u64
    }
}

impl Disk {
    pub fn new(image: Image, size: u64) -> Self {
        Self {
            image: Some(image),
            size,
            passed: 0,
            taken: BTreeMap::new(),
        }
    }

    /// Whether the chunk that has this byte has yet to be taken.
    pub fn wants(&self, offset: u64) -> bool {
        let word = self.taken.get(&(offset / WORD)).unwrap_or(&0);
        (self.passed..self.size).contains(&offset) && word >> (offset % WORD / CHUNK) & 1 == 0
    }

    /// The first chunk in `range` that has yet to be taken. The disk may have grown since.
    pub fn first_wanted(&self, range: &Range<u64>) -> Option<u64> {
        let (start, end) = (range.start.max(self.passed), range.end.min(self.size));
        let mut chunks = (start - start % CHUNK..end).step_by(CHUNK as usize);
        (start < end).then(|| chunks.find(|&offset| self.wants(offset)))?
    }

    pub fn take(&mut self, offset: u64) {
        *self.taken.entry(offset / WORD).or_default() |= 1 << (offset % WORD / CHUNK);
    }

    pub fn pass(&mut self, offset: u64) {
        self.passed = offset.clamp(self.passed, self.size);
        while let Some(word) = (self.taken.first_entry()).filter(|it| *it.key() < offset / WORD) {
            word.remove();
        }
    }
}

impl State {
    pub fn check(&self) -> io::Result<()> {
        match &self.failure {
            Some(failure) => Err(io::Error::other(failure.clone())),
            None => Ok(()),
        }
    }

    pub fn memory_used(&self) -> usize {
        self.in_memory.len() * CHUNK as usize
    }

    /// The newest, so as not to waste the write of the oldest to the scratch file.
    pub fn take_from_memory(&mut self) -> Option<Arc<InMemory>> {
        self.in_memory.pop_back()
    }
}

impl CopyState {
    pub fn new(backlog: Backlog) -> Self {
        Self {
            backlog,
            state: Mutex::default(),
            changed: Condvar::new(),
            turns: [const { Mutex::new(()) }; TURNS],
        }
    }

    /// The first failure is the one that is told.
    pub fn fail(&self, failure: impl Display) {
        let mut state = self.state.lock();
        state.failure.get_or_insert_with(|| failure.to_string());
        (state.in_memory, state.in_scratch) = Default::default();
        for disk in &mut state.disks {
            disk.pass(disk.size);
        }
        self.changed.notify_all();
    }

    /// Like [`Self::fail`], and lets go of the images. That may close one, which is no work for a
    /// request.
    pub fn abandon(&self) {
        self.fail(CALLED_OFF);
        let mut state = self.state.lock();
        let images = Vec::from_iter(state.disks.iter_mut().map(|disk| disk.image.take()));
        drop(state);
        drop(images);
    }
}
