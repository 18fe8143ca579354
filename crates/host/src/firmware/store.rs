//! The file in which one VM keeps its variables.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::FirmwareError;

/// A variable store that no other VM can claim until this is dropped.
///
/// One that was made for this claim goes away with it unless it has been written, so a start that
/// fails leaves nothing to stand in for the next start's template.
pub struct VariableStore {
    file: File,
    unused: Option<PathBuf>,
}

impl VariableStore {
    /// Opens and locks the store, which starts as `initial` if it is new.
    pub(super) fn claim(path: &Path, initial: &[u8]) -> Result<Self, FirmwareError> {
        if !exists(path)
            && let Some(created) = Self::create(path, initial).map_err(failed(path, "create"))?
        {
            return Ok(created);
        }
        Self::open(path)
    }

    /// Claims the store for a guest that has moved here, and makes it hold that guest's variables.
    pub fn take_over(path: &Path, variables: &[u8]) -> Result<Self, FirmwareError> {
        let mut this = Self::claim(path, variables)?;
        this.keep();
        let mut held = vec![0; variables.len()];
        if this.file.read_exact_at(&mut held, 0).is_err() || held != variables {
            let written = this.write(0, variables).and_then(|()| this.sync());
            written.map_err(failed(path, "write"))?;
        }
        Ok(this)
    }

    /// Makes a new store last, even if it is never written.
    pub fn keep(&mut self) {
        self.unused = None;
    }

    /// Opens and locks a store that exists.
    pub fn open(path: &Path) -> Result<Self, FirmwareError> {
        let file = File::options().read(true).write(true).open(path);
        let file = file.map_err(failed(path, "open"))?;
        // The last holder of the lock may have replaced the file since it was opened.
        let inode = |metadata: io::Result<fs::Metadata>| metadata.map(|it| it.ino()).ok();
        match file.try_lock() {
            Ok(()) if inode(file.metadata()) == inode(fs::metadata(path)) => {
                Ok(Self { file, unused: None })
            }
            Err(TryLockError::Error(error)) => Err(failed(path, "lock")(error)),
            _ => Err(FirmwareError::StoreInUse { path: path.into() }),
        }
    }

    /// Puts a file with the same owner and permissions in this store's place, in one step.
    pub(super) fn replace(mut self, path: &Path, contents: &[u8]) -> Result<Self, FirmwareError> {
        let mut replace = || {
            let (path, old) = (path.canonicalize()?, self.file.metadata()?);
            let (draft, directory) = draft_of(&path, contents)?;
            fchown(draft.as_file(), Some(old.uid()), Some(old.gid()))?;
            draft.as_file().set_permissions(old.permissions())?;
            draft.as_file().sync_all()?;
            let file = draft.persist(path)?;
            let unused = self.unused.take();
            let locked = Self { file, unused };
            directory.sync_all().map(|()| locked)
        };
        replace().map_err(failed(path, "replace"))
    }

    /// The store appears whole and locked, or not at all. Returns nothing if another came first.
    fn create(path: &Path, contents: &[u8]) -> io::Result<Option<Self>> {
        let path = std::path::absolute(path)?;
        let (draft, directory) = draft_of(&path, contents)?;
        draft.as_file().sync_all()?;
        let file = match draft.persist_noclobber(&path) {
            Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => {
                return Ok(None);
            }
            persisted => persisted?,
        };
        let this = Self {
            file,
            unused: Some(path),
        };
        directory.sync_all()?;
        Ok(Some(this))
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.unused = None;
        self.file.write_all_at(bytes, offset as u64)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

impl Drop for VariableStore {
    fn drop(&mut self) {
        if let Some(path) = &self.unused {
            _ = fs::remove_file(path);
        }
        // A child that another thread is starting shares the file until its `exec`.
        _ = self.file.unlock();
    }
}

/// A locked file beside `path`, and their directory.
fn draft_of(path: &Path, contents: &[u8]) -> io::Result<(NamedTempFile, File)> {
    let directory = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let opened_directory = File::open(directory)?;
    let mut draft = NamedTempFile::new_in(directory)?;
    draft.as_file().try_lock()?;
    draft.write_all(contents)?;
    Ok((draft, opened_directory))
}

fn failed(path: &Path, action: &'static str) -> impl FnOnce(io::Error) -> FirmwareError {
    move |error| FirmwareError::Store {
        path: path.into(),
        action,
        error,
    }
}

/// Whatever is at the path counts, so that a store that we can't read is never taken for a new one.
pub(super) fn exists(path: &Path) -> bool {
    !matches!(path.symlink_metadata(), Err(error) if error.kind() == io::ErrorKind::NotFound)
}
