//! Named points to which a VM can go back.
//!
//! Taking one puts an empty overlay on each disk, and deleting one merges an overlay into the layer
//! below it. `vm.toml` always names the file with a disk's newest data, so one rename of it commits
//! each step. The `journal` clears up after a step, or finishes it, even if the process was killed.

mod create;
mod delete;
mod files;
mod journal;
mod merge;
mod owner;
mod revert;
mod settings;
mod site;
mod state;

use std::ops::ControlFlow;
use std::time::{Duration, SystemTime};

use crate::directory::checkpoints::{CheckpointTree, Guest, Index, Point};
use crate::jobs::{Callback, PendingJob};
use crate::{
    Checkpoint, Config, Consistency, Error, ErrorKind, Freeze, Job, JobKind, Progress, Vm,
};
use journal::Journal;
use site::Site;

/// What kind of checkpoint to take.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewCheckpoint {
    name: String,
    memory: bool,
    freeze: Freeze,
}

/// Its name is the time, in UTC.
impl Default for NewCheckpoint {
    fn default() -> Self {
        Self::named(jiff::Timestamp::now().strftime("%FT%TZ").to_string())
    }
}

impl NewCheckpoint {
    /// One with the disks, the settings, the UEFI variables and the TPM. A name has up to 64
    /// characters.
    pub fn named(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            memory: false,
            freeze: Freeze::Auto,
        }
    }

    /// Saves the guest's memory too, which pauses it for as long as that takes. It is not frozen.
    pub fn memory(mut self, memory: bool) -> Self {
        self.memory = memory;
        self
    }

    /// Whether the guest's agent freezes its file systems for the instant.
    pub fn freeze(mut self, freeze: Freeze) -> Self {
        self.freeze = freeze;
        self
    }
}

