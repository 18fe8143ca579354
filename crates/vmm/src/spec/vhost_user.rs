//! A `[[vhost-user-scsi]]` table.

use std::path::PathBuf;
use std::str::FromStr;

use super::field::Device;
use super::{VhostUserSpec, options};
use crate::Error;

/// A SCSI adapter whose disks another process, such as SPDK, serves through a Unix socket. It parses
/// from `SOCKET[,key=value]...`, as `--vhost-user-scsi` does.
///
/// That process can read and write all of the guest's RAM.
#[derive(Clone, Debug)]
#[must_use]
pub struct VhostUserScsi(pub(super) VhostUserSpec);

impl VhostUserScsi {
    /// An adapter for the backend that listens on this socket.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(VhostUserSpec {
            path: path.into(),
            ..VhostUserSpec::default()
        })
    }
}

impl FromStr for VhostUserScsi {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        options::after_path(text).map(Self)
    }
}

impl Device for VhostUserSpec {
    fn from_flag(text: &str) -> Result<Self, Error> {
        options::after_path(text)
    }
}
