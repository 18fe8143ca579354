//! Which unit is at which target, while units come and go.
//!
//! Each I/O thread has its own [`View`] of the table, and one atomic load tells it that the view
//! is current.

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::barrier::Barrier;
use super::events::Event;
use crate::storage::Unit;

/// Enough for every target to come, grow and go while the driver is not looking.
const MAX_EVENTS: usize = 3 * super::MAX_UNITS;

/// A controller's units. Clones are the same table.
#[derive(Clone, Default)]
pub struct Targets(Arc<SharedTargets>);

#[derive(Default)]
struct SharedTargets {
    /// How often `units` has changed.
    version: AtomicU64,
    units: Mutex<Vec<Option<Unit>>>,
    /// What the driver has yet to be told.
    events: Mutex<VecDeque<Event>>,
    barrier: OnceLock<Arc<Barrier>>,
}

impl Targets {
    /// Puts a unit at a target below [`MAX_UNITS`](super::MAX_UNITS), and tells the driver.
    pub fn insert(&self, target: u8, unit: Unit) {
        self.set(target, Some(unit));
        self.announce(Event::Added(target));
    }

    /// Empties a target, and tells the driver. Commands that have begun go on.
    pub fn remove(&self, target: u8) {
        self.set(target, None);
        self.announce(Event::Removed(target));
    }

    /// Tells the driver to read a disk's capacity again.
    pub fn announce_growth(&self, target: u8) {
        self.announce(Event::Grown(target));
    }

    /// Each unit with its target.
    pub fn units(&self) -> Vec<(u8, Unit)> {
        let units = self.0.units.lock();
        let entry = |(target, unit): (u8, &Option<Unit>)| Some((target, unit.clone()?));
        (0..=u8::MAX).zip(&*units).filter_map(entry).collect()
    }

    fn set(&self, target: u8, unit: Option<Unit>) {
        let (mut units, target) = (self.0.units.lock(), usize::from(target));
        if units.len() <= target {
            units.resize(target + 1, None);
        }
        units[target] = unit;
        self.0.version.fetch_add(1, Ordering::Release);
    }

    fn announce(&self, event: Event) {
        let mut events = self.events();
        if events.len() < MAX_EVENTS {
            events.push_back(event);
        } else {
            *events = [Event::Missed].into();
        }
        if let Some(barrier) = self.0.barrier.get() {
            barrier.wake_leader();
        }
    }

    pub(super) fn events(&self) -> MutexGuard<'_, VecDeque<Event>> {
        self.0.events.lock()
    }

    /// From now on, each event wakes the barrier's leader.
    pub(super) fn connect(&self, barrier: Arc<Barrier>) {
        _ = self.0.barrier.set(barrier);
    }

    pub(super) fn view(&self) -> View {
        View {
            targets: self.clone(),
            version: Cell::new(0),
            units: RefCell::default(),
        }
    }
}

/// The units that are there from the start, each with its target.
impl FromIterator<(u8, Unit)> for Targets {
    fn from_iter<I: IntoIterator<Item = (u8, Unit)>>(units: I) -> Self {
        let this = Self::default();
        for (target, unit) in units {
            this.set(target, Some(unit));
        }
        this
    }
}

/// One thread's copy of the table. A removed unit that lingers in it keeps no file open.
pub(super) struct View {
    pub targets: Targets,
    version: Cell<u64>,
    units: RefCell<Vec<Option<Unit>>>,
}

impl View {
    /// Drop the result before asking again.
    pub fn get(&self, target: u8) -> Option<Ref<'_, Unit>> {
        let shared = &self.targets.0;
        let version = shared.version.load(Ordering::Acquire);
        if self.version.replace(version) != version {
            self.units.borrow_mut().clone_from(&shared.units.lock());
        }
        Ref::filter_map(self.units.borrow(), |units| {
            units.get(usize::from(target))?.as_ref()
        })
        .ok()
    }
}
