//! Why other hosts can't be kept from an image.

use std::io;
use std::path::PathBuf;

use thiserror::Error;

const EXTERNAL: &str = "if something else keeps other hosts out, such as a cluster with fencing, \
                        add `fencing=external`";

#[derive(Debug, Error)]
pub enum FencingError {
    // The resource agent looks for the first words.
    #[error(
        "another host holds its reservation; stop the VM there. If that host is dead, make sure \
         that it stays off, and start with `--take-over`"
    )]
    Reserved,
    #[error("the migration's other side has taken its reservation, or another host has")]
    Taken,
    #[error("this VM has been fenced: another host has taken the disk")]
    Fenced,
    #[error(
        "it is {0}, which other hosts can write to, and only a whole LUN can be reserved; use a \
         whole LUN, or a volume that lvmlockd has activated exclusively. Or, {EXTERNAL}"
    )]
    Unfenced(String),
    #[error(
        "lvmlockd holds no exclusive lock on it, so other hosts can write to it; activate it with \
         `lvchange -aey`. Or, {EXTERNAL}"
    )]
    NotExclusive,
    #[error(
        "lvmlockd can't be asked whether it is active on this host alone ({0}); it answers only \
         root, so run as root or use a thin volume. Or, {EXTERNAL}"
    )]
    LockDaemon(io::Error),
    #[error(
        "its file system is {0}, so other hosts don't see its locks; mount it so that they do. \
         Or, {EXTERNAL}"
    )]
    LocalLocks(String),
    #[error(
        "other hosts or loop devices can reach its backing file {0:?}, which can't be locked \
         ({1}); let this user read that file. Or, {EXTERNAL}"
    )]
    Backing(PathBuf, io::Error),
    #[error(
        "it must be reserved against other hosts, and before Linux 6.5 only root may do so; \
         upgrade the kernel, or run as root. Or, {EXTERNAL}"
    )]
    NotPermitted,
    #[error(
        "other hosts can write to it, and it refused a persistent reservation ({0}); turn those \
         on in the array, and check the kernel's log. Or, {EXTERNAL}"
    )]
    Failed(String),
    #[error(
        "its path {0} is down, and a reservation must be made on every path; mend that, or remove \
         it with `multipathd del path {0}`"
    )]
    FailedPath(String),
    #[error(
        "its reservation could not be made on every path, and so has lapsed; see that no other host \
         starts the VM, and mend the path or remove it with `multipathd del path`"
    )]
    Lapsed(#[source] Box<Self>),
}

impl FencingError {
    pub(crate) fn is_busy(&self) -> bool {
        matches!(self, Self::Reserved | Self::Taken | Self::FailedPath(_))
    }
}
