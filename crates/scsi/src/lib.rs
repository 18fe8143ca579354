//! The SCSI command sets of a disk (SBC-3) and of a DVD-ROM drive (MMC-5), for every transport.
//!
//! A transport gives a [`LogicalUnit`] a command descriptor block, and gets back a reply, something
//! to run on the unit's image, or the [`Sense`] of a refusal. That never blocks.
//!
//! The commands are those that Windows' disk class and failover clustering are known to send. Any
//! other gets ILLEGAL REQUEST, and sense data is always in the fixed format.

mod attention;
mod cdb;
mod cdrom;
mod disk;
mod inquiry;
mod mode;
mod reservation;
mod sense;
mod unit;

pub use cdb::Cdb;
pub use cdrom::TrayLocked;
pub use disk::{DiskShape, Inspection};
pub use reservation::{Change, Initiator, Query, Reservations};
pub use sense::{Refusal, Sense};
pub use unit::{LogicalUnit, UnitState, execute_on_missing_lun};

use stent_block::Operation;

/// What is left to do for a command that a unit accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The command is over. These bytes, often none, go to the initiator.
    Reply(Vec<u8>),
    /// The command is over when this has run. A read or a write moves `length` bytes between the
    /// image and the initiator's buffer; for other operations `length` is zero.
    Io { operation: Operation, length: u64 },
    /// The command's outcome is that of this.
    Work(Work),
}

/// What a unit can't answer from its own state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work {
    Inspect(Inspection),
    /// Only a shared disk gives these two.
    Query(Query),
    Change(Change),
}

impl Action {
    const DONE: Self = Self::Reply(Vec::new());

    /// A reply, cut to the command's allocation length.
    fn reply(data: impl Into<Vec<u8>>, allocation_length: usize) -> Self {
        let mut data = data.into();
        data.truncate(allocation_length);
        Self::Reply(data)
    }

    fn transfer(operation: Operation, length: u64) -> Self {
        match length {
            0 => Self::DONE,
            _ => Self::Io { operation, length },
        }
    }

    const fn without_data(operation: Operation) -> Self {
        Self::Io {
            operation,
            length: 0,
        }
    }
}

type Outcome = Result<Action, Sense>;
