use std::io;

use stent_block::{IoError, Operation};
use stent_scsi::{Action, Cdb, DiskShape, LogicalUnit, Sense, execute_on_missing_lun};

use crate::{DISK_BLOCKS, DONE, Initiator, REQUEST_SENSE, SHAPE, TEST_UNIT_READY, cdb_16, disk};

const READ_CAPACITY_16: &[u8] = &[0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 32];
const SENSE_CACHING_PAGE: &[u8] = &[0x1a, 0x08, 0x08, 0, 255];

fn io(operation: Operation, length: u64) -> Result<Action, Sense> {
    Ok(Action::Io { operation, length })
}

fn write(offset: u64, length: u64, fua: bool) -> Result<Action, Sense> {
    io(Operation::Write { offset, fua }, length)
}

#[test]
fn every_size_of_read_and_write_finds_its_blocks() {
    let (offset, length) = (0x08_0203 * 512, 4 * 512);
    for (cdb, can_force) in [
        (&[0x08, 0x08, 2, 3, 4][..], false),
        (&[0x28, 0x08, 0, 8, 2, 3, 0, 0, 4], true),
        (&[0xa8, 0x08, 0, 8, 2, 3, 0, 0, 0, 4], true),
        (&cdb_16(0x88, 0x08, 0x08_0203, 4), true),
    ] {
        let mut cdb = cdb.to_vec();
        assert_eq!(disk().run(&cdb), io(Operation::Read { offset }, length));
        cdb[0] += 2;
        assert_eq!(disk().run(&cdb), write(offset, length, can_force));
    }
    assert_eq!(disk().run(&[0x0a, 0, 0, 0, 0]), write(0, 256 * 512, false));
    assert_eq!(disk().run(&[0x2a]), DONE);
    assert_eq!(disk().run(&[0x35]), io(Operation::Flush, 0));
    assert_eq!(disk().run(&[0x91]), io(Operation::Flush, 0));
    assert_eq!(disk().run(&[0x1b]), io(Operation::Flush, 0));
}

#[test]
fn commands_stop_at_the_last_block() {
    for opcode in [0x88, 0x8a, 0x8f, 0x91, 0x93] {
        let run = |block| disk().send(&cdb_16(opcode, 0, block, 2), &[0; 512]);
        run(DISK_BLOCKS - 2).unwrap();
        for block in [DISK_BLOCKS - 1, 1 << 55, u64::MAX] {
            assert_eq!(run(block), Err(Sense::LBA_OUT_OF_RANGE));
        }
    }
}

#[test]
fn capacity_past_2_tib_needs_the_long_command() {
    assert_eq!(disk().ask(&[0x25]), [0, 0x3f, 0xff, 0xff, 0, 0, 2, 0]);
    let mut large = LogicalUnit::disk(
        "a",
        DiskShape {
            size: 4 << 40,
            ..SHAPE
        },
    );
    assert_eq!(large.ask(&[0x25]), [0xff, 0xff, 0xff, 0xff, 0, 0, 2, 0]);
    let expected = [
        0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff, 0, 0, 2, 0, 0, 3, 0x80, 0,
    ];
    assert_eq!(large.ask(READ_CAPACITY_16)[..16], expected);
}

#[test]
fn a_read_only_disk_says_so_and_refuses_changes() {
    let mut unit = LogicalUnit::disk(
        "a",
        DiskShape {
            read_only: true,
            ..SHAPE
        },
    );
    assert_eq!(unit.ask(SENSE_CACHING_PAGE)[2], 0x90);
    assert_eq!(unit.ask(READ_CAPACITY_16)[14], 0);
    for opcode in [0x0a, 0x2a, 0xaa, 0x8a, 0x41, 0x93, 0x42] {
        assert_eq!(unit.run(&[opcode]), Err(Sense::WRITE_PROTECTED));
    }
}