impl Vm {
    /// The VM's checkpoints, the oldest first.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>, Error> {
        let config = self.overview().config.lock().clone();
        list_checkpoints(&config)
    }

    /// Takes a checkpoint. The guest stands still while its I/O drains, however large its disks are,
    /// and then writes to an overlay on each, which `vm.toml` names.
    ///
    /// ```no_run
    /// use std::ops::ControlFlow;
    /// use stent::checkpoint::NewCheckpoint;
    ///
    /// # let vm = stent::Vm::start(stent::Config::load("ehr1")?)?;
    /// let quietly = |_| ControlFlow::Continue(());
    /// vm.create_checkpoint(&NewCheckpoint::named("before-upgrade"), quietly)?;
    /// // The upgrade has worked.
    /// vm.delete_checkpoint("before-upgrade", quietly)?;
    /// # Ok::<(), stent::Error>(())
    /// ```
    pub fn create_checkpoint(
        &self,
        new: &NewCheckpoint,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Checkpoint, Error> {
        self.begin_checkpoint(new)?
            .run(progress, |it| self.run_checkpoint(new, it))
    }

    /// Like [`Vm::start_backup`], for a [`Vm::create_checkpoint`].
    pub fn start_checkpoint(&self, new: NewCheckpoint) -> Result<Job, Error> {
        let vm = self.share()?;
        self.begin_checkpoint(&new)?
            .spawn(move |it| vm.run_checkpoint(&new, it))
    }

    /// Deletes a checkpoint, and merges the overlays that only it kept apart, while the guest runs.
    /// If that fails or is called off, no data is lost, and another call goes on with it.
    pub fn delete_checkpoint(
        &self,
        name: &str,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Checkpoint, Error> {
        self.begin_merge(name)?
            .run(progress, |it| self.run_merge(name, it))
    }

    /// Like [`Vm::start_backup`], for a [`Vm::delete_checkpoint`].
    pub fn start_deleting_checkpoint(&self, name: &str) -> Result<Job, Error> {
        let (vm, name) = (self.share()?, name.to_owned());
        self.begin_merge(&name)?
            .spawn(move |it| vm.run_merge(&name, it))
    }

    fn begin_checkpoint(&self, new: &NewCheckpoint) -> Result<PendingJob, Error> {
        self.check_obstacle("given a checkpoint")?;
        crate::directory::checkpoints::check_name(&new.name)?;
        self.jobs.begin(JobKind::Checkpoint, new.name.clone(), None)
    }

    fn run_checkpoint(
        &self,
        new: &NewCheckpoint,
        progress: Callback<'_>,
    ) -> Result<Checkpoint, Error> {
        Site::running(self, |site| create::create(site, new, progress))
    }

    fn begin_merge(&self, name: &str) -> Result<PendingJob, Error> {
        crate::directory::checkpoints::check_name(name)?;
        self.jobs.begin(JobKind::Merge, name.into(), None)
    }

    fn run_merge(&self, name: &str, progress: Callback<'_>) -> Result<Checkpoint, Error> {
        Site::running(self, |site| delete::delete(site, name, progress))
    }
}

/// The checkpoints of a VM, whether or not it runs, the oldest first. It changes no file.
pub fn list_checkpoints(config: &Config) -> Result<Vec<Checkpoint>, Error> {
    let journal = Journal::read(config)?;
    let state = journal.outcome()?;
    Ok(Vec::from_iter(
        state.points.iter().map(|it| describe(state, it)),
    ))
}

/// Like [`Vm::create_checkpoint`], for a VM that is stopped.
pub fn create_checkpoint(config: &Config, new: &NewCheckpoint) -> Result<Checkpoint, Error> {
    let work = |site: &mut Site<'_>| create::create(site, new, &mut |_| ControlFlow::Continue(()));
    Site::stopped(config, "a checkpoint", |site| site.keeping_track(work))
}

/// Like [`Vm::delete_checkpoint`], for a VM that is stopped.
pub fn delete_checkpoint(
    config: &Config,
    name: &str,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Checkpoint, Error> {
    crate::progress::relay(&mut progress, |relay| {
        let work = |site: &mut Site<'_>| delete::delete(site, name, &mut |now| relay.forward(now));
        Site::stopped(config, "a checkpoint's merge", |site| {
            site.keeping_track(work)
        })
    })
}

/// Takes a stopped VM back to a checkpoint or, without a `name`, to the one that it has gone on from.
/// What it has done since its last checkpoint is lost, and every checkpoint stays.
///
/// Its `vm.toml` becomes the checkpoint's, with a new generation id, so load the settings again. If
/// the checkpoint has memory, the next start resumes the guest.
pub fn revert_to_checkpoint(config: &Config, name: Option<&str>) -> Result<Checkpoint, Error> {
    Site::stopped(config, "a revert", |site| revert::revert(site, name))
}

/// Finishes or undoes a step that was interrupted. It comes before the directory is locked for
/// anything else, and leaves `vm.toml` as it is.
pub(crate) fn finish_interrupted(config: &Config) -> Result<(), Error> {
    let Some(directory) = config.directory().filter(|_| config.source.is_some()) else {
        return Ok(());
    };
    let (index, is_anothers) = (
        Index::read(directory)?,
        owner::other_owner(directory).is_some(),
    );
    if index.is_settled() || is_anothers && index.step.is_none() {
        return Ok(());
    } else if is_anothers {
        return Err(Error::config(format_args!(
            "a change of the checkpoints in {} is under way or was interrupted, and only its owner \
             may finish it; run that `stent checkpoint` command again",
            directory.display()
        )));
    }
    let _lock = crate::directory::VmDirectory::borrow(directory, "a checkpoint")?;
    match Journal::read(config)?.settle() {
        // Files that are left over keep no guest from running.
        Err(error) if Index::read(directory)?.step.is_none() => {
            tracing::warn!("cannot clear up after a checkpoint: {error}");
            Ok(())
        }
        settled => settled,
    }
}

fn describe(state: &CheckpointTree, point: &Point) -> Checkpoint {
    let parent = state.points.iter().find(|it| Some(it.id) == point.parent);
    let since_1970 = Duration::from_millis(point.milliseconds_since_1970);
    Checkpoint {
        name: point.name.clone(),
        time: SystemTime::UNIX_EPOCH + since_1970,
        parent: parent.map(|it| it.name.clone()),
        consistency: match point.guest {
            Guest::Stopped => Consistency::Stopped,
            Guest::Running => Consistency::Crash,
            Guest::Frozen => Consistency::Frozen,
        },
        has_memory: point.has_memory,
        is_current: state.current == Some(point.id),
        is_deleting: point.is_deleting,
        notes: Vec::new(),
    }
}

fn find<'a>(state: &'a CheckpointTree, name: &str) -> Result<&'a Point, Error> {
    crate::directory::checkpoints::check_name(name)?;
    let point = state.points.iter().find(|it| it.name == name);
    point.ok_or_else(|| {
        Error::config(format_args!(
            "the VM has no checkpoint called `{name}`; `stent checkpoint list` shows them"
        ))
    })
}

/// Words a failure of the host's storage.
fn failed(cause: impl std::fmt::Display) -> Error {
    let message =
        format_args!("{cause}; mend the host's storage or make room there, and try again");
    Error::new(ErrorKind::Host, message)
}
