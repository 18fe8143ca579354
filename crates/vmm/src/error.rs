//! The one error type that users see.

use std::fmt::Display;
use std::io;
use std::path::Path;

use stent_block::OpenError;
use stent_host::HostError;

/// Why a VM did not start, or could not go on. Its message gives the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// The file that it is about.
    path: Option<Box<Path>>,
}

/// Where the remedy for an [`Error`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is wrong, or a file that it names.
    Config,
    /// Something else holds a disk, a port or the VM's directory. It may work later.
    Busy,
    /// The host lacks or refused something.
    Host,
    /// The guest did something that KVM can't run, or did not do what it was asked.
    Guest,
    /// The VM has ended.
    Ended,
    /// The caller called the work off.
    Cancelled,
    /// A migration's outcome is unknown: see [`Pause::Unsettled`](crate::Pause::Unsettled).
    Unsettled,
}

impl Error {
    /// Where the remedy lies.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
            path: None,
        }
    }

    /// Lets the message be given the line of `vm.toml` that names this file.
    pub(crate) fn about(mut self, path: &Path) -> Self {
        self.path = Some(path.into());
        self
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    #[doc(hidden)]
    pub fn config(message: impl Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn ended() -> Self {
        Self::new(ErrorKind::Ended, "the VM has ended; start it again")
    }

    pub(crate) fn panicked() -> Self {
        let message = "stent has hit a bug of its own; please report the panic message";
        Self::new(ErrorKind::Host, message)
    }

    /// A file that a setting names did not open.
    pub(crate) fn unreadable(role: &str, path: &Path, error: &io::Error) -> Self {
        let remedy = match error.kind() {
            io::ErrorKind::PermissionDenied => "give this user access to it and to its directories",
            _ => "check the path",
        };
        let name = path.display();
        Self::config(format_args!(
            "cannot open the {role} {name}: {error}; {remedy}"
        ))
        .about(path)
    }

    /// For `map_err` on a system call that only an unfit or exhausted host fails. `action` follows
    /// the word "cannot".
    pub(crate) fn host<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |error| {
            let error = error.into();
            let remedy = match error.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files (`ulimit -n`)",
                Some(libc::ENOMEM) => "free some memory, or raise the process's limits on it",
                Some(libc::EAGAIN) => "raise the limit on threads (`ulimit -u`, or TasksMax)",
                Some(libc::EBUSY) => "stop any other hypervisor that runs on this host",
                _ => "see the kernel's log for its reason",
            };
            Self::new(
                ErrorKind::Host,
                format_args!("cannot {action}: {error}; {remedy}"),
            )
        }
    }
}

/// Like `From`, which would make the inner crates' errors part of the public interface.
pub trait Explain {
    fn explain(self) -> Error;
}

impl Explain for HostError {
    fn explain(self) -> Error {
        Error::new(ErrorKind::Host, self)
    }
}

impl Explain for OpenError {
    fn explain(self) -> Error {
        match self.kind.is_busy() {
            true => Error::new(ErrorKind::Busy, self),
            false => Error::config(&self).about(&self.path),
        }
    }
}