#[test]
fn turning_the_cache_off_flushes_and_makes_writes_durable_even_after_a_reset() {
    let mut unit = disk();
    let mut page = unit.ask(SENSE_CACHING_PAGE)[4..].to_vec();
    page[2] &= !0x04;
    // Windows sends a block descriptor that holds only the block size.
    let list = [&[0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 2, 0], &page[..]].concat();
    let select = [0x15, 0x10, 0, 0, list.len() as u8];

    let mut other_bit = list.clone();
    other_bit[14] |= 0x01;
    assert_eq!(
        unit.send(&select, &other_bit),
        Err(Sense::INVALID_FIELD_IN_PARAMETERS)
    );
    assert_eq!(
        unit.send(&[0x15, 0x10, 0, 0, 20], &list),
        Err(Sense::PARAMETER_LIST_LENGTH_ERROR)
    );
    assert_eq!(unit.run(&cdb_16(0x8a, 0, 0, 1)), write(0, 512, false));

    assert_eq!(unit.send(&select, &list), io(Operation::Flush, 0));
    assert_eq!(unit.ask(SENSE_CACHING_PAGE)[4..], page);
    assert_eq!(unit.run(&cdb_16(0x8a, 0, 0, 1)), write(0, 512, true));

    unit.reset_by_initiator();
    unit.ask(&[0x12, 0, 0, 0, 36]);
    assert_eq!(unit.run(TEST_UNIT_READY), Err(Sense::UNIT_WAS_RESET));
    unit.reset();
    assert_eq!(unit.run(&cdb_16(0x8a, 0, 0, 1)), write(0, 512, true));
}

#[test]
fn what_mode_sense_gives_mode_select_takes() {
    let mut unit = disk();
    for long_lba in [0, 0x10] {
        let list = unit.ask(&[0x5a, long_lba, 0x3f, 0, 0, 0, 0, 1, 0]);
        let select = [0x55, 0x10, 0, 0, 0, 0, 0, 0, list.len() as u8];
        assert_eq!(unit.send(&select, &list), DONE);
    }
}

#[test]
fn unmap_checks_every_range_before_freeing_any() {
    let unmap = |extents: &[(u64, u32)]| {
        let length = 16 * extents.len() as u8;
        let mut list = vec![0, length + 6, 0, length, 0, 0, 0, 0];
        for (block, count) in extents {
            list.extend([&block.to_be_bytes()[..], &count.to_be_bytes(), &[0; 4]].concat());
        }
        disk().send(&[0x42, 0, 0, 0, 0, 0, 0, 0, length + 8], &list)
    };
    let ranges = vec![512..1536, 5120..5632];
    assert_eq!(
        unmap(&[(1, 2), (7, 0), (10, 1)]),
        io(Operation::Discard { ranges }, 0)
    );
    assert_eq!(unmap(&[]), DONE);
    assert_eq!(
        unmap(&[(1, 2), (DISK_BLOCKS, 1)]),
        Err(Sense::LBA_OUT_OF_RANGE)
    );
    assert_eq!(
        unmap(&[(0, 1 << 20), (0, 1)]),
        Err(Sense::INVALID_FIELD_IN_PARAMETERS)
    );
}

#[test]
fn write_same_unmaps_only_zeros() {
    let (range, fua) = (512..1536, false);
    let zeroes = |unmap| {
        io(
            Operation::WriteZeroes {
                range: range.clone(),
                unmap,
                fua,
            },
            0,
        )
    };
    assert_eq!(
        disk().send(&cdb_16(0x93, 0x08, 1, 2), &[0; 512]),
        zeroes(true)
    );
    assert_eq!(
        disk().send(&[0x41, 0, 0, 0, 0, 1, 0, 0, 2], &[0; 512]),
        zeroes(false)
    );
    assert_eq!(disk().run(&cdb_16(0x93, 0x09, 1, 2)), zeroes(true));
    let pattern = vec![7; 512];
    let action = disk().send(&cdb_16(0x93, 0x08, 1, 2), &pattern);
    assert_eq!(
        action,
        io(
            Operation::Fill {
                range,
                pattern,
                fua
            },
            0
        )
    );
    assert_eq!(
        disk().run(&cdb_16(0x93, 0, 1, 0)),
        Err(Sense::INVALID_FIELD_IN_CDB)
    );
}

#[test]
fn host_errors_become_sense() {
    for (operation, kind, sense) in [
        ("read", io::ErrorKind::Other, Sense::UNRECOVERED_READ_ERROR),
        ("flush", io::ErrorKind::Other, Sense::WRITE_ERROR),
        (
            "write",
            io::ErrorKind::StorageFull,
            Sense::SPACE_ALLOCATION_FAILED,
        ),
    ] {
        let error = IoError {
            path: "a".into(),
            operation,
            offset: None,
            cause: kind.into(),
        };
        assert_eq!(disk().fail(&error), sense);
    }
}

#[test]
fn only_lun_0_exists() {
    let missing = |cdb| execute_on_missing_lun(&Cdb::new(cdb));
    let report_luns = &[0xa0, 0, 0, 0, 0, 0, 0, 0, 1, 0];
    let expected = [&[0, 0, 0, 8][..], &[0; 12]].concat();
    assert_eq!(disk().ask(report_luns), expected);
    assert_eq!(missing(report_luns), Ok(expected));
    assert_eq!(missing(&[0x12, 0, 0, 0, 1]), Ok(vec![0x7f]));
    assert_eq!(missing(TEST_UNIT_READY), Err(Sense::LUN_NOT_SUPPORTED));
    assert_eq!(missing(REQUEST_SENSE).unwrap()[12], 0x25);
}

