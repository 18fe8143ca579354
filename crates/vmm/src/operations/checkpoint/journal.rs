//! Changing the index so that whatever stops a step, it can be finished or undone.
//!
//! A step is noted before any of its files is made. Files are removed only once the index says
//! durably that they are garbage.

use std::fs;
use std::path::{Path, PathBuf};

use super::files::{put, remove, unwritten};
use super::state::restore_state;
use crate::directory::checkpoints::{CheckpointTree, FOLDER, Index, Sign, Step};
use crate::files::{is_same_file, sync_directory_of};
use crate::{Config, Error};

pub(super) struct Journal {
    pub directory: PathBuf,
    /// Its `vm.toml`.
    pub settings: PathBuf,
    pub index: Index,
}

impl Journal {
    pub fn read(config: &Config) -> Result<Self, Error> {
        let Some((directory, settings)) = config.directory.clone().zip(config.source.clone())
        else {
            return Err(Error::config(
                "a VM keeps its checkpoints beside its vm.toml, and this one has none; start it \
                 from a directory",
            ));
        };
        Ok(Self {
            index: Index::read(&directory)?,
            directory,
            settings,
        })
    }

    pub fn state(&self) -> &CheckpointTree {
        &self.index.now
    }

    /// The state that [`Self::settle`] would leave.
    pub fn outcome(&self) -> Result<&CheckpointTree, Error> {
        let step = self.step_in_effect()?;
        Ok(step.map_or(&self.index.now, |step| &step.next))
    }

    fn step_in_effect(&self) -> Result<Option<&Step>, Error> {
        let Some(
            step @ Step {
                sign: Some(sign), ..
            },
        ) = &self.index.step
        else {
            return Ok(None);
        };
        let spec = Config::load(&self.settings)?.spec;
        let is_in_effect = match sign {
            Sign::Disk(path) => {
                let path = self.directory.join(path);
                spec.disks.iter().any(|it| is_same_file(&it.path, &path))
            }
            Sign::Generation(id) => spec.generation_id.is_some_and(|it| it.to_string() == *id),
        };
        Ok(is_in_effect.then_some(step))
    }

    /// As the index spells a path.
    pub fn relative(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.directory).unwrap_or(path).into()
    }

    pub fn begin(&mut self, next: CheckpointTree, sign: Option<Sign>) -> Result<(), Error> {
        self.index.step = Some(Step { next, sign });
        self.write()
    }

    /// Makes `next` the state, ends any step, and removes the files that are left over.
    pub fn adopt(&mut self, next: CheckpointTree) -> Result<(), Error> {
        let mut files = self.index.now.files();
        files.extend(self.index.step.take().iter().flat_map(|it| it.next.files()));
        self.index.garbage.extend(&files - &next.files());
        self.index.now = next;
        self.write()?;
        self.sweep()
    }

    /// Starts from what is on disk, as a write that failed may have happened.
    pub fn settle(&mut self) -> Result<(), Error> {
        self.index = Index::read(&self.directory)?;
        if self.index.is_settled() {
            return Ok(());
        }
        // What is seen now must also be what a power cut leaves.
        let settings = self
            .settings
            .canonicalize()
            .and_then(|it| sync_directory_of(&it));
        settings.map_err(unwritten(&self.settings))?;
        let step = self.step_in_effect()?.cloned();
        if let Some(Step {
            next,
            sign: Some(Sign::Generation(_)),
        }) = &step
        {
            restore_state(&self.directory, &self.settings, next)?;
        }
        self.adopt(step.map_or_else(|| self.index.now.clone(), |step| step.next))
    }

    fn write(&self) -> Result<(), Error> {
        let path = Index::path(&self.directory);
        let text = self.index.to_text().map_err(Error::config)?;
        if text.len() > 1 << 20 {
            return Err(Error::config(
                "the VM has too many overlays; delete a checkpoint",
            ));
        }
        put(&self.directory, &path, text.as_bytes())
    }

    fn sweep(&mut self) -> Result<(), Error> {
        let (folder, garbage) = (
            self.directory.join(FOLDER),
            std::mem::take(&mut self.index.garbage),
        );
        for path in garbage.iter().map(|it| self.directory.join(it)) {
            remove(&path)?;
        }
        if self.index.now != CheckpointTree::default() {
            return if garbage.is_empty() {
                Ok(())
            } else {
                self.write()
            };
        }
        // Only a kill leaves drafts, and they may hold the TPM's secrets.
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        for draft in entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b".tmp")) {
            _ = fs::remove_file(draft.path());
        }
        remove(&Index::path(&self.directory))?;
        _ = fs::remove_dir(folder);
        Ok(())
    }
}
