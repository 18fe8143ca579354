//! Backing up the running VM.

use std::ops::ControlFlow;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stent_vmm::{BackupOptions, Size};

use super::{Call, Route};
use crate::api::{Job, Problem, Progress, timestamp};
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
    /// The absolute path of an earlier backup of this VM, so that only what has changed since then
    /// is copied. A folder of backups stands for this VM's newest there, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<PathBuf>,
    /// The serials of the disks to copy. With none, it has all of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<String>,
    /// The most bytes that it reads from the disks in a second.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<u64>,
    /// The age recipients who can decrypt it. With none, it is not encrypted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub encrypt_to: Vec<String>,
    /// Every Nth backup is a full one. N is 30 by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_chain: Option<u32>,
    /// The format of a disk that is copied in full and not encrypted. It is raw by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format: Option<BackupFormat>,
}

impl Backup {
    /// A backup that is frozen if it can be.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            freeze: Freeze::Auto,
            base: None,
            disks: Vec::new(),
            bandwidth: None,
            encrypt_to: Vec::new(),
            max_chain: None,
            format: None,
        }
    }

    fn check_paths(&self, call: &Call<'_>) -> Result<(), Problem> {
        let mut paths = self.base.iter().chain([&self.directory]);
        paths.try_for_each(|path| call.absolute(path).map(drop))
    }
}

/// How a backup stores a disk that it copies in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BackupFormat {
    /// A sparse file that is as long as the disk.
    Raw,
    /// A file that is about as long as the data.
    Qcow2,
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
    /// No other backup has it. A VM that an earlier stent runs gives none.
    pub id: Option<String>,
    /// The id of the backup that it builds on, if any of its disks does.
    pub base: Option<String>,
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
    /// What was done for each of them.
    #[serde(default)]
    pub per_disk: Vec<BackedUpDisk>,
    /// Why it is not frozen, and what it leaves out, a sentence each.
    pub notes: Vec<String>,
}

/// One disk of a backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct BackedUpDisk {
    /// What the guest knows it by.
    pub serial: String,
    /// Its size.
    pub bytes: u64,
    /// The bytes that were copied, in blocks of 64 KiB that are not all zeros. For an export, those
    /// that its clients read.
    pub copied_bytes: u64,
    /// Whether it has only what changed since the base.
    pub incremental: bool,
    /// Why it is full, although a base was named.
    pub full_because: Option<String>,
}

/// What state a backup has the guest's data in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Consistency {
    /// The guest had written out and frozen its file systems.
    Frozen,
    /// The guest had shut down.
    Stopped,
    /// As after a power cut. A client takes a word that it doesn't know for this one.
    #[serde(other)]
    Crash,
}

pub const BACKUP: Route<Backup, BackedUp> = Route::post(
    "/v1/backup",
    "Backs up the disks, the UEFI variables and the TPM at one instant, while the guest runs.",
    |call, backup: Backup| {
        backup.check_paths(call)?;
        let got = (call.vm()).backup_with(&backup.directory, &(&backup).into(), call.progress());
        Ok(got?.into())
    },
)
.long();

pub const START: Route<Backup, Job> = Route::post(
    "/v1/jobs/backup",
    "Starts a backup that goes on without its client.",
    |call, backup: Backup| {
        backup.check_paths(call)?;
        let job = (call.vm()).start_backup_with(&backup.directory, &(&backup).into());
        Ok(Job::from(&job?))
    },
);

impl From<&Backup> for BackupOptions {
    fn from(backup: &Backup) -> Self {
        let mut options = Self::from(stent_vmm::Freeze::from(backup.freeze));
        (options.base, options.disks) = (backup.base.clone(), backup.disks.clone());
        options.bandwidth = backup.bandwidth.map(Size::from_bytes);
        options.encrypt_to.clone_from(&backup.encrypt_to);
        options.max_chain = backup.max_chain.unwrap_or(Self::MAX_CHAIN);
        options.format = match backup.format {
            None | Some(BackupFormat::Raw) => stent_vmm::BackupFormat::Raw,
            Some(BackupFormat::Qcow2) => stent_vmm::BackupFormat::Qcow2,
        };
        options
    }
}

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
            stent_vmm::Consistency::Stopped => Self::Stopped,
            _ => Self::Crash,
        }
    }
}

impl From<stent_vmm::Backup> for BackedUp {
    fn from(backup: stent_vmm::Backup) -> Self {
        let per_disk = backup.per_disk.into_iter().map(|disk| BackedUpDisk {
            serial: disk.serial,
            bytes: disk.bytes,
            copied_bytes: disk.copied_bytes,
            incremental: disk.is_incremental,
            full_because: disk.full_because,
        });
        Self {
            id: Some(backup.id),
            base: backup.base,
            taken_at: timestamp(backup.time, 3),
            consistency: backup.consistency.into(),
            frozen_file_systems: backup.frozen_file_systems,
            frozen_milliseconds: backup.frozen_for.as_millis() as u64,
            disks: backup.disks,
            bytes: backup.bytes,
            per_disk: per_disk.collect(),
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
