//! Where a backup's own thread gets its instant: from a running VM, or from a stopped one's files.

use std::env;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use stent_block::{Backlog, CopyHandle};
use stent_sandbox::Rights;
use uuid::Uuid;

use super::PATIENCE;
use super::capture::{BackupRequest, Capture, Home};
use super::stopped::StoppedVm;
use crate::confined::confined;
use crate::instance::Instance;
use crate::jobs::{Callback, Jobs};
use crate::lifecycle::Hold;
use crate::progress::{Relay, detached};
use crate::resources::Drive;
use crate::{Backup, BackupKind, Error, ErrorKind, LastBackup, Progress, Sandbox, Vm};

const FREEZING: &str = "freezing";
/// How long the guest's disks get to finish their requests. It may be frozen meanwhile.
const INSTANT_PATIENCE: Duration = Duration::from_secs(30);

/// The VM that a backup or an export is of.
#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    Running(&'a Vm),
    /// Its directory or its settings' file, and how the reading of its files is confined.
    Stopped(&'a Path, Sandbox),
}

pub(super) struct BackupSource {
    pub home: Option<Home>,
    /// What its backups know it by. A prune must not take two VMs for one.
    pub uuid: Uuid,
    /// Those of the chosen disks.
    pub serials: Vec<String>,
    origin: InstantOrigin,
}

/// What work on a stopped VM may do. An instant needs its directory, to track the changes.
#[derive(Clone, Copy)]
pub(super) enum Access<'a> {
    Reading,
    /// Also to this draft.
    Writing(&'a Path),
    /// On a socket that listens already.
    Serving,
}

enum InstantOrigin {
    /// The caller's thread takes the instant when it hears of [`FREEZING`].
    Running(Sender<CopyHandle>, Receiver<Capture>, Arc<Jobs>),
    Stopped(Box<StoppedVm>, Sandbox),
}

impl Subject<'_> {
    /// Does `work` on a thread of its own, which may hang for good.
    pub(super) fn lend<T: Send + 'static>(
        self,
        request: BackupRequest<'_>,
        progress: Callback<'_>,
        work: impl FnOnce(BackupSource, &Relay) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        match self {
            Self::Running(vm) => vm.lend(&request, progress, work),
            Self::Stopped(path, sandbox) => {
                let vm = StoppedVm::borrow(path, &request)?;
                let home = vm.home();
                let source = BackupSource {
                    uuid: vm.uuid().unwrap_or_else(|| home.stand_in_uuid()),
                    home: Some(home),
                    serials: vm.serials.clone(),
                    origin: InstantOrigin::Stopped(vm.into(), sandbox),
                };
                detached(request.place, PATIENCE, progress, |it| work(source, it))
            }
        }
    }
}

impl BackupSource {
    pub fn is_running(&self) -> bool {
        matches!(self.origin, InstantOrigin::Running(..))
    }

    pub fn directory(&self) -> Option<&Path> {
        self.home.as_ref().map(|it| it.is.as_path())
    }

    /// The VM's directory holds the guest's secrets already, and is the only place that its unit
    /// can write. `/tmp` may be memory.
    pub fn backlog(&self) -> Backlog {
        let chosen = || env::var_os("TMPDIR").filter(|it| !it.is_empty());
        let elsewhere = || PathBuf::from(chosen().unwrap_or("/var/tmp".into()));
        Backlog::within(self.directory().map_or_else(elsewhere, Into::into))
    }

    /// A running VM has its own sandbox.
    pub fn confined<T: Send>(
        &mut self,
        access: Access<'_>,
        work: impl FnOnce(&mut Self) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let InstantOrigin::Stopped(vm, sandbox) = &self.origin else {
            return work(self);
        };
        let (home, sandbox) = (vm.home().is, *sandbox);
        let rights = Rights {
            writable: &match access {
                Access::Reading => Vec::new(),
                Access::Writing(draft) => vec![draft, &home],
                Access::Serving => vec![&*home],
            },
            fencing: true,
            serving: matches!(access, Access::Serving),
            ..Rights::default()
        };
        confined(sandbox, rights, || work(self))
    }

