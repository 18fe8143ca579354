//! Keeping a VM's backups, saves and migrations from overlapping.
//!
//! One of the latter two between a backup's freeze and its thaw would leave the guest frozen.

use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::event::Events;
use crate::{Error, ErrorKind, Progress};

pub(crate) struct LongWork {
    current: Mutex<Option<&'static str>>,
    events: Arc<Events>,
}

/// The work is under way until this is dropped.
pub(crate) struct Turn<'a> {
    name: &'static str,
    work: &'a LongWork,
}

impl LongWork {
    pub fn new(events: Arc<Events>) -> Self {
        let current = Mutex::default();
        Self { current, events }
    }

    /// `name` is as in "a backup".
    pub fn begin(&self, name: &'static str) -> Result<Turn<'_>, Error> {
        let mut current = self.current.lock();
        if let Some(other) = *current {
            let message = format!("{other} of this VM is under way; wait for it to end");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        *current = Some(name);
        Ok(Turn { name, work: self })
    }
}

impl Turn<'_> {
    /// The same callback, through which the work also shows when it is stuck.
    pub fn watch(
        &self,
        mut callback: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> impl FnMut(Progress) -> ControlFlow<()> {
        move |progress| {
            self.work.events.pulses.note_progress(self.name, progress);
            callback(progress)
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.work.events.pulses.end_long_work();
        *self.work.current.lock() = None;
    }
}
