//! Leaving one file that looks like the disk, even if the VM is killed as it changes over.
//!
//! For a moment both files are whole, equal, and under their own names. A note in the VM's directory
//! covers that moment. Whoever finds it renames the file that the settings don't name, before the
//! guest can make the two differ.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::files::{read_text, sync_directory_of, write_whole};
use crate::operations::drives::saving::SettingsFile;
use crate::progress::within;

const FILE_NAME: &str = ".moving.json";
const VERSION: u32 = 1;
/// The storage that the disk has left may be dead, and must not keep the VM from starting.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct MoveNote {
    version: u32,
    /// The directory's inode. A copy of the directory has the note too, but not these disks.
    directory: u64,
    /// The name of the settings' file there.
    settings: PathBuf,
    from: DiskLocation,
    to: DiskLocation,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct DiskLocation {
    /// As the settings would name it.
    pub path: PathBuf,
    /// A device has none, nor has a file that is to stay.
    pub file: Option<NotedFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NotedFile {
    pub path: PathBuf,
    inode: u64,
}

impl NotedFile {
    pub fn new(path: PathBuf, metadata: &Metadata) -> Self {
        let inode = metadata.ino();
        Self { path, inode }
    }

    fn set_aside(&self) -> io::Result<()> {
        let metadata = self.path.symlink_metadata();
        if !metadata.is_ok_and(|it| it.is_file() && it.ino() == self.inode) {
            return Ok(());
        }
        let unique = Uuid::new_v4().as_fields().0;
        let stale = (self.path).with_added_extension(format!("unused-{unique:08x}"));
        fs::rename(&self.path, &stale)?;
        let stale = stale.display();
        tracing::warn!("a disk's move left the copy {stale}, which no VM uses; delete it");
        sync_directory_of(&self.path)
    }
}

impl MoveNote {
    pub fn write(settings: &Path, from: DiskLocation, to: DiskLocation) -> io::Result<()> {
        let directory = settings.parent().unwrap_or(settings);
        let note = Self {
            version: VERSION,
            directory: directory.metadata()?.ino(),
            settings: settings.file_name().unwrap_or_default().into(),
            from,
            to,
        };
        let text = serde_json::to_string_pretty(&note)? + "\n";
        write_whole(directory, FILE_NAME, &text)
    }

    fn parse(text: &str) -> Option<Self> {
        let note = serde_json::from_str(text).ok();
        note.filter(|it: &Self| it.version == VERSION)
    }

    /// The place that the disk is not in, if the settings say.
    fn loser(self, directory: &Path) -> Option<DiskLocation> {
        (directory.metadata().ok()?.ino() == self.directory).then_some(())?;
        let settings = SettingsFile::read_lasting(&directory.join(&self.settings)).ok()?;
        match [&self.from, &self.to].map(|it| settings.has_disk(&it.path)) {
            [true, false] => Some(self.to),
            [false, true] => Some(self.from),
            _ => None,
        }
    }
}

/// For the fuzzer.
pub fn is_move_note(text: &str) -> bool {
    MoveNote::parse(text).is_some()
}

/// Clears up after a move, however that ended. The caller holds the directory's lock.
pub(crate) fn settle(directory: &Path) {
    let path = directory.join(FILE_NAME);
    if path.symlink_metadata().is_err() {
        return;
    }
    let own = directory.to_owned();
    let settle = move || {
        let text = read_text("note of a move", &own.join(FILE_NAME))?;
        let loser = MoveNote::parse(&text).and_then(|note| note.loser(&own));
        if let Some(file) = loser.and_then(|it| it.file) {
            file.set_aside().map_err(|error| {
                let path = file.path.display();
                crate::Error::config(format_args!("cannot rename {path}: {error}; delete it"))
            })?;
        }
        Ok(fs::remove_file(own.join(FILE_NAME)).is_ok())
    };
    if let Err(error) = within("its storage".as_ref(), PATIENCE, settle) {
        tracing::warn!("a disk's move may have left a stale copy: {error}");
    }
}

#[cfg(test)]
mod tests {
    use stent_testkit::names_in;

    use super::*;

    #[test]
    fn version_1_is_read() {
        let note = MoveNote::parse(include_str!("moving-v1.json")).unwrap();
        assert_eq!(note.from.file.unwrap().inode, 131_074);
        assert_eq!((note.to.path, note.to.file), ("/dev/vg/data".into(), None));
    }

    #[test]
    fn only_the_directory_that_made_the_note_renames_a_file() {
        let root = tempfile::tempdir().unwrap();
        let [vm, copy, old, new] = ["vm", "copy", "a.raw", "b.raw"].map(|it| root.path().join(it));
        let place = |path: &PathBuf| {
            fs::write(path, "data").unwrap();
            let file = Some(NotedFile::new(path.clone(), &path.metadata().unwrap()));
            let path = path.clone();
            DiskLocation { path, file }
        };
        for directory in [&vm, &copy] {
            fs::create_dir(directory).unwrap();
            fs::write(directory.join("vm.toml"), "[[disk]]\npath = '../a.raw'").unwrap();
        }
        MoveNote::write(&vm.join("vm.toml"), place(&old), place(&new)).unwrap();
        fs::copy(vm.join(FILE_NAME), copy.join(FILE_NAME)).unwrap();
        settle(&copy);
        assert_eq!(names_in(root.path()), ["a.raw", "b.raw", "copy", "vm"]);
        settle(&vm);
        assert!(old.exists() && names_in(root.path())[1].starts_with("b.raw.unused-"));
        assert_eq!(names_in(&vm), ["vm.toml"]);
    }
}
