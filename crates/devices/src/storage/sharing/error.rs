//! Why a disk can't be shared, worded for the person who has to fix it.

use std::io;

use thiserror::Error;

use super::ledger::SEATS;

/// Each message follows the names of the disk and of its reservations file.
#[derive(Debug, Error)]
pub enum SharingError {
    #[error(
        "another VM has the disk with another reservations file, or on another host, where \
         reservations would not hold; run all its VMs on one host, with the same `reservations`. If \
         that file has been moved, removed or replaced, stop those VMs first"
    )]
    SharedElsewhere,
    #[error(
        "a VM with this `uuid` has the disk already, so the two would pass for one; stop it, or \
         give this VM a `uuid` of its own"
    )]
    Twin,
    #[error("{SEATS} VMs have the disk already; stop one")]
    Full,
    #[error("the VMs that have the disk know it as `{0}`; use that `serial`, or none")]
    OtherSerial(String),
    #[error("another VM does not let go of that file; continue or end any that is suspended")]
    Stuck,
    #[error("that is not a reservations file; name another with `reservations`")]
    Foreign,
    #[error("that file has version {0}, which this stent does not know; upgrade stent")]
    Version(u64),
    #[error(
        "that file is damaged; stop every VM that has the disk and delete it, which clears the \
         reservations and gives a disk without a `serial` a new one"
    )]
    Damaged,
    #[error(
        "that file has been truncated or overwritten while VMs had the disk; stop them all and delete \
         it, which clears the reservations and gives a disk without a `serial` a new one"
    )]
    Overwritten,
    #[error("{0}; check the storage that the file is on, which needs locks and 72 KiB of space")]
    Io(#[from] io::Error),
}

impl SharingError {
    /// Whether it may work once another VM has stopped.
    pub fn is_busy(&self) -> bool {
        matches!(
            self,
            Self::SharedElsewhere | Self::Twin | Self::Full | Self::Stuck
        )
    }
}
