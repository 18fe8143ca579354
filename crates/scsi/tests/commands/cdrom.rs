use stent_block::Operation;
use stent_scsi::{Action, Sense, TrayLocked};

use crate::{DONE, Initiator, REQUEST_SENSE, TEST_UNIT_READY, cdrom};

const CD_BLOCKS: u64 = 0x1234;
const DVD_BLOCKS: u64 = 0x28_0000;

const EJECT: &[u8] = &[0x1b, 0, 0, 0, 2];
const LOAD: &[u8] = &[0x1b, 0, 0, 0, 3];
const MEDIA_EVENT: &[u8] = &[0x4a, 1, 0, 0, 0x10, 0, 0, 0, 8];

#[test]
fn reads_are_in_2048_byte_blocks() {
    let mut unit = cdrom(CD_BLOCKS);
    assert_eq!(unit.ask(&[0x25]), [0, 0, 0x12, 0x33, 0, 0, 8, 0]);
    for cdb in [
        &[0x28, 0, 0, 0, 0, 16, 0, 0, 2][..],
        &[0xa8, 0, 0, 0, 0, 16, 0, 0, 0, 2],
        &[0xbe, 0, 0, 0, 0, 16, 0, 0, 2, 0x10],
    ] {
        let operation = Operation::Read { offset: 32768 };
        assert_eq!(
            unit.run(cdb),
            Ok(Action::Io {
                operation,
                length: 4096
            })
        );
    }
    assert_eq!(
        unit.run(&[0x28, 0, 0, 0, 0x12, 0x33, 0, 0, 2]),
        Err(Sense::LBA_OUT_OF_RANGE)
    );
    assert_eq!(
        unit.run(&[0x2a, 0, 0, 0, 0, 0, 0, 0, 1]),
        Err(Sense::INVALID_OPCODE)
    );
}

#[test]
fn ejecting_and_loading_are_announced_once() {
    let mut unit = cdrom(CD_BLOCKS);
    assert_eq!(unit.ask(MEDIA_EVENT), [0, 6, 4, 0x10, 0, 2, 0, 0]);
    unit.ask(&[0x1e, 0, 0, 0, 1]);
    assert_eq!(unit.run(EJECT), Err(Sense::REMOVAL_PREVENTED));
    unit.ask(&[0x1e, 0, 0, 0, 0]);

    assert_eq!(unit.run(EJECT), DONE);
    assert_eq!(unit.run(TEST_UNIT_READY), Err(Sense::NO_MEDIUM_TRAY_OPEN));
    assert_eq!(unit.run(&[0x28]), Err(Sense::NO_MEDIUM_TRAY_OPEN));
    assert_eq!(unit.ask(MEDIA_EVENT)[4..6], [3, 1]);
    assert_eq!(unit.ask(MEDIA_EVENT)[4..6], [0, 1]);

    assert_eq!(unit.run(LOAD), DONE);
    assert_eq!(
        unit.ask(&[0x4a, 1, 0, 0, 0x02, 0, 0, 0, 8]),
        [0, 2, 0x80, 0x10]
    );
    assert_eq!(unit.ask(MEDIA_EVENT)[4..6], [2, 2]);
    assert_eq!(
        unit.run(TEST_UNIT_READY),
        Err(Sense::MEDIUM_MAY_HAVE_CHANGED)
    );
    assert_eq!(unit.run(TEST_UNIT_READY), DONE);
}

#[test]
fn the_table_of_contents_has_one_data_track() {
    let mut unit = cdrom(CD_BLOCKS);
    let toc = unit.ask(&[0x43, 0, 0, 0, 0, 0, 0, 1, 0]);
    assert_eq!(toc[..12], [0, 18, 1, 1, 0, 0x14, 1, 0, 0, 0, 0, 0]);
    assert_eq!(toc[12..], [0, 0x14, 0xaa, 0, 0, 0, 0x12, 0x34]);
    let by_time = unit.ask(&[0x43, 2, 0, 0, 0, 0, 0, 1, 0]);
    assert_eq!(
        (&by_time[9..12], &by_time[17..]),
        (&[0, 2, 0][..], &[1, 4, 10][..])
    );
    // Linux asks for the sessions in the control byte.
    let sessions = unit.ask(&[0x43, 0, 0, 0, 0, 0, 0, 0, 12, 0x40]);
    assert_eq!(sessions, [0, 10, 1, 1, 0, 0x14, 1, 0, 0, 0, 0, 0]);
    assert_eq!(unit.ask(&[0x43, 2, 2, 0, 0, 0, 0, 1, 0]).len(), 48);
    assert_eq!(unit.ask(&[0x51, 0, 0, 0, 0, 0, 0, 0, 3]), [0, 32, 0x0e]);
    assert_eq!(
        unit.ask(&[0x52, 1, 0, 0, 0, 1, 0, 0, 36])[24..28],
        [0, 0, 0x12, 0x34]
    );
}

