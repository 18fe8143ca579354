//! What a VM's directory keeps of its latest run, for after the process has gone.

mod crash_camera;
mod recorder;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

pub(crate) use recorder::Recorder;

use crate::api::{End, Job, JobState, PauseReason, Reason, State, Status, Unclaimed};

pub const RECORD: &str = "last-run.json";
/// The screen shortly after the latest crash.
pub const CRASH_SCREEN: &str = "crash-screen.png";
/// The screen when the VM ended.
pub const LAST_SCREEN: &str = "last-screen.png";

const VERSION: u64 = 1;
const MAX_FILE_SIZE: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    version: u64,
    /// How the VM was started, without secrets.
    pub arguments: Vec<String>,
    pub status: Status,
    pub unclaimed: Unclaimed,
    /// The latest, with those of earlier runs.
    #[serde(default)]
    pub jobs: Vec<Job>,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("cannot read {0}: {1}; run this as the user who runs the VM")]
    Unreadable(PathBuf, io::Error),
    #[error("{0} is damaged ({1}); the VM's next run replaces it")]
    Damaged(PathBuf, serde_json::Error),
    #[error("{0} has version {1}, and this stent knows only {VERSION}; upgrade stent")]
    Newer(PathBuf, u64),
}

impl Record {
    /// The record of a VM that is known not to run. Gives `None` for one that never has.
    pub fn of_stopped(directory: &Path) -> Result<Option<Self>, RecordError> {
        let mut record = Self::load(directory)?;
        if let Some(Record { status, jobs, .. }) = &mut record {
            for job in jobs.iter_mut().filter(|job| job.state == JobState::Running) {
                job.state = JobState::Unknown;
            }
            status.job = None;
            let reason = status.pause.take().map(|pause| pause.reason);
            let unsettled = matches!(
                reason,
                Some(PauseReason::Migration | PauseReason::Unsettled)
            );
            status.state = State::Stopped;
            status.stuck.clear();
            status.end.get_or_insert(End {
                reason: Reason::Killed,
                message: "its process was killed, or the host went down".into(),
                at: None,
                unsettled,
            });
        }
        Ok(record)
    }

    /// The record as it is, which may be that of a VM that runs.
    pub fn load(directory: &Path) -> Result<Option<Self>, RecordError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let Some(bytes) = read(directory, RECORD)? else {
            return Ok(None);
        };
        let damaged = |error| RecordError::Damaged(directory.join(RECORD), error);
        let Versioned { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
        if version > VERSION {
            return Err(RecordError::Newer(directory.join(RECORD), version));
        }
        serde_json::from_slice(&bytes).map(Some).map_err(damaged)
    }
}

/// Reads one of the three files, if it is there. It follows no link, which could lead to a secret.
pub fn read(directory: &Path, name: &str) -> Result<Option<Vec<u8>>, RecordError> {
    let (path, mut bytes) = (directory.join(name), Vec::new());
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let file = File::options().read(true).custom_flags(flags).open(&path);
    match file.and_then(|file| file.take(MAX_FILE_SIZE).read_to_end(&mut bytes)) {
        Ok(_) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(RecordError::Unreadable(path, error)),
    }
}

/// Replaces a file in one step with one that only its owner can read, or removes it.
fn replace(directory: &Path, name: &str, contents: Option<&[u8]>) -> io::Result<()> {
    // The name is fixed, so that the next run finds a picture that a kill left half written.
    let (path, draft) = (directory.join(name), directory.join(format!(".{name}.new")));
    _ = fs::remove_file(&draft);
    let Some(contents) = contents else {
        return match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        };
    };
    let mut options = File::options();
    let mut file = (options.write(true).create_new(true).mode(0o600)).open(&draft)?;
    file.write_all(contents)
        .and_then(|()| file.sync_data())
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| _ = fs::remove_file(&draft))
}
