//! A `[[vhost-user-scsi]]` table.

use std::path::PathBuf;
use std::str::FromStr;

use super::list::Device;
use super::{VhostUserScsi, VhostUserSpec, options};
use crate::Error;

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
