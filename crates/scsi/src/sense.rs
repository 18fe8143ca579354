//! Why a command failed: its status (SAM-5, 5.3) and its sense (SPC-4, 4.5).

use serde::{Deserialize, Serialize};
use stent_block::IoError;

const NOT_READY: u8 = 0x2;
const MEDIUM_ERROR: u8 = 0x3;
const HARDWARE_ERROR: u8 = 0x4;
const ILLEGAL_REQUEST: u8 = 0x5;
const UNIT_ATTENTION: u8 = 0x6;
const DATA_PROTECT: u8 = 0x7;
const MISCOMPARE: u8 = 0xe;

const CURRENT_FIXED_FORMAT: u8 = 0x70;
const INFORMATION_IS_VALID: u8 = 0x80;
const POINTS_INTO_CDB: u8 = 0xc0;

/// Any end of a command but GOOD.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::From)]
pub enum Refusal {
    Check(Sense),
    /// The initiator should try again.
    Busy,
    /// A reservation keeps the initiator out.
    Conflict,
}

impl Refusal {
    pub fn status(self) -> u8 {
        match self {
            Self::Check(_) => 0x02,
            Self::Busy => 0x08,
            Self::Conflict => 0x18,
        }
    }
}

/// A sense key with its additional sense code and qualifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sense {
    pub key: u8,
    pub code: u8,
    pub qualifier: u8,
    #[serde(default)]
    place: Option<Place>,
}

/// Where the trouble lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Place {
    InCdb(u8),
    InData(u32),
}

impl Sense {
    pub const NONE: Self = Self::new(0, 0, 0);
    pub const NO_MEDIUM_TRAY_CLOSED: Self = Self::new(NOT_READY, 0x3a, 0x01);
    pub const NO_MEDIUM_TRAY_OPEN: Self = Self::new(NOT_READY, 0x3a, 0x02);
    pub const WRITE_ERROR: Self = Self::new(MEDIUM_ERROR, 0x0c, 0x00);
    pub const UNRECOVERED_READ_ERROR: Self = Self::new(MEDIUM_ERROR, 0x11, 0x00);
    pub const INTERNAL_FAILURE: Self = Self::new(HARDWARE_ERROR, 0x44, 0x00);
    pub const PARAMETER_LIST_LENGTH_ERROR: Self = Self::new(ILLEGAL_REQUEST, 0x1a, 0x00);
    pub const INVALID_OPCODE: Self = Self::new(ILLEGAL_REQUEST, 0x20, 0x00);
    pub const LBA_OUT_OF_RANGE: Self = Self::new(ILLEGAL_REQUEST, 0x21, 0x00);
    pub const INVALID_FIELD_IN_CDB: Self = Self::new(ILLEGAL_REQUEST, 0x24, 0x00);
    pub const LUN_NOT_SUPPORTED: Self = Self::new(ILLEGAL_REQUEST, 0x25, 0x00);
    pub const INVALID_FIELD_IN_PARAMETERS: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x00);
    pub const INVALID_RELEASE: Self = Self::new(ILLEGAL_REQUEST, 0x26, 0x04);
    pub const INCOMPATIBLE_MEDIUM: Self = Self::new(ILLEGAL_REQUEST, 0x30, 0x02);
    pub const SAVING_NOT_SUPPORTED: Self = Self::new(ILLEGAL_REQUEST, 0x39, 0x00);
    pub const REMOVAL_PREVENTED: Self = Self::new(ILLEGAL_REQUEST, 0x53, 0x02);
    pub const NO_ROOM_TO_REGISTER: Self = Self::new(ILLEGAL_REQUEST, 0x55, 0x04);
    pub const ILLEGAL_MODE_FOR_TRACK: Self = Self::new(ILLEGAL_REQUEST, 0x64, 0x00);
    pub const MEDIUM_MAY_HAVE_CHANGED: Self = Self::new(UNIT_ATTENTION, 0x28, 0x00);
    pub const UNIT_WAS_RESET: Self = Self::new(UNIT_ATTENTION, 0x29, 0x03);
    pub const RESERVATIONS_PREEMPTED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x03);
    pub const RESERVATIONS_RELEASED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x04);
    pub const REGISTRATIONS_PREEMPTED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x05);
    pub const CAPACITY_CHANGED: Self = Self::new(UNIT_ATTENTION, 0x2a, 0x09);
    pub const WRITE_PROTECTED: Self = Self::new(DATA_PROTECT, 0x27, 0x00);
    pub const SPACE_ALLOCATION_FAILED: Self = Self::new(DATA_PROTECT, 0x27, 0x07);

    /// The length of [`Self::fixed_format`].
    pub const LENGTH: usize = 18;

    const fn new(key: u8, code: u8, qualifier: u8) -> Self {
        Self {
            key,
            code,
            qualifier,
            place: None,
        }
    }

    /// Initiators tell an unknown service action from other mistakes by this byte.
    pub const fn invalid_field_at(byte: u8) -> Self {
        Self {
            place: Some(Place::InCdb(byte)),
            ..Self::INVALID_FIELD_IN_CDB
        }
    }

    /// VERIFY found the first difference at this offset of the initiator's data.
    pub const fn miscompare_at(offset: u32) -> Self {
        Self {
            place: Some(Place::InData(offset)),
            ..Self::new(MISCOMPARE, 0x1d, 0x00)
        }
    }

    /// Sense data in the format that every initiator reads.
    pub fn fixed_format(self) -> [u8; Self::LENGTH] {
        let mut data = [0; Self::LENGTH];
        data[0] = CURRENT_FIXED_FORMAT;
        data[2] = self.key;
        data[7] = Self::LENGTH as u8 - 8;
        data[12] = self.code;
        data[13] = self.qualifier;
        match self.place {
            Some(Place::InCdb(byte)) => (data[15], data[17]) = (POINTS_INTO_CDB, byte),
            Some(Place::InData(offset)) => {
                data[0] |= INFORMATION_IS_VALID;
                data[3..7].copy_from_slice(&offset.to_be_bytes());
            }
            None => {}
        }
        data
    }

    pub(crate) fn of_host_error(error: &IoError) -> Self {
        if error.is_read() {
            Self::UNRECOVERED_READ_ERROR
        } else if error.is_out_of_space() {
            Self::SPACE_ALLOCATION_FAILED
        } else {
            Self::WRITE_ERROR
        }
    }
}
