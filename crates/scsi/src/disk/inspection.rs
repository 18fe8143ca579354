//! The commands whose answer lies in the image: VERIFY with data, and GET LBA STATUS (SBC-3, 5.6).

use std::io::Read;
use std::ops::Range;

use stent_block::{Image, IoError};

use super::{Disk, PROTECTION};
use crate::cdb::{parameters, put, put_length};
use crate::{Action, Cdb, Outcome, Sense, Work};

/// The BYTCHK field of VERIFY.
const BYTE_CHECK: u8 = 0x06;
const CHECK_NOTHING: u8 = 0x00;
const CHECK_ALL: u8 = 0x02;
const CHECK_AGAINST_ONE_BLOCK: u8 = 0x06;
/// How much is compared at a time: whole blocks of any size.
const CHUNK: u64 = 128 << 10;

const STATUS_HEADER_LENGTH: usize = 8;
const STATUS_DESCRIPTOR_LENGTH: usize = 16;
/// Bounds the work of one command. The initiator asks again from where the answer ends.
const MAX_EXTENTS: usize = 1024;
const DEALLOCATED: u8 = 1;

/// A command that has to wait for the image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inspection(InspectionKind);

#[derive(Clone, Debug, PartialEq, Eq)]
enum InspectionKind {
    /// With the data that follows, or with one block over and over.
    Compare {
        range: Range<u64>,
        block: Option<Vec<u8>>,
    },
    Status {
        range: Range<u64>,
        block_size: u64,
        allocation_length: usize,
    },
}

impl Disk {
    pub(super) fn verify(&self, cdb: &Cdb, data_out: &mut dyn Read) -> Outcome {
        let check = cdb.byte(1) & BYTE_CHECK;
        let range = match check {
            _ if cdb.has(1, PROTECTION) => return Err(Sense::INVALID_FIELD_IN_CDB),
            // An image has no surface to check.
            CHECK_NOTHING => return self.range(cdb.extent()).map(|_| Action::DONE),
            CHECK_ALL | CHECK_AGAINST_ONE_BLOCK => self.transfer_range(cdb)?,
            _ => return Err(Sense::INVALID_FIELD_IN_CDB),
        };
        if range.is_empty() {
            return Ok(Action::DONE);
        }
        let block = (check == CHECK_AGAINST_ONE_BLOCK)
            .then(|| parameters(data_out, self.block_size as usize))
            .transpose()?;
        Ok(inspect(InspectionKind::Compare { range, block }))
    }

    pub(super) fn lba_status(&self, cdb: &Cdb) -> Outcome {
        Ok(inspect(InspectionKind::Status {
            range: self.range((cdb.number(2, 8), 1))?.start..self.blocks * self.block_size,
            block_size: self.block_size,
            allocation_length: cdb.length(10, 4),
        }))
    }
}

fn inspect(kind: InspectionKind) -> Action {
    Action::Work(Work::Inspect(Inspection(kind)))
}

impl Inspection {
    /// How many more bytes of the initiator's data [`Self::run`] reads.
    pub fn data_length(&self) -> u64 {
        match &self.0 {
            InspectionKind::Compare { range, block: None } => range.end - range.start,
            _ => 0,
        }
    }

    /// Gives the command's reply or its sense, unless the host fails.
    pub fn run(
        self,
        image: &Image,
        data_out: &mut dyn Read,
    ) -> Result<Result<Vec<u8>, Sense>, IoError> {
        match self.0 {
            InspectionKind::Compare { range, block } => {
                compare(image, range, block.as_deref(), data_out)
            }
            InspectionKind::Status {
                range,
                block_size,
                allocation_length,
            } => status(image, range, block_size, allocation_length).map(Ok),
        }
    }
}

fn compare(
    image: &Image,
    range: Range<u64>,
    block: Option<&[u8]>,
    data_out: &mut dyn Read,
) -> Result<Result<Vec<u8>, Sense>, IoError> {
    let mut stored = vec![0; CHUNK.min(range.end - range.start) as usize];
    let mut expected = match block {
        Some(block) => block.repeat(stored.len() / block.len()),
        None => stored.clone(),
    };
    for offset in range.clone().step_by(CHUNK as usize) {
        let length = CHUNK.min(range.end - offset) as usize;
        let (stored, expected) = (&mut stored[..length], &mut expected[..length]);
        if block.is_none() && data_out.read_exact(expected).is_err() {
            return Ok(Err(Sense::PARAMETER_LIST_LENGTH_ERROR));
        }
        image.read_at(offset, stored)?;
        if stored != expected {
            let equal = stored.iter().zip(expected).take_while(|(a, b)| a == b);
            let at = offset - range.start + equal.count() as u64;
            // The offset is one into the initiator's data.
            let at = block.map_or(at, |block| at % block.len() as u64);
            return Ok(Err(Sense::miscompare_at(at as u32)));
        }
    }
    Ok(Ok(Vec::new()))
}

fn status(
    image: &Image,
    mut range: Range<u64>,
    block_size: u64,
    allocation_length: usize,
) -> Result<Vec<u8>, IoError> {
    let room = allocation_length.saturating_sub(STATUS_HEADER_LENGTH) / STATUS_DESCRIPTOR_LENGTH;
    // The first block, the block count, and whether they are mapped.
    let mut runs: Vec<(u64, u64, bool)> = Vec::new();
    for _ in 0..MAX_EXTENTS {
        let extent = image.extent_at(range.start)?;
        let length = extent.length.min(range.end - range.start);
        // A block is mapped if any of it is.
        let (count, is_mapped) = match extent.allocated || length < block_size {
            true => (length.div_ceil(block_size), true),
            false => (length / block_size, false),
        };
        let (count, is_full) = (count.min(u32::MAX.into()), runs.len() >= room.max(1));
        match runs.last_mut() {
            Some(last) if last.2 == is_mapped && last.1 + count <= u32::MAX.into() => {
                last.1 += count
            }
            _ if is_full => break,
            _ => runs.push((range.start / block_size, count, is_mapped)),
        }
        range.start += count * block_size;
        if range.is_empty() {
            break;
        }
    }
    let mut data = vec![0; STATUS_HEADER_LENGTH];
    for (first, count, is_mapped) in runs {
        let mut descriptor = [0; STATUS_DESCRIPTOR_LENGTH];
        put(&mut descriptor[..8], first);
        put(&mut descriptor[8..12], count);
        descriptor[12] = if is_mapped { 0 } else { DEALLOCATED };
        data.extend(descriptor);
    }
    put_length(&mut data, 4);
    data.truncate(allocation_length);
    Ok(data)
}
