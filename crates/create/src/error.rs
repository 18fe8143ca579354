//! Why no VM was made.

use std::fmt::{self, Display};

use stent_block::{IoError, OpenError};
use stent_vmm::ErrorKind;

/// Its message gives the cause and the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
        }
    }

    pub(crate) fn input(message: impl Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<OpenError> for Error {
    fn from(error: OpenError) -> Self {
        match error.kind.is_busy() {
            true => Self::new(ErrorKind::Busy, error),
            false => Self::input(error),
        }
    }
}

impl From<IoError> for Error {
    fn from(error: IoError) -> Self {
        Self::new(ErrorKind::Host, error)
    }
}