#[test]
fn the_profile_and_current_features_follow_the_disc() {
    for (blocks, profile, current) in [
        (0, 0x00, &[0, 1, 2, 3][..]),
        (CD_BLOCKS, 0x08, &[0, 1, 2, 3, 0x10, 0x1e]),
        (DVD_BLOCKS, 0x10, &[0, 1, 2, 3, 0x10, 0x1f]),
    ] {
        let data = cdrom(blocks).ask(&[0x46, 1, 0, 0, 0, 0, 0, 1, 0]);
        assert_eq!(data[..8], [0, 0, 0, data.len() as u8 - 4, 0, 0, 0, profile]);
        let (mut rest, mut features) = (&data[8..], Vec::new());
        while !rest.is_empty() {
            features.push(rest[1]);
            rest = &rest[4 + usize::from(rest[3])..];
        }
        assert_eq!(features, current);
    }
}

#[test]
fn only_a_dvd_has_a_physical_format() {
    let cdb = [0xad, 0, 0, 0, 0, 0, 0, 0, 0, 16];
    assert_eq!(cdrom(CD_BLOCKS).run(&cdb), Err(Sense::INCOMPATIBLE_MEDIUM));
    let data = cdrom(DVD_BLOCKS).ask(&cdb);
    assert_eq!(data[..2], [8, 2]);
    assert_eq!(data[8..], [0, 3, 0, 0, 0, 0x2a, 0xff, 0xff]);
}

#[test]
fn an_atapi_drive_holds_sense_for_the_next_command() {
    let mut unit = cdrom(CD_BLOCKS);
    unit.run(&[0xff]).unwrap_err();
    assert_eq!(unit.ask(REQUEST_SENSE), Sense::NONE.fixed_format());

    unit.use_atapi();
    assert_eq!(
        unit.ask(&[0x12, 0, 0, 0, 8]),
        [5, 0x80, 0, 0x21, 31, 0, 0, 0]
    );
    unit.run(&[0xff]).unwrap_err();
    assert_eq!(
        unit.ask(REQUEST_SENSE),
        Sense::INVALID_OPCODE.fixed_format()
    );
    assert_eq!(unit.ask(REQUEST_SENSE), Sense::NONE.fixed_format());
}

#[test]
fn the_host_changes_a_disc_as_a_removal_and_an_arrival_and_asks_for_a_locked_one() {
    let mut unit = cdrom(CD_BLOCKS);
    unit.ask(&[0x1e, 0, 0, 0, 1]);
    assert_eq!(unit.change_disc(2048, false), Err(TrayLocked));
    assert_eq!(unit.ask(MEDIA_EVENT)[4..6], [1, 2]);
    assert_eq!(unit.ask(&[0x25])[..4], [0, 0, 0x12, 0x33]);

    assert_eq!(unit.change_disc(2048, true), Ok(()));
    for expected in [[3, 0], [2, 2], [0, 2]] {
        assert_eq!(unit.ask(MEDIA_EVENT)[4..6], expected);
    }
    assert_eq!(unit.run(&[0x28]), Err(Sense::MEDIUM_MAY_HAVE_CHANGED));
    assert_eq!(unit.ask(&[0x25])[..4], [0; 4]);

    assert_eq!(unit.change_disc(0, false), Ok(()));
    assert_eq!(unit.ask(MEDIA_EVENT)[4..6], [3, 0]);
    assert_eq!(unit.run(TEST_UNIT_READY), Err(Sense::NO_MEDIUM_TRAY_CLOSED));
}
