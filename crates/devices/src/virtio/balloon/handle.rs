//! The host's hold on a balloon.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::bus::Doorbell;

pub struct BalloonHandle {
    inner: Mutex<BalloonShared>,
    pub(super) doorbell: Doorbell,
    pub(super) has_fresh_figures: Condvar,
}

#[derive(Default)]
pub(super) struct BalloonShared {
    pub state: State,
    pub has_driver: bool,
    /// Whether the driver has ever sent statistics, and so will again.
    pub has_figures: bool,
    pub wants_figures: bool,
    /// How many times the figures have come.
    pub updates: u64,
    pub available: Option<u64>,
    pub free: Option<u64>,
    pub reported: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    wanted_pages: u32,
    pub given_pages: u32,
    /// What the driver fills its free pages with, and expects to find there.
    pub poison: u32,
    pub owes_interrupt: bool,
}

/// Sizes are in bytes. All but `wanted_pages` is the guest's word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    pub has_driver: bool,
    pub wanted_pages: u32,
    pub given_pages: u32,
    pub available: Option<u64>,
    pub free: Option<u64>,
    pub reported: u64,
}

impl BalloonHandle {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            inner: Mutex::default(),
            doorbell: Doorbell::new()?,
            has_fresh_figures: Condvar::new(),
        }))
    }

    pub fn want(&self, pages: u32) {
        let state = &mut self.lock().state;
        (state.wanted_pages, state.owes_interrupt) = (pages, true);
        self.doorbell.ring();
    }

    /// Gives the guest `patience` to bring its statistics up to date.
    pub fn read(&self, patience: Duration) -> Reading {
        let mut inner = self.lock();
        if inner.has_figures {
            inner.wants_figures = true;
            self.doorbell.ring();
            let seen = inner.updates;
            let is_stale = |inner: &mut BalloonShared| inner.updates == seen;
            (self.has_fresh_figures).wait_while_for(&mut inner, is_stale, patience);
        }
        Reading {
            has_driver: inner.has_driver,
            wanted_pages: inner.state.wanted_pages,
            given_pages: inner.state.given_pages,
            available: inner.available,
            free: inner.free,
            reported: inner.reported,
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, BalloonShared> {
        self.inner.lock()
    }
}

impl BalloonShared {
    /// The next driver finds the same target.
    pub fn reset(&mut self) {
        *self = Self {
            state: State {
                wanted_pages: self.state.wanted_pages,
                ..State::default()
            },
            updates: self.updates,
            reported: self.reported,
            ..Self::default()
        };
    }
}

impl State {
    /// The third word belongs to free page hinting, which is not offered.
    pub fn config(&self) -> [[u8; 4]; 4] {
        [self.wanted_pages, self.given_pages, 0, self.poison].map(u32::to_le_bytes)
    }
}
