//! The commands of a disk and of a packet device (ATA8-ACS; queuing in Serial ATA 3.0, 13.6).
//!
//! A packet device wraps SCSI commands, so a DVD drive answers here only for itself as a drive.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use stent_block::{IoError, Operation, SECTOR_SIZE};

use super::command::Command;
use super::fis::{CommandFis, TaskFile, seal};
use super::identify::{
    self, DriveSettings, HEADS, MAX_MULTIPLE, MAX_TRIM_BLOCKS, SECTORS_PER_TRACK,
};
use crate::memory::Memory;
use crate::registers::value_of;
use crate::storage::{Action, Cdb, Refusal, Task, Unit};
use opcode::*;

mod opcode {
    pub const DATA_SET_MANAGEMENT: u8 = 0x06;
    pub const DEVICE_RESET: u8 = 0x08;
    pub const READ: u8 = 0x20;
    pub const READ_EXT: u8 = 0x24;
    pub const READ_DMA_EXT: u8 = 0x25;
    pub const READ_MULTIPLE_EXT: u8 = 0x29;
    pub const READ_LOG_EXT: u8 = 0x2F;
    pub const WRITE: u8 = 0x30;
    pub const WRITE_EXT: u8 = 0x34;
    pub const WRITE_DMA_EXT: u8 = 0x35;
    pub const WRITE_MULTIPLE_EXT: u8 = 0x39;
    pub const WRITE_DMA_FUA_EXT: u8 = 0x3D;
    pub const VERIFY: u8 = 0x40;
    pub const VERIFY_EXT: u8 = 0x42;
    pub const READ_QUEUED: u8 = 0x60;
    pub const WRITE_QUEUED: u8 = 0x61;
    pub const EXECUTE_DIAGNOSTIC: u8 = 0x90;
    pub const PACKET: u8 = 0xA0;
    pub const IDENTIFY_PACKET_DEVICE: u8 = 0xA1;
    pub const READ_MULTIPLE: u8 = 0xC4;
    pub const WRITE_MULTIPLE: u8 = 0xC5;
    pub const SET_MULTIPLE_MODE: u8 = 0xC6;
    pub const READ_DMA: u8 = 0xC8;
    pub const WRITE_DMA: u8 = 0xCA;
    pub const WRITE_MULTIPLE_FUA_EXT: u8 = 0xCE;
    pub const STANDBY_IMMEDIATE: u8 = 0xE0;
    pub const IDLE_IMMEDIATE: u8 = 0xE1;
    pub const STANDBY: u8 = 0xE2;
    pub const IDLE: u8 = 0xE3;
    pub const CHECK_POWER_MODE: u8 = 0xE5;
    pub const SLEEP: u8 = 0xE6;
    pub const FLUSH_CACHE: u8 = 0xE7;
    pub const FLUSH_CACHE_EXT: u8 = 0xEA;
    pub const IDENTIFY_DEVICE: u8 = 0xEC;
    pub const SET_FEATURES: u8 = 0xEF;
    pub const SECURITY_FREEZE_LOCK: u8 = 0xF5;
}

/// Subcommands of SET FEATURES.
mod feature {
    pub const ENABLE_WRITE_CACHE: u8 = 0x02;
    pub const TRANSFER_MODE: u8 = 0x03;
    pub const DISABLE_LOOK_AHEAD: u8 = 0x55;
    pub const KEEP_SETTINGS_OVER_RESET: u8 = 0x66;
    pub const DISABLE_WRITE_CACHE: u8 = 0x82;
    pub const ENABLE_LOOK_AHEAD: u8 = 0xAA;
}

/// Bits of the error register.
pub(super) const ABORTED: u8 = 1 << 2;
const NOT_FOUND: u8 = 1 << 4;
const UNCORRECTABLE: u8 = 1 << 6;

/// Bits of the device register.
const DEVICE_HEAD: u8 = 0x0F;
const DEVICE_LBA: u8 = 1 << 6;
const DEVICE_QUEUED_FUA: u8 = 1 << 7;

const FEATURE_TRIM: u16 = 1;
const FEATURE_PACKET_DMA: u16 = 1;
/// What the count register says after a packet: this is status, and for the host.
const PACKET_IS_OVER: u16 = 3;
const POWER_MODE_ACTIVE: u16 = 0xFF;

const LOG_DIRECTORY: u64 = 0x00;
const LOG_QUEUED_ERROR: u64 = 0x10;
const LOG_VERSION: u8 = 1;

const BLOCK: usize = SECTOR_SIZE as usize;
const DONE: Action = Action::Reply(Vec::new());
const FLUSH: Action = Action::Io {
    operation: Operation::Flush,
    length: 0,
};

/// Which frames end a command.
pub(super) enum Protocol {
    Pio { to_host: bool },
    Queued { tag: u8 },
    DmaOrNoData,
}

