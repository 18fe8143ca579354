//! A backup's directory, which has another name until it is whole.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use tempfile::TempDir;

use crate::Error;
use crate::directory::sync_directory_of;

/// Dropping it removes all that was written.
pub(super) struct Draft {
    directory: TempDir,
    destination: PathBuf,
}

impl Draft {
    pub fn create(destination: &Path) -> Result<Self, Error> {
        let failed = |error| unwritable(destination, &error);
        let destination = path::absolute(destination).map_err(failed)?;
        let is_free = match fs::read_dir(&destination) {
            Ok(mut entries) => entries.next().is_none(),
            Err(_) => fs::symlink_metadata(&destination).is_err(),
        };
        let place = destination.parent().zip(destination.file_name());
        let Some((parent, name)) = place.filter(|_| is_free) else {
            return Err(Error::config(format_args!(
                "{} exists, and a backup replaces nothing; name a new directory",
                destination.display()
            )));
        };
        let directory = tempfile::Builder::new()
            .prefix(&format!(".{:.100}.partial-", name.display()))
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .map_err(failed)?;
        Ok(Self {
            directory,
            destination,
        })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Adds a small file, durably. It may be one directory down.
    pub fn write(&self, name: impl AsRef<Path>, contents: &[u8]) -> Result<(), Error> {
        let path = self.path().join(name);
        let parent = path.parent().unwrap_or(self.path());
        let write = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(parent)?;
            let mut file = create_private(&path)?;
            file.write_all(contents)?;
            file.sync_all()?;
            sync_directory_of(&path)
        };
        write().map_err(|error| self.explain(&error))
    }

    pub fn publish(mut self) -> Result<(), Error> {
        // This replaces an empty directory, and nothing else.
        fs::rename(self.path(), &self.destination).map_err(|error| self.explain(&error))?;
        self.directory.disable_cleanup(true);
        sync_directory_of(&self.destination).map_err(|error| self.explain(&error))
    }

    pub fn explain(&self, error: &io::Error) -> Error {
        unwritable(&self.destination, error)
    }
}

pub(super) fn create_private(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
}

pub(super) fn unwritable(place: &Path, error: &io::Error) -> Error {
    use crate::ErrorKind::{Config, Host};
    let (kind, remedy) = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => (Config, "create its parent first"),
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            (Config, "choose a place that the VM's user can write to")
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            (Host, "choose a place with room for the disks' data")
        }
        _ => (Host, "check the storage at both ends, and try again"),
    };
    let place = place.display();
    Error::new(
        kind,
        format_args!("cannot back up to {place}: {error}; {remedy}"),
    )
}
