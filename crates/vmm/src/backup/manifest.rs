//! What a backup says of itself, to its caller and in `backup.json`.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use serde_json::json;

use super::{Capture, Draft};
use crate::Error;

const FILE_NAME: &str = "backup.json";
const VERSION: u64 = 1;

/// What a backup got.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backup {
    /// The instant that it shows.
    pub time: SystemTime,
    /// What state the guest's data is in.
    pub consistency: Consistency,
    /// How many file systems the agent froze.
    pub frozen_file_systems: u32,
    /// From the end of the freezing to the end of the thawing.
    pub frozen_for: Duration,
    /// How many disks it has.
    pub disks: usize,
    /// Their size in all. Zeros take no space.
    pub bytes: u64,
    /// Why it is not frozen, and what it leaves out, a sentence each.
    pub notes: Vec<String>,
}

/// What state a [`Backup`] has the guest's data in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Consistency {
    /// As after a power cut. Journals and databases will recover when it starts.
    Crash,
    /// The guest had written out and frozen its file systems. On Windows, VSS had also readied the
    /// applications that have a writer.
    Frozen,
}

impl Backup {
    pub(super) fn of(capture: &Capture) -> Self {
        Self {
            time: capture.time,
            consistency: Consistency::Crash,
            frozen_file_systems: 0,
            frozen_for: Duration::ZERO,
            disks: capture.disks.len(),
            bytes: capture.bytes(),
            notes: capture.notes.clone(),
        }
    }

    pub(super) fn was_frozen(&mut self, file_systems: u32, time: Duration) {
        self.consistency = Consistency::Frozen;
        (self.frozen_file_systems, self.frozen_for) = (file_systems, time);
    }

    pub(super) fn write(&self, draft: &Draft, capture: &Capture) -> Result<(), Error> {
        let disks = capture.disks.iter().map(|disk| {
            json!({
                "file": disk.name,
                "bytes": disk.size,
                "serial": disk.serial,
                "source": disk.source.to_string_lossy(),
            })
        });
        let manifest = json!({
            "version": VERSION,
            "stent_version": env!("CARGO_PKG_VERSION"),
            "taken_at": format!("{:.3}", Timestamp::try_from(self.time).unwrap_or_default()),
            "consistency": match self.consistency {
                Consistency::Crash => "crash",
                Consistency::Frozen => "frozen",
            },
            "frozen_file_systems": self.frozen_file_systems,
            "disks": disks.collect::<Vec<_>>(),
            "notes": self.notes,
        });
        draft.write(FILE_NAME, format!("{manifest:#}\n").as_bytes())
    }
}
