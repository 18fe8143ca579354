//! How a backup or an export is taken.

use std::path::PathBuf;
use std::time::Duration;

use super::Freeze;
use crate::Size;

/// How a backup is taken. The default is a full, unencrypted one of every disk.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupOptions {
    /// Whether the guest's agent freezes its file systems.
    pub freeze: Freeze,
    /// An earlier backup of this VM, so that only what has changed since then is copied. A folder
    /// of backups stands for this VM's newest there, if it has one.
    pub base: Option<PathBuf>,
    /// The serials of the disks to copy. With none, it has all of them.
    pub disks: Vec<String>,
    /// The most that it reads from the disks in a second.
    pub bandwidth: Option<Size>,
    /// The age recipients who can decrypt it. With none, it is not encrypted.
    pub encrypt_to: Vec<String>,
    /// Every Nth backup is a full one, however many a prune has merged meanwhile.
    pub max_chain: u32,
    /// The format of a disk that is copied in full and not encrypted. Any other is qcow2.
    pub format: BackupFormat,
}

impl BackupOptions {
    /// The default of [`Self::max_chain`].
    pub const MAX_CHAIN: u32 = 30;
}

impl Default for BackupOptions {
    fn default() -> Self {
        Freeze::default().into()
    }
}

impl From<Freeze> for BackupOptions {
    fn from(freeze: Freeze) -> Self {
        Self {
            freeze,
            base: None,
            disks: Vec::new(),
            bandwidth: None,
            encrypt_to: Vec::new(),
            max_chain: Self::MAX_CHAIN,
            format: BackupFormat::default(),
        }
    }
}

/// How a backup stores a disk that it copies in full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackupFormat {
    /// A sparse file that is as long as the disk.
    #[default]
    Raw,
    /// A file that is about as long as the data, for tools that would read a sparse file's holes.
    Qcow2,
}

/// How an instant is served over NBD. The default has every disk, and no bitmap.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Whether the guest's agent freezes its file systems.
    pub freeze: Freeze,
    /// What the dirty bitmaps count from.
    pub base: Option<ExportBase>,
    /// The serials of the disks to serve. With none, it has all of them.
    pub disks: Vec<String>,
    /// The export fails once no client has asked for anything for this long.
    pub idle_timeout: Duration,
}

impl ExportOptions {
    /// The default of [`Self::idle_timeout`].
    pub const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
}

impl Default for ExportOptions {
    fn default() -> Self {
        Self {
            freeze: Freeze::default(),
            base: None,
            disks: Vec::new(),
            idle_timeout: Self::IDLE_TIMEOUT,
        }
    }
}

/// What an export's dirty bitmaps count from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportBase {
    /// As in [`BackupOptions::base`].
    Backup(PathBuf),
    /// The id of an earlier export or backup.
    Point(String),
}
