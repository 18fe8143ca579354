//! The adapter's limits, and the two sizes that a driver may set.

use std::sync::atomic::{AtomicU32, Ordering};

use virtio_bindings::virtio_scsi::{VIRTIO_SCSI_CDB_DEFAULT_SIZE, VIRTIO_SCSI_SENSE_DEFAULT_SIZE};

use super::events::EVENT_LENGTH;
use super::{MAX_UNITS, QUEUE_SIZE};
use crate::registers::{read_dwords, write_dwords};

const NUM_QUEUES: u64 = 0;
const SEG_MAX: u64 = 4;
const MAX_SECTORS: u64 = 8;
const CMD_PER_LUN: u64 = 12;
const EVENT_INFO_SIZE: u64 = 16;
const SENSE_SIZE: u64 = 20;
const CDB_SIZE: u64 = 24;
const MAX_CHANNEL_AND_TARGET: u64 = 28;
const MAX_LUN: u64 = 32;

const HEADER_DESCRIPTORS: u32 = 2;
/// Windows takes this for no limit.
const SECTOR_LIMIT: u32 = 0xFFFF;
/// Windows would find no LUN below a limit of 0.
const LUN_LIMIT: u32 = 255;

pub(super) struct Config {
    pub request_queues: u16,
    sense_size: AtomicU32,
    cdb_size: AtomicU32,
}

impl Config {
    pub fn new(request_queues: u16) -> Self {
        Self {
            request_queues,
            sense_size: VIRTIO_SCSI_SENSE_DEFAULT_SIZE.into(),
            cdb_size: VIRTIO_SCSI_CDB_DEFAULT_SIZE.into(),
        }
    }

    pub fn sense_size(&self) -> usize {
        self.sense_size.load(Ordering::Acquire) as usize
    }

    pub fn cdb_size(&self) -> usize {
        self.cdb_size.load(Ordering::Acquire) as usize
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        read_dwords(offset, data, |field| match field {
            NUM_QUEUES => self.request_queues.into(),
            SEG_MAX => u32::from(QUEUE_SIZE) - HEADER_DESCRIPTORS,
            MAX_SECTORS => SECTOR_LIMIT,
            // So that a disk that is slow, or limited, can't take a whole ring from the others.
            CMD_PER_LUN => (QUEUE_SIZE / 2).into(),
            EVENT_INFO_SIZE => EVENT_LENGTH as u32,
            SENSE_SIZE => self.sense_size() as u32,
            CDB_SIZE => self.cdb_size() as u32,
            MAX_CHANNEL_AND_TARGET => (MAX_UNITS as u32) << 16,
            MAX_LUN => LUN_LIMIT,
            _ => 0,
        });
    }

    pub fn write(&self, offset: u64, data: &[u8]) {
        write_dwords(offset, data, |field, write| {
            let size = match field {
                SENSE_SIZE => &self.sense_size,
                CDB_SIZE => &self.cdb_size,
                _ => return,
            };
            size.store(write.merge(size.load(Ordering::Acquire)), Ordering::Release);
        });
    }

    pub fn reset(&self) {
        self.set_sizes(VIRTIO_SCSI_SENSE_DEFAULT_SIZE, VIRTIO_SCSI_CDB_DEFAULT_SIZE);
    }

    pub fn set_sizes(&self, sense: u32, cdb: u32) {
        self.sense_size.store(sense, Ordering::Release);
        self.cdb_size.store(cdb, Ordering::Release);
    }
}
