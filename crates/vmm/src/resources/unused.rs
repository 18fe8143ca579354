//! Undoing a start that fails.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// A file or a directory that this start has made. It goes again, unless the path is taken out.
#[derive(Default)]
pub(super) struct Unused(pub Option<PathBuf>);

impl Drop for Unused {
    fn drop(&mut self) {
        if let Some(path) = &self.0 {
            _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
    }
}

pub(super) fn is_missing(path: &Path) -> bool {
    matches!(fs::symlink_metadata(path), Err(error) if error.kind() == io::ErrorKind::NotFound)
}
