//! UNMAP and WRITE SAME, which change many blocks with little data (SBC-3, 4.7).

use std::io::Read;

use stent_block::Operation;

use super::{Disk, PROTECTION};
use crate::cdb::{number, opcode, parameters, put};
use crate::{Action, Cdb, Outcome, Sense};

/// These bound how long one command keeps a reset waiting.
const MAX_UNMAP_BYTES: u64 = 512 << 20;
const MAX_WRITE_SAME_BYTES: u64 = 128 << 20;
/// As many as fit in a page with the header.
const MAX_UNMAP_DESCRIPTORS: usize = 255;
const UNMAP_HEADER_LENGTH: usize = 8;
const UNMAP_DESCRIPTOR_LENGTH: usize = 16;

const UNMAP_ANCHOR: u8 = 0x01;
const WRITE_SAME_ANCHOR: u8 = 0x10;
const WRITE_SAME_UNMAP: u8 = 0x08;
const WRITE_SAME_ADDRESS_DATA: u8 = 0x06;
const WRITE_SAME_NO_DATA: u8 = 0x01;

const WRITE_SAME_NEEDS_A_COUNT: u8 = 0x01;
const GRANULES_START_AT_BLOCK_0: u8 = 0x80;
/// By UNMAP, WRITE SAME (16) and WRITE SAME (10).
const UNMAPS_BY_ALL_COMMANDS: u8 = 0xe0;
const THINLY_PROVISIONED: u8 = 0x02;

impl Disk {
    pub(super) fn describe_provisioning(&self, limits: &mut [u8; 64], provisioning: &mut [u8; 8]) {
        limits[4] = WRITE_SAME_NEEDS_A_COUNT;
        put(&mut limits[20..24], self.in_blocks(MAX_UNMAP_BYTES));
        put(&mut limits[24..28], MAX_UNMAP_DESCRIPTORS as u64);
        put(&mut limits[28..32], self.in_blocks(self.unmap_granularity));
        limits[32] = GRANULES_START_AT_BLOCK_0;
        put(&mut limits[36..44], self.in_blocks(MAX_WRITE_SAME_BYTES));
        provisioning[5] = UNMAPS_BY_ALL_COMMANDS;
        provisioning[6] = THINLY_PROVISIONED;
    }

    pub(super) fn unmap(&self, cdb: &Cdb, data_out: &mut dyn Read) -> Outcome {
        self.check_writable()?;
        if cdb.has(1, UNMAP_ANCHOR) {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let list = parameters(data_out, cdb.length(7, 2))?;
        if list.is_empty() {
            return Ok(Action::DONE);
        }
        let (header, rest) = list
            .split_at_checked(UNMAP_HEADER_LENGTH)
            .ok_or(Sense::PARAMETER_LIST_LENGTH_ERROR)?;
        let descriptors = rest
            .get(..number(&header[2..4]) as usize)
            .ok_or(Sense::PARAMETER_LIST_LENGTH_ERROR)?;
        // The standard says to ignore an incomplete last descriptor.
        let mut ranges = descriptors
            .chunks_exact(UNMAP_DESCRIPTOR_LENGTH)
            .map(|entry| self.range((number(&entry[..8]), number(&entry[8..12]))))
            .collect::<Result<Vec<_>, _>>()?;
        let bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        if ranges.len() > MAX_UNMAP_DESCRIPTORS || bytes > MAX_UNMAP_BYTES {
            return Err(Sense::INVALID_FIELD_IN_PARAMETERS);
        }
        ranges.retain(|range| !range.is_empty());
        if ranges.is_empty() {
            return Ok(Action::DONE);
        }
        Ok(Action::without_data(Operation::Discard { ranges }))
    }

    pub(super) fn write_same(&self, cdb: &Cdb, data_out: &mut dyn Read, fua: bool) -> Outcome {
        self.check_writable()?;
        let extent = cdb.extent();
        if cdb.has(1, PROTECTION | WRITE_SAME_ANCHOR | WRITE_SAME_ADDRESS_DATA)
            || !(1..=self.in_blocks(MAX_WRITE_SAME_BYTES)).contains(&extent.1)
        {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let range = self.range(extent)?;
        let pattern = if cdb.opcode() == opcode::WRITE_SAME_16 && cdb.has(1, WRITE_SAME_NO_DATA) {
            Vec::new()
        } else {
            parameters(data_out, self.block_size as usize)?
        };
        // An initiator that sends more than a block has the wrong idea of its size.
        if !pattern.is_empty() && data_out.read(&mut [0]).is_ok_and(|count| count != 0) {
            return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
        }
        let operation = if pattern.iter().all(|&byte| byte == 0) {
            let unmap = cdb.has(1, WRITE_SAME_UNMAP);
            Operation::WriteZeroes { range, unmap, fua }
        } else {
            Operation::Fill {
                range,
                pattern,
                fua,
            }
        };
        Ok(Action::without_data(operation))
    }
}
