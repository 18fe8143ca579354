//! A command slot in guest memory: its header, its table and its buffers (AHCI 1.3.1, 4.2).

use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

use super::fis::CommandFis;
use crate::memory::{Memory, ScatterList};
use crate::registers::value_of;

const HEADER_SIZE: u64 = 32;
const HEADER_BYTE_COUNT: u64 = 4;
const TABLE_ALIGNMENT: u64 = 128;
const TABLE_PACKET: u64 = 0x40;
const TABLE_REGIONS: u64 = 0x80;
const REGION_SIZE: u64 = 16;
const REGION_LENGTH_MASK: u64 = (1 << 22) - 1;
const PACKET_LENGTH: usize = 12;
/// A header can name 65,535. Linux uses up to 168.
pub(super) const MAX_REGIONS: u64 = 4096;

#[derive(Default)]
pub(super) struct Command {
    header: u64,
    pub request: CommandFis,
    pub packet: [u8; PACKET_LENGTH],
    pub buffer: ScatterList,
    /// The buffer stops short at a region that is not in RAM, or is one too many.
    pub buffer_is_cut: bool,
}

impl Command {
    pub fn load(
        &mut self,
        memory: &Memory,
        list: u64,
        slot: usize,
    ) -> Result<(), GuestMemoryError> {
        self.header = list + HEADER_SIZE * slot as u64;
        let header: [u8; 16] = memory.read_obj(GuestAddress(self.header))?;
        let table = value_of(&header[8..]) & !(TABLE_ALIGNMENT - 1);
        // Once this has been read, the table lies too low for the sums below to overflow.
        self.request = CommandFis(memory.read_obj(GuestAddress(table))?);
        self.packet = memory.read_obj(GuestAddress(table + TABLE_PACKET))?;

        self.buffer.clear();
        self.buffer_is_cut = (0..value_of(&header[2..4])).any(|index| {
            let address = table + TABLE_REGIONS + REGION_SIZE * index;
            index == MAX_REGIONS || self.append_region(memory, address).is_none()
        });
        Ok(())
    }

    fn append_region(&mut self, memory: &Memory, address: u64) -> Option<()> {
        let region: [u8; REGION_SIZE as usize] = memory.read_obj(GuestAddress(address)).ok()?;
        let length = (value_of(&region[12..]) & REGION_LENGTH_MASK) as usize + 1;
        self.buffer.push(memory, value_of(&region), length).ok()
    }

    /// Tells the driver how many bytes moved.
    pub fn report_length(&self, memory: &Memory, length: usize) {
        let field = GuestAddress(self.header + HEADER_BYTE_COUNT);
        _ = memory.write_obj((length as u32).to_le(), field);
    }
}
