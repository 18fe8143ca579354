//! The command sets, byte for byte. sg3-utils and sdparm decode what they can.

mod cdrom;
mod decoders;
mod disk;
mod properties;
mod reservations;

use stent_scsi::{Action, Cdb, DiskShape, LogicalUnit, Sense};

const TEST_UNIT_READY: &[u8] = &[0];
const REQUEST_SENSE: &[u8] = &[0x03, 0, 0, 0, 252];
const DONE: Result<Action, Sense> = Ok(Action::Reply(Vec::new()));

const DISK_BLOCKS: u64 = 1 << 22;

const SHAPE: DiskShape = DiskShape {
    size: DISK_BLOCKS * 512,
    block_size: 512,
    physical_block_size: 4096,
    unmap_granularity: 64 << 10,
    read_only: false,
    is_shared: false,
};

fn disk() -> LogicalUnit {
    LogicalUnit::disk("ehr1-system", SHAPE)
}

fn cdrom(blocks: u64) -> LogicalUnit {
    LogicalUnit::cdrom("ehr1-cd", blocks * 2048)
}

trait Initiator {
    fn send(&mut self, cdb: &[u8], data_out: &[u8]) -> Result<Action, Sense>;

    fn run(&mut self, cdb: &[u8]) -> Result<Action, Sense> {
        self.send(cdb, &[])
    }

    #[track_caller]
    fn ask(&mut self, cdb: &[u8]) -> Vec<u8> {
        match self.run(cdb) {
            Ok(Action::Reply(data)) => data,
            other => panic!("{cdb:x?} gave {other:?}"),
        }
    }
}

impl Initiator for LogicalUnit {
    fn send(&mut self, cdb: &[u8], mut data_out: &[u8]) -> Result<Action, Sense> {
        self.execute(&Cdb::new(cdb), &mut data_out)
    }
}

fn cdb_16(opcode: u8, flags: u8, block: u64, count: u32) -> Vec<u8> {
    [
        &[opcode, flags][..],
        &block.to_be_bytes(),
        &count.to_be_bytes(),
    ]
    .concat()
}
