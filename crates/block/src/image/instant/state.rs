//! What a copy's threads and the guest's requests share. It holds no file but the images, as closing
//! one can hang.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::chunks::ChunkSet;
use super::{Backlog, Buffer, CHUNK, DirtyMap, Image};

pub(super) const CALLED_OFF: &str = "the copy was called off";

pub(super) struct CopyState {
    pub backlog: Backlog,
    pub state: Mutex<State>,
    pub changed: Condvar,
    /// The scratch file's thread has this to itself, so that a request seldom has to wake it.
    pub overflowed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub disks: Vec<Disk>,
    /// The first stays here while it is being written to the scratch file.
    pub in_memory: VecDeque<Arc<InMemory>>,
    /// Places in the scratch file that have been read back.
    pub free_slots: Vec<u32>,
    /// For requests to read into. New memory would cost each of them its page faults.
    pub buffers: Vec<Buffer>,
    /// How many hold an image to read the instant.
    pub readers: usize,
    /// Whether the disks' owner has taken them back.
    pub is_closed: bool,
    pub failure: Option<String>,
}

pub(super) struct Disk {
    /// Until it has been swept, or the copy has failed.
    pub image: Option<Image>,
    /// At the instant.
    pub size: u64,
    /// What is to be copied, if not all.
    pub scope: Option<Arc<DirtyMap>>,
    /// All before this has been taken.
    pub passed: u64,
    /// The later chunks that a request has put in the backlog, and those that it found all zeros.
    pub saved: ChunkSet,
    pub blank: ChunkSet,
    /// What requests are reading now. Another for the same chunk waits, rather than read it too.
    pub claims: Vec<Range<u64>>,
    /// Each chunk's slot, by its offset.
    pub in_scratch: BTreeMap<u64, u32>,
}

/// A chunk's old data.
pub(super) struct InMemory {
    pub disk: usize,
    pub offset: u64,
    pub bytes: Box<[u8]>,
}

impl InMemory {
    pub fn new(disk: usize, offset: u64, bytes: &[u8]) -> Self {
        let bytes = bytes.into();
        Self {
            disk,
            offset,
            bytes,
        }
    }
}

impl Disk {
    pub fn new(image: Image, size: u64) -> Self {
        Self {
            image: Some(image),
            size,
            scope: None,
            passed: 0,
            saved: ChunkSet::default(),
            blank: ChunkSet::default(),
            claims: Vec::new(),
            in_scratch: BTreeMap::new(),
        }
    }

    pub fn is_in_scope(&self, offset: u64) -> bool {
        self.scope
            .as_ref()
            .is_none_or(|it| it.contains(offset - offset % CHUNK))
    }

    /// Whether the chunk that has this byte has yet to be taken.
    pub fn wants(&self, offset: u64) -> bool {
        (self.passed..self.size).contains(&offset)
            && self.is_in_scope(offset)
            && !self.saved.contains(offset)
            && !self.blank.contains(offset)
    }

    pub fn is_claimed(&self, offset: u64) -> bool {
        self.claims.iter().any(|it| it.contains(&offset))
    }

    /// The first chunk in `range` that has yet to be taken. The disk may have grown since.
    pub fn first_wanted(&self, range: &Range<u64>) -> Option<u64> {
        let (mut at, end) = (range.start.max(self.passed), range.end.min(self.size));
        while at < end {
            at -= at % CHUNK;
            if self.wants(at) {
                return Some(at);
            }
            at += CHUNK;
            if let Some(scope) = self.scope.as_ref().filter(|_| at < end) {
                at = scope.next_within(at..end)?.start;
            }
        }
        None
    }

    pub fn pass(&mut self, offset: u64) {
        self.passed = offset.clamp(self.passed, self.size);
        self.saved.forget_before(offset);
        self.blank.forget_before(offset);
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

    pub fn overflows(&self, backlog: &Backlog) -> bool {
        self.memory_used() > backlog.memory / 2
    }
}

impl CopyState {
    pub fn new(backlog: Backlog) -> Self {
        Self {
            backlog,
            state: Mutex::default(),
            changed: Condvar::new(),
            overflowed: Condvar::new(),
        }
    }

    /// Lends a disk's image, which [`CopyHandle::close`](super::CopyHandle::close) waits for.
    pub fn with_image<T>(
        &self,
        disk: usize,
        work: impl FnOnce(&Image) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut state = self.state.lock();
        state.check()?;
        let image = state.disks[disk].image.clone();
        let image = image.expect("only a failure takes it early");
        state.readers += 1;
        drop(state);
        let outcome = work(&image);
        drop(image);
        self.state.lock().readers -= 1;
        self.changed.notify_all();
        outcome
    }

    /// The first failure is the one that is told.
    pub fn fail(&self, failure: impl Display) {
        let mut state = self.state.lock();
        state.failure.get_or_insert_with(|| failure.to_string());
        (state.in_memory, state.buffers) = Default::default();
        for disk in &mut state.disks {
            disk.pass(disk.size);
            (disk.scope, disk.in_scratch) = Default::default();
        }
        self.changed.notify_all();
        self.overflowed.notify_all();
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
