//! What moving a disk gives.

use std::path::PathBuf;
use std::time::Duration;

/// A disk that has moved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MovedDisk {
    /// What the guest knows it by, as before.
    pub serial: String,
    /// Where it is now.
    pub path: PathBuf,
    /// Its old file or device, if that is still there. The VM no longer uses it.
    pub kept_source: Option<PathBuf>,
    /// How long the guest stood still. It is zero for a stopped VM.
    pub downtime: Duration,
    /// What is left for people to do, a sentence each.
    pub notes: Vec<String>,
}
