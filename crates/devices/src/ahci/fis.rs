//! The frames that pass between controller and drive (Serial ATA 3.0, section 10.3).

use serde::{Deserialize, Serialize};

use crate::registers::value_of;

const REGISTER_TO_DEVICE: u8 = 0x27;
const REGISTER_TO_HOST: u8 = 0x34;
const PIO_SETUP: u8 = 0x5F;
const SET_DEVICE_BITS: u8 = 0xA1;

/// Flags in byte 1.
const TO_HOST: u8 = 1 << 5;
const INTERRUPT: u8 = 1 << 6;
const IS_COMMAND: u8 = 1 << 7;

const SOFTWARE_RESET: u8 = 1 << 2;

const STATUS_ERROR: u8 = 1 << 0;
const STATUS_DATA_REQUEST: u8 = 1 << 3;
const STATUS_SEEK_COMPLETE: u8 = 1 << 4;
const STATUS_READY: u8 = 1 << 6;
pub(super) const STATUS_BUSY: u8 = 1 << 7;

const DIAGNOSTICS_PASSED: u8 = 1;

pub(super) const LENGTH: usize = 20;

/// A frame from the driver.
#[derive(Clone, Copy, Default)]
pub(super) struct CommandFis(pub [u8; LENGTH]);

impl CommandFis {
    /// The command, if the frame has one.
    pub fn opcode(&self) -> Option<u8> {
        (self.0[0] == REGISTER_TO_DEVICE && self.0[1] & IS_COMMAND != 0).then_some(self.0[2])
    }

    /// The level of the reset bit, if the frame sets the device control register.
    pub fn software_reset(&self) -> Option<bool> {
        (self.0[0] == REGISTER_TO_DEVICE && self.0[1] & IS_COMMAND == 0)
            .then_some(self.0[15] & SOFTWARE_RESET != 0)
    }

    pub fn features(&self) -> u16 {
        u16::from_le_bytes([self.0[3], self.0[11]])
    }

    pub fn lba(&self) -> u64 {
        value_of(&self.0[8..11]) << 24 | value_of(&self.0[4..7])
    }

    pub fn device(&self) -> u8 {
        self.0[7]
    }

    pub fn count(&self) -> u16 {
        u16::from_le_bytes([self.0[12], self.0[13]])
    }
}

/// A drive's registers at the end of a command.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct TaskFile {
    pub status: u8,
    pub error: u8,
    pub lba: u64,
    pub device: u8,
    pub count: u16,
}

impl TaskFile {
    pub fn success(request: &CommandFis) -> Self {
        Self {
            status: STATUS_READY | STATUS_SEEK_COMPLETE,
            error: 0,
            lba: request.lba(),
            device: request.device(),
            count: request.count(),
        }
    }

    /// What a drive shows after a reset, by which drivers tell its kind.
    pub fn signature(is_atapi: bool) -> Self {
        let (status, lba) = match is_atapi {
            true => (0, 0xEB_1401),
            false => (STATUS_READY | STATUS_SEEK_COMPLETE, 1),
        };
        Self {
            status,
            error: DIAGNOSTICS_PASSED,
            lba,
            device: 0,
            count: 1,
        }
    }

    pub fn failed(self, error: u8) -> Self {
        Self {
            status: STATUS_READY | STATUS_ERROR,
            error,
            ..self
        }
    }

    pub fn has_failed(&self) -> bool {
        self.status & STATUS_ERROR != 0
    }

    pub fn register_fis(&self, interrupts: bool) -> [u8; LENGTH] {
        let (mut fis, lba) = ([0; LENGTH], self.lba.to_le_bytes());
        let flags = if interrupts { INTERRUPT } else { 0 };
        fis[..4].copy_from_slice(&[REGISTER_TO_HOST, flags, self.status, self.error]);
        fis[4..7].copy_from_slice(&lba[..3]);
        fis[7] = self.device;
        fis[8..11].copy_from_slice(&lba[3..6]);
        fis[12..14].copy_from_slice(&self.count.to_le_bytes());
        fis
    }

    /// Announces a command's last block of data, and the status that follows it.
    pub fn pio_setup_fis(&self, to_host: bool, length: u16) -> [u8; LENGTH] {
        let mut fis = self.register_fis(false);
        let flags = if to_host { TO_HOST | INTERRUPT } else { 0 };
        fis[..3].copy_from_slice(&[PIO_SETUP, flags, self.status | STATUS_DATA_REQUEST]);
        fis[15] = self.status;
        fis[16..18].copy_from_slice(&length.to_le_bytes());
        fis
    }

    /// Ends the queued commands that have these `tags`.
    pub fn set_device_bits_fis(&self, tags: u32) -> [u8; 8] {
        let mut fis = [
            SET_DEVICE_BITS,
            INTERRUPT,
            self.status,
            self.error,
            0,
            0,
            0,
            0,
        ];
        fis[4..].copy_from_slice(&tags.to_le_bytes());
        fis
    }
}

/// Sets the last byte of a block of data so that all its bytes add up to zero.
pub(super) fn seal(block: &mut [u8]) {
    if let Some((last, rest)) = block.split_last_mut() {
        *last = rest.iter().fold(0, |sum: u8, &byte| sum.wrapping_sub(byte));
    }
}
