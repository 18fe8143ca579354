//! What a backup gives.

use std::path::PathBuf;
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
