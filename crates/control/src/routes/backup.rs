//! Backing up the running VM.

use std::ops::ControlFlow;
use std::path::PathBuf;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Call, Route};
use crate::api::{Problem, Progress};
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
    back_up,
)
.long();

fn back_up(call: &Call<'_>, request: Backup) -> Result<BackedUp, Problem> {
    let freeze = match request.freeze {
        Freeze::Auto => stent_vmm::Freeze::Auto,
        Freeze::Required => stent_vmm::Freeze::Required,
        Freeze::Off => stent_vmm::Freeze::Off,
    };
    let directory = call.absolute(&request.directory)?;
    let backup = call.vm().backup(directory, freeze, call.progress())?;
    Ok(BackedUp {
        taken_at: format!(
            "{:.3}",
            Timestamp::try_from(backup.time).unwrap_or_default()
        ),
        consistency: match backup.consistency {
            stent_vmm::Consistency::Frozen => Consistency::Frozen,
            _ => Consistency::Crash,
        },
        frozen_file_systems: backup.frozen_file_systems,
        frozen_milliseconds: backup.frozen_for.as_millis() as u64,
        disks: backup.disks,
        bytes: backup.bytes,
        notes: backup.notes,
    })
}

impl Client {
    /// Backs up the VM while it runs. If `progress` breaks, nothing is kept.
    pub fn backup(
        &self,
        backup: &Backup,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<BackedUp, ClientError> {
        self.call_long(&BACKUP, backup, progress)
    }
}
