//! What a mirror shares with the guest's requests and with its owner.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::pass::Pass;
use crate::Image;

const DEFAULT_RESIDUE: u64 = 8 << 20;
/// With less, the target would be flushed after every small write.
const LEAST_RESIDUE: u64 = 256 << 10;

pub(super) struct Shared {
    pub state: Mutex<State>,
    /// Wakes the mirror and its owner.
    pub changed: Condvar,
    /// Wakes requests that wait for their share of the copying.
    pub opened: Condvar,
    pub size: u64,
}

pub(super) struct State {
    /// Or why the mirror has ended.
    source: Result<Image, (io::ErrorKind, String)>,
    /// What has changed since the current pass began.
    pub next_pass: Pass,
    /// The first pass has yet to look at the disk from here on, so changes there don't matter.
    pub unswept: u64,
    pub swept: u64,
    /// The cost of what the later passes have copied, and of what is left of the current one.
    pub copied: u64,
    pub left: u64,
    /// The cost of what the target has been given since its last flush.
    pub unsynced: u64,
    /// The most work that a ready mirror leaves, besides the requests in flight.
    pub residue: u64,
    pub is_throttling: bool,
    /// No request waits until the next step.
    pub has_let_go: bool,
    /// How much the guest may yet change before it has to wait.
    pub credit: i64,
    pub waiting_requests: usize,
    pub last_step: Instant,
    pub bandwidth: Option<NonZeroU64>,
    pub has_been_ready: bool,
    pub is_finishing: bool,
}

impl State {
    pub fn source(&self) -> io::Result<&Image> {
        let explain = |(kind, reason): &(_, String)| io::Error::new(*kind, reason.clone());
        self.source.as_ref().map_err(explain)
    }

    pub fn has_ended(&self) -> bool {
        self.source.is_err()
    }

    pub fn backlog(&self) -> u64 {
        self.left + self.next_pass.cost()
    }

    /// Whether little would be left to do if the guest were held now.
    pub fn is_close(&self) -> bool {
        self.backlog() + self.unsynced <= self.residue
    }
}

impl Shared {
    pub fn new(source: &Image) -> Self {
        let size = source.size();
        let state = State {
            source: Ok(source.clone()),
            next_pass: Pass::new(size),
            unswept: 0,
            swept: 0,
            copied: 0,
            left: 0,
            unsynced: 0,
            residue: DEFAULT_RESIDUE,
            is_throttling: false,
            has_let_go: false,
            credit: 0,
            waiting_requests: 0,
            last_step: Instant::now(),
            bandwidth: None,
            has_been_ready: false,
            is_finishing: false,
        };
        Self {
            state: state.into(),
            changed: Condvar::new(),
            opened: Condvar::new(),
            size,
        }
    }

    /// Lets go of the source and its requests. The first reason stays.
    pub fn end(&self, reason: &io::Error) {
        let mut state = self.state.lock();
        let Ok(source) = state.source.clone() else {
            return;
        };
        source.host().tap.remove();
        state.source = Err((reason.kind(), reason.to_string()));
        drop(state);
        self.changed.notify_all();
        self.opened.notify_all();
    }
}

/// Steers and watches a mirror from other threads. It never waits for a disk or the target.
#[derive(Clone)]
pub struct MirrorHandle(pub(super) Arc<Shared>);

impl MirrorHandle {
    /// Fails the mirror with [`io::ErrorKind::Interrupted`], and lets requests go on unhindered.
    pub fn cancel(&self) {
        let reason = io::Error::new(io::ErrorKind::Interrupted, "the copy was called off");
        self.0.end(&reason);
    }

    /// Caps the bytes that are read in a second. The cap gives way to a guest that writes faster,
    /// as the mirror could otherwise end only by slowing the guest to it.
    pub fn set_bandwidth(&self, bandwidth: Option<NonZeroU64>) {
        self.0.state.lock().bandwidth = bandwidth;
        self.0.changed.notify_all();
    }

    /// Sets how much a ready mirror may leave for the final pause: 8 MiB by default, and at least
    /// 256 KiB. Each separate range counts 32 KiB more than its length.
    pub fn set_residue(&self, bytes: u64) {
        self.0.state.lock().residue = bytes.clamp(LEAST_RESIDUE, 1 << 40);
    }

    /// Lets requests go on unhindered until the next step, so that they can be drained without one.
    pub fn let_go(&self) {
        self.0.state.lock().has_let_go = true;
        self.0.opened.notify_all();
    }

    /// The bytes that are done, and the bytes in all. Both grow by what has to be copied again.
    pub fn progress(&self) -> (u64, u64) {
        let state = self.0.state.lock();
        let total = self.0.size + state.copied + state.backlog();
        (state.swept + state.copied, total)
    }

    /// About how many bytes are left, holes included.
    pub fn remaining(&self) -> u64 {
        let (done, total) = self.progress();
        total - done
    }
}
