//! Putting back what a checkpoint keeps besides disks and settings: UEFI variables, TPM and memory.

use std::path::Path;

use super::files::{put, read_state, remove, unwritten};
use super::{find, settings};
use crate::directory::SavedGuest;
use crate::directory::checkpoints::{CheckpointTree, MEMORY, Point, SETTINGS, TPM, VARIABLES};
use crate::files::give_away;
use crate::resources::{Tpm, used_store_path};
use crate::{Error, Snapshot};

/// The checkpoint to go back to.
pub(super) fn choose<'a>(
    state: &'a CheckpointTree,
    name: Option<&str>,
) -> Result<&'a Point, Error> {
    let current = || {
        let point = state.points.iter().find(|it| Some(it.id) == state.current);
        point.ok_or_else(|| {
            Error::config("the VM has gone on from no checkpoint; name one that `stent checkpoint list` shows")
        })
    };
    match name.map_or_else(current, |name| find(state, name))? {
        point if point.is_deleting => Err(Error::config(format_args!(
            "the checkpoint `{}` has been deleted in part, so the VM can't go back to it; delete it \
             again",
            point.name
        ))),
        point => Ok(point),
    }
}

/// What follows once `vm.toml` is the checkpoint's. `file` is its path. It can be repeated.
pub(super) fn restore_state(
    directory: &Path,
    file: &Path,
    state: &CheckpointTree,
) -> Result<(), Error> {
    let point = choose(state, None)?;
    let kept = |kind| directory.join(point.file(kind));
    let (config, _) = settings::read_saved(&kept(SETTINGS), file)?;
    let store = used_store_path(&config);
    let tpm = config.spec.tpm.then(|| Tpm::state_file(directory));
    let restore = |kind, path: &Path| match read_state(&kept(kind))? {
        Some(contents) => put(directory, path, &contents),
        // The VM had yet to run.
        None => remove(path),
    };
    store.iter().try_for_each(|path| restore(VARIABLES, path))?;
    tpm.iter().try_for_each(|path| restore(TPM, path))?;
    crate::tracking::forget(directory).map_err(unwritten(directory))?;
    let noted = match point.has_memory {
        true => Snapshot::open(kept(MEMORY))?
            .note(directory)
            .write(directory),
        false => SavedGuest::forget(directory),
    };
    noted.map_err(unwritten(directory))?;
    give_away(directory, &SavedGuest::path(directory));
    Ok(())
}
