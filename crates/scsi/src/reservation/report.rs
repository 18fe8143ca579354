//! PERSISTENT RESERVE IN (SPC-4, 6.15).

use super::{
    Kind, PROTOCOL_SAS, Registration, Reservations, TARGET_PORT, TRANSPORT_ID_ADDRESS,
    TRANSPORT_ID_LENGTH,
};
use crate::cdb::{put, service};
use crate::{Cdb, Sense};

const HEADER_LENGTH: usize = 8;
const STATUS_LENGTH: usize = 24;
const IS_HOLDER: u8 = 0x01;

/// SPC-2's commands are handled as 5.13.3 says, "all target ports" is accepted, and so is APTPL.
const CAPABILITIES: u8 = 0x10 | 0x04 | 0x01;
const TYPE_MASK_IS_VALID: u8 = 0x80;
/// TEST UNIT READY passes any reservation, and MODE SENSE and its like pass Write Exclusive.
const ALLOWED_COMMANDS: u8 = 3 << 4;

/// A question about a disk's [`Reservations`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    action: u8,
    allocation_length: usize,
}

impl Query {
    pub(crate) fn decode(cdb: &Cdb) -> Result<Self, Sense> {
        match cdb.service_action() {
            action @ ..=service::READ_FULL_STATUS => Ok(Self {
                action,
                allocation_length: cdb.length(7, 2),
            }),
            _ => Err(Sense::invalid_field_at(1)),
        }
    }
}

impl Reservations {
    pub fn answer(&self, query: Query) -> Vec<u8> {
        let registrations = self.registrations.iter();
        let mut data = match query.action {
            service::READ_KEYS => self.list(registrations.flat_map(|it| it.key.to_be_bytes())),
            service::READ_RESERVATION => {
                self.list(self.describe_reservation().into_iter().flatten())
            }
            service::REPORT_CAPABILITIES => self.capabilities(),
            _ => self.list(registrations.flat_map(|it| self.status(it))),
        };
        data.truncate(query.allocation_length);
        data
    }

    fn list(&self, entries: impl Iterator<Item = u8>) -> Vec<u8> {
        let mut data = vec![0; HEADER_LENGTH];
        data.extend(entries);
        let length = data.len() - HEADER_LENGTH;
        put(&mut data[..4], self.generation.into());
        put(&mut data[4..8], length as u64);
        data
    }

    fn describe_reservation(&self) -> Option<[u8; 16]> {
        let (reservation, mut data) = (self.reservation?, [0; 16]);
        if !reservation.kind.is_held_by_all() {
            put(&mut data[..8], self.key_of(reservation.holder)?);
        }
        data[13] = reservation.kind as u8;
        Some(data)
    }

    fn capabilities(&self) -> Vec<u8> {
        let types: u16 = Kind::ALL.iter().map(|&kind| 1 << kind as u8).sum();
        let [low, high] = types.to_le_bytes();
        let state = TYPE_MASK_IS_VALID | ALLOWED_COMMANDS | u8::from(self.persists);
        vec![0, HEADER_LENGTH as u8, CAPABILITIES, state, low, high, 0, 0]
    }

    fn status(&self, registration: &Registration) -> [u8; STATUS_LENGTH + TRANSPORT_ID_LENGTH] {
        let mut data = [0; _];
        put(&mut data[..8], registration.key);
        if let Some(held) = self.held_by(registration.initiator) {
            (data[12], data[13]) = (IS_HOLDER, held.kind as u8);
        }
        put(&mut data[18..20], TARGET_PORT);
        put(&mut data[20..24], TRANSPORT_ID_LENGTH as u64);
        let id = &mut data[STATUS_LENGTH..];
        id[0] = PROTOCOL_SAS;
        put(&mut id[TRANSPORT_ID_ADDRESS], registration.initiator.0);
        data
    }
}
