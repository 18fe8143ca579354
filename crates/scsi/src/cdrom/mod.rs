//! A DVD-ROM drive with a tray (MMC-5).
//!
//! Its disc has one finished session with one data track, in blocks of 2,048 bytes. An image that
//! fits on an 80-minute CD is a CD-ROM, and a larger one is a DVD-ROM.

mod capabilities;
mod disc;
mod tray;

use stent_block::Operation;

use crate::attention::Attentions;
use crate::cdb::{byte_range, opcode, short_capacity};
use crate::inquiry::Product;
use crate::mode::Modes;
use crate::{Action, Cdb, Outcome, Sense};
use capabilities::DriveModes;
use disc::Disc;
pub(crate) use tray::Tray;
pub use tray::TrayLocked;

const BLOCK_SIZE: u64 = 2048;

#[derive(Debug)]
pub(crate) struct Cdrom {
    /// What lies on the tray, open or closed.
    disc: Option<Disc>,
    pub is_atapi: bool,
}

impl Cdrom {
    pub fn new(size: u64) -> Self {
        let blocks = size / BLOCK_SIZE;
        Self {
            disc: (blocks != 0).then_some(Disc { blocks }),
            is_atapi: false,
        }
    }

    /// Swaps what lies on the tray for a disc of `size` bytes, or for none.
    pub fn change_disc(&mut self, size: u64, tray: &mut Tray, attentions: &mut Attentions) {
        let had_disc = self.disc(tray).is_ok();
        self.disc = Self::new(size).disc;
        tray.close_after_change(had_disc, self.disc.is_some(), attentions);
    }

    pub fn product(&self) -> Product {
        if self.is_atapi {
            Product::AtapiCdrom
        } else {
            Product::Cdrom
        }
    }

    /// Initiators poll with these commands, which leave a unit attention pending.
    pub fn ignores_attention(cdb: &Cdb) -> bool {
        matches!(
            cdb.opcode(),
            opcode::GET_CONFIGURATION | opcode::GET_EVENT_STATUS_NOTIFICATION
        )
    }

    /// The disc, or why it can't be read.
    pub fn disc(&self, tray: &Tray) -> Result<Disc, Sense> {
        if tray.is_open {
            return Err(Sense::NO_MEDIUM_TRAY_OPEN);
        }
        self.disc.ok_or(Sense::NO_MEDIUM_TRAY_CLOSED)
    }

    pub fn execute(&self, tray: &mut Tray, attentions: &mut Attentions, cdb: &Cdb) -> Outcome {
        use opcode::*;
        let disc = self.disc(tray);
        match cdb.opcode() {
            READ_10 | READ_12 => read(disc?, cdb.extent()),
            READ_CD => read_cd(disc?, cdb),
            TEST_UNIT_READY | SYNCHRONIZE_CACHE_10 => disc.map(|_| Action::DONE),
            SEEK_10 => read(disc?, (cdb.number(2, 4), 1)).map(|_| Action::DONE),
            READ_CAPACITY_10 => Ok(Action::Reply(short_capacity(disc?.blocks, BLOCK_SIZE))),
            READ_TOC => disc?.table_of_contents(cdb),
            READ_DISC_INFORMATION => disc?.information(cdb),
            READ_TRACK_INFORMATION => disc?.track_information(cdb),
            READ_DISC_STRUCTURE => disc?.structure(cdb),
            START_STOP_UNIT => tray.start_stop(cdb, self.disc.is_some(), attentions),
            PREVENT_ALLOW_MEDIUM_REMOVAL => Ok(tray.prevent_allow(cdb)),
            GET_EVENT_STATUS_NOTIFICATION => tray.event_status(cdb, disc.is_ok()),
            MECHANISM_STATUS => Ok(tray.mechanism_status(cdb)),
            GET_CONFIGURATION => capabilities::configuration(cdb, disc.ok(), self.is_atapi),
            GET_PERFORMANCE => capabilities::performance(cdb, disc?),
            SET_CD_SPEED => Ok(Action::DONE),
            MODE_SENSE_6 | MODE_SENSE_10 => DriveModes(tray).mode_sense(cdb),
            _ => Err(Sense::INVALID_OPCODE),
        }
    }
}

fn read(disc: Disc, extent: (u64, u64)) -> Outcome {
    let range = byte_range(extent, disc.blocks, BLOCK_SIZE)?;
    let offset = range.start;
    Ok(Action::transfer(
        Operation::Read { offset },
        range.end - offset,
    ))
}

/// An image holds only each sector's user data: no headers, error codes or subchannels.
fn read_cd(disc: Disc, cdb: &Cdb) -> Outcome {
    const ANY_SECTOR: u8 = 0;
    const MODE_1_SECTOR: u8 = 2;
    const NO_FIELDS: u8 = 0x00;
    const USER_DATA: u8 = 0x10;
    if !matches!((cdb.byte(1) >> 2) & 7, ANY_SECTOR | MODE_1_SECTOR) {
        return Err(Sense::ILLEGAL_MODE_FOR_TRACK);
    }
    let action = read(disc, (cdb.number(2, 4), cdb.number(6, 3)))?;
    match (cdb.byte(9), cdb.byte(10)) {
        (USER_DATA, NO_FIELDS) => Ok(action),
        (NO_FIELDS, NO_FIELDS) => Ok(Action::DONE),
        _ => Err(Sense::INVALID_FIELD_IN_CDB),
    }
}
