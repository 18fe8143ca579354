//! How the command fails.

use std::fmt::Display;

use stent::ErrorKind;

/// The exit statuses other than 0. `docs/operations.md` promises them.
#[derive(Clone, Copy)]
pub enum Status {
    /// The power was cut before the guest had shut down.
    Forced = 1,
    /// clap uses this one too.
    Usage = 2,
    Host = 3,
    GuestCrash = 4,
    Busy = 5,
    NotRunning = 6,
    /// A migration's outcome is unknown.
    Unsettled = 7,
}

pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl Failure {
    /// For a command whose output has said it all.
    pub fn silent(status: Status) -> Self {
        Self::new(status, "")
    }

    pub fn new(status: Status, message: impl Display) -> Self {
        Self {
            status,
            message: message.to_string(),
        }
    }
}

impl From<stent::Error> for Failure {
    fn from(error: stent::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Config => Status::Usage,
            ErrorKind::Busy => Status::Busy,
            ErrorKind::Guest => Status::GuestCrash,
            ErrorKind::Ended => Status::NotRunning,
            _ => Status::Host,
        };
        Self::new(status, error)
    }
}
