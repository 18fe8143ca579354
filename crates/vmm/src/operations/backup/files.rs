//! A backup's directory, which has another name until it is whole.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};

use uuid::Uuid;

use crate::Error;
use crate::directory::leftovers::{self, Leftover};
use crate::files::sync_directory_of;

/// Dropping it removes all that was written.
pub(super) struct PartialBackup {
    path: PathBuf,
    destination: PathBuf,
    _leftover: Leftover,
}

impl Drop for PartialBackup {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.path);
    }
}

impl PartialBackup {
    /// `home` is the VM's directory.
    pub fn create(destination: &Path, home: Option<&Path>) -> Result<Self, Error> {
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
        let (name, unique) = (name.to_string_lossy(), Uuid::new_v4().as_u64_pair().1);
        let name = &name[..name.floor_char_boundary(100)];
        let path = parent.join(format!(".{name}.partial-{unique:016x}"));
        // Their storage may have been away when the VM started.
        home.into_iter().for_each(leftovers::clear);
        let leftover = Leftover::record(home, &path);
        (DirBuilder::new().mode(0o700).create(&path)).map_err(failed)?;
        Ok(Self {
            path,
            destination,
            _leftover: leftover,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Adds a small file, durably. It may be one directory down.
    pub fn write(&self, name: impl AsRef<Path>, contents: &[u8]) -> Result<(), Error> {
        let path = self.path().join(name);
        let parent = path.parent().unwrap_or(self.path());
        let write = || {
            // Never the draft itself: if something has removed that, the disks have gone with it.
            if parent != self.path() && !parent.is_dir() {
                DirBuilder::new().mode(0o700).create(parent)?;
            }
            let mut file = create_private(&path)?;
            file.write_all(contents)?;
            file.sync_all()?;
            sync_directory_of(&path)
        };
        write().map_err(|error| self.explain(&error))
    }

    /// `is_wanted` is asked before and after, as the work may have been given up while this hung.
    pub fn publish(self, is_wanted: impl Fn() -> Result<(), Error>) -> Result<(), Error> {
        is_wanted()?;
        // This replaces an empty directory, and nothing else.
        fs::rename(&self.path, &self.destination).map_err(|error| self.explain(&error))?;
        let synced = sync_directory_of(&self.destination).map_err(|error| self.explain(&error));
        (synced.and_then(|()| is_wanted()))
            .inspect_err(|_| _ = fs::rename(&self.destination, &self.path))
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

fn unwritable(place: &Path, error: &io::Error) -> Error {
    use crate::ErrorKind::{Config, Host};
    let (kind, remedy) = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => (Config, "create its parent first"),
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            (Config, "choose a place that the VM's user can write to")
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            (Host, "choose a place with room for the disks' data")
        }
        _ => (Host, "check that storage, and try again"),
    };
    let place = place.display();
    Error::new(
        kind,
        format_args!("cannot back up to {place}: {error}; {remedy}"),
    )
}
