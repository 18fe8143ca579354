//! A direct-access block device (SBC-3): fixed, thinly provisioned, with a volatile write cache.
//!
//! The cache is the host's. SYNCHRONIZE CACHE flushes it, and a write passes through it if the
//! command has the FUA bit or the initiator has turned the cache off.

mod catalogue;
mod inspection;
mod modes;
mod provisioning;

use std::io::Read;
use std::ops::Range;

use stent_block::Operation;

use crate::cdb::{byte_range, opcode, put, service, short_capacity};
use crate::mode::Modes;
use crate::{Action, Cdb, Change, Outcome, Query, Sense, Work};
pub use inspection::Inspection;
use modes::DiskModes;
pub(crate) use modes::Settings;

const MAX_TRANSFER_BYTES: u64 = 32 << 20;

/// Flags in byte 1 of a command.
const PROTECTION: u8 = 0xe0;
const FORCE_UNIT_ACCESS: u8 = 0x08;
/// The kinds of byte check that WRITE AND VERIFY does not have.
const OTHER_BYTE_CHECKS: u8 = 0x04;

/// Which lists READ DEFECT DATA asks for, and their format.
const DEFECT_LISTS: u8 = 0x1f;

/// Flags in byte 4 of START STOP UNIT.
const START: u8 = 0x01;
const LOAD_EJECT: u8 = 0x02;
const NO_FLUSH: u8 = 0x04;
const POWER_CONDITION: u8 = 0xf0;

const FLUSH: Action = Action::without_data(Operation::Flush);

const BLOCK_LIMITS: u8 = 0xb0;
const BLOCK_DEVICE_CHARACTERISTICS: u8 = 0xb1;
const LOGICAL_BLOCK_PROVISIONING: u8 = 0xb2;
const NON_ROTATING: u64 = 1;
const PROVISIONING_ENABLED: u8 = 0x80;

/// What a disk tells of itself. The sizes are in bytes, and all but the first are powers of two.
#[derive(Clone, Copy, Debug)]
pub struct DiskShape {
    pub size: u64,
    pub block_size: u32,
    /// Not less than `block_size`.
    pub physical_block_size: u32,
    /// The smallest range that is worth unmapping: from `block_size` to
    /// [`Self::MAX_UNMAP_GRANULARITY`].
    pub unmap_granularity: u32,
    pub read_only: bool,
    /// Whether it has reservations.
    pub is_shared: bool,
}

impl DiskShape {
    pub const MAX_UNMAP_GRANULARITY: u32 = 256 << 20;
}

#[derive(Debug)]
pub(crate) struct Disk {
    blocks: u64,
    block_size: u64,
    /// A physical block holds two to this power of logical ones.
    physical_exponent: u8,
    unmap_granularity: u64,
    read_only: bool,
    is_shared: bool,
}

impl Disk {
    pub fn new(shape: DiskShape) -> Self {
        let block_size = shape.block_size.into();
        Self {
            blocks: shape.size / block_size,
            block_size,
            physical_exponent: (shape.physical_block_size / shape.block_size).ilog2() as u8,
            unmap_granularity: shape.unmap_granularity.into(),
            read_only: shape.read_only,
            is_shared: shape.is_shared,
        }
    }

    /// Returns whether the capacity has changed.
    pub fn resize(&mut self, size: u64) -> bool {
        let blocks = size / self.block_size;
        std::mem::replace(&mut self.blocks, blocks) != blocks
    }

