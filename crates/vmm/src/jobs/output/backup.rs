//! What a backup gives.

use std::time::{Duration, SystemTime};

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
