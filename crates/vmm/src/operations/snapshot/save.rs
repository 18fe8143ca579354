//! Saving a VM. The supervisor holds the guest still, while a thread that can be left behind writes
//! the file.

use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use uuid::Uuid;

use super::partial::{Contents, SAVE};
use super::{Manifest, Snapshot, disks};
use crate::directory::SavedGuest;
use crate::jobs::{Callback, PendingJob};
use crate::machine::Machine;
use crate::operations::memory_file::{MemoryFile, PATIENCE, size_of_all};
use crate::progress::{self, Relay};
use crate::vcpu::Halt;
use crate::{Error, JobKind, JobOutput, Pause, Progress, Saved, Vm};

/// What a VM does once it has been saved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AfterSave {
    /// It ends with [`Exit::Saved`](crate::Exit::Saved), and its disks stay as the snapshot needs
    /// them. The next [`Vm::start`] in its directory resumes the guest.
    #[default]
    Stop,
    /// It runs on, or stays paused if it was. Once it has written to a disk, the snapshot needs a
    /// copy of that disk from before.
    Continue,
}

impl Vm {
    /// Pauses the guest and writes all of it but its disks to a file that only this user can read.
    /// An earlier snapshot at `path` is replaced at the end, and no other file ever is.
    ///
    /// After an error the VM is as it was. It waits for each call of `progress`, which must
    /// therefore ask nothing of it.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        after: AfterSave,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Snapshot, Error> {
        let path = path.as_ref();
        let job = self.begin_save(path)?;
        job.run(progress, |it| self.run_save(path, after, it))
    }

    pub(crate) fn begin_save(&self, path: &Path) -> Result<PendingJob, Error> {
        self.refuse_vhost_user("saved")?;
        (self.jobs).begin(JobKind::Save, path.display().to_string(), None)
    }

    pub(crate) fn run_save(
        &self,
        path: &Path,
        after: AfterSave,
        mut progress: Callback<'_>,
    ) -> Result<Snapshot, Error> {
        let partial = MemoryFile::create(self, path, &SAVE, &mut progress)?;
        let path = partial.path().to_owned();
        let job = Job { path, after };
        let ask = |relay| self.ask(move |machine| job.run(machine, partial, &relay));
        let snapshot = progress::relay(&mut progress, ask)?;
        if after == AfterSave::Stop {
            self.wait()?;
        }
        Ok(snapshot)
    }
}

/// It keeps no file open, so that a snapshot which is deleted frees its space.
impl From<Snapshot> for JobOutput {
    fn from(snapshot: Snapshot) -> Self {
        Self::Save(Saved {
            file_bytes: snapshot.file_bytes(),
            memory_bytes: snapshot.memory().bytes(),
        })
    }
}

struct Job {
    path: PathBuf,
    after: AfterSave,
}

impl Job {
    fn run(
        &self,
        machine: &mut Machine,
        partial: MemoryFile,
        relay: &Relay,
    ) -> Result<Snapshot, Error> {
        let earlier = machine.paused();
        let paused = machine.pause(earlier.clone().unwrap_or(Pause::Saving));
        // Even after a failure, as only that thread may wait for the partial file's removal.
        let contents = paused.and_then(|_| capture(machine, relay));
        let write = |relay: &Relay| contents?.write(partial, relay);
        let mut tell = |now: Progress| match machine.outcome() {
            None if relay.tell(now.step, now.done, now.total).is_ok() => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        };
        let outcome = progress::detached(&self.path, PATIENCE, &mut tell, write)
            .map_err(|error| machine.outcome().map_or(error, |_| Error::ended()))
            .and_then(|snapshot| self.leave_note(machine, &snapshot).map(|()| snapshot));
        if outcome.is_ok() && self.after == AfterSave::Stop {
            machine.halter().halt(Halt::Saved);
        } else if earlier.is_none() && machine.paused() == Some(Pause::Saving) {
            machine.end_own_pause();
        }
        outcome
    }

    /// For the next start.
    fn leave_note(&self, machine: &Machine, snapshot: &Snapshot) -> Result<(), Error> {
        if let Some(record) = machine.record() {
            record.write();
        }
        let Some(directory) = machine
            .directory()
            .filter(|_| self.after == AfterSave::Stop)
        else {
            return Ok(());
        };
        let directory = directory.path();
        let note = SavedGuest::new(&self.path, snapshot.manifest.id, &directory);
        note.write(&directory).or_else(|error| match error.kind() {
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                tracing::warn!("the VM's directory is read-only, so resume it with `--restore`");
                Ok(())
            }
            _ => Err(SAVE.unwritable("its own directory".as_ref(), &error)),
        })
    }
}

/// The machine is paused.
fn capture(machine: &mut Machine, relay: &Relay) -> Result<Contents, Error> {
    let regions = machine.regions();
    let total = size_of_all(&regions);
    relay.tell("flushing the disks", 0, total)?;
    let state = machine.capture()?;
    let manifest = Manifest {
        id: Uuid::new_v4().into_bytes(),
        release: env!("CARGO_PKG_VERSION").into(),
        since_1970: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        blueprint: machine.blueprint(),
        disks: disks::settle(machine)?,
    };
    Ok(Contents {
        manifest,
        state,
        regions,
    })
}