    pub fn execute(&self, settings: &mut Settings, cdb: &Cdb, data_out: &mut dyn Read) -> Outcome {
        use opcode::*;
        let write_through = !settings.write_cache;
        match cdb.opcode() {
            READ_6 | READ_10 | READ_12 | READ_16 => {
                let Range { start: offset, end } = self.transfer_range(cdb)?;
                Ok(Action::transfer(Operation::Read { offset }, end - offset))
            }
            WRITE_6 | WRITE_10 | WRITE_12 | WRITE_16 => {
                let forced = cdb.opcode() != WRITE_6 && cdb.has(1, FORCE_UNIT_ACCESS);
                self.write(cdb, forced || write_through)
            }
            WRITE_AND_VERIFY_10 | WRITE_AND_VERIFY_12 | WRITE_AND_VERIFY_16 => {
                match cdb.has(1, OTHER_BYTE_CHECKS) {
                    true => Err(Sense::INVALID_FIELD_IN_CDB),
                    // The host vouches for what it has made durable.
                    false => self.write(cdb, true),
                }
            }
            SYNCHRONIZE_CACHE_10 | SYNCHRONIZE_CACHE_16 => self.range(cdb.extent()).map(|_| FLUSH),
            VERIFY_10 | VERIFY_12 | VERIFY_16 => self.verify(cdb, data_out),
            // GOOD says that the blocks were not brought into the cache.
            PRE_FETCH_10 | PRE_FETCH_16 => self.range(cdb.extent()).map(|_| Action::DONE),
            READ_DEFECT_DATA_10 => Ok(no_defects(cdb.byte(2), 4, cdb.length(7, 2))),
            READ_DEFECT_DATA_12 => Ok(no_defects(cdb.byte(1), 8, cdb.length(6, 4))),
            UNMAP => self.unmap(cdb, data_out),
            WRITE_SAME_10 | WRITE_SAME_16 => self.write_same(cdb, data_out, write_through),
            TEST_UNIT_READY | PREVENT_ALLOW_MEDIUM_REMOVAL => Ok(Action::DONE),
            START_STOP_UNIT => start_stop(cdb),
            READ_CAPACITY_10 => Ok(Action::Reply(short_capacity(self.blocks, self.block_size))),
            SERVICE_ACTION_IN_16 => match cdb.service_action() {
                service::READ_CAPACITY_16 => Ok(Action::reply(self.capacity(), cdb.length(10, 4))),
                service::GET_LBA_STATUS => self.lba_status(cdb),
                _ => Err(Sense::invalid_field_at(1)),
            },
            MAINTENANCE_IN => self.maintenance_in(cdb),
            MODE_SENSE_6 | MODE_SENSE_10 => DiskModes(self, *settings).mode_sense(cdb),
            MODE_SELECT_6 | MODE_SELECT_10 => self.mode_select(settings, cdb, data_out),
            opcode if !self.is_shared || !catalogue::is_for_sharing(opcode) => {
                Err(Sense::INVALID_OPCODE)
            }
            PERSISTENT_RESERVE_IN => Query::decode(cdb).map(Work::Query).map(Action::Work),
            _ => Change::decode(cdb, data_out)
                .map(Work::Change)
                .map(Action::Work),
        }
    }

    fn write(&self, cdb: &Cdb, fua: bool) -> Outcome {
        self.check_writable()?;
        let Range { start: offset, end } = self.transfer_range(cdb)?;
        Ok(Action::transfer(
            Operation::Write { offset, fua },
            end - offset,
        ))
    }

    /// Without a division, as every read and write comes here.
    fn in_blocks(&self, bytes: u64) -> u64 {
        bytes >> self.block_size.trailing_zeros()
    }

    fn range(&self, extent: (u64, u64)) -> Result<Range<u64>, Sense> {
        byte_range(extent, self.blocks, self.block_size)
    }

    fn transfer_range(&self, cdb: &Cdb) -> Result<Range<u64>, Sense> {
        let has_flags = !matches!(cdb.opcode(), opcode::READ_6 | opcode::WRITE_6);
        let extent = cdb.extent();
        if (has_flags && cdb.has(1, PROTECTION)) || extent.1 > self.in_blocks(MAX_TRANSFER_BYTES) {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        self.range(extent)
    }

    fn check_writable(&self) -> Result<(), Sense> {
        if self.read_only {
            return Err(Sense::WRITE_PROTECTED);
        }
        Ok(())
    }

    fn capacity(&self) -> [u8; 32] {
        let mut data = [0; 32];
        put(&mut data[..8], self.blocks.saturating_sub(1));
        put(&mut data[8..12], self.block_size);
        data[13] = self.physical_exponent;
        if !self.read_only {
            data[14] = PROVISIONING_ENABLED;
        }
        data
    }

    pub fn vpd_pages(&self) -> Vec<(u8, Vec<u8>)> {
        // Whole pages, so that the offsets are the standard's.
        let mut limits = [0; 64];
        put(&mut limits[6..8], 1 << self.physical_exponent);
        put(&mut limits[8..12], self.in_blocks(MAX_TRANSFER_BYTES));
        let mut characteristics = [0; 64];
        put(&mut characteristics[4..6], NON_ROTATING);
        let mut provisioning = [0; 8];
        if !self.read_only {
            self.describe_provisioning(&mut limits, &mut provisioning);
        }
        vec![
            (BLOCK_LIMITS, limits[4..].into()),
            (BLOCK_DEVICE_CHARACTERISTICS, characteristics[4..].into()),
            (LOGICAL_BLOCK_PROVISIONING, provisioning[4..].into()),
        ]
    }
}

/// The disk stays ready, but flushes as one that spins down does.
fn start_stop(cdb: &Cdb) -> Outcome {
    if !cdb.has(4, POWER_CONDITION) && cdb.has(4, LOAD_EJECT) {
        Err(Sense::INVALID_FIELD_IN_CDB)
    } else if cdb.has(4, START | NO_FLUSH) {
        Ok(Action::DONE)
    } else {
        Ok(FLUSH)
    }
}

/// The lists that `request` asks for are there, and empty.
fn no_defects(request: u8, header_length: usize, allocation_length: usize) -> Action {
    let mut header = vec![0; header_length];
    header[1] = request & DEFECT_LISTS;
    Action::reply(header, allocation_length)
}
