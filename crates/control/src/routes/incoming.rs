//! A migration's destination, while it waits for its guest.
//!
//! It serves these routes on a socket of its own, as the control socket stands for a guest that runs,
//! and may be the source's.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Route;
use crate::api::{Code, Problem, Progress};
use crate::{Client, ClientError};

/// Short, so that a destination which is suspended doesn't hold up those who came for the source.
const PATIENCE: Duration = Duration::from_secs(5);

/// A destination that waits for its guest, or is receiving it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Incoming {
    /// Where it listens, with the port that the kernel chose. None if it was given a connection.
    pub address: Option<String>,
    /// Its process.
    pub destination_pid: u32,
    /// When it began to wait, in RFC 3339 and UTC.
    pub started_at: String,
    /// How much of the guest's memory and disks has come, once it has said.
    pub progress: Option<Progress>,
}

pub const INCOMING: Route<(), Incoming> = Route::get(
    "/v1/incoming",
    "Describes a destination that waits for its guest. Only waiting.sock serves it, which is in the \
     VM's directory until the guest has arrived.",
    |_, ()| Err(not_here()),
);

pub const STOP: Route<(), ()> = Route::post(
    "/v1/incoming/stop",
    "Ends a destination that waits for its guest. It answers once that holds no file, or with `busy` \
     if the guest has arrived after all. Only waiting.sock serves it.",
    |_, ()| Err(not_here()),
);

fn not_here() -> Problem {
    Code::NotFound.because("this VM has its guest; ask a destination that waits on waiting.sock")
}

impl Client {
    /// The destination that waits for a guest in this directory, on this host, if there is one. The
    /// source may run there meanwhile.
    pub fn incoming(&self) -> Result<Option<Incoming>, ClientError> {
        self.call_destination(&INCOMING, PATIENCE)
    }

    /// Ends that destination, and gives false if there is none. It is refused as busy if the guest
    /// has arrived after all.
    pub fn stop_incoming(&self) -> Result<bool, ClientError> {
        Ok(self.call_destination(&STOP, Duration::MAX)?.is_some())
    }
}
