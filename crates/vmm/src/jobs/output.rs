//! What each kind of job gives when it succeeds.

use std::time::{Duration, SystemTime};

/// What a [`Job`](super::Job) gave.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::From)]
#[non_exhaustive]
pub enum JobOutput {
    /// From a backup.
    Backup(Backup),
    /// From a save.
    Save(Saved),
    /// From a dump.
    Dump(Dump),
    /// From a migration.
    Migration(Migrated),
}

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

/// What a save wrote. [`Snapshot::open`](crate::Snapshot::open) tells more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Saved {
    /// The file's length.
    pub file_bytes: u64,
    /// The guest's RAM.
    pub memory_bytes: u64,
}

/// What [`Vm::dump`](crate::Vm::dump) wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dump {
    /// The file's length, which is a little more than the guest's RAM.
    pub file_bytes: u64,
    /// The memory that was not all zeros. The rest of the file is holes.
    pub written_bytes: u64,
}

/// What it took to move a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Migrated {
    /// From the call to the handover.
    pub duration: Duration,
    /// From the pause until the destination said that the guest runs.
    pub downtime: Duration,
    /// The memory that was sent, in all rounds.
    pub bytes: u64,
    /// The passes over memory, the first and the paused one included.
    pub rounds: u32,
    /// The percentage of their time that throttling took from the vCPUs at the end.
    pub throttle_percent: u32,
}
