//! A VM's directory.

use std::fs::{File, TryLockError};
use std::path::{self, Path};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::{Error, ErrorKind};

/// While a file of this name is in its directory, the VM's next boot answers "press any key".
pub const FIRST_BOOT_MARKER: &str = "first-boot";

/// How long a start waits for those who only look at the lock.
const PATIENCE: Duration = Duration::from_secs(5);

/// Whether a VM runs in `directory`. Asking doesn't keep one from starting.
pub fn directory_is_in_use(directory: &Path) -> io::Result<bool> {
    let shared = File::open(directory)?.try_lock_shared();
    Ok(matches!(shared, Err(TryLockError::WouldBlock)))
}

/// Makes the creation, renaming or removal of `file` durable.
pub(crate) fn sync_directory_of(file: &Path) -> io::Result<()> {
    let mut directory = path::absolute(file)?;
    directory.pop();
    File::open(directory)?.sync_all()
}

pub(crate) struct DirectoryLock(File);

impl Drop for DirectoryLock {
    /// Closing is not enough: a child that another VM is starting shares the file until its `exec`.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

/// Keeps a second VM from starting in `directory` while the result lives. It changes no file.
pub(crate) fn lock(directory: &Path) -> Result<DirectoryLock, Error> {
    let handle = File::open(directory)
        .map_err(|error| Error::unreadable("VM's directory", directory, &error))?;
    let start = Instant::now();
    while matches!(handle.try_lock(), Err(TryLockError::WouldBlock))
        && directory_is_in_use(directory).is_ok_and(|in_use| !in_use)
        && start.elapsed() < PATIENCE
    {
        thread::sleep(Duration::from_millis(1));
    }
    match handle.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::new(
            ErrorKind::Busy,
            format_args!(
                "the VM in {0} is already running; stop it with `stent stop {0}`",
                directory.display()
            ),
        )),
        // Some file systems can't lock a directory. The disks have locks of their own.
        _ => Ok(DirectoryLock(handle)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_the_descriptor_does_not_keep_the_directory_locked() {
        let directory = tempfile::tempdir().unwrap();
        let held = lock(directory.path()).unwrap();
        let _in_a_child = held.0.try_clone().unwrap();
        assert!(directory_is_in_use(directory.path()).unwrap());
        drop(held);
        assert!(!directory_is_in_use(directory.path()).unwrap());
    }
}
