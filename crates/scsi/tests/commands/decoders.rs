use std::io::Write;
use std::process::{Command, Stdio};

use stent_scsi::{LogicalUnit, Sense};
use stent_testkit::require_program;

use crate::{Initiator, SHAPE, cdrom, disk};

/// Has `command` decode `data`, and looks for each of `expected` in what it prints.
#[track_caller]
fn assert_decodes(command: &[&str], data: &[u8], expected: &[&str]) {
    let package = if command[0] == "sdparm" {
        "sdparm"
    } else {
        "sg3-utils"
    };
    let Some(program) = require_program(command[0], package) else {
        return;
    };
    let mut child = Command::new(program)
        .args(&command[1..])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let hex: String = data.iter().map(|byte| format!("{byte:02x}\n")).collect();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(hex.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    let text = String::from_utf8(output.stdout).unwrap();
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in expected {
        assert!(words.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

#[test]
fn standard_inquiry() {
    let (sg_inq, inquiry) = (
        ["sg_inq", "--descriptors", "--inhex=-"],
        [0x12, 0, 0, 0, 255],
    );
    let expected = [
        "RMB=0",
        "[SPC-4]",
        "CmdQue=1",
        "type: disk",
        "identification: STENT",
        "SBC-3",
    ];
    assert_decodes(&sg_inq, &disk().ask(&inquiry), &expected);
    let expected = ["RMB=1", "type: cd/dvd", "identification: DVD-ROM"];
    assert_decodes(&["sg_inq", "--inhex=-"], &cdrom(1).ask(&inquiry), &expected);
}

#[test]
fn vital_product_data() {
    let pages: [(u8, &[&str]); 6] = [
        (0x00, &["[sv]", "[sn]", "[di]", "[bl]", "[bdc]", "[lbpv]"]),
        (0x80, &["Unit serial number: ehr1-system"]),
        (
            0x83,
            &[
                "Addressed logical unit",
                "NAA",
                "0x3eb9a59538e51f6f",
                "vendor specific: ehr1-system",
            ],
        ),
        (
            0xb0,
            &[
                "(WSNZ): 1",
                "Optimal transfer length granularity: 8 blocks",
                "Maximum transfer length: 65536 blocks",
                "Maximum unmap LBA count: 1048576",
                "Maximum unmap block descriptor count: 255",
                "Optimal unmap granularity: 128 blocks",
                "Maximum write same length: 0x40000 blocks",
            ],
        ),
        (0xb1, &["Non-rotating medium"]),
        (
            0xb2,
            &[
                "(LBPU): 1",
                "(LBPWS): 1",
                "(LBPWS10): 1",
                "(LBPRZ): 0",
                "thin provisioned",
            ],
        ),
    ];
    for (page, expected) in pages {
        let data = disk().ask(&[0x12, 1, page, 0, 255]);
        assert_decodes(&["sg_vpd", "--inhex=-"], &data, expected);
    }
}

#[test]
fn a_world_wide_name_and_a_long_serial() {
    let serial = "0123456789abcdef".repeat(4);
    let long = 0x6000_c29a_1b2c_3d4e_5f60_7182_93a4_b5c6_u128.to_be_bytes();
    let short = 0x5000_c500_15ea_71ac_u64.to_be_bytes();
    for (wwn, shown) in [
        (&long[..], "0x6000c29a1b2c3d4e5f60718293a4b5c6"),
        (&short, "0x5000c50015ea71ac"),
    ] {
        let mut unit = LogicalUnit::disk(&serial, SHAPE);
        unit.set_wwn(wwn);
        for (page, expected) in [(0x80, &[&*serial][..]), (0x83, &["NAA", shown, &serial])] {
            let data = unit.ask(&[0x12, 1, page, 0, 255]);
            assert_decodes(&["sg_vpd", "--inhex=-"], &data, expected);
        }
    }
}

#[test]
fn mode_pages() {
    let expected = ["WCE 1", "RCD 0", "D_SENSE 0", "QAM 1", "DEXCPT 1", "AWRE 0"];
    let data = disk().ask(&[0x5a, 0x10, 0x3f, 0, 0, 0, 0, 1, 0]);
    assert_decodes(&["sdparm", "--all", "--inhex=-"], &data, &expected);
    let data = disk().ask(&[0x1a, 0, 0x3f, 0, 255]);
    assert_decodes(&["sdparm", "--all", "--six", "--inhex=-"], &data, &expected);

    let data = cdrom(1).ask(&[0x5a, 0, 0x2a, 0, 0, 0, 0, 1, 0]);
    let expected = [
        "D_ROM_R 1",
        "CD_R_W 0",
        "LMT 1",
        "EJECT 1",
        "LOCK 1",
        "LS 0",
    ];
    assert_decodes(
        &["sdparm", "--all", "--pdt=5", "--inhex=-"],
        &data,
        &expected,
    );
}

#[test]
fn sense_data() {
    for (sense, expected) in [
        (
            Sense::NO_MEDIUM_TRAY_CLOSED,
            ["Not Ready", "not present - tray closed"],
        ),
        (
            Sense::NO_MEDIUM_TRAY_OPEN,
            ["Not Ready", "not present - tray open"],
        ),
        (Sense::WRITE_ERROR, ["Medium Error", "Write error"]),
        (
            Sense::UNRECOVERED_READ_ERROR,
            ["Medium Error", "Unrecovered read error"],
        ),
        (
            Sense::INVALID_OPCODE,
            ["Illegal Request", "Invalid command operation code"],
        ),
        (
            Sense::LBA_OUT_OF_RANGE,
            ["Illegal Request", "address out of range"],
        ),
        (
            Sense::INVALID_FIELD_IN_CDB,
            ["Illegal Request", "Invalid field in cdb"],
        ),
        (
            Sense::LUN_NOT_SUPPORTED,
            ["Illegal Request", "unit not supported"],
        ),
        (
            Sense::REMOVAL_PREVENTED,
            ["Illegal Request", "removal prevented"],
        ),
        (
            Sense::MEDIUM_MAY_HAVE_CHANGED,
            ["Unit Attention", "may have changed"],
        ),
        (
            Sense::UNIT_WAS_RESET,
            ["Unit Attention", "device reset function"],
        ),
        (
            Sense::CAPACITY_CHANGED,
            ["Unit Attention", "Capacity data has changed"],
        ),
        (
            Sense::RESERVATIONS_PREEMPTED,
            ["Unit Attention", "Reservations preempted"],
        ),
        (
            Sense::RESERVATIONS_RELEASED,
            ["Unit Attention", "Reservations released"],
        ),
        (
            Sense::REGISTRATIONS_PREEMPTED,
            ["Unit Attention", "Registrations preempted"],
        ),
        (
            Sense::INVALID_RELEASE,
            ["Illegal Request", "Invalid release"],
        ),
        (
            Sense::NO_ROOM_TO_REGISTER,
            ["Illegal Request", "Insufficient registration"],
        ),
        (
            Sense::invalid_field_at(2),
            ["Invalid field in cdb", "Error in Command: byte 2"],
        ),
        (
            Sense::miscompare_at(258),
            ["Miscompare during verify", "Info fld=0x102"],
        ),
        (Sense::WRITE_PROTECTED, ["Data Protect", "Write protected"]),
        (
            Sense::SPACE_ALLOCATION_FAILED,
            ["Data Protect", "Space allocation failed"],
        ),
    ] {
        let expected = ["Fixed format, current", expected[0], expected[1]];
        assert_decodes(
            &["sg_decode_sense", "--file=-"],
            &sense.fixed_format(),
            &expected,
        );
    }
}