    /// Adds the disks to `copy`, as they are now.
    pub fn capture(&self, copy: CopyHandle, relay: &Relay) -> Result<Capture, Error> {
        match &self.origin {
            InstantOrigin::Running(ready, captured, _) => {
                _ = ready.send(copy);
                relay.tell(FREEZING, 0, 0)?;
                captured.recv().map_err(|_| Error::ended())
            }
            InstantOrigin::Stopped(vm, _) => vm.capture(&copy, relay),
        }
    }

    /// Notes it as the VM's last good one. It is good even if that fails.
    pub fn record(&self, backup: &mut Backup, kind: BackupKind, is_partial: bool) {
        let is_whole =
            |directory| matches!(LastBackup::read(directory), Ok(Some(it)) if !it.is_partial);
        if is_partial && self.directory().is_some_and(is_whole) {
            return;
        }
        let last = LastBackup::of(backup, kind, is_partial);
        if let InstantOrigin::Running(.., jobs) = &self.origin {
            jobs.note_backup(&last);
        }
        if let Some(directory) = self.directory()
            && let Err(error) = last.write(directory)
        {
            let path = directory.join(LastBackup::FILE_NAME);
            let path = path.display();
            (backup.notes).push(format!("It is not recorded in {path}: {error}."));
        }
    }
}

impl Vm {
    fn lend<T: Send + 'static>(
        &self,
        request: &BackupRequest<'_>,
        mut progress: Callback<'_>,
        work: impl FnOnce(BackupSource, &Relay) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let choice = request.choice.clone();
        let (home, uuid, serials) = self.ask_in_time(&mut progress, move |instance| {
            let drives = Vec::from_iter(instance.resources.drives.iter().map(Drive::info));
            let (home, uuid) = (Home::of(instance), instance.config().spec.uuid);
            // A VM that has neither gets a new generation id at each start.
            let of_this_run = Uuid::new_v5(&instance.generation.id, b"backups");
            let uuid = uuid.or(home.as_ref().map(Home::stand_in_uuid));
            Ok((home, uuid.unwrap_or(of_this_run), choice.among(&drives)?))
        })?;
        let ((ready, is_ready), (capture, captured)) = (mpsc::channel(), mpsc::channel());
        let origin = InstantOrigin::Running(ready, captured, self.jobs.clone());
        let source = BackupSource {
            home,
            uuid,
            serials,
            origin,
        };
        let (mut copy, mut failure) = (None, None);
        let mut attend = |now: Progress| {
            Progress::tell(&mut progress, now.step, now.done, now.total)?;
            if now.step == FREEZING && copy.is_none() {
                let copy: &CopyHandle = copy.insert(is_ready.recv().map_err(|_| ended())?);
                _ = capture.send(self.capture_frozen(request, copy.clone())?);
            }
            // The work may hang, and so not notice.
            let Some(copy) = &copy else { return Ok(()) };
            let failure = copy.failure().map(source_failed);
            let failure = copy.is_closed().then(ended).or(failure);
            failure.map_or(Ok(()), Err)
        };
        let mut callback = |now| match attend(now).map_err(|error| failure = Some(error)) {
            Ok(()) => ControlFlow::Continue(()),
            Err(()) => ControlFlow::Break(()),
        };
        let outcome = detached(request.place, PATIENCE, &mut callback, |it| {
            work(source, it)
        });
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
    fn capture_frozen(
        &self,
        request: &BackupRequest<'_>,
        copy: CopyHandle,
    ) -> Result<Capture, Error> {
        let choice = request.choice.clone();
        let take = move |it: &mut Instance| {
            it.holding(Hold::Instant, |held| Capture::take(held?, &choice, copy))
        };
        let take = || self.ask_in_time(&mut |_| ControlFlow::Continue(()), take);
        let (capture, frozen) = self.while_frozen(request.freeze, "backup", take)?;
        Ok(Capture { frozen, ..capture })
    }
}

pub(super) fn source_failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Host, format_args!("no backup was made: {cause}"))
}

fn ended() -> Error {
    let message = "the VM ended during the backup, so none was made; back it up again";
    Error::new(ErrorKind::Ended, message)
}
