//! A request's part in a mirror: waiting for its share of the copying, and saying what it changed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use super::state::{Shared, State};
use crate::Operation;

/// The longest that a request waits. None waits for a mirror that has not moved for this long.
const PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_DISCARD: u64 = 8 << 20;

/// An image's mirror, if it has one.
#[derive(Debug, Default)]
pub(crate) struct Tap {
    /// Spares requests the lock.
    is_on: AtomicBool,
    mirror: RwLock<Weak<Shared>>,
}

impl Tap {
    /// Returns whether the image had no mirror.
    pub(super) fn insert(&self, shared: &Arc<Shared>) -> bool {
        let mut mirror = self.mirror.write();
        let was_free = !self.is_on.swap(true, Ordering::SeqCst);
        if was_free {
            *mirror = Arc::downgrade(shared);
        }
        was_free
    }

    pub(super) fn remove(&self) {
        let mut mirror = self.mirror.write();
        self.is_on.store(false, Ordering::SeqCst);
        *mirror = Weak::new();
    }

    #[inline]
    fn mirror_of(&self, operation: &Operation) -> Option<Arc<Shared>> {
        let matters = self.is_on.load(Ordering::SeqCst) && operation.writes();
        matters.then(|| self.mirror.read().upgrade())?
    }

    /// Whether the request has to go through [`Self::admit`]. This never waits for I/O.
    pub fn holds_back(&self, operation: &Operation) -> bool {
        (self.mirror_of(operation)).is_some_and(|shared| must_wait(&shared.state.lock()))
    }

    /// Waits until the request may run. Returns whether it is still to be carried out.
    pub fn admit(&self, operation: &Operation) -> bool {
        let Some(shared) = self.mirror_of(operation) else {
            return true;
        };
        let mut state = shared.state.lock();
        // A discard is a hint, and a vast one just before the final pause would lengthen that.
        if let Operation::Discard { ranges } = operation
            && state.is_throttling
            && ranges.iter().map(|it| it.end - it.start).sum::<u64>()
                > state.residue.max(LARGEST_DISCARD)
        {
            return false;
        }
        let began = Instant::now();
        state.waiting_requests += 1;
        while must_wait(&state) && began.elapsed() < PATIENCE {
            shared.changed.notify_all();
            let deadline = began.min(state.last_step) + PATIENCE;
            shared.opened.wait_until(&mut state, deadline);
        }
        state.waiting_requests -= 1;
        true
    }

    /// For a request that is over, even one that failed. Any earlier, and the mirror might read
    /// the old data and be done with it.
    pub fn note(&self, operation: &Operation, data_length: u64) {
        let Some(shared) = self.mirror_of(operation) else {
            return;
        };
        let mut state = shared.state.lock();
        let (before, unswept) = (state.next_pass.cost(), state.unswept);
        for range in operation.changes(data_length) {
            state.next_pass.insert(range.start..range.end.min(unswept));
        }
        let added = state.next_pass.cost().saturating_sub(before);
        if state.is_throttling {
            state.credit = state.credit.saturating_sub_unsigned(added);
        }
        if before == 0 && added != 0 {
            shared.changed.notify_all();
        }
    }
}

fn must_wait(state: &State) -> bool {
    let is_behind = state.is_throttling && state.credit <= 0 && !state.is_close();
    let is_stepping = !state.has_ended() && !state.has_let_go;
    is_behind && is_stepping && state.last_step.elapsed() < PATIENCE
}
