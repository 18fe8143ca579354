//! Checkpoints of the running VM. Only a stopped one can go back to one.

use std::ops::ControlFlow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Route;
use crate::api::{Consistency, Freeze, Job, Progress, timestamp};
use crate::{Client, ClientError};

/// A named point to which a VM can go back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Checkpoint {
    /// As its maker gave it.
    pub name: String,
    /// In RFC 3339 and UTC.
    pub taken_at: String,
    /// The checkpoint that the VM had gone on from.
    pub parent: Option<String>,
    /// What state the guest's data is in, without its memory.
    pub consistency: Consistency,
    /// Whether the guest resumes after a revert, instead of booting.
    pub memory: bool,
    /// Whether the VM has gone on from it.
    pub current: bool,
    /// Whether its deletion has begun and not ended. The VM can't go back to it.
    pub deleting: bool,
    /// For one that has just been taken: why it is not frozen, a sentence each.
    pub notes: Vec<String>,
}

/// A VM's checkpoints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Checkpoints {
    /// The oldest first.
    pub checkpoints: Vec<Checkpoint>,
}

/// What kind of checkpoint to take.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NewCheckpoint {
    /// Up to 64 characters. By default it is the time.
    pub name: Option<String>,
    /// Saves the guest's memory too, which pauses it for as long as that takes.
    pub memory: bool,
    /// Whether the guest's agent freezes its file systems, unless its memory is saved.
    pub freeze: Freeze,
}

/// Which checkpoint to delete.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeleteCheckpoint {
    /// Its name.
    name: String,
}

pub const LIST: Route<(), Checkpoints> = Route::get(
    "/v1/checkpoints",
    "Lists the VM's checkpoints.",
    |call, ()| Ok(call.vm().checkpoints()?.into()),
);

pub const CREATE: Route<NewCheckpoint, Checkpoint> = Route::post(
    "/v1/checkpoints",
    "Takes a checkpoint of the disks, the settings, the UEFI variables and the TPM.",
    |call, new: NewCheckpoint| {
        Ok(call
            .vm()
            .create_checkpoint(&new.into(), call.progress())?
            .into())
    },
)
.long();

pub const DELETE: Route<DeleteCheckpoint, Checkpoint> = Route::post(
    "/v1/checkpoints/delete",
    "Deletes a checkpoint, and merges its disks while the guest runs. After a failure or a \
     cancellation no data is lost, and the same request goes on with it.",
    |call, DeleteCheckpoint { name }| {
        Ok(call.vm().delete_checkpoint(&name, call.progress())?.into())
    },
)
.long();

pub const START_CREATE: Route<NewCheckpoint, Job> = Route::post(
    "/v1/jobs/checkpoint",
    "Starts taking a checkpoint, which goes on without its client.",
    |call, new| Ok(Job::from(&call.vm().start_checkpoint(new.into())?)),
);

pub const START_DELETE: Route<DeleteCheckpoint, Job> = Route::post(
    "/v1/jobs/merge",
    "Starts deleting a checkpoint, which goes on without its client.",
    |call, DeleteCheckpoint { name }| Ok(Job::from(&call.vm().start_deleting_checkpoint(&name)?)),
);

impl From<NewCheckpoint> for stent_vmm::NewCheckpoint {
    fn from(new: NewCheckpoint) -> Self {
        let named = new.name.map_or_else(Self::default, Self::named);
        named.memory(new.memory).freeze(new.freeze.into())
    }
}

impl From<stent_vmm::Checkpoint> for Checkpoint {
    fn from(it: stent_vmm::Checkpoint) -> Self {
        Self {
            name: it.name,
            taken_at: timestamp(it.time, 3),
            parent: it.parent,
            consistency: it.consistency.into(),
            memory: it.has_memory,
            current: it.is_current,
            deleting: it.is_deleting,
            notes: it.notes,
        }
    }
}

impl From<Vec<stent_vmm::Checkpoint>> for Checkpoints {
    fn from(all: Vec<stent_vmm::Checkpoint>) -> Self {
        let checkpoints = all.into_iter().map(Into::into).collect();
        Self { checkpoints }
    }
}

impl Client {
    /// The running VM's checkpoints.
    pub fn checkpoints(&self) -> Result<Checkpoints, ClientError> {
        self.call(&LIST, &())
    }

    /// Takes a checkpoint while the guest runs.
    pub fn create_checkpoint(
        &self,
        new: &NewCheckpoint,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Checkpoint, ClientError> {
        self.call_long(&CREATE, new, progress)
    }

    /// Starts a [`Client::create_checkpoint`] that goes on without this client.
    pub fn start_checkpoint(&self, new: &NewCheckpoint) -> Result<Job, ClientError> {
        self.call(&START_CREATE, new)
    }

    /// Deletes a checkpoint, and merges its disks while the guest runs.
    pub fn delete_checkpoint(
        &self,
        name: &str,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Checkpoint, ClientError> {
        self.call_long(&DELETE, &DeleteCheckpoint { name: name.into() }, progress)
    }

    /// Starts a [`Client::delete_checkpoint`] that goes on without this client.
    pub fn start_deleting_checkpoint(&self, name: &str) -> Result<Job, ClientError> {
        self.call(&START_DELETE, &DeleteCheckpoint { name: name.into() })
    }
}