impl Protocol {
    pub fn of(request: &CommandFis) -> Self {
        match request.opcode().unwrap_or_default() {
            READ_QUEUED | WRITE_QUEUED => Self::Queued {
                tag: request.count() as u8 >> 3,
            },
            READ
            | READ_EXT
            | READ_MULTIPLE
            | READ_MULTIPLE_EXT
            | READ_LOG_EXT
            | IDENTIFY_DEVICE
            | IDENTIFY_PACKET_DEVICE => Self::Pio { to_host: true },
            PACKET if request.features() & FEATURE_PACKET_DMA == 0 => Self::Pio { to_host: true },
            WRITE | WRITE_EXT | WRITE_MULTIPLE | WRITE_MULTIPLE_EXT | WRITE_MULTIPLE_FUA_EXT => {
                Self::Pio { to_host: false }
            }
            _ => Self::DmaOrNoData,
        }
    }
}

/// What is left to do, or the error register.
type Outcome = Result<Action, u8>;

#[derive(Serialize, Deserialize)]
pub(super) struct Drive {
    is_atapi: bool,
    settings: DriveSettings,
    /// The tag and the registers of the last queued command that failed.
    queued_error: (u8, TaskFile),
}

impl Drive {
    pub fn new(unit: &Unit) -> Self {
        Self {
            is_atapi: unit.is_cdrom(),
            settings: DriveSettings::default(),
            queued_error: Default::default(),
        }
    }

    pub fn is_atapi(&self) -> bool {
        self.is_atapi
    }

    pub fn signature(&self) -> TaskFile {
        TaskFile::signature(self.is_atapi)
    }

    pub fn log_queued_error(&mut self, tag: u8, result: TaskFile) {
        self.queued_error = (tag, result);
    }

    /// Returns what is left to do, the task for any I/O, and the drive's answer once that is done.
    pub fn execute(
        &mut self,
        unit: &Unit,
        command: &Command,
        memory: &Memory,
    ) -> (Action, Option<Task>, TaskFile) {
        let request = &command.request;
        let mut result = TaskFile::success(request);
        let mut task = None;
        let outcome = match (request.opcode().unwrap_or_default(), self.is_atapi) {
            (PACKET, true) => {
                result.count = PACKET_IS_OVER;
                // A drive that only reads takes no parameter lists.
                let outcome = unit.execute(&Cdb::new(&command.packet), &mut io::empty());
                outcome.map_err(packet_error).map(|(action, its_task)| {
                    task = its_task;
                    action
                })
            }
            (IDENTIFY_PACKET_DEVICE, true) | (IDENTIFY_DEVICE, false) => {
                Ok(Action::Reply(identify::describe(unit, &self.settings)))
            }
            // The refusal tells a driver what to ask instead.
            (IDENTIFY_DEVICE | READ, true) => {
                result = self.signature();
                Err(ABORTED)
            }
            (EXECUTE_DIAGNOSTIC, _) | (DEVICE_RESET, true) => {
                result = self.signature();
                Ok(DONE)
            }
            (SET_FEATURES, _) => self.set_features(request),
            (CHECK_POWER_MODE, _) => {
                result.count = POWER_MODE_ACTIVE;
                Ok(DONE)
            }
            (IDLE | IDLE_IMMEDIATE, _) => Ok(DONE),
            // Nothing spins down, but a driver may cut the power next.
            (STANDBY | STANDBY_IMMEDIATE | SLEEP | FLUSH_CACHE | FLUSH_CACHE_EXT, _) => Ok(FLUSH),
            (_, true) => Err(ABORTED),
            (_, false) => self.execute_on_disk(unit, command, memory),
        };
        match outcome {
            Ok(action) => (action, task.or_else(|| unit.task()), result),
            Err(error) => (DONE, None, result.failed(error)),
        }
    }

    fn execute_on_disk(&mut self, unit: &Unit, command: &Command, memory: &Memory) -> Outcome {
        let request = &command.request;
        let short = || bytes(unit, short_extent(request)?);
        let long = |count| bytes(unit, long_extent(request, count));
        let write = |range: Range<u64>, fua: bool| {
            check_writable(unit)?;
            let (offset, fua) = (range.start, fua || !self.settings.write_cache);
            Ok(transfer(Operation::Write { offset, fua }, range))
        };
        let read = |range: Range<u64>| {
            transfer(
                Operation::Read {
                    offset: range.start,
                },
                range,
            )
        };
        let count = request.count();
        match request.opcode().unwrap_or_default() {
            READ | READ_MULTIPLE | READ_DMA => short().map(read),
            READ_EXT | READ_MULTIPLE_EXT | READ_DMA_EXT => long(count).map(read),
            READ_QUEUED => long(request.features()).map(read),
            WRITE | WRITE_MULTIPLE | WRITE_DMA => write(short()?, false),
            WRITE_EXT | WRITE_MULTIPLE_EXT | WRITE_DMA_EXT => write(long(count)?, false),
            WRITE_MULTIPLE_FUA_EXT | WRITE_DMA_FUA_EXT => write(long(count)?, true),
            WRITE_QUEUED => {
                let fua = request.device() & DEVICE_QUEUED_FUA != 0;
                write(long(request.features())?, fua)
            }
            // An image has no surface to check.
            VERIFY => short().map(|_| DONE),
            VERIFY_EXT => long(count).map(|_| DONE),
            DATA_SET_MANAGEMENT => trim(unit, command, memory),
            READ_LOG_EXT => self.read_log(request),
            SET_MULTIPLE_MODE => match count as u8 {
                sectors @ ..=MAX_MULTIPLE if sectors.count_ones() <= 1 => {
                    self.settings.multiple = sectors;
                    Ok(DONE)
                }
                _ => Err(ABORTED),
            },
            // Windows sends this to every disk, even one that has no passwords to freeze.
            SECURITY_FREEZE_LOCK => Ok(DONE),
            _ => Err(ABORTED),
        }
    }

