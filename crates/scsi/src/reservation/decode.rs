//! PERSISTENT RESERVE OUT (SPC-4, 6.16), RESERVE and RELEASE, as far as their bytes alone decide.

use std::io::Read;

use super::{
    Initiator, Kind, PROTOCOL_SAS, TARGET_PORT, TRANSPORT_ID_ADDRESS, TRANSPORT_ID_LENGTH,
};
use crate::cdb::{number, opcode, parameters, service};
use crate::{Cdb, Sense};

const LIST_LENGTH: usize = 24;
/// Flags in byte 20 of the list.
const PERSIST: u8 = 0x01;
const SPECIFY_INITIATORS: u8 = 0x08;
/// Flags in byte 17 of the list of REGISTER AND MOVE.
const MOVE_PERSIST: u8 = 0x01;
const MOVE_UNREGISTER: u8 = 0x02;
/// Third parties and extents, in byte 1 of RESERVE and RELEASE.
const LEGACY_OPTIONS: u8 = 0x1f;

/// What an initiator asks of a disk's [`Reservations`](super::Reservations).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change(pub(super) Request);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Request {
    /// Without `key`, the initiator's present key is not checked. A new key of 0 unregisters.
    Register {
        key: Option<u64>,
        new_key: u64,
        persist: bool,
    },
    /// What only an initiator that is registered with `key` may do.
    Registered {
        key: u64,
        step: Step,
    },
    LegacyReserve,
    LegacyRelease,
    ResetUnit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Reserve(Kind),
    /// A type that is no type fails only the holder.
    Release(Option<Kind>),
    Clear,
    /// The type matters only if a reservation changes hands.
    Preempt {
        victim: u64,
        kind: Option<Kind>,
        abort: bool,
    },
    Move {
        heir: Initiator,
        heir_key: u64,
        unregister: bool,
        persist: bool,
    },
}

impl Change {
    /// LOGICAL UNIT RESET, which ends a reservation of SPC-2's kind whoever holds it.
    pub const RESET_UNIT: Self = Self(Request::ResetUnit);

    pub(crate) fn decode(cdb: &Cdb, data_out: &mut dyn Read) -> Result<Self, Sense> {
        use opcode::*;
        Ok(Self(match cdb.opcode() {
            PERSISTENT_RESERVE_OUT => persistent(cdb, data_out)?,
            _ if cdb.has(1, LEGACY_OPTIONS) => return Err(Sense::invalid_field_at(1)),
            RESERVE_6 | RESERVE_10 => Request::LegacyReserve,
            _ => Request::LegacyRelease,
        }))
    }
}

fn persistent(cdb: &Cdb, data_out: &mut dyn Read) -> Result<Request, Sense> {
    use service::*;
    let (action, length) = (cdb.service_action(), cdb.length(5, 4));
    // That includes REPLACE LOST RESERVATION, which is an error while none is lost.
    if action > REGISTER_AND_MOVE {
        return Err(Sense::invalid_field_at(1));
    }
    if length < LIST_LENGTH {
        return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
    }
    let list = parameters(data_out, LIST_LENGTH)?;
    let (key, other_key) = (number(&list[..8]), number(&list[8..16]));
    if action == REGISTER_AND_MOVE {
        let step = move_step(&list, length, other_key, data_out)?;
        return Ok(Request::Registered { key, step });
    }
    if list[20] & SPECIFY_INITIATORS != 0 {
        return Err(Sense::INVALID_FIELD_IN_PARAMETERS);
    }
    if length != LIST_LENGTH {
        return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
    }
    // The scope, in the upper half, must be 0 for the whole unit.
    let kind = Kind::ALL.into_iter().find(|&it| it as u8 == cdb.byte(2));
    let step = match action {
        REGISTER | REGISTER_AND_IGNORE => {
            return Ok(Request::Register {
                key: (action == REGISTER).then_some(key),
                new_key: other_key,
                persist: list[20] & PERSIST != 0,
            });
        }
        RESERVE => Step::Reserve(kind.ok_or(Sense::invalid_field_at(2))?),
        RELEASE => Step::Release(kind),
        CLEAR => Step::Clear,
        _ => Step::Preempt {
            victim: other_key,
            kind,
            abort: action == PREEMPT_AND_ABORT,
        },
    };
    Ok(Request::Registered { key, step })
}

fn move_step(
    list: &[u8],
    length: usize,
    heir_key: u64,
    data_out: &mut dyn Read,
) -> Result<Step, Sense> {
    if number(&list[20..24]) != TRANSPORT_ID_LENGTH as u64 {
        return Err(Sense::INVALID_FIELD_IN_PARAMETERS);
    }
    if length < LIST_LENGTH + TRANSPORT_ID_LENGTH {
        return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
    }
    let id = parameters(data_out, TRANSPORT_ID_LENGTH)?;
    if heir_key == 0 || number(&list[18..20]) != TARGET_PORT || id[0] != PROTOCOL_SAS {
        return Err(Sense::INVALID_FIELD_IN_PARAMETERS);
    }
    Ok(Step::Move {
        heir: Initiator(number(&id[TRANSPORT_ID_ADDRESS])),
        heir_key,
        unregister: list[17] & MOVE_UNREGISTER != 0,
        persist: list[17] & MOVE_PERSIST != 0,
    })
}
