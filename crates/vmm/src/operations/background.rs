//! Starting a VM's long work without waiting for it, and finding it again.

use std::path::{self, Path, PathBuf};
use std::task::Waker;

use crate::{
    AfterSave, BackupOptions, Error, ExportBase, ExportOptions, Freeze, Job, Migration, Vm,
};

impl Vm {
    /// Starts a [`Vm::backup`] on a thread of its own. It fails at once if other long work is under
    /// way. Dropping the VM ends the job.
    ///
    /// ```no_run
    /// # let vm = stent::Vm::start(stent::Config::load("ehr1")?)?;
    /// let job = vm.start_backup("/backups/monday", stent::Freeze::Auto)?;
    /// println!("{} has come to {:?}", job.id(), job.progress());
    /// job.wait()?;
    /// # Ok::<(), stent::Error>(())
    /// ```
    pub fn start_backup(&self, directory: impl AsRef<Path>, freeze: Freeze) -> Result<Job, Error> {
        self.start_backup_with(directory, &freeze.into())
    }

    /// Like [`Vm::start_backup`], for a [`Vm::backup_with`].
    pub fn start_backup_with(
        &self,
        directory: impl AsRef<Path>,
        options: &BackupOptions,
    ) -> Result<Job, Error> {
        let (vm, directory) = (self.share()?, absolute(directory.as_ref()));
        let mut options = options.clone();
        options.base = options.base.as_deref().map(absolute);
        let job = self.begin_backup(&directory)?;
        job.spawn(move |progress| vm.run_backup(&directory, &options, progress))
    }

    /// Like [`Vm::start_backup`], for a [`Vm::export`]. [`Job::export`] tells when it is ready, and
    /// [`Job::cancel`] ends it.
    pub fn start_export(
        &self,
        socket: impl AsRef<Path>,
        options: &ExportOptions,
    ) -> Result<Job, Error> {
        let (vm, socket) = (self.share()?, absolute(socket.as_ref()));
        let mut options = options.clone();
        if let Some(ExportBase::Backup(base)) = &mut options.base {
            *base = absolute(base);
        }
        let pending = self.begin_export(&socket)?;
        let job = pending.job();
        let ready = move |export: &_| job.set_export(Clone::clone(export));
        pending.spawn(move |progress| vm.run_export(&socket, &options, ready, progress))
    }

    /// Like [`Vm::start_backup`], for a [`Vm::save`].
    pub fn start_save(&self, path: impl AsRef<Path>, after: AfterSave) -> Result<Job, Error> {
        let (vm, path) = (self.share()?, absolute(path.as_ref()));
        let job = self.begin_save(&path)?;
        job.spawn(move |progress| vm.run_save(&path, after, progress))
    }

    /// Like [`Vm::start_backup`], for a [`Vm::dump`].
    pub fn start_dump(&self, path: impl AsRef<Path>) -> Result<Job, Error> {
        let (vm, path) = (self.share()?, absolute(path.as_ref()));
        let job = self.begin_dump(&path)?;
        job.spawn(move |progress| vm.run_dump(&path, progress))
    }

    /// Like [`Vm::start_backup`], for a [`Vm::migrate`].
    pub fn start_migration(&self, migration: Migration) -> Result<Job, Error> {
        let vm = self.share()?;
        let (job, watch) = self.begin_migration(&migration)?;
        job.spawn(move |progress| vm.run_migration(migration, &watch, progress))
    }

    /// The [latest](Job::KEPT) backups, saves, dumps and migrations, the oldest first, however they
    /// were begun. Only the last may still run.
    pub fn jobs(&self) -> Vec<Job> {
        self.jobs.all()
    }

    /// The one of [`Vm::jobs`] that has this id.
    pub fn job(&self, id: &str) -> Option<Job> {
        self.jobs().into_iter().find(|job| job.id() == id)
    }

    /// Wakes `waker` once, when a job next begins or ends. Call it before looking at the jobs.
    pub fn wake_on_job_change(&self, waker: &Waker) {
        self.jobs.wake_on_change(waker);
    }
}

/// The process may change its directory meanwhile. A path that is wrong is the job's to explain.
fn absolute(path: &Path) -> PathBuf {
    path::absolute(path).unwrap_or_else(|_| path.into())
}
