//! Reading, writing and removing a checkpoint's small files.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::failed;
use crate::Error;
use crate::files::{Replacement, give_away, sync_directory_of};

/// Far above any firmware's variables and any TPM's state.
const LARGEST_STATE: u64 = 64 << 20;

/// Gives nothing for a file that is not there.
pub(super) fn read_state(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    let read = || match fs::metadata(path)? {
        found if found.is_file() && found.len() <= LARGEST_STATE => fs::read(path),
        _ => Err(io::Error::other("it is no file of that kind")),
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => bytes
            .map(Some)
            .map_err(|it| Error::unreadable("VM's state", path, &it)),
    }
}

/// Gives a file these contents, whole and durably. A new one is private to the `directory`'s owner.
pub(super) fn put(directory: &Path, path: &Path, contents: &[u8]) -> Result<(), Error> {
    let put = || {
        let (parent, is_new) = (path.parent().unwrap_or(path), !path.exists());
        if !parent.exists() {
            DirBuilder::new().mode(0o700).create(parent)?;
            give_away(directory, parent);
        }
        if is_new {
            sync_directory_of(parent)?;
        }
        Replacement::like(path, contents)?.commit()?;
        if is_new {
            give_away(directory, path);
        }
        Ok(())
    };
    put().map_err(unwritten(path))
}

/// Durably, if it is there.
pub(super) fn remove(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed
            .and_then(|()| sync_directory_of(path))
            .map_err(unwritten(path)),
    }
}

pub(super) fn unwritten(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        let path = path.display();
        match error.kind() {
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                Error::config(format_args!(
                    "cannot change {path}: {error}; let the VM's user write to its directory"
                ))
            }
            io::ErrorKind::InvalidInput => {
                Error::config(format_args!("cannot change {path}: {error}"))
            }
            _ => failed(format_args!("cannot change {path}: {error}")),
        }
    }
}