#[test]
fn long_serials_stay_distinct_in_a_page_that_vioscsi_can_read() {
    let pages = ["1", "2"]
        .map(|end| LogicalUnit::disk(&("é".repeat(200) + end), SHAPE).ask(&[0x12, 1, 0x83, 4, 0]));
    assert!(pages[0].len() < 256);
    assert_ne!(pages[0], pages[1]);
}

#[test]
fn a_4kn_disk_counts_in_its_own_blocks() {
    let mut unit = LogicalUnit::disk(
        "a",
        DiskShape {
            block_size: 4096,
            ..SHAPE
        },
    );
    let capacity = [0, 0, 0, 0, 0, 0x07, 0xff, 0xff, 0, 0, 0x10, 0, 0, 0];
    assert_eq!(unit.ask(READ_CAPACITY_16)[..14], capacity);
    assert_eq!(
        unit.run(&cdb_16(0x8a, 0, 3, 2)),
        write(3 * 4096, 8192, false)
    );
    let limits = unit.ask(&[0x12, 1, 0xb0, 0, 64]);
    assert_eq!((&limits[8..12], limits[31]), (&[0, 0, 0x20, 0][..], 16));
    let short_block = unit.send(&cdb_16(0x93, 0, 0, 1), &[0; 512]);
    assert_eq!(short_block, Err(Sense::PARAMETER_LIST_LENGTH_ERROR));
}

#[test]
fn the_list_of_commands_has_exactly_those_that_work() {
    for is_shared in [false, true] {
        let mut unit = LogicalUnit::disk("a", DiskShape { is_shared, ..SHAPE });
        let list = unit.ask(&[0xa3, 0x0c, 0, 0, 0, 0, 0, 0, 0x10, 0]);
        for opcode in 0..=255 {
            let entry = list[4..].chunks(8).find(|entry| entry[0] == opcode);
            let works = unit.run(&[opcode]) != Err(Sense::INVALID_OPCODE);
            assert_eq!(entry.is_some(), works, "{opcode:#x}");
            let length = [6, 10, 10, 0, 16, 12, 0, 0][usize::from(opcode >> 5)];
            assert!(entry.is_none_or(|entry| entry[7] == length), "{opcode:#x}");
        }
        assert_eq!(list[4..].chunks(8).any(|entry| entry[0] == 0x5f), is_shared);
    }
}

#[test]
fn no_unit_attention_hides_another() {
    let mut unit = disk();
    assert!(unit.resize(2 * SHAPE.size) && unit.resize(3 * SHAPE.size));
    unit.reset_by_initiator();
    assert_eq!(unit.run(TEST_UNIT_READY), Err(Sense::UNIT_WAS_RESET));
    assert_eq!(unit.run(TEST_UNIT_READY), Err(Sense::CAPACITY_CHANGED));
    assert_eq!(unit.ask(&[0x25])[..4], [0, 0xbf, 0xff, 0xff]);
}

#[test]
fn a_command_may_reach_each_limit_and_not_pass_it() {
    let blocks = |mib: u32| mib << 11;
    let unmap = |count: usize, blocks: u32| {
        let range = [&[0; 8][..], &blocks.to_be_bytes(), &[0; 4]].concat();
        let [all, after_length, ranges] =
            [8, 6, 0].map(|it| ((16 * count + it) as u16).to_be_bytes());
        let list = [&after_length[..], &ranges, &[0; 4], &range.repeat(count)].concat();
        disk().send(&[0x42, 0, 0, 0, 0, 0, 0, all[0], all[1]], &list)
    };
    for excess in [0, 1] {
        for (opcode, mib) in [(0x88, 32), (0x8a, 32), (0x93, 128)] {
            let outcome = disk().send(&cdb_16(opcode, 0, 0, blocks(mib) + excess), &[0; 512]);
            assert_eq!(
                outcome.err(),
                (excess > 0).then_some(Sense::INVALID_FIELD_IN_CDB)
            );
        }
        for outcome in [
            unmap(255 + excess as usize, 1),
            unmap(1, blocks(512) + excess),
        ] {
            assert_eq!(
                outcome.err(),
                (excess > 0).then_some(Sense::INVALID_FIELD_IN_PARAMETERS)
            );
        }
    }
}
