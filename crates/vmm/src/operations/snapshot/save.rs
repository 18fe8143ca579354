//! Saving a VM. The supervisor holds the guest still, while a thread that can be left behind writes
//! the file.

use std::io;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::SystemTime;

use stent_backup::Recipients;
use uuid::Uuid;

use super::partial::{Contents, SAVE};
use super::{Snapshot, SnapshotManifest, disks};
use crate::carry::Record;
use crate::instance::Instance;
use crate::jobs::{Callback, PendingJob};
use crate::lifecycle::{Halt, Hold};
use crate::operations::memory_file::{self, MemoryFile, size_of_all};
use crate::progress::{self, Relay};
use crate::{Error, Job, JobKind, JobOutput, Progress, Saved, Vm};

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

    /// Like [`Vm::save`], to an age file that only the `recipients` can read. An earlier one is
    /// replaced only if its name has `.snapshot` in it. Resume it with
    /// [`identities`](crate::ConfigBuilder::identities) or [`Snapshot::open_encrypted`].
    pub fn save_encrypted(
        &self,
        path: impl AsRef<Path>,
        after: AfterSave,
        recipients: Recipients,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Snapshot, Error> {
        let path = path.as_ref();
        let job = self.begin_save(path)?;
        job.run(progress, |it| {
            self.save_to(path, after, Some(recipients), it)
        })
    }

    /// Like [`Vm::start_backup`], for a [`Vm::save_encrypted`].
    pub fn start_encrypted_save(
        &self,
        path: impl AsRef<Path>,
        after: AfterSave,
        recipients: Recipients,
    ) -> Result<Job, Error> {
        let (vm, path) = (self.share()?, path.as_ref());
        let path = std::path::absolute(path).map_err(|error| SAVE.unwritable(path, &error))?;
        let job = self.begin_save(&path)?;
        job.spawn(move |it| vm.save_to(&path, after, Some(recipients), it))
    }

    pub(crate) fn begin_save(&self, path: &Path) -> Result<PendingJob, Error> {
        self.check_obstacle("saved")?;
        (self.jobs).begin(JobKind::Save, path.display().to_string(), None)
    }

    pub(crate) fn run_save(
        &self,
        path: &Path,
        after: AfterSave,
        progress: Callback<'_>,
    ) -> Result<Snapshot, Error> {
        self.save_to(path, after, None, progress)
    }

    fn save_to(
        &self,
        path: &Path,
        after: AfterSave,
        recipients: Option<Recipients>,
        mut progress: Callback<'_>,
    ) -> Result<Snapshot, Error> {
        let partial = MemoryFile::create(self, path, &SAVE, &mut progress)?;

        let ask =
            |relay| self.ask(move |instance| save(instance, partial, after, recipients, &relay));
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

fn save(
    instance: &mut Instance,
    partial: MemoryFile,
    after: AfterSave,
    recipients: Option<Recipients>,
    relay: &Relay,
) -> Result<Snapshot, Error> {
    instance.holding(Hold::Save, |mut held| {
        let path = partial.path().to_owned();
        let contents = held
            .as_mut()
            .map_err(|it| it.clone())
            .and_then(|it| capture(it, relay, false));
        // Even after a failure, as only that thread may wait for the partial file's removal.
        let write = move |relay: &Relay| contents?.write(partial, recipients.as_ref(), relay);
        let is_ending = || held.as_ref().is_ok_and(|it| it.is_ending());
        let snapshot =
            memory_file::write_unless(is_ending, &path, &mut |now| relay.forward(now), write)?;
        let instance = held?;
        instance.record().into_iter().for_each(Record::write);
        if after == AfterSave::Stop {
            leave_note(instance, &snapshot)?;
            instance.halt(Halt::Saved);
        }
        Ok(snapshot)
    })
}

/// The snapshot of a checkpoint, before it is written.
pub(crate) struct CheckpointMemory(MemoryFile);

impl CheckpointMemory {
    pub fn create(vm: &Vm, path: &Path, progress: Callback<'_>) -> Result<Self, Error> {
        MemoryFile::create(vm, path, &SAVE, progress).map(Self)
    }

    /// The guest is held.
    pub fn write(self, instance: &mut Instance, relay: &Relay) -> Result<(), Error> {
        let (path, mut contents) = (self.0.path().to_owned(), capture(instance, relay, true)?);
        // No record of a run may vouch for the files that the guest has now, as it will get others.
        if let Some(carried) = &mut contents.manifest.blueprint.carried {
            carried.token = Uuid::new_v4().into_bytes();
        }
        let write = |relay: &Relay| contents.write(self.0, None, relay).map(drop);
        let is_ending = || instance.is_ending();
        memory_file::write_unless(is_ending, &path, &mut |now| relay.forward(now), write)
    }
}

/// For the next start.
fn leave_note(instance: &Instance, snapshot: &Snapshot) -> Result<(), Error> {
    let Some(directory) = instance.resources.directory.as_ref().map(|it| it.path()) else {
        return Ok(());
    };
    let note = snapshot.note(&directory);
    note.write(&directory).or_else(|error| match error.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            tracing::warn!("the VM's directory is read-only, so resume it with `--restore`");
            Ok(())
        }
        _ => Err(SAVE.unwritable("its own directory".as_ref(), &error)),
    })
}

/// The machine is paused.
fn capture(
    instance: &mut Instance,
    relay: &Relay,
    is_of_checkpoint: bool,
) -> Result<Contents, Error> {
    let regions = instance.machine.regions();
    let total = size_of_all(&regions);
    relay.tell("flushing the disks", 0, total)?;
    let state = instance.machine.capture()?;
    let manifest = SnapshotManifest {
        id: Uuid::new_v4().into_bytes(),
        release: env!("CARGO_PKG_VERSION").into(),
        since_1970: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        blueprint: instance.blueprint(),
        disks: match is_of_checkpoint {
            true => disks::stamp_read_only(&instance.resources.drives)?,
            false => disks::settle(&instance.resources.drives)?,
        },
        is_of_checkpoint,
    };
    Ok(Contents {
        manifest,
        state,
        regions,
    })
}
