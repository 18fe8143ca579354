//! Command descriptor blocks, and the big-endian fields of all SCSI data.

use std::io::Read;

use crate::Sense;

pub(crate) mod opcode {
    pub const TEST_UNIT_READY: u8 = 0x00;
    pub const REQUEST_SENSE: u8 = 0x03;
    pub const READ_6: u8 = 0x08;
    pub const WRITE_6: u8 = 0x0a;
    pub const INQUIRY: u8 = 0x12;
    pub const MODE_SELECT_6: u8 = 0x15;
    pub const RESERVE_6: u8 = 0x16;
    pub const RELEASE_6: u8 = 0x17;
    pub const MODE_SENSE_6: u8 = 0x1a;
    pub const START_STOP_UNIT: u8 = 0x1b;
    pub const PREVENT_ALLOW_MEDIUM_REMOVAL: u8 = 0x1e;
    pub const READ_CAPACITY_10: u8 = 0x25;
    pub const READ_10: u8 = 0x28;
    pub const WRITE_10: u8 = 0x2a;
    pub const SEEK_10: u8 = 0x2b;
    pub const WRITE_AND_VERIFY_10: u8 = 0x2e;
    pub const VERIFY_10: u8 = 0x2f;
    pub const PRE_FETCH_10: u8 = 0x34;
    pub const SYNCHRONIZE_CACHE_10: u8 = 0x35;
    pub const READ_DEFECT_DATA_10: u8 = 0x37;
    pub const WRITE_SAME_10: u8 = 0x41;
    pub const UNMAP: u8 = 0x42;
    pub const READ_TOC: u8 = 0x43;
    pub const GET_CONFIGURATION: u8 = 0x46;
    pub const GET_EVENT_STATUS_NOTIFICATION: u8 = 0x4a;
    pub const READ_DISC_INFORMATION: u8 = 0x51;
    pub const READ_TRACK_INFORMATION: u8 = 0x52;
    pub const MODE_SELECT_10: u8 = 0x55;
    pub const RESERVE_10: u8 = 0x56;
    pub const RELEASE_10: u8 = 0x57;
    pub const MODE_SENSE_10: u8 = 0x5a;
    pub const PERSISTENT_RESERVE_IN: u8 = 0x5e;
    pub const PERSISTENT_RESERVE_OUT: u8 = 0x5f;
    pub const READ_16: u8 = 0x88;
    pub const WRITE_16: u8 = 0x8a;
    pub const WRITE_AND_VERIFY_16: u8 = 0x8e;
    pub const VERIFY_16: u8 = 0x8f;
    pub const PRE_FETCH_16: u8 = 0x90;
    pub const SYNCHRONIZE_CACHE_16: u8 = 0x91;
    pub const WRITE_SAME_16: u8 = 0x93;
    pub const SERVICE_ACTION_IN_16: u8 = 0x9e;
    pub const REPORT_LUNS: u8 = 0xa0;
    pub const MAINTENANCE_IN: u8 = 0xa3;
    pub const READ_12: u8 = 0xa8;
    pub const WRITE_12: u8 = 0xaa;
    pub const GET_PERFORMANCE: u8 = 0xac;
    pub const READ_DISC_STRUCTURE: u8 = 0xad;
    pub const WRITE_AND_VERIFY_12: u8 = 0xae;
    pub const VERIFY_12: u8 = 0xaf;
    pub const READ_DEFECT_DATA_12: u8 = 0xb7;
    pub const SET_CD_SPEED: u8 = 0xbb;
    pub const MECHANISM_STATUS: u8 = 0xbd;
    pub const READ_CD: u8 = 0xbe;
}

/// Service actions, which split an opcode into several commands.
pub(crate) mod service {
    /// Of SERVICE ACTION IN (16).
    pub const READ_CAPACITY_16: u8 = 0x10;
    pub const GET_LBA_STATUS: u8 = 0x12;

    /// Of MAINTENANCE IN.
    pub const REPORT_OPCODES: u8 = 0x0c;
    pub const REPORT_TASK_FUNCTIONS: u8 = 0x0d;

    /// Of PERSISTENT RESERVE IN.
    pub const READ_KEYS: u8 = 0;
    pub const READ_RESERVATION: u8 = 1;
    pub const REPORT_CAPABILITIES: u8 = 2;
    pub const READ_FULL_STATUS: u8 = 3;

