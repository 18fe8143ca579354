//! Which commands a reservation keeps from others (SPC-4, 5.13.1; SBC-3, 4.17; SPC-2, 5.5.1).

use super::{Initiator, Reservations};
use crate::Cdb;
use crate::cdb::{opcode, service};

const PREVENT: u8 = 0x03;
const START: u8 = 0x01;
const POWER_CONDITION: u8 = 0xf0;

enum Access {
    /// No reservation stops it.
    Always,
    /// Only SPC-2's does.
    Presence,
    Read,
    Write,
}

fn access(cdb: &Cdb) -> Access {
    use opcode::*;
    match cdb.opcode() {
        READ_6 | READ_10 | READ_12 | READ_16 | VERIFY_10 | VERIFY_12 | VERIFY_16 | PRE_FETCH_10
        | PRE_FETCH_16 | READ_DEFECT_DATA_10 | READ_DEFECT_DATA_12 | MODE_SENSE_6
        | MODE_SENSE_10 | MAINTENANCE_IN => Access::Read,
        SERVICE_ACTION_IN_16 if cdb.service_action() != service::READ_CAPACITY_16 => Access::Read,
        INQUIRY | REPORT_LUNS | REQUEST_SENSE | READ_CAPACITY_10 | SERVICE_ACTION_IN_16 => {
            Access::Always
        }
        // These have rules of their own, which hold when the change is applied.
        RESERVE_6 | RESERVE_10 | RELEASE_6 | RELEASE_10 | PERSISTENT_RESERVE_OUT => Access::Always,
        PREVENT_ALLOW_MEDIUM_REMOVAL if !cdb.has(4, PREVENT) => Access::Always,
        START_STOP_UNIT if cdb.has(4, START) && !cdb.has(4, POWER_CONDITION) => Access::Presence,
        TEST_UNIT_READY | PERSISTENT_RESERVE_IN => Access::Presence,
        _ => Access::Write,
    }
}

impl Cdb {
    /// Whether this is a command that every reservation keeps from those it excludes.
    pub fn needs_write_access(&self) -> bool {
        matches!(access(self), Access::Write)
    }
}

impl Reservations {
    pub(crate) fn permit(&self, initiator: Initiator, cdb: &Cdb) -> bool {
        match (access(cdb), self.legacy_holder, self.reservation) {
            (Access::Always, ..) => true,
            // The two kinds of reservation don't mix, even for the holder.
            (_, Some(holder), _) => {
                holder == initiator && cdb.opcode() != opcode::PERSISTENT_RESERVE_IN
            }
            (Access::Presence, ..) | (_, _, None) => true,
            (Access::Read, _, Some(reservation)) if reservation.kind.lets_anyone_read() => true,
            _ => self.includes(initiator),
        }
    }
}
