//! Tracking while no guest runs. The caller has the lock of the VM's directory.

use std::path::{Path, PathBuf};
use std::{fs, io};

use stent_block::Image;
use uuid::Uuid;

use super::UNTRACKED;
use super::history::{DiskHistory, unwritable};
use super::seal::{Seal, StoredState};
use super::store::{DIRECTORY, TrackingStore};
use crate::files::sync_directory_of;

/// Makes `point` durable. The old state stays until then, so a kill loses nothing.
pub(super) fn begin(
    directory: &Path,
    point: Uuid,
    serial: &str,
    image: &Image,
) -> io::Result<(DiskHistory, TrackingStore)> {
    let is_new = TrackingStore::find(directory, serial)?.is_none();
    let mut store = TrackingStore::make(Some(directory), serial)?;
    let state = match is_new {
        true => Err(UNTRACKED.into()),
        false => StoredState::read(&store),
    };
    // Before the old one is checked, so that no write falls between them.
    let seal = Seal::new(directory, image, state.as_ref().ok().map(StoredState::seal))?;
    let mut history = state.map_or_else(DiskHistory::new, |it| it.open(directory, image));
    history.push(point, image.size());
    if let Err(error) = history.save(&mut store) {
        history.lose_earlier(unwritable(error));
    }
    seal.write(&history, &mut store)?;
    Ok((history, store))
}

/// A change that stent makes to a stopped VM's files, after which a disk holds what it held, and
/// perhaps more at its end. If it is not finished, the next backup is full.
pub(crate) struct StoppedChange {
    directory: PathBuf,
    tracked: Option<(DiskHistory, TrackingStore)>,
}

impl StoppedChange {
    /// Nothing may have been written yet.
    pub fn begin(directory: &Path, serial: &str, image: &Image) -> Self {
        let open = |store| {
            Some((
                StoredState::read(&store).ok()?.open(directory, image),
                store,
            ))
        };
        Self {
            tracked: TrackingStore::find(directory, serial)
                .ok()
                .flatten()
                .and_then(open),
            directory: directory.into(),
        }
    }

    /// `image` is what the disk is now. If it is writable it is released, as closing may write to it.
    pub fn finish(self, image: &Image) {
        let Some((history, mut store)) = self.tracked else {
            return;
        };
        let mut seal = || {
            if !image.is_read_only() {
                image.release().map_err(io::Error::other)?;
            }
            Seal::new(&self.directory, image, None)?.write(&history, &mut store)
        };
        seal().unwrap_or_else(|error| super::warn_of(image.path(), &error));
    }
}

/// For disks that are about to hold something else. It is durable.
pub(crate) fn forget(directory: &Path) -> io::Result<()> {
    let path = directory.join(DIRECTORY);
    match fs::remove_dir_all(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.and_then(|()| sync_directory_of(&path)),
    }
}
