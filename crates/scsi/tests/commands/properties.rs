use proptest::collection::vec;
use proptest::prelude::*;
use stent_block::Operation;
use stent_scsi::{Action, DiskShape, LogicalUnit};
use stent_testkit::seeded;

use crate::{Initiator, SHAPE};

/// Mostly the values that get past a command's first checks.
fn field() -> impl Strategy<Value = u8> {
    prop_oneof![8 => Just(0), 2 => 1..4u8, 1 => Just(0x10), 1 => Just(0xff), 1 => any::<u8>()]
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn no_command_panics_or_reaches_outside_the_image(
        mut cdb in vec(field(), 16),
        mut data_out in vec(field(), 40),
        size in prop_oneof![Just(0), Just(2048), Just(1 << 20), Just(1u64 << 62)],
        block_size in prop_oneof![Just(512), Just(4096)],
    ) {
        data_out.resize(block_size as usize, 0);
        let shape = DiskShape { size, block_size, is_shared: true, ..SHAPE };
        for mut unit in [LogicalUnit::disk("a", shape), LogicalUnit::cdrom("a", size)] {
            for opcode in 0..=255 {
                cdb[0] = opcode;
                let end = match unit.send(&cdb, &data_out) {
                    Ok(Action::Io { operation, length }) => match operation {
                        Operation::Read { offset } | Operation::Write { offset, .. } => offset + length,
                        Operation::Discard { ranges } => ranges.iter().map(|range| range.end).max().unwrap(),
                        Operation::WriteZeroes { range, .. } | Operation::Fill { range, .. } => range.end,
                        Operation::Flush | Operation::Call(_) => 0,
                    },
                    _ => 0,
                };
                prop_assert!(end <= size, "{cdb:x?}");
            }
        }
    }

    #[test]
    fn a_reply_is_cut_to_its_allocation_length(length: u8) {
        // Each command, and where the last byte of its allocation length is.
        let commands: [(&[u8], usize); 9] = [
            (&[0x03], 4), (&[0x12], 4), (&[0x1a, 0, 0x3f], 4), (&[0x5a, 0, 0x3f], 8), (&[0xa0], 9),
            (&[0x9e, 0x10], 13), (&[0x43], 8), (&[0x46], 8), (&[0x4a, 1, 0, 0, 0x10], 8),
        ];
        for (start, at) in commands {
            let ask = |length| {
                let mut cdb = start.to_vec();
                cdb.resize(at, 0);
                cdb.push(length);
                if start[0] == 0x9e { crate::disk() } else { crate::cdrom(9) }.ask(&cdb)
            };
            let whole = ask(255);
            prop_assert_eq!(ask(length), &whole[..whole.len().min(length.into())]);
        }
    }
}
