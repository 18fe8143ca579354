//! Keeping a VM's backups, saves and migrations from overlapping.
//!
//! One of the latter two between a backup's freeze and its thaw would leave the guest frozen.

use parking_lot::Mutex;

use crate::{Error, ErrorKind};

#[derive(Default)]
pub(crate) struct LongWork(Mutex<Option<&'static str>>);

/// The work is under way until this is dropped.
pub(crate) struct Turn<'a>(&'a LongWork);

impl LongWork {
    /// `name` is as in "a backup".
    pub fn begin(&self, name: &'static str) -> Result<Turn<'_>, Error> {
        let mut current = self.0.lock();
        if let Some(other) = *current {
            let message = format!("{other} of this VM is under way; wait for it to end");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        *current = Some(name);
        Ok(Turn(self))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}
