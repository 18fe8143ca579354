//! Open descriptors that an embedder passes in place of paths.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::Error;

/// Stands in a spec for an entry of [`Descriptors`]. It is unique in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DescriptorId(u64);

/// Clones share their slots, so only one start gets a file or a tap. Two VMs on one open file would
/// not see each other's locks.
#[derive(Clone, Debug, Default)]
pub(crate) struct Descriptors(BTreeMap<DescriptorId, Slot>);

#[derive(Clone, Debug)]
enum Slot {
    Once(Arc<Mutex<Option<Vec<OwnedFd>>>>),
    Streams(Streams),
}

/// The descriptors that a serial port is connected to. They may block.
#[derive(Clone, Debug)]
pub(crate) struct Streams {
    pub input: Option<Arc<OwnedFd>>,
    pub output: Arc<OwnedFd>,
    /// The output is a file that we opened for appending.
    pub is_log: bool,
}

impl Descriptors {
    /// Takes a file. Without an id, the path counts.
    pub fn file(&self, id: Option<DescriptorId>) -> Result<Option<File>, Error> {
        Ok(self
            .tap(id)?
            .and_then(|mut only| only.pop())
            .map(File::from))
    }

    /// Takes a tap's queues. Without an id, the name counts.
    pub fn tap(&self, id: Option<DescriptorId>) -> Result<Option<Vec<OwnedFd>>, Error> {
        let take = |id| match self.0.get(&id) {
            Some(Slot::Once(slot)) => slot.lock().take().ok_or_else(used),
            _ => Err(used()),
        };
        id.map(take).transpose()
    }

    /// Every start may have these, and they stay open while any clone has them.
    pub fn streams(&self, id: DescriptorId) -> Result<Streams, Error> {
        match self.0.get(&id) {
            Some(Slot::Streams(streams)) => Ok(streams.clone()),
            _ => Err(used()),
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub(super) fn only(&self, ids: impl IntoIterator<Item = Option<DescriptorId>>) -> Self {
        let entry = |id: Option<DescriptorId>| Some((id?, self.0.get(&id?)?.clone()));
        Self(ids.into_iter().filter_map(entry).collect())
    }

    pub fn add_streams(&mut self, streams: Streams) -> DescriptorId {
        self.insert(Slot::Streams(streams))
    }

    pub fn add(&mut self, descriptors: Vec<OwnedFd>) -> Option<DescriptorId> {
        Some(self.insert(Slot::Once(Arc::new(Mutex::new(Some(descriptors))))))
    }

    fn insert(&mut self, slot: Slot) -> DescriptorId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = DescriptorId(NEXT.fetch_add(1, Ordering::Relaxed));
        self.0.insert(id, slot);
        id
    }
}

fn used() -> Error {
    Error::config("an earlier start has used a descriptor of these settings; open it anew")
}
