//! Partial files that a killed VM would leave behind, with the guest's secrets in them.
//!
//! Each is noted in the VM's directory before it is made, by a link to it. The next start removes
//! what is still noted.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::thread;

use uuid::Uuid;

use crate::files::sync_directory_of;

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
        let name = |directory| {
            Some(format!(
                "{}{}",
                own_prefix(directory)?,
                Uuid::new_v4().simple()
            ))
        };
        let note = directory.and_then(|it| Some(it.join(name(it)?)));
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

/// A copy of the directory has the original's notes, whose files may still be in use.
fn own_prefix(directory: &Path) -> Option<String> {
    Some(format!("{PREFIX}{}-", fs::metadata(directory).ok()?.ino()))
}

/// The caller holds the directory's lock. The files' storage may hang, so it doesn't wait for that.
pub(crate) fn clear(directory: &Path) {
    let Some(prefix) = own_prefix(directory) else {
        return;
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let notes = entries.filter(|it| it.file_name().to_string_lossy().starts_with(&prefix));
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

#[cfg(test)]
mod tests {
    use std::process::Command;

    use stent_testkit::{names_in, output, wait_until};

    use super::*;

    #[test]
    fn only_the_directory_that_noted_a_file_removes_it() {
        let root = tempfile::tempdir().unwrap();
        let [original, copy, live, dead] =
            ["vm", "copy", "live.partial", "dead.partial"].map(|it| root.path().join(it));
        let leave = |directory, partial| {
            std::mem::forget(Leftover::record(Some(directory), partial));
            fs::write(partial, "secrets").unwrap();
        };
        fs::create_dir(&original).unwrap();
        leave(&original, &live);
        output(Command::new("cp").arg("-a").args([&original, &copy]));
        leave(&copy, &dead);
        clear(&copy);
        wait_until(|| names_in(&copy).len() == 1);
        assert_eq!(names_in(root.path()), ["copy", "live.partial", "vm"]);
    }
}
