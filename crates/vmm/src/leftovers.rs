//! Partial files that a killed VM would leave behind, with the guest's secrets in them.
//!
//! Each is noted in the VM's directory before it is made, by a link to it. The next start removes
//! what is still noted.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::thread;

use uuid::Uuid;

use crate::directory::sync_directory_of;

const PREFIX: &str = ".leftover-";
/// Nothing is removed that lacks this in its name, wherever a link points.
const MARK: &str = ".partial";

/// The note goes when this is dropped, unless the file is still there.
pub(crate) struct Leftover(Option<PathBuf>);

impl Leftover {
    /// `partial` is absolute, and has `.partial` in its name. A VM without a directory, or with one
    /// that it can't write, notes nothing.
    pub fn record(directory: Option<&Path>, partial: &Path) -> Self {
        let directory = directory.filter(|_| partial.parent().is_some_and(Path::is_dir));
        let note = directory.map(|it| it.join(format!("{PREFIX}{}", Uuid::new_v4().simple())));
        let write = |note: &PathBuf| symlink(partial, note).and_then(|()| sync_directory_of(note));
        Self(note.filter(|note| write(note).is_ok()))
    }
}

impl Drop for Leftover {
    fn drop(&mut self) {
        // Without its directory, the file's storage may only be unmounted.
        let is_gone =
            |partial: PathBuf| !partial.exists() && partial.parent().is_some_and(Path::exists);
        if let Some(note) = self
            .0
            .as_ref()
            .filter(|it| fs::read_link(it).is_ok_and(is_gone))
        {
            _ = fs::remove_file(note);
        }
    }
}

/// The caller holds the directory's lock. The files' storage may hang, so it doesn't wait for that.
pub(crate) fn clear(directory: &Path) {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let notes = entries.filter(|it| it.file_name().to_string_lossy().starts_with(PREFIX));
    let notes = Vec::from_iter(notes.map(|it| it.path()));
    if !notes.is_empty() {
        let thread = thread::Builder::new().name("file-work".into());
        _ = thread.spawn(move || notes.into_iter().for_each(remove));
    }
}

fn remove(note: PathBuf) {
    let is_partial = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default();
        path.is_absolute() && name.to_string_lossy().contains(MARK)
    };
    match fs::read_link(&note).ok().filter(is_partial) {
        Some(partial) => {
            let remove = || fs::remove_file(&partial).or_else(|_| fs::remove_dir_all(&partial));
            // Looking doesn't wait for a frozen file system.
            if partial.symlink_metadata().is_ok() && remove().is_ok() {
                let partial = partial.display();
                tracing::info!("removed {partial}, which an earlier run left unfinished");
            }
            drop(Leftover(Some(note)));
        }
        None => _ = fs::remove_file(note),
    }
}
