//! The registers and the buffer, under accesses of any width: Windows goes a byte at a time.

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::{BASE, SIZE};
use crate::registers::{DwordWrite, read_bytes, read_dwords, write_bytes, write_dwords};

const LOCALITY_STATE: u64 = 0x00;
const LOCALITY_CONTROL: u64 = 0x08;
const LOCALITY_STATUS: u64 = 0x0C;
const INTERFACE: u64 = 0x30;
const VENDOR: u64 = 0x34;
const REQUEST: u64 = 0x40;
const STATUS: u64 = 0x44;
const CANCEL: u64 = 0x48;
const START: u64 = 0x4C;
const COMMAND_SIZE: u64 = 0x58;
const COMMAND_ADDRESS: u64 = 0x5C;
const RESPONSE_SIZE: u64 = 0x64;
const RESPONSE_ADDRESS: u64 = 0x68;
const BUFFER: u64 = 0x80;
pub(super) const BUFFER_SIZE: usize = (SIZE - BUFFER) as usize;

/// No dynamic launch has happened, as that takes locality 4.
const STATE_NOT_ESTABLISHED: u32 = 1 << 0;
const STATE_ASSIGNED: u32 = 1 << 1;
const STATE_VALID: u32 = 1 << 7;
const CONTROL_REQUEST: u32 = 1 << 0;
const CONTROL_RELINQUISH: u32 = 1 << 1;
const REQUEST_READY: u32 = 1 << 0;
const REQUEST_IDLE: u32 = 1 << 1;
const STATUS_IDLE: u32 = 1 << 1;

const INTERFACE_CRB_VERSION_1: u32 = 0x11;
const INTERFACE_64_BYTE_TRANSFERS: u32 = 3 << 11;
const INTERFACE_HAS_CRB: u32 = 1 << 14;
const INTERFACE_SELECTS_CRB: u32 = 1 << 17;
/// The maker that swtpm names, too.
const VENDOR_IBM: u32 = 0x1014;

pub(super) enum CrbRequest {
    Start,
    Cancel,
}

#[derive(Serialize, Deserialize, SmartDefault)]
pub(super) struct Crb {
    is_granted: bool,
    #[default = true]
    is_idle: bool,
    is_executing: bool,
    cancel: u32,
    #[serde(with = "serde_bytes")]
    #[default(vec![0; BUFFER_SIZE])]
    buffer: Vec<u8>,
}

impl Crb {
    pub fn is_executing(&self) -> bool {
        self.is_executing
    }

    pub fn buffer(&self) -> &[u8] {
        &self.buffer
    }

    pub fn respond(&mut self, response: &[u8]) {
        write_bytes(&mut self.buffer, 0, response);
        self.is_executing = false;
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        let (registers, buffer) = data.split_at_mut(register_bytes(offset, data.len()));
        read_dwords(offset, registers, |register| self.read_register(register));
        read_bytes(&self.buffer, offset.saturating_sub(BUFFER), buffer);
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Option<CrbRequest> {
        let (registers, buffer) = data.split_at(register_bytes(offset, data.len()));
        write_bytes(&mut self.buffer, offset.saturating_sub(BUFFER), buffer);
        let mut request = None;
        write_dwords(offset, registers, |register, write| {
            request = self.write_register(register, write).or(request.take());
        });
        request
    }

    fn read_register(&self, register: u64) -> u32 {
        match register {
            LOCALITY_STATE if self.is_granted => {
                STATE_VALID | STATE_NOT_ESTABLISHED | STATE_ASSIGNED
            }
            LOCALITY_STATE => STATE_VALID | STATE_NOT_ESTABLISHED,
            LOCALITY_STATUS => self.is_granted.into(),
            INTERFACE => {
                INTERFACE_CRB_VERSION_1
                    | INTERFACE_64_BYTE_TRANSFERS
                    | INTERFACE_HAS_CRB
                    | INTERFACE_SELECTS_CRB
            }
            VENDOR => VENDOR_IBM,
            STATUS if self.is_idle => STATUS_IDLE,
            CANCEL => self.cancel,
            START => self.is_executing.into(),
            COMMAND_SIZE | RESPONSE_SIZE => BUFFER_SIZE as u32,
            COMMAND_ADDRESS | RESPONSE_ADDRESS => (BASE + BUFFER) as u32,
            _ => 0,
        }
    }

    fn write_register(&mut self, register: u64, write: DwordWrite) -> Option<CrbRequest> {
        let sets = |bit| write.value & bit != 0;
        match register {
            LOCALITY_CONTROL if sets(CONTROL_REQUEST) => self.is_granted = true,
            LOCALITY_CONTROL if sets(CONTROL_RELINQUISH) => self.is_granted = false,
            REQUEST if sets(REQUEST_READY) => self.is_idle = false,
            REQUEST if sets(REQUEST_IDLE) => self.is_idle = true,
            CANCEL => {
                write.apply(&mut self.cancel, 1);
                return sets(1).then_some(CrbRequest::Cancel);
            }
            // Drivers older than localities and idle states ask for neither.
            START if sets(1) && !self.is_executing => {
                self.is_executing = true;
                return Some(CrbRequest::Start);
            }
            _ => {}
        }
        None
    }
}

/// How much of an access falls before the buffer.
fn register_bytes(offset: u64, length: usize) -> usize {
    length.min(BUFFER.saturating_sub(offset) as usize)
}
