//! What all logical units share (SAM-5 and SPC-4): unit attentions, sense data and resets.

use std::io::Read;

use serde::{Deserialize, Serialize};
use stent_block::IoError;

use crate::attention::Attentions;
use crate::cdb::{opcode, put};
use crate::cdrom::{Cdrom, Tray};
use crate::disk::{Disk, Settings};
use crate::inquiry::{Names, Product, inquiry};
use crate::{Action, Cdb, DiskShape, Initiator, Outcome, Reservations, Sense, TrayLocked};

const DESCRIPTOR_FORMAT: u8 = 0x01;
const LUN_ENTRY_LENGTH: usize = 8;

/// A disk or a DVD-ROM drive: the only logical unit of its target, at LUN 0.
#[derive(Debug)]
pub struct LogicalUnit {
    names: Names,
    kind: UnitKind,
    state: UnitState,
}

#[derive(Debug)]
enum UnitKind {
    Disk(Disk),
    Cdrom(Cdrom),
}

/// All that commands can change. The default is the state at power-on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitState {
    #[serde(default)]
    attentions: Attentions,
    /// The number of the last notice from a shared disk's reservations that `attentions` has had.
    #[serde(default)]
    heard: u64,
    /// Why the last command failed, where the transport could not say.
    held_sense: Option<Sense>,
    settings: Settings,
    tray: Tray,
}

impl LogicalUnit {
    /// A disk. Its identifiers all follow from `serial`.
    pub fn disk(serial: &str, shape: DiskShape) -> Self {
        Self::new(serial, UnitKind::Disk(Disk::new(shape)))
    }

    /// A drive holding a disc of `size` bytes, or an empty one if that is less than a block.
    pub fn cdrom(serial: &str, size: u64) -> Self {
        Self::new(serial, UnitKind::Cdrom(Cdrom::new(size)))
    }

    fn new(serial: &str, kind: UnitKind) -> Self {
        Self {
            names: Names::from_serial(serial),
            kind,
            state: UnitState::default(),
        }
    }

    /// Gives it an NAA identifier of 8 or 16 bytes, in place of the one that follows from its serial.
    pub fn set_wwn(&mut self, wwn: &[u8]) {
        self.names.naa = wwn.into();
    }

    /// Makes a drive describe itself as ATAPI, and keep each failure's sense for the REQUEST SENSE
    /// that follows. Disks have no such form.
    pub fn use_atapi(&mut self) {
        if let UnitKind::Cdrom(cdrom) = &mut self.kind {
            cdrom.is_atapi = true;
        }
    }

    /// Decodes a command. A parameter list is read from `data_out`; the data of a write is not.
    pub fn execute(&mut self, cdb: &Cdb, data_out: &mut dyn Read) -> Result<Action, Sense> {
        let held_sense = self.state.held_sense.take();
        let outcome = match cdb.opcode() {
            opcode::REQUEST_SENSE => self.request_sense(cdb, held_sense),
            opcode::REPORT_LUNS => report_luns(cdb),
            opcode::INQUIRY => match &self.kind {
                UnitKind::Disk(disk) => inquiry(cdb, Product::Disk, &self.names, disk.vpd_pages()),
                UnitKind::Cdrom(cdrom) => inquiry(cdb, cdrom.product(), &self.names, Vec::new()),
            },
            _ => self.execute_in_command_set(cdb, data_out),
        };
        outcome.inspect_err(|&sense| self.hold(sense))
    }

    /// Whether `initiator` may go on to [`Self::execute`] a command on a shared disk. If not, the
    /// command ends with a reservation conflict.
    pub fn admits(&mut self, cdb: &Cdb, initiator: Initiator, reservations: &Reservations) -> bool {
        let state = &mut self.state;
        if state.heard != reservations.last_notice() {
            for sense in reservations.news(initiator, state.heard) {
                state.attentions.raise(sense);
            }
            state.heard = reservations.last_notice();
        }
        // An attention stops the command too, and says why.
        state.attentions.are_pending() || reservations.permit(initiator, cdb)
    }

    /// Skips what happened to a shared disk before this unit was there.
    pub fn join(&mut self, reservations: &Reservations) {
        self.state.heard = reservations.last_notice();
    }

    /// Gives a disk a new size, and tells the next command. Returns whether the capacity changed.
    pub fn resize(&mut self, size: u64) -> bool {
        let has_changed = match &mut self.kind {
            UnitKind::Disk(disk) => disk.resize(size),
            UnitKind::Cdrom(_) => false,
        };
        if has_changed {
            self.state.attentions.raise(Sense::CAPACITY_CHANGED);
        }
        has_changed
    }

