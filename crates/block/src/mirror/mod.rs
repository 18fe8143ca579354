//! Copying a disk that is in use, until the copy keeps pace with it.
//!
//! A first pass sweeps the disk, and each later one copies what changed during the one before. Only
//! the mirror touches the target, so a target that fails can't fail a request.
//!
//! Once a pass fails to gain on the guest, or the mirror has caught up, the guest is throttled:
//! while more than a small residue is left, it may change half as much as is copied.

mod copier;
mod pass;
mod running;
mod state;
mod tap;
mod target;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Image;
use copier::Copier;
use pass::{Pass, REQUEST_COST, cost_of};
pub use running::RunningMirror;
pub use state::MirrorHandle;
use state::Shared;
pub(crate) use tap::Tap;
pub use target::MirrorTarget;
use target::keeping_kind;

/// The most that the target is given between flushes, so that none of them takes long.
const MOST_UNSYNCED: u64 = 128 << 20;
/// The same, while requests may be waiting for the flush.
const MOST_UNSYNCED_THROTTLING: u64 = 16 << 20;
/// The longest that a step sleeps for the cap on bandwidth.
const NAP: Duration = Duration::from_millis(50);

/// What a [`Mirror`]'s first pass copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MirrorScope {
    /// All but zeros, for a target that reads as zeros.
    Data,
    /// The whole disk, for a target that may hold anything.
    Everything,
    /// What the image itself holds, for a target that reads as the image's backing file does.
    Overlay,
}

/// Where a [`Mirror::step`] has left things.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MirrorStep {
    Busy,
    /// Little is left to copy or to flush.
    Ready,
    /// Nothing is left to copy.
    Idle,
}

/// A copy that follows an image's changes. The target must be at least as large.
///
/// It holds no image and no lock while it waits for the target, so its thread may hang there. After
/// an error it has ended, and dropping it ends it too.
pub struct Mirror {
    shared: Arc<Shared>,
    scope: MirrorScope,
    copier: Copier,
    /// How far the first pass has come, until it is over.
    sweep: Option<u64>,
    pass: Pass,
    /// What the current pass began with, unless it is the first.
    pass_cost: Option<u64>,
    /// When the cap on bandwidth allows the next read.
    due: Instant,
}

impl Mirror {
    pub const LARGEST_WRITE: usize = 1 << 20;

    /// Begins to note the image's changes. Requests may be in flight.
    pub fn new(source: &Image, scope: MirrorScope) -> io::Result<Self> {
        let shared = Arc::new(Shared::new(source));
        let objection = if source.is_shared() {
            "other VMs may write to it; stop them, and use it without `shared`"
        } else if !source.host().tap.insert(&shared) {
            "it is being copied already; wait for that to end"
        } else {
            return Ok(Self {
                pass: Pass::new(shared.size),
                shared,
                scope,
                copier: Copier::new(),
                sweep: Some(0),
                pass_cost: None,
                due: Instant::now(),
            });
        };
        let path = source.path().display();
        Err(io::Error::other(format!("cannot copy {path}: {objection}")))
    }

    pub fn handle(&self) -> MirrorHandle {
        MirrorHandle(self.shared.clone())
    }

    /// Copies about a megabyte, or sleeps briefly for the cap. Keep stepping until the guest is
    /// held, as its writes may be waiting.
    pub fn step(&mut self, target: &mut dyn MirrorTarget) -> io::Result<MirrorStep> {
        (self.try_step(target)).inspect_err(|error| self.shared.end(error))
    }

    /// Makes the target equal to the source, durably. No request may be in flight. The mirror goes
    /// on following the source, so it can be stepped and finished again.
    pub fn finish(&mut self, target: &mut dyn MirrorTarget) -> io::Result<()> {
        (self.try_finish(target)).inspect_err(|error| self.shared.end(error))
    }

    fn try_step(&mut self, target: &mut dyn MirrorTarget) -> io::Result<MirrorStep> {
        let mut read = 0;
        if self.is_due() {
            read = self.copy_some(target)?.unwrap_or(0);
            if self.needs_flush() {
                self.flush(target)?;
            }
        }
        let mut state = self.shared.state.lock();
        state.source()?;
        state.last_step = Instant::now();
        self.due = match state.bandwidth.filter(|_| state.waiting_requests == 0) {
            Some(cap) => {
                let earliest = state.last_step.checked_sub(NAP).unwrap_or(self.due);
                self.due.max(earliest) + Duration::from_secs_f64(read as f64 / cap.get() as f64)
            }
            None => state.last_step,
        };
        if self.sweep.is_some() || !state.is_close() {
            return Ok(MirrorStep::Busy);
        }
        (state.is_throttling, state.credit) = (true, 0);
        self.shared.opened.notify_all();
        if !std::mem::replace(&mut state.has_been_ready, true) {
            self.shared.changed.notify_all();
        }
        Ok(match state.backlog() {
            0 => MirrorStep::Idle,
            _ => MirrorStep::Ready,
        })
    }

    fn try_finish(&mut self, target: &mut dyn MirrorTarget) -> io::Result<()> {
        while self.copy_some(target)?.is_some() {}
        self.flush(target)?;
        let source = self.source()?;
        if source.size() == self.shared.size {
            return Ok(());
        }
        let path = source.path().display();
        Err(io::Error::other(format!(
            "{path} grew while it was being copied; try again"
        )))
    }

    fn source(&self) -> io::Result<Image> {
        self.shared.state.lock().source().cloned()
    }

