//! `last-backup.json`: what a VM's directory knows of its latest good backup.

use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::time::SystemTime;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use stent_host::text::shorten;
use tempfile::NamedTempFile;

use super::Backup;
use crate::Error;
use crate::files::{read_text, sync_directory_of};

const VERSION: u64 = 1;
const ROLE: &str = "record of the last backup";

/// A VM's latest good backup, or its latest export that was read and then ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "StoredLastBackup", into = "StoredLastBackup")]
#[non_exhaustive]
pub struct LastBackup {
    /// Its id, which a later backup can name as its base.
    pub id: String,
    /// The instant that it shows.
    pub time: SystemTime,
    /// When it was whole.
    pub finished: SystemTime,
    /// What it was.
    pub kind: BackupKind,
    /// The disks' bytes that it copied, or that its clients read.
    pub bytes: u64,
    /// Whether some of the VM's disks were not chosen. Such a one never replaces the record of a
    /// whole one, as it would hide that the other disks' backups are failing.
    pub is_partial: bool,
}

/// What a [`LastBackup`] was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BackupKind {
    /// It needs no other backup.
    Full,
    /// At least one of its disks builds on an earlier backup.
    Incremental,
    /// It was served over NBD.
    Export,
}

#[derive(Serialize, Deserialize)]
struct StoredLastBackup {
    version: u64,
    id: String,
    taken_at: String,
    finished_at: String,
    kind: BackupKind,
    bytes: u64,
    #[serde(default)]
    partial: bool,
}

impl From<LastBackup> for StoredLastBackup {
    fn from(last: LastBackup) -> Self {
        let spell = |time| format!("{:.3}", Timestamp::try_from(time).unwrap_or_default());
        Self {
            version: VERSION,
            id: last.id,
            taken_at: spell(last.time),
            finished_at: spell(last.finished),
            kind: last.kind,
            bytes: last.bytes,
            partial: last.is_partial,
        }
    }
}

impl TryFrom<StoredLastBackup> for LastBackup {
    type Error = String;

    fn try_from(stored: StoredLastBackup) -> Result<Self, String> {
        if stored.version != VERSION {
            let version = stored.version;
            return Err(format!("it has version {version}, and not {VERSION}"));
        }
        let parse = |text: &str| {
            let time = text.parse::<Timestamp>().and_then(SystemTime::try_from);
            time.map_err(|it| it.to_string())
        };
        Ok(Self {
            id: stored.id,
            time: parse(&stored.taken_at)?,
            finished: parse(&stored.finished_at)?,
            kind: stored.kind,
            bytes: stored.bytes,
            is_partial: stored.partial,
        })
    }
}

impl LastBackup {
    pub(crate) const FILE_NAME: &str = "last-backup.json";

    /// That of the VM in `directory`, which need not run. It gives `None` if there has been none.
    pub fn read(directory: impl AsRef<Path>) -> Result<Option<Self>, Error> {
        let path = directory.as_ref().join(Self::FILE_NAME);
        if matches!(path.try_exists(), Ok(false)) {
            return Ok(None);
        }
        let last = serde_json::from_str(&read_text(ROLE, &path)?).map_err(|why| {
            Error::config(format_args!(
                "{} is damaged or from a newer stent ({}); the next backup replaces it",
                path.display(),
                shorten(&why.to_string(), 200)
            ))
        });
        last.map(Some)
    }

    /// For one that has just finished.
    pub(crate) fn of(backup: &Backup, kind: BackupKind, is_partial: bool) -> Self {
        Self {
            id: backup.id.clone(),
            time: backup.time,
            finished: SystemTime::now(),
            kind,
            is_partial,
            bytes: backup.per_disk.iter().map(|disk| disk.copied_bytes).sum(),
        }
    }

    pub(crate) fn write(&self, directory: &Path) -> io::Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        let mut file = NamedTempFile::new_in(directory)?;
        file.write_all(text.as_bytes())?;
        // Root may back up a stopped VM that another user runs.
        let owner = directory.metadata()?;
        _ = fchown(&file, Some(owner.uid()), Some(owner.gid()));
        file.as_file().sync_all()?;
        let path = directory.join(Self::FILE_NAME);
        file.persist(&path)?;
        sync_directory_of(&path)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn version_1_is_read_and_written_and_a_later_one_is_refused() {
        const TEXT: &str = include_str!("last-backup-v1.json");
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(LastBackup::FILE_NAME);
        assert_eq!(LastBackup::read(&directory), Ok(None));
        fs::write(&path, TEXT).unwrap();
        let last = LastBackup::read(&directory).unwrap().unwrap();
        assert_eq!((last.kind, last.bytes), (BackupKind::Incremental, 3 << 16));
        assert_eq!(
            last.finished.duration_since(last.time).unwrap().as_secs(),
            90
        );
        last.write(directory.path()).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), TEXT);
        fs::write(&path, TEXT.replace("\"version\": 1", "\"version\": 2")).unwrap();
        let refusal = LastBackup::read(&directory).unwrap_err().to_string();
        assert!(refusal.contains("version 2"), "{refusal}");
    }
}
