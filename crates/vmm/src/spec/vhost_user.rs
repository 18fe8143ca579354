//! A `[[vhost-user-scsi]]` table.

use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;

use super::options;
use super::value::some_parsed;
use crate::Error;

/// A SCSI adapter whose disks another process, such as SPDK, serves through a Unix socket. It parses
/// from `SOCKET[,key=value]...`, as `--vhost-user-scsi` does.
///
/// That process can read and write all of the guest's RAM.
#[derive(Clone, Debug)]
#[must_use]
pub struct VhostUserScsi(pub(super) VhostUserSpec);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct VhostUserSpec {
    pub path: PathBuf,
    #[serde(default, deserialize_with = "some_parsed")]
    pub queues: Option<u16>,
    #[serde(default, deserialize_with = "some_parsed", alias = "queue_size")]
    pub queue_size: Option<u16>,
}

impl VhostUserScsi {
    /// An adapter for the backend that listens on this socket.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(VhostUserSpec {
            path: path.into(),
            queues: None,
            queue_size: None,
        })
    }

    /// How many request queues it has. The default is one for each vCPU, as far as the backend can.
    pub fn queues(mut self, queues: u16) -> Self {
        self.0.queues = Some(queues);
        self
    }

    /// The entries in each queue, which also bound a request's pages. The default is 128.
    pub fn queue_size(mut self, entries: u16) -> Self {
        self.0.queue_size = Some(entries);
        self
    }
}

impl FromStr for VhostUserScsi {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        options::after_path(text).map(Self)
    }
}
