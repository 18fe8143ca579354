//! Backing up a VM that doesn't run.

use std::ops::ControlFlow;
use std::path::Path;

use super::backup::{self, Subject};
use super::checkpoint::finish_interrupted;
use crate::{Backup, BackupOptions, Config, Error, Export, ExportOptions, Progress, Sandbox};

impl Backup {
    /// Like [`Vm::backup_with`](crate::Vm::backup_with), for the VM in the directory `vm`, which doesn't run and can't start
    /// meanwhile. Its disks are read in the `sandbox`. This needs no KVM.
    pub fn of_stopped(
        vm: impl AsRef<Path>,
        directory: impl AsRef<Path>,
        options: &BackupOptions,
        sandbox: Sandbox,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Self, Error> {
        let subject = settled(vm.as_ref(), sandbox)?;
        backup::back_up(subject, directory.as_ref(), options, &mut progress)
    }
}

impl Export {
    /// Like [`Vm::export`](crate::Vm::export), for a VM that doesn't run, as in [`Backup::of_stopped`].
    pub fn of_stopped(
        vm: impl AsRef<Path>,
        socket: impl AsRef<Path>,
        options: &ExportOptions,
        sandbox: Sandbox,
        ready: impl FnOnce(&Self),
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Backup, Error> {
        let subject = settled(vm.as_ref(), sandbox)?;
        backup::serve(subject, socket.as_ref(), options, ready, &mut progress)
    }
}

/// A revert that was killed may have changed the disks, and not yet the TPM.
fn settled(vm: &Path, sandbox: Sandbox) -> Result<Subject<'_>, Error> {
    let config = Config::load(vm)?.into_builder().sandbox(sandbox).build();
    finish_interrupted(&config).map(|()| Subject::Stopped(vm, sandbox))
}
