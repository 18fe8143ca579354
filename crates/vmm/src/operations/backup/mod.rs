//! Backing up a VM: freeze, take everything at one instant, thaw, and copy or serve that.

mod base;
mod capture;
mod copy;
mod export;
mod first_start;
mod freeze;
mod options;
mod restore;
mod served;
mod settings;
mod source;
mod stopped;
mod verify;

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

pub(crate) use capture::state_files;
pub(crate) use copy::back_up;
pub(crate) use export::serve;
pub(crate) use first_start::{check_first_start, end_first_start, is_unstarted};
pub use freeze::Freeze;
pub use options::{BackupFormat, BackupOptions, ExportBase, ExportOptions};
pub use restore::{DiskToReplace, restored_files};
pub(crate) use settings::without_heading;
pub(crate) use source::Subject;
pub use verify::{Verification, VerifiedFile};

use crate::jobs::{Callback, PendingJob};
use crate::{Backup, Error, Export, JobKind, Progress, Vm};

/// How long storage may go without an answer.
const PATIENCE: Duration = Duration::from_secs(60);

impl Vm {
    /// Copies the disks, the UEFI variables and the TPM's state, as they were at one instant, while
    /// the guest runs on. `directory` must be new, and appears whole or not at all. It is a VM's
    /// directory, with raw disks. A guest that this freezes is thawed before the copying starts.
    /// The guest never waits for the destination, and one that hangs for a minute fails the backup.
    /// Meanwhile a discard of more than 8 MiB that is not yet copied is ignored. A VM without a
    /// directory keeps its scratch file in `$TMPDIR` or `/var/tmp`.
    ///
    /// ```no_run
    /// use std::ops::ControlFlow;
    /// use stent::{Consistency, Freeze};
    ///
    /// # let vm = stent::Vm::start(stent::Config::load("ehr1")?)?;
    /// let backup = vm.backup("/backups/monday", Freeze::Auto, |_| ControlFlow::Continue(()))?;
    /// if backup.consistency != Consistency::Frozen {
    ///     eprintln!("{}", backup.notes.join("\n"));
    /// }
    /// # Ok::<(), stent::Error>(())
    /// ```
    pub fn backup(
        &self,
        directory: impl AsRef<Path>,
        freeze: Freeze,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Backup, Error> {
        self.backup_with(directory, &freeze.into(), progress)
    }

    /// Like [`Vm::backup`], for one that may be incremental or encrypted. A disk whose changes since
    /// the base are not known for sure is copied in full, and the result says why.
    ///
    /// ```no_run
    /// use std::ops::ControlFlow;
    ///
    /// # let vm = stent::Vm::start(stent::Config::load("ehr1")?)?;
    /// let mut options = stent::BackupOptions::default();
    /// options.base = Some("/backups/monday".into());
    /// let backup = vm.backup_with("/backups/tuesday", &options, |_| ControlFlow::Continue(()))?;
    /// for disk in backup.per_disk {
    ///     println!("{}: {} bytes, {:?}", disk.serial, disk.copied_bytes, disk.full_because);
    /// }
    /// # Ok::<(), stent::Error>(())
    /// ```
    pub fn backup_with(
        &self,
        directory: impl AsRef<Path>,
        options: &BackupOptions,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Backup, Error> {
        let directory = directory.as_ref();
        let job = self.begin_backup(directory)?;
        job.run(progress, |it| self.run_backup(directory, options, it))
    }

    /// Serves the disks, the settings, the UEFI variables and the TPM's state, as they were at one
    /// instant, read-only over NBD while the guest runs on. Only this user can connect to `socket`.
    /// Once `ready` has been called, the export ends well when `progress` breaks or its job is
    /// cancelled. What the guest overwrites meanwhile is kept as for a [`Vm::backup`], and if there
    /// is no room for that, the export fails.
    pub fn export(
        &self,
        socket: impl AsRef<Path>,
        options: &ExportOptions,
        ready: impl FnOnce(&Export),
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Backup, Error> {
        let socket = socket.as_ref();
        let pending = self.begin_export(socket)?;
        let job = pending.job();
        let ready = |export: &Export| {
            job.set_export(export.clone());
            ready(export);
        };
        pending.run(progress, |it| self.run_export(socket, options, ready, it))
    }

    pub(crate) fn begin_backup(&self, directory: &Path) -> Result<PendingJob, Error> {
        self.check_obstacle("backed up")?;
        (self.jobs).begin(JobKind::Backup, directory.display().to_string(), None)
    }

    pub(crate) fn begin_export(&self, socket: &Path) -> Result<PendingJob, Error> {
        self.check_obstacle("backed up")?;
        (self.jobs).begin(JobKind::Export, socket.display().to_string(), None)
    }

    pub(crate) fn run_backup(
        &self,
        directory: &Path,
        options: &BackupOptions,
        progress: Callback<'_>,
    ) -> Result<Backup, Error> {
        back_up(Subject::Running(self), directory, options, progress)
    }

    pub(crate) fn run_export(
        &self,
        socket: &Path,
        options: &ExportOptions,
        ready: impl FnOnce(&Export),
        progress: Callback<'_>,
    ) -> Result<Backup, Error> {
        serve(Subject::Running(self), socket, options, ready, progress)
    }
}
