//! Why a backup could not be written or read.

use std::fmt::Display;
use std::io;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request or the backup is at fault.
    Config,
    Host,
    Busy,
    Cancelled,
}

/// The message names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    pub(crate) fn config(message: impl Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Self {
        Self::failed("read", path, error)
    }

    /// `action` is a verb that `path` can follow.
    pub(crate) fn failed(action: &str, path: &Path, error: &io::Error) -> Self {
        use ErrorKind::{Config, Host};
        use io::ErrorKind::*;
        let (kind, remedy) = match error.kind() {
            NotFound | NotADirectory | IsADirectory | InvalidFilename => (Config, "check the path"),
            PermissionDenied | ReadOnlyFilesystem => (Config, "check that this user may do that"),
            StorageFull | QuotaExceeded | FileTooLarge => (Host, "free some space, and try again"),
            _ => (Host, "check that storage, and try again"),
        };
        let path = path.display();
        Self::new(
            kind,
            format_args!("cannot {action} {path}: {error}; {remedy}"),
        )
    }
}

pub(crate) fn invalid(why: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}
