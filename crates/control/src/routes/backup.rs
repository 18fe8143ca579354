//! Backing up the running VM.

use std::ops::ControlFlow;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Route;
use crate::api::{Job, Progress, timestamp};
use crate::{Client, ClientError};

/// Where a backup goes, and how it is taken.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Backup {
    /// The absolute path of a new directory. The VM's process writes it.
    pub directory: PathBuf,
    /// Whether the guest's agent freezes its file systems.
    #[serde(default)]
    pub freeze: Freeze,
}

impl Backup {
    /// A backup that is frozen if it can be.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            freeze: Freeze::Auto,
        }
    }
}

/// Whether a backup freezes the guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Freeze {
    /// If it can.
    #[default]
    Auto,
    /// Without a freeze, the backup fails.
    Required,
    /// The guest is not asked.
    Off,
}

/// What a backup got.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct BackedUp {
    /// The instant that it shows, in RFC 3339 and UTC.
    pub taken_at: String,
    /// What state the guest's data is in.
    pub consistency: Consistency,
    /// How many file systems the agent froze.
    pub frozen_file_systems: u32,
    /// From the end of the freezing to the end of the thawing.
    pub frozen_milliseconds: u64,
    /// How many disks it has.
    pub disks: usize,
    /// Their size in all. Zeros take no space.
    pub bytes: u64,
    /// Why it is not frozen, and what it leaves out, a sentence each.
    pub notes: Vec<String>,
}

/// What state a backup has the guest's data in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Consistency {
    /// The guest had written out and frozen its file systems.
    Frozen,
    /// As after a power cut. A client takes a word that it doesn't know for this one.
    #[serde(other)]
    Crash,
}

pub const BACKUP: Route<Backup, BackedUp> = Route::post(
    "/v1/backup",
    "Backs up the disks, the UEFI variables and the TPM at one instant, while the guest runs.",
    |call, Backup { directory, freeze }| {
        let (vm, directory) = (call.vm(), call.absolute(&directory)?);
        Ok(vm.backup(directory, freeze.into(), call.progress())?.into())
    },
)
.long();

pub const START: Route<Backup, Job> = Route::post(
    "/v1/jobs/backup",
    "Starts a backup that goes on without its client.",
    |call, Backup { directory, freeze }| {
        let directory = call.absolute(&directory)?;
        Ok(Job::from(
            &call.vm().start_backup(directory, freeze.into())?,
        ))
    },
);

impl From<Freeze> for stent_vmm::Freeze {
    fn from(freeze: Freeze) -> Self {
        match freeze {
            Freeze::Auto => Self::Auto,
            Freeze::Required => Self::Required,
            Freeze::Off => Self::Off,
        }
    }
}

impl From<stent_vmm::Consistency> for Consistency {
    fn from(consistency: stent_vmm::Consistency) -> Self {
        match consistency {
            stent_vmm::Consistency::Frozen => Self::Frozen,
            _ => Self::Crash,
        }
    }
}

impl From<stent_vmm::Backup> for BackedUp {
    fn from(backup: stent_vmm::Backup) -> Self {
        Self {
            taken_at: timestamp(backup.time, 3),
            consistency: backup.consistency.into(),
            frozen_file_systems: backup.frozen_file_systems,
            frozen_milliseconds: backup.frozen_for.as_millis() as u64,
            disks: backup.disks,
            bytes: backup.bytes,
            notes: backup.notes,
        }
    }
}

impl Client {
    /// Starts a [`Client::backup`] that goes on without this client.
    pub fn start_backup(&self, backup: &Backup) -> Result<Job, ClientError> {
        self.call(&START, backup)
    }

    /// Backs up the VM while it runs. If `progress` breaks, nothing is kept.
    pub fn backup(
        &self,
        backup: &Backup,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<BackedUp, ClientError> {
        self.call_long(&BACKUP, backup, progress)
    }
}
