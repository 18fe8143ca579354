//! Reading disks as they were at one instant, while a guest goes on writing to them.
//!
//! Each disk is cut into chunks. The first request that would change one leaves its old data in a
//! backlog in memory, which overflows into a scratch file. So it never waits for whoever reads the
//! instant, and only briefly for the scratch file. If it can't wait, the instant is lost, and
//! requests go on as before.
//!
//! An [`InstantCopy`] gives each chunk once, and then forgets it. An [`InstantView`] gives any chunk
//! any number of times, so its backlog only grows.
//!
//! Nobody holds a lock on the state during I/O. Whoever wants a chunk reads it first, and then sees
//! whether it is still to be had. If so, no request has changed it, as that would have taken it.

mod buffer;
mod chunks;
mod copy;
mod scratch;
mod state;
mod view;
mod watch;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Image;
use crate::{DirtyMap, GRANULE};
pub(crate) use buffer::Buffer;
pub use copy::{InstantCopy, Piece};
use state::{CALLED_OFF, CopyState, Disk};
pub use view::InstantView;
pub(super) use watch::Watch;

/// What a small write reads, the first time.
const CHUNK: u64 = GRANULE;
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

/// Begins and ends a copy or a view from other threads. It never
/// waits for the destination or the scratch file.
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
        (self.0.changed).wait_while_for(state, |it| it.readers > 0, READ_PATIENCE);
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