    /// Puts a disc of `size` bytes in a drive, or with 0 empties it. If the tray is locked, the
    /// initiator is asked to eject instead, unless the change is forced.
    pub fn change_disc(&mut self, size: u64, force: bool) -> Result<(), TrayLocked> {
        let UnitState {
            tray, attentions, ..
        } = &mut self.state;
        if let UnitKind::Cdrom(cdrom) = &mut self.kind {
            if !force && cdrom.disc(tray).is_ok() {
                tray.press_eject()?;
            }
            cdrom.change_disc(size, tray, attentions);
        }
        Ok(())
    }

    fn execute_in_command_set(&mut self, cdb: &Cdb, data_out: &mut dyn Read) -> Outcome {
        let state = &mut self.state;
        let reports_attention = match self.kind {
            UnitKind::Disk(_) => true,
            UnitKind::Cdrom(_) => !Cdrom::ignores_attention(cdb),
        };
        if reports_attention && let Some(sense) = state.attentions.take() {
            return Err(sense);
        }
        match &self.kind {
            UnitKind::Disk(disk) => disk.execute(&mut state.settings, cdb, data_out),
            UnitKind::Cdrom(cdrom) => cdrom.execute(&mut state.tray, &mut state.attentions, cdb),
        }
    }

    fn request_sense(&mut self, cdb: &Cdb, held_sense: Option<Sense>) -> Outcome {
        if cdb.has(1, DESCRIPTOR_FORMAT) {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let sense = held_sense.or_else(|| self.state.attentions.take());
        let sense = sense.or_else(|| match &self.kind {
            UnitKind::Disk(_) => None,
            UnitKind::Cdrom(cdrom) => cdrom.disc(&self.state.tray).err(),
        });
        let data = sense.unwrap_or(Sense::NONE).fixed_format();
        Ok(Action::reply(data, cdb.length(4, 1)))
    }

    /// Ends a command whose operation the host failed.
    pub fn fail(&mut self, error: &IoError) -> Sense {
        let sense = Sense::of_host_error(error);
        self.hold(sense);
        sense
    }

    fn hold(&mut self, sense: Sense) {
        if matches!(&self.kind, UnitKind::Cdrom(cdrom) if cdrom.is_atapi) {
            self.state.held_sense = Some(sense);
        }
    }

    /// Returns to the state at power-on, except that a write cache that was turned off stays off.
    /// Drivers don't turn it off again after a reset, and would lose writes without flushing it.
    pub fn reset(&mut self) {
        self.state = UnitState {
            settings: self.state.settings,
            heard: self.state.heard,
            ..UnitState::default()
        };
    }

    /// LOGICAL UNIT RESET: unlocks the tray, and tells the next command.
    pub fn reset_by_initiator(&mut self) {
        self.state.attentions.raise(Sense::UNIT_WAS_RESET);
        self.state.held_sense = None;
        self.state.tray.is_locked = false;
    }

    pub fn state(&self) -> &UnitState {
        &self.state
    }

    pub fn set_state(&mut self, state: UnitState) {
        self.state = state;
    }
}

/// How a target answers for any LUN but 0.
pub fn execute_on_missing_lun(cdb: &Cdb) -> Result<Vec<u8>, Sense> {
    let sense = Sense::LUN_NOT_SUPPORTED;
    let action = match cdb.opcode() {
        opcode::INQUIRY => inquiry(cdb, Product::Missing, &Names::default(), Vec::new())?,
        opcode::REPORT_LUNS => report_luns(cdb)?,
        opcode::REQUEST_SENSE => Action::reply(sense.fixed_format(), cdb.length(4, 1)),
        _ => return Err(sense),
    };
    match action {
        Action::Reply(data) => Ok(data),
        _ => Err(sense),
    }
}

fn report_luns(cdb: &Cdb) -> Outcome {
    const ORDINARY: u8 = 0;
    const WELL_KNOWN: u8 = 1;
    const ALL: u8 = 2;
    let list_length = match cdb.byte(2) {
        ORDINARY | ALL => LUN_ENTRY_LENGTH,
        WELL_KNOWN => 0,
        _ => return Err(Sense::INVALID_FIELD_IN_CDB),
    };
    // The entry for LUN 0 is all zeros.
    let mut data = vec![0; 8 + list_length];
    put(&mut data[..4], list_length as u64);
    Ok(Action::reply(data, cdb.length(6, 4)))
}
