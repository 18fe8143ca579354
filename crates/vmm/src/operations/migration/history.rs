//! What the guest's next backup needs of its past.

use std::path::Path;

use serde_json::Value;

use super::link::Link;
use super::wire::{COPYING_VERSION, Kind};
use crate::{Error, LastBackup, Vm};

/// Sends parts of the record of changed blocks. An older destination goes without.
pub(super) fn send(link: &mut Link, parts: impl IntoIterator<Item = Vec<u8>>) -> Result<(), Error> {
    if link.version < COPYING_VERSION {
        return Ok(());
    }
    (parts.into_iter()).try_for_each(|part| link.tell(Kind::History, &part))
}

pub(super) fn last_backup(vm: &Vm) -> Option<Value> {
    serde_json::to_value(LastBackup::read(vm.directory()?).ok()??).ok()
}

/// A directory that the hosts share has it already.
pub(super) fn keep_last_backup(directory: &Path, told: Value) {
    let Ok(last) = serde_json::from_value::<LastBackup>(told) else {
        return;
    };
    if LastBackup::read(directory).ok().flatten().as_ref() != Some(&last)
        && let Err(error) = last.write(directory)
    {
        let directory = directory.display();
        tracing::warn!("cannot record the guest's last backup in {directory}: {error}");
    }
}
