//! Backing up a running VM: freeze, take everything at one instant, thaw, and copy.

mod capture;
mod checksum;
mod copy;
mod files;
mod first_start;
mod freeze;
mod last;
mod manifest;
mod settings;
mod verify;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use stent_block::CopyHandle;

pub(crate) use capture::state_files;
pub(crate) use first_start::{check_first_start, end_first_start, is_unstarted};
pub use freeze::Freeze;
pub use last::{BackupKind, LastBackup};
pub(crate) use settings::without_heading;
pub use verify::{Verification, VerifiedFile};

use crate::instance::Instance;
use crate::jobs::{Callback, PendingJob};
use crate::lifecycle::Hold;
use crate::progress::{Relay, detached};
use crate::{Backup, Error, ErrorKind, JobKind, Progress, Vm};
use capture::{Capture, Home};
use copy::{Copier, FREEZING, source_failed};

/// How long storage may go without an answer.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long the guest's disks get to finish their requests. It may be frozen meanwhile.
const INSTANT_PATIENCE: Duration = Duration::from_secs(30);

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
        let directory = directory.as_ref();
        let job = self.begin_backup(directory)?;
        job.run(progress, |it| self.run_backup(directory, freeze, it))
    }

    pub(crate) fn begin_backup(&self, directory: &Path) -> Result<PendingJob, Error> {
        self.check_obstacle("backed up")?;
        (self.jobs).begin(JobKind::Backup, directory.display().to_string(), None)
    }

    pub(crate) fn run_backup(
        &self,
        directory: &Path,
        freeze: Freeze,
        mut progress: Callback<'_>,
    ) -> Result<Backup, Error> {
        let home = self.ask_in_time(&mut progress, |instance| Ok(Home::of(instance)))?;
        let ((ready, is_ready), (capture, captured)) = (mpsc::channel(), mpsc::channel());
        let copier = Copier {
            destination: directory.into(),
            home,
            ready,
            captured,
        };
        let (mut copy, mut failure) = (None, None);
        let mut attend = |now: Progress| {
            Progress::tell(&mut progress, now.step, now.done, now.total)?;
            if now.step == FREEZING && copy.is_none() {
                let copy: &CopyHandle = copy.insert(is_ready.recv().map_err(|_| ended())?);
                _ = capture.send(self.capture_frozen(copy.clone(), freeze)?);
            }
            // The copier may hang, and so not notice.
            let Some(copy) = &copy else { return Ok(()) };
            let failure = copy.failure().map(source_failed);
            let failure = copy.is_closed().then(ended).or(failure);
            failure.map_or(Ok(()), Err)
        };
        let mut callback = |now| match attend(now).map_err(|error| failure = Some(error)) {
            Ok(()) => ControlFlow::Continue(()),
            Err(()) => ControlFlow::Break(()),
        };
        let work = move |relay: &Relay| copier.run(relay);
        let outcome = detached(directory, PATIENCE, &mut callback, work);
        copy.iter().for_each(CopyHandle::abandon);
        let has_ended = copy.is_some_and(|it| it.is_closed());
        outcome.map_err(|error| failure.or(has_ended.then(ended)).unwrap_or(error))
    }

    /// Like [`Vm::ask`], although a disk that hangs may hold the supervisor up. The step may run late.
    pub(crate) fn ask_in_time<T: Send + 'static>(
        &self,
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
        step: impl FnOnce(&mut Instance) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (queue, place) = (self.supervisor.queue.clone(), "a disk of the VM".as_ref());
        detached(place, INSTANT_PATIENCE, progress, move |_| queue.ask(step))
    }

    /// Nothing between the freeze and the thaw can take long, so the caller's callback has no part.
    fn capture_frozen(&self, copy: CopyHandle, freeze: Freeze) -> Result<(Capture, Backup), Error> {
        let take = |it: &mut Instance| it.holding(Hold::Instant, |held| Capture::take(held?, copy));
        let take = || self.ask_in_time(&mut |_| ControlFlow::Continue(()), take);
        let (capture, frozen) = self.while_frozen(freeze, "backup", take)?;
        let mut backup = Backup::of(&capture);
        backup.notes.extend(frozen.notes);
        if frozen.consistency == crate::Consistency::Frozen {
            backup.was_frozen(frozen.file_systems, frozen.duration);
        }
        Ok((capture, backup))
    }
}

fn ended() -> Error {
    let message = "the VM ended during the backup, so none was made; copy its files instead";
    Error::new(ErrorKind::Ended, message)
}