    /// Sleeps for the cap, but not long, and returns whether it is time to copy.
    fn is_due(&self) -> bool {
        let mut state = self.shared.state.lock();
        state.has_let_go = false;
        let is_capped = |it: &mut state::State| {
            let is_wanted = it.waiting_requests != 0 || it.is_finishing || it.has_ended();
            it.bandwidth.is_some() && !is_wanted && Instant::now() < self.due
        };
        let deadline = self.due.min(Instant::now() + NAP);
        (self.shared.changed).wait_while_until(&mut state, is_capped, deadline);
        !is_capped(&mut state)
    }

    /// Returns how many bytes it read, unless nothing was left to do.
    fn copy_some(&mut self, target: &mut dyn MirrorTarget) -> io::Result<Option<u64>> {
        let source = self.source()?;
        if self.copier.rest.is_empty() {
            if let Some(offset) = self.sweep {
                return self.sweep_from(offset, &source).map(|()| Some(0));
            } else if !self.begin_changed_range() {
                return Ok(None);
            }
        }
        if self.copier.will_look() {
            self.watch_up_to(self.shared.size);
        }
        let stretch = self.copier.next(&source)?;
        self.watch_up_to(stretch.range.end);
        self.copier.read(&source, &stretch)?;
        drop(source);
        let written = self.copier.write(&stretch, target)?;

        let mut state = self.shared.state.lock();
        state.last_step = Instant::now();
        state.unsynced += written.map_or(0, |bytes| bytes + REQUEST_COST);
        if self.sweep.is_some() {
            state.swept = stretch.range.end;
        } else {
            let left = self.left_of_pass();
            let copied = std::mem::replace(&mut state.left, left).saturating_sub(left);
            state.copied += copied;
            let credit = state.credit.saturating_add_unsigned(copied / 2);
            state.credit = credit.min(state.residue.cast_signed() / 4);
            if credit > 0 {
                self.shared.opened.notify_all();
            }
        }
        Ok(Some(if stretch.is_hole { 0 } else { stretch.length() }))
    }

    /// Has the first pass hear of changes before `end`. While it looks for where data is, that has
    /// to be all of them, or it might skip a hole that has just been filled.
    fn watch_up_to(&self, end: u64) {
        if self.sweep.is_some() {
            self.shared.state.lock().unswept = end;
        }
    }

    /// Finds the first pass's next range, or ends that pass.
    fn sweep_from(&mut self, offset: u64, source: &Image) -> io::Result<()> {
        let size = self.shared.size;
        self.watch_up_to(size);
        if offset == size {
            self.sweep = None;
            let mut state = self.shared.state.lock();
            // However little was copied, both ends are flushed before the mirror is ready.
            (state.swept, state.unsynced) = (size, u64::MAX / 2);
            return Ok(());
        }
        let (end, is_wanted) = match self.scope {
            MirrorScope::Overlay => {
                let own = source.own_extent_at(offset).map_err(keeping_kind)?;
                (size.min(offset + own.length), own.allocated)
            }
            MirrorScope::Data | MirrorScope::Everything => (size, true),
        };
        self.sweep = Some(end);
        match is_wanted {
            true => (self.copier).begin(offset..end, self.scope == MirrorScope::Data),
            false => self.shared.state.lock().swept = end,
        }
        Ok(())
    }

    /// Returns whether there is one.
    fn begin_changed_range(&mut self) -> bool {
        let range = self.pass.take().or_else(|| {
            self.begin_pass();
            self.pass.take()
        });
        self.copier.begin(range.unwrap_or(0..0), false);
        !self.copier.rest.is_empty()
    }

    fn begin_pass(&mut self) {
        let mut state = self.shared.state.lock();
        self.pass = std::mem::replace(&mut state.next_pass, Pass::new(self.shared.size));
        state.left = self.pass.cost();
        drop(state);
        self.pass.close();
        let cost = self.pass.cost();
        let gains = (self.pass_cost.replace(cost)).is_none_or(|before| cost <= before / 4 * 3);
        let mut state = self.shared.state.lock();
        state.left = cost;
        state.is_throttling |= !gains;
    }

    fn left_of_pass(&self) -> u64 {
        let rest = Some(&self.copier.rest).filter(|rest| !rest.is_empty());
        self.pass.cost() + rest.map_or(0, cost_of)
    }

    fn needs_flush(&self) -> bool {
        let mut state = self.shared.state.lock();
        let is_settling = self.sweep.is_none() && state.backlog() <= state.residue / 2;
        if is_settling && state.unsynced > state.residue / 2 {
            // Or the guest would undo the gain while the target flushes, time after time.
            state.credit = state.credit.min(0);
            return true;
        }
        match state.is_throttling {
            true => state.unsynced >= MOST_UNSYNCED_THROTTLING,
            false => state.unsynced >= MOST_UNSYNCED,
        }
    }

    fn flush(&self, target: &mut dyn MirrorTarget) -> io::Result<()> {
        // Linux forgets a page whose write-back has failed, and reads then give older data. Only a
        // sync tells. The tables stay in memory, as the source's storage may be full.
        let source = self.source()?;
        if !source.is_read_only() {
            source.host().sync().map_err(|cause| {
                let error = source.failure("flush", cause);
                io::Error::other(format!(
                    "the copy might lack some of the guest's writes: {error}"
                ))
            })?;
        }
        drop(source);
        target.flush()?;
        self.shared.state.lock().unsynced = 0;
        Ok(())
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.handle().cancel();
    }
}
