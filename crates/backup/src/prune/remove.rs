//! Removing a backup, and nothing else that lies in its directory.

use std::path::Path;
use std::{fs, io};

use rustix::fs::{AtFlags, CWD};

use crate::folder::DROPPED;
use crate::stored::sync_directory;
use crate::{Error, MANIFEST, Manifest, Stored};

/// The backup goes at one stroke, by taking a hidden name. Its files follow.
pub(super) fn remove(backup: &Stored) -> Result<(), Error> {
    let mut name = std::ffi::OsString::from(".");
    name.extend([
        backup.directory.file_name().unwrap_or_default(),
        DROPPED.as_ref(),
    ]);
    let hidden = backup.folder().join(name);
    let remove = || {
        fs::rename(&backup.directory, &hidden)?;
        sync_directory(backup.folder())?;
        remove_files(&hidden, &backup.manifest)
    };
    remove().map_err(|error| Error::failed("remove", &backup.directory, &error))
}

fn remove_files(directory: &Path, manifest: &Manifest) -> io::Result<()> {
    for file in manifest.files() {
        let path = directory.join(&file.file);
        let parent = path.parent().unwrap_or(directory);
        if !parent.is_symlink() {
            unless_gone(fs::remove_file(&path))?;
        }
        if parent != directory && !parent.is_symlink() {
            remove_if_empty(parent)?;
        }
    }
    Ok(())
}

/// Clears away what is left of the backups that were removed. A directory that has other files in it
/// gets its name back.
pub(super) fn finish_earlier(folder: &Path) -> Result<(), Error> {
    let entries = fs::read_dir(folder).map_err(|error| Error::unreadable(folder, &error))?;
    for entry in entries.flatten() {
        let (name, hidden) = (entry.file_name(), entry.path());
        let name = name.to_string_lossy();
        let name = name
            .strip_prefix('.')
            .and_then(|it| it.strip_suffix(DROPPED));
        let Some(name) = name.filter(|_| entry.file_type().is_ok_and(|it| it.is_dir())) else {
            continue;
        };
        let manifest = Manifest::read(&hidden.join(MANIFEST))?;
        let finish = || {
            if let Some(manifest) = manifest {
                remove_files(&hidden, &manifest)?;
                unless_gone(fs::remove_file(hidden.join(MANIFEST)))?;
            }
            if !remove_if_empty(&hidden)? && folder.join(name).symlink_metadata().is_err() {
                fs::rename(&hidden, folder.join(name))?;
            }
            Ok(())
        };
        finish().map_err(|error| Error::failed("remove", &hidden, &error))?;
    }
    Ok(())
}

/// Whether it is gone. The sandbox has no `rmdir`.
fn remove_if_empty(directory: &Path) -> io::Result<bool> {
    match rustix::fs::unlinkat(CWD, directory, AtFlags::REMOVEDIR).map_err(io::Error::from) {
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(false),
        removed => unless_gone(removed).map(|()| true),
    }
}

fn unless_gone(removed: io::Result<()>) -> io::Result<()> {
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
