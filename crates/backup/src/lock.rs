//! Keeping a prune from the backups that are being read or built on.
//!
//! The lock is on a backup's settings, as no prune replaces those, and as NFS passes on the locks of
//! files but not of directories.

use std::fs::{File, TryLockError};
use std::path::Path;

use crate::manifest::{AGE, SETTINGS, open};
use crate::{Error, ErrorKind};

/// It holds nothing if the settings are missing, or their file system has no locks.
#[derive(Debug)]
pub(crate) struct Lock(#[expect(dead_code, reason = "closing it unlocks")] Option<File>);

impl Lock {
    pub fn shared(backup: &Path) -> Result<Self, Error> {
        Self::take(backup, false, "is being pruned")
    }

    pub fn exclusive(backup: &Path) -> Result<Self, Error> {
        Self::take(
            backup,
            true,
            "is in use by a backup, a restore, a check or a prune",
        )
    }

    fn take(backup: &Path, is_exclusive: bool, why_not: &str) -> Result<Self, Error> {
        let paths = ["", AGE].map(|it| backup.join(format!("{SETTINGS}{it}")));
        let Some(path) = paths.iter().find(|it| it.is_file()) else {
            return Ok(Self(None));
        };
        // NFS gives an exclusive lock only to a writer.
        let writable = is_exclusive.then(|| File::options().read(true).write(true).open(path));
        let file = writable.and_then(Result::ok).map_or_else(|| open(path), Ok);
        let file = file.map_err(|error| Error::unreadable(path, &error))?;
        let locked = match is_exclusive {
            true => file.try_lock(),
            false => file.try_lock_shared(),
        };
        match locked {
            Err(TryLockError::WouldBlock) => Err(Error::new(
                ErrorKind::Busy,
                format_args!("{} {why_not}; try again afterwards", backup.display()),
            )),
            _ => Ok(Self(Some(file))),
        }
    }
}