    fn set_features(&mut self, request: &CommandFis) -> Outcome {
        use feature::*;
        match request.features() as u8 {
            ENABLE_WRITE_CACHE => self.settings.write_cache = true,
            DISABLE_WRITE_CACHE => {
                self.settings.write_cache = false;
                return Ok(FLUSH);
            }
            TRANSFER_MODE if self.settings.select_mode(request.count() as u8) => {}
            ENABLE_LOOK_AHEAD | DISABLE_LOOK_AHEAD | KEEP_SETTINGS_OVER_RESET => {}
            _ => return Err(ABORTED),
        }
        Ok(DONE)
    }

    fn read_log(&self, request: &CommandFis) -> Outcome {
        let mut page = vec![0; BLOCK];
        // Above the log's address, the LBA holds the page number. Each log has one page.
        match (request.lba(), request.count()) {
            (LOG_DIRECTORY, 1) => {
                page[0] = LOG_VERSION;
                page[2 * LOG_QUEUED_ERROR as usize] = 1;
            }
            (LOG_QUEUED_ERROR, 1) => {
                let (tag, result) = self.queued_error;
                page[0] = tag;
                page[2..14].copy_from_slice(&result.register_fis(false)[2..14]);
                seal(&mut page);
            }
            _ => return Err(ABORTED),
        }
        Ok(Action::Reply(page))
    }
}

/// Logs a failure of the host's, and returns the error register.
pub(super) fn host_error(unit: &Unit, error: &IoError) -> u8 {
    match unit.fail(error) {
        sense if unit.is_cdrom() => packet_error(sense.into()),
        _ if error.is_read() => UNCORRECTABLE,
        _ => ABORTED,
    }
}

fn packet_error(refusal: Refusal) -> u8 {
    match refusal {
        Refusal::Check(sense) => sense.key << 4,
        Refusal::Busy | Refusal::Conflict => ABORTED,
    }
}

fn check_writable(unit: &Unit) -> Result<(), u8> {
    match unit.image().is_none_or(|image| image.is_read_only()) {
        true => Err(ABORTED),
        false => Ok(()),
    }
}

fn transfer(operation: Operation, range: Range<u64>) -> Action {
    let length = range.end - range.start;
    Action::Io { operation, length }
}

/// The first sector and the sector count of a 28-bit command.
fn short_extent(request: &CommandFis) -> Result<(u64, u64), u8> {
    let count = u64::from((request.count() as u8).wrapping_sub(1)) + 1;
    let (low, head) = (
        request.lba() & 0xFF_FFFF,
        u64::from(request.device() & DEVICE_HEAD),
    );
    if request.device() & DEVICE_LBA != 0 {
        return Ok((head << 24 | low, count));
    }
    let (cylinder, sector) = (low >> 8, low & 0xFF);
    if !(1..=SECTORS_PER_TRACK).contains(&sector) {
        return Err(NOT_FOUND);
    }
    Ok((
        (cylinder * HEADS + head) * SECTORS_PER_TRACK + sector - 1,
        count,
    ))
}

/// As in a short extent, a count of zero means the most.
fn long_extent(request: &CommandFis, count: u16) -> (u64, u64) {
    (request.lba(), u64::from(count.wrapping_sub(1)) + 1)
}

fn bytes(unit: &Unit, (first, count): (u64, u64)) -> Result<Range<u64>, u8> {
    let range = first * SECTOR_SIZE..(first + count) * SECTOR_SIZE;
    (range.end <= unit.image().map_or(0, |image| image.size()))
        .then_some(range)
        .ok_or(NOT_FOUND)
}

fn trim(unit: &Unit, command: &Command, memory: &Memory) -> Outcome {
    check_writable(unit)?;
    let blocks = command.request.count();
    if command.request.features() != FEATURE_TRIM || !(1..=MAX_TRIM_BLOCKS).contains(&blocks) {
        return Err(ABORTED);
    }
    let mut list = vec![0; usize::from(blocks) * BLOCK];
    command.buffer.read(memory, 0, &mut list);
    let ranges = list
        .chunks(8)
        .map(|entry| (value_of(&entry[..6]), value_of(&entry[6..])))
        .filter(|&(_, count)| count != 0)
        .map(|extent| bytes(unit, extent).or(Err(ABORTED)))
        .collect::<Result<_, _>>()?;
    Ok(Action::Io {
        operation: Operation::Discard { ranges },
        length: list.len() as u64,
    })
}
