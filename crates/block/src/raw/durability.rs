//! Flushes that never hide a lost write.
//!
//! When write-back fails, Linux marks the pages clean and reports the error to one `fdatasync`
//! only. Every other one, later or concurrent, succeeds although the data is gone.

use std::io;
use std::sync::OnceLock;

use parking_lot::{Mutex, RwLock};

#[derive(Debug, Default)]
pub(super) struct Durability {
    /// Shared by each sync until it has recorded its result.
    running: RwLock<()>,
    first_failure: OnceLock<String>,
    /// How many durable writes have failed, and the latest one's error number.
    failed_writes: Mutex<(u64, Option<i32>)>,
}

impl Durability {
    pub fn has_failed(&self) -> bool {
        self.first_failure.get().is_some()
    }

    /// Runs a durable write, and fails if it or any concurrent one did. Each of those can be tried
    /// again, so nothing is lost and later ones may succeed.
    pub fn write_through<T>(&self, write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let (before, _) = *self.failed_writes.lock();
        let written = {
            let _running = self.running.read();
            write().inspect_err(|error| {
                let mut failed = self.failed_writes.lock();
                *failed = (failed.0 + 1, error.raw_os_error());
            })?
        };
        drop(self.running.write());
        match *self.failed_writes.lock() {
            (count, _) if count == before => Ok(written),
            (_, number) => Err(io::Error::from_raw_os_error(number.unwrap_or(libc::EIO))),
        }
    }

    /// Runs `sync`, and fails if it or any earlier or concurrent one did.
    pub fn sync(&self, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        {
            let _running = self.running.read();
            sync().inspect_err(|error| {
                self.first_failure.get_or_init(|| error.to_string());
            })?;
        }
        // A concurrent sync may have been handed our error.
        drop(self.running.write());
        match self.first_failure.get() {
            None => Ok(()),
            Some(failure) => Err(io::Error::other(format!(
                "an earlier flush failed with \"{failure}\", so writes may be lost; repair the \
                 host's storage, restart the VM and check the guest's file systems"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn a_failure_sticks() {
        let durability = Durability::default();
        durability.sync(|| Ok(())).unwrap();
        durability
            .sync(|| Err(io::Error::other("lost")))
            .unwrap_err();
        let later = durability.sync(|| Ok(())).unwrap_err();
        assert!(later.to_string().contains("\"lost\""), "{later}");
    }

    #[test]
    fn a_failure_reaches_a_concurrent_sync_that_returned_first() {
        let durability = &Durability::default();
        let (started, has_started) = mpsc::channel();
        let (succeeded, has_succeeded) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(move || {
                durability.sync(|| {
                    started.send(()).unwrap();
                    has_succeeded.recv().unwrap();
                    Err(io::Error::other("lost"))
                })
            });
            has_started.recv().unwrap();
            let result = durability.sync(|| succeeded.send(()).map_err(io::Error::other));
            assert!(result.is_err());
        });
    }
}
