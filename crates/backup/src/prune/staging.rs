//! Changing several of a backup's files at one stroke.
//!
//! Each new file waits under a hidden name that has its checksum in it. Replacing the manifest is the
//! stroke, as a reader looks for each listed file under that name first. Then they get their names.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::folder::STAGED;
use crate::stored::{NewFile, sync_directory};
use crate::{Error, ListedFile, MANIFEST, Manifest, Stored};

pub(super) struct Staging<'a> {
    backup: &'a Stored,
    pub manifest: Manifest,
}

impl<'a> Staging<'a> {
    /// Commits what `stage` has added. If that fails, the backup is as it was, or as it was to be.
    pub fn change(
        backup: &'a Stored,
        stage: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let manifest = backup.manifest.clone();
        let mut this = Self { backup, manifest };
        let committed = stage(&mut this).and_then(|()| this.commit());
        committed.and(Stored::open(&backup.directory).and_then(|now| tidy(&now)))
    }

    /// Where to make the next file.
    pub fn scratch(&self) -> PathBuf {
        self.backup.directory.join(format!(".new{STAGED}"))
    }

    /// Takes the file at [`Self::scratch`], which is durable. Those that others lie over come first.
    pub fn add(&mut self, file: ListedFile) -> Result<(), Error> {
        let target = self.backup.directory.join(&file.file);
        let is_listed = self.manifest.files.iter().any(|it| it.file == file.file);
        if !is_listed && target.symlink_metadata().is_ok() {
            return Err(Error::config(format_args!(
                "{} is in the way of a merge; move it out of the backup",
                target.display()
            )));
        }
        let added = fs::rename(self.scratch(), self.backup.staged_path(&file));
        added.map_err(|error| self.explain(&error))?;
        self.relist(file);
        Ok(())
    }

    pub fn relist(&mut self, file: ListedFile) {
        self.manifest.files.retain(|it| it.file != file.file);
        self.manifest.files.push(file);
    }

    /// Makes the file at [`Self::scratch`]. A prune by root must leave it to the backup's owner.
    pub fn create(&self, length: u64) -> io::Result<NewFile> {
        let model = self.backup.directory.join(MANIFEST).metadata()?;
        NewFile::create(&self.scratch(), length).inspect(|it| it.imitate(&model))
    }

    fn commit(&self) -> Result<(), Error> {
        let (directory, text) = (&self.backup.directory, self.manifest.text());
        let commit = || {
            self.manifest.check().map_err(io::Error::other)?;
            let mut file = self.create(0)?;
            file.write(0, text.as_bytes())?;
            file.finish(MANIFEST, text.len() as u64)?;
            sync_directory(directory)?;
            fs::rename(self.scratch(), directory.join(MANIFEST))?;
            sync_directory(directory)
        };
        commit().map_err(|error| self.explain(&error))
    }

    pub fn explain(&self, error: &io::Error) -> Error {
        cannot_merge(&self.backup.directory, error)
    }
}

fn cannot_merge(directory: &Path, error: &io::Error) -> Error {
    Error::failed("merge older backups into", directory, error)
}

fn staged_files(backup: &Stored) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(&backup.directory)?.collect::<io::Result<Vec<_>>>()?;
    let staged = entries.iter().filter(|it| {
        let name = it.file_name();
        name.as_encoded_bytes().starts_with(b".") && name.to_string_lossy().ends_with(STAGED)
    });
    Ok(staged.map(|it| it.path()).collect())
}

/// Whether a prune stopped in the middle of changing it.
pub(super) fn is_unfinished(backup: &Stored) -> bool {
    let mut below = backup
        .manifest
        .disks
        .iter()
        .filter_map(|it| it.over.as_ref());
    below.any(|it| it.ends_with(".raw")) || !staged_files(backup).is_ok_and(|it| it.is_empty())
}

/// Gives the staged files that the manifest lists their names, and removes the others.
pub(super) fn tidy(backup: &Stored) -> Result<(), Error> {
    let tidy = || {
        let mut staged = staged_files(backup)?;
        if !staged.is_empty() {
            sync_directory(&backup.directory)?;
        }
        for file in backup.manifest.files() {
            if let Some(index) = staged.iter().position(|it| *it == backup.staged_path(file)) {
                fs::rename(staged.swap_remove(index), backup.directory.join(&file.file))?;
                sync_directory(&backup.directory)?;
            }
        }
        staged.iter().try_for_each(fs::remove_file)
    };
    tidy().map_err(|error| cannot_merge(&backup.directory, &error))
}
