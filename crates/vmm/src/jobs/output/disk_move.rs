//! What moving a disk gives.

/// A disk that has moved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MovedDisk {
    /// Where it is now.
    pub path: std::path::PathBuf,
}
