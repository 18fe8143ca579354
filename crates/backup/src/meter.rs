//! Telling the caller how far long work has come.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind};

const INTERVAL: Duration = Duration::from_millis(20);

/// It is given a step and the bytes that are done and in all, and answers whether to go on.
pub type Tell<'a> = &'a dyn Fn(&'static str, u64, u64) -> bool;

/// Counts the bytes of one step, which is made of parts such as files.
pub struct Meter<'a> {
    tell: Tell<'a>,
    step: &'static str,
    total: u64,
    earlier_parts: Cell<u64>,
    this_part: Cell<u64>,
    told: Cell<Option<Instant>>,
}

impl<'a> Meter<'a> {
    pub fn new(tell: Tell<'a>, step: &'static str, parts: impl IntoIterator<Item = u64>) -> Self {
        Self {
            tell,
            step,
            total: parts.into_iter().fold(0, u64::saturating_add),
            earlier_parts: Cell::new(0),
            this_part: Cell::new(0),
            told: Cell::new(None),
        }
    }

    /// It never goes back, so 0 only shows that the work is alive.
    pub(crate) fn reach(&self, offset: u64) -> Result<(), Error> {
        self.this_part.set(self.this_part.get().max(offset));
        if self.told.get().is_some_and(|it| it.elapsed() < INTERVAL) {
            return Ok(());
        }
        self.told.set(Some(Instant::now()));
        let done = self
            .earlier_parts
            .get()
            .saturating_add(self.this_part.get());
        match (self.tell)(self.step, done.min(self.total), self.total) {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::Cancelled,
                format_args!("it was called off while {}", self.step),
            )),
        }
    }

    pub(crate) fn end_part(&self, size: u64) -> Result<(), Error> {
        self.earlier_parts.update(|it| it.saturating_add(size));
        self.this_part.set(0);
        self.told.set(None);
        self.reach(0)
    }
}