    /// Of PERSISTENT RESERVE OUT.
    pub const REGISTER: u8 = 0;
    pub const RESERVE: u8 = 1;
    pub const RELEASE: u8 = 2;
    pub const CLEAR: u8 = 3;
    pub const PREEMPT: u8 = 4;
    pub const PREEMPT_AND_ABORT: u8 = 5;
    pub const REGISTER_AND_IGNORE: u8 = 6;
    pub const REGISTER_AND_MOVE: u8 = 7;
}

/// A command descriptor block. No supported command is longer than 16 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Cdb([u8; Self::MAX_LENGTH]);

impl Cdb {
    pub const MAX_LENGTH: usize = 16;

    /// Pads `bytes` with zeros, or drops a transport's own padding.
    pub fn new(bytes: &[u8]) -> Self {
        let mut block = [0; Self::MAX_LENGTH];
        let length = bytes.len().min(Self::MAX_LENGTH);
        block[..length].copy_from_slice(&bytes[..length]);
        Self(block)
    }

    pub(crate) fn opcode(&self) -> u8 {
        self.0[0]
    }

    pub(crate) fn service_action(&self) -> u8 {
        self.0[1] & 0x1f
    }

    pub(crate) fn byte(&self, at: usize) -> u8 {
        self.0[at]
    }

    /// Whether byte `at` has any bit of `mask`.
    pub(crate) fn has(&self, at: usize, mask: u8) -> bool {
        self.0[at] & mask != 0
    }

    pub(crate) fn number(&self, at: usize, width: usize) -> u64 {
        number(&self.0[at..at + width])
    }

    pub(crate) fn length(&self, at: usize, width: usize) -> usize {
        self.number(at, width) as usize
    }

    /// The first block and the block count, where the opcode's group puts them.
    pub(crate) fn extent(&self) -> (u64, u64) {
        match self.opcode() >> 5 {
            0 => match (self.number(1, 3) & 0x1f_ffff, self.number(4, 1)) {
                (block, 0) => (block, 256),
                extent => extent,
            },
            4 => (self.number(2, 8), self.number(10, 4)),
            5 => (self.number(2, 4), self.number(6, 4)),
            _ => (self.number(2, 4), self.number(7, 2)),
        }
    }
}

pub(crate) fn number(field: &[u8]) -> u64 {
    field
        .iter()
        .fold(0, |number, &byte| (number << 8) | u64::from(byte))
}

/// Stores `value` in a field of up to eight bytes, or all ones if it does not fit.
pub(crate) fn put(field: &mut [u8], value: u64) {
    let width = field.len();
    let value = value.min(u64::MAX >> (64 - 8 * width));
    field.copy_from_slice(&value.to_be_bytes()[8 - width..]);
}

/// Fills the leading length field, which counts the bytes after itself.
pub(crate) fn put_length(data: &mut [u8], width: usize) {
    let length = data.len() - width;
    put(&mut data[..width], length as u64);
}

/// Fetches a parameter list, whose length comes from a field of at most 16 bits.
pub(crate) fn parameters(data_out: &mut dyn Read, length: usize) -> Result<Vec<u8>, Sense> {
    let mut list = vec![0; length];
    data_out
        .read_exact(&mut list)
        .map_err(|_| Sense::PARAMETER_LIST_LENGTH_ERROR)?;
    Ok(list)
}

/// The bytes of `count` blocks from `first`, if a medium of `blocks` has them all.
pub(crate) fn byte_range(
    (first, count): (u64, u64),
    blocks: u64,
    block_size: u64,
) -> Result<std::ops::Range<u64>, Sense> {
    match first.checked_add(count) {
        Some(end) if end <= blocks => Ok(first * block_size..end * block_size),
        _ => Err(Sense::LBA_OUT_OF_RANGE),
    }
}

/// The reply to READ CAPACITY (10). All ones sends the initiator to the 16-byte command.
pub(crate) fn short_capacity(blocks: u64, block_size: u64) -> Vec<u8> {
    let mut data = vec![0; 8];
    put(&mut data[..4], blocks.saturating_sub(1));
    put(&mut data[4..], block_size);
    data
}
