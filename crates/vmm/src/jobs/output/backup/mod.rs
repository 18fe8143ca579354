//! What a backup gives.

mod last;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

pub use last::{BackupKind, LastBackup};

/// What a backup got.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backup {
    /// No other backup has it. An export can name it as its base.
    pub id: String,
    /// The id of the backup that it builds on, if any of its disks does.
    pub base: Option<String>,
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
    /// What was done for each of them.
    pub per_disk: Vec<BackedUpDisk>,
    /// Why it is not frozen, and what it leaves out, a sentence each.
    pub notes: Vec<String>,
}

/// One disk of a [`Backup`].
#[derive(Clone, Debug, PartialEq, Eq)]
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
    pub is_incremental: bool,
    /// Why it is full, although a base was named.
    pub full_because: Option<String>,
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
    /// The guest had shut down.
    Stopped,
}

/// An instant that is being served over NBD.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Export {
    /// The id of this point, which a later export can name as its base.
    pub id: String,
    /// The id of the point that the bitmaps count from, if there is a bitmap.
    pub base: Option<String>,
    /// The instant that it shows.
    pub time: SystemTime,
    /// What state the guest's data is in.
    pub consistency: Consistency,
    /// The Unix socket.
    pub socket: PathBuf,
    /// The disks, and then the settings, the UEFI variables and the TPM's state.
    pub exports: Vec<ExportedFile>,
    /// Why it is not frozen, and what it leaves out, a sentence each.
    pub notes: Vec<String>,
}

impl Export {
    /// The [step](crate::Progress::step) of an export that is ready.
    pub const STEP: &str = "serving";
}

/// One of the things that an [`Export`] serves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExportedFile {
    /// What an NBD client asks for. For a disk it is the serial.
    pub name: String,
    /// Where a copy of it belongs in a VM's directory.
    pub file: String,
    /// Its size.
    pub bytes: u64,
    /// Whether it is a disk.
    pub is_disk: bool,
    /// The NAME in the context `qemu:dirty-bitmap:NAME`, if its changes since the base are known.
    pub bitmap: Option<String>,
    /// Why a disk has no bitmap.
    pub no_bitmap_because: Option<String>,
}
