//! A new file that appears whole or not at all.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use tempfile::{Builder, NamedTempFile, TempPath};

const PREFIX: &str = ".stent-";

/// Only its owner can read it.
pub(super) struct Draft {
    pub file: File,
    directory: PathBuf,
    /// Where the file system allows, it has none, so not even a killed process leaves it behind.
    name: Option<TempPath>,
}

impl Draft {
    pub fn beside(target: &Path) -> io::Result<Self> {
        let mut directory = std::path::absolute(target)?;
        directory.pop();
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let (file, name) = match rustix::fs::open(&directory, flags, Mode::RUSR | Mode::WUSR) {
            Ok(file) => (file.into(), None),
            Err(Errno::OPNOTSUPP) => {
                let (file, name) = NamedTempFile::with_prefix_in(PREFIX, &directory)?.into_parts();
                (file, Some(name))
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Self {
            file,
            directory,
            name,
        })
    }

    /// Where it can be opened meanwhile.
    pub fn path(&self) -> PathBuf {
        match &self.name {
            Some(name) => name.to_path_buf(),
            None => format!("/proc/self/fd/{}", self.file.as_raw_fd()).into(),
        }
    }

    /// Gives it its name, durably. A file that it replaces passes on its mode and, if it can, its owner.
    pub fn publish(self, target: &Path, replaced: Option<fs::Metadata>) -> io::Result<()> {
        use std::os::unix::fs::{MetadataExt, fchown};
        if let Some(old) = &replaced {
            _ = fchown(&self.file, Some(old.uid()), Some(old.gid()));
            self.file.set_permissions(old.permissions())?;
        }
        self.file.sync_all()?;
        let source = self.path();
        let link = |name: &Path| {
            rustix::fs::linkat(CWD, &source, CWD, name, AtFlags::SYMLINK_FOLLOW)
                .map_err(io::Error::from)
        };
        match (self.name, replaced) {
            (None, None) => link(target)?,
            (Some(name), None) => name.persist_noclobber(target)?,
            (Some(name), Some(_)) => name.persist(target)?,
            (None, Some(_)) => {
                let named = Builder::new()
                    .prefix(PREFIX)
                    .make_in(&self.directory, link)?;
                named.into_temp_path().persist(target)?;
            }
        }
        File::open(&self.directory)?.sync_all()
    }
}
