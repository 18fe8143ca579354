use std::fs::File;
use std::process::Command;

use super::driver::*;
use crate::ahci::{ADDRESS, Ahci};
use crate::storage::{DiskOptions, Unit};
use crate::testing::Rig;

const ABORTED: u8 = 0x04;
const NOT_FOUND: u8 = 0x10;

/// What hdparm makes of a drive's answer, with single spaces.
fn judged_by_hdparm(machine: &Machine, port: &Port<'_>, opcode: u8) -> Option<String> {
    let hdparm = stent_testkit::require_program("hdparm", "hdparm")?;
    let data = port.run(fis(opcode, 0, 0, 0), &[0; 512]).unwrap();
    let word = |pair: &[u8]| format!("{:02x}{:02x}\n", pair[1], pair[0]);
    let path = machine.directory.path().join("identify");
    std::fs::write(&path, data.chunks(2).map(word).collect::<String>()).unwrap();
    let mut command = Command::new(hdparm);
    let output = command
        .arg("--Istdin")
        .stdin(File::open(path).unwrap())
        .output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    Some(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no `{phrase}` in: {text}");
    }
}

#[test]
fn hdparm_reads_a_disk_and_its_changed_settings() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    let Some(text) = judged_by_hdparm(&machine, &port, 0xEC) else {
        return;
    };
    assert_says(
        &text,
        &[
            "Model Number: STENT Virtual Disk Serial Number: disk-0 Firmware Revision: 1.0",
            "LBA user addressable sectors: 268435455",
            "LBA48 user addressable sectors: 536870912",
            "Solid State Device",
            "Queue depth: 32",
            "*udma5",
            "* Write cache",
            "* FLUSH_CACHE_EXT",
            "* General Purpose Logging",
            "* WRITE_{DMA|MULTIPLE}_FUA_EXT",
            "* Native Command Queueing",
            "* Data Set Management TRIM supported (limit 8 blocks)",
            "Checksum: correct",
        ],
    );
    for (opcode, features, count) in [(0xEF, 0x82, 0), (0xEF, 3, 0x22), (0xC6, 0, 8)] {
        port.run(fis(opcode, features, 0, count), &[]).unwrap();
    }
    let text = judged_by_hdparm(&machine, &port, 0xEC).unwrap();
    assert_says(
        &text,
        &["set Write cache", "*mdma2", " udma5", "Current = 8"],
    );
}

#[test]
fn hdparm_reads_a_world_wide_name_and_the_start_of_a_long_serial() {
    let mut machine = Machine::new();
    let options = DiskOptions {
        wwn: Some(0x5000_c500_15ea_71ac_u64.to_be_bytes().into()),
        ..DiskOptions::default()
    };
    let image = machine.units[0].image().unwrap();
    let units = vec![Unit::disk_with(image, "0123456789".repeat(3), options)];
    machine.rig = Rig::new();
    machine.ahci = Ahci::new(&machine.rig.platform, ADDRESS, units).unwrap();
    if let Some(text) = judged_by_hdparm(&machine, &machine.port(DISK), 0xEC) {
        let serial = "Serial Number: 01234567890123456789 Firmware";
        let wwn = "WWN Device Identifier: 5000c50015ea71ac";
        assert_says(&text, &[serial, wwn, "Checksum: correct"]);
    }
}

#[test]
fn hdparm_reads_a_dvd_drive() {
    let machine = Machine::new();
    if let Some(text) = judged_by_hdparm(&machine, &machine.port(CDROM), 0xA1) {
        let phrases = [
            "ATAPI CD-ROM, with removable media",
            "STENT DVD-ROM",
            "12 bytes",
            "*udma5",
        ];
        assert_says(&text, &phrases);
    }
}

#[test]
fn a_pio_read_ends_with_its_setup_frame() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    assert_eq!(port.run(fis(0xEC, 0, 0, 0), &[0; 600]).unwrap().len(), 512);
    let frame = port.received(0x20, 18);
    assert_eq!(frame[..4], [0x5F, 0x60, 0x58, 0]);
    assert_eq!(frame[15..], [0x50, 0, 2]);
    assert_eq!((port.read(PX_IS), port.read(PX_TFD)), (3, 0x50));
}

#[test]
fn every_read_and_write_command_moves_the_right_sectors() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    let short = [(0x30, 0x20), (0xC5, 0xC4), (0xCA, 0xC8)];
    let long = [
        (0x34, 0x24),
        (0x39, 0x29),
        (0x35, 0x25),
        (0x3D, 0x25),
        (0xCE, 0x29),
    ];
    for (seed, &(write, read)) in (1..).zip(short.iter().chain(&long)) {
        let is_short = short.contains(&(write, read));
        let lba = if is_short { 0xABC_DEF0 } else { 0x1ABC_DEF0 };
        let command = |opcode| {
            let mut frame = fis(opcode, 0, lba, 256);
            if is_short {
                (frame[7], frame[8], frame[13]) = (0xEA, 0xFF, 0xFF);
            }
            frame
        };
        let data = pattern(seed, 1 << 17);
        assert!(port.run(command(write), &data).unwrap() == data);
        assert!(machine.on_disk(lba, data.len()) == data);
        assert!(port.run(command(read), &vec![0; data.len()]).unwrap() == data);
    }

    let mut by_geometry = fis(0x20, 0, 2, 1);
    by_geometry[7] = 0xA1;
    assert_eq!(
        port.run(by_geometry, &[0; 512]),
        Ok(machine.on_disk(64, 512))
    );
}

#[test]
fn commands_without_data_succeed_or_are_refused() {
    let machine = Machine::new();
    let (disk, read_only) = (machine.port(DISK), machine.port(READ_ONLY_DISK));
    for opcode in [
        0x40, 0x42, 0x90, 0xE0, 0xE1, 0xE2, 0xE3, 0xE6, 0xE7, 0xEA, 0xF5, 0xE5,
    ] {
        for port in [&disk, &read_only] {
            assert_eq!(
                port.run(fis(opcode, 0, 0, 1), &[]),
                Ok(vec![]),
                "{opcode:#x}"
            );
        }
    }
    assert_eq!(disk.received(0x40 + 12, 1), [0xFF]);
    for features in [0x02, 0x66] {
        assert_eq!(disk.run(fis(0xEF, features, 0, 0), &[]), Ok(vec![]));
    }
    for (frame, error) in [
        (fis(0x42, 0, SECTORS - 1, 2), NOT_FOUND),
        (fis(0x25, 0, (1 << 48) - 1, 0), NOT_FOUND),
        (fis(0xEF, 3, 0, 0x47), ABORTED),
        (fis(0xC6, 0, 0, 3), ABORTED),
        (fis(0x2F, 0, 0x30, 1), ABORTED),
        (fis(0xA0, 0, 0, 0), ABORTED),
        (fis(0xB0, 0xDA, 0xC2_4F00, 0), ABORTED),
    ] {
        assert_eq!(disk.run(frame, &[]), Err(error));
    }
    assert_eq!(read_only.run(fis(0x35, 0, 0, 1), &[0; 512]), Err(ABORTED));
}

#[test]
fn trim_frees_the_listed_ranges_or_none() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    let trim = |entries: [u64; 2]| {
        let mut list = entries.map(u64::to_le_bytes).concat();
        list.resize(512, 0);
        port.run(fis(0x06, 1, 0, 1), &list).map(|moved| moved.len())
    };
    let mut expected = pattern(DISK, 1 << 16);
    assert_eq!(trim([8 << 48, 8 << 48 | SECTORS]), Err(ABORTED));
    assert_eq!(trim([0, 0]), Ok(512));
    assert_eq!(trim([8 << 48 | 8, 16 << 48 | 64]), Ok(512));
    expected[4096..8192].fill(0);
    expected[32768..40960].fill(0);
    assert!(machine.on_disk(0, 1 << 16) == expected);
}

#[test]
fn a_full_queue_of_writes_ends_before_the_flush_behind_it() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    let data = pattern(9, 31 * 4096);
    machine.rig.write_ram(port.buffer, &data);
    for slot in 0..31 {
        let mut write = fis(0x61, 8, 1000 + 8 * slot, (slot as u16) << 3);
        write[7] |= (slot as u8 & 1) << 7;
        port.prepare(slot, write, &[(port.buffer + 4096 * slot, 4096)]);
    }
    port.prepare(31, fis(0xEA, 0, 0, 0), &[]);
    port.write(PX_SACT, !0 >> 1);
    port.write(PX_CI, !0);
    crate::testing::wait_until(|| port.read(PX_CI) == 0);
    assert_eq!((port.read(PX_SACT), port.read(PX_IS)), (0, 9));
    assert_eq!(port.received(0x58, 4), [0xA1, 0x40, 0x50, 0]);
    assert!(machine.on_disk(1000, data.len()) == data);
}

#[test]
fn a_queued_error_is_found_in_the_log() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    let directory = port.run(fis(0x2F, 0, 0, 1), &[0; 512]).unwrap();
    assert_eq!((directory[0], directory[0x20]), (1, 1));

    port.prepare(2, fis(0x60, 1, 3, 2 << 3), &[(port.buffer, 512)]);
    port.prepare(7, fis(0x60, 1, SECTORS, 7 << 3), &[(port.buffer, 512)]);
    port.issue_queued(1 << 2 | 1 << 7);
    assert_ne!(port.wait() & TFES, 0);
    assert_ne!(port.read(PX_SACT) & 1 << 7, 0);
    assert_eq!(port.read(PX_TFD), 0x1041);
    port.restart();
    let log = port.run(fis(0x2F, 0, 0x10, 1), &[0; 512]).unwrap();
    assert_eq!(log[..9], [7, 0, 0x41, NOT_FOUND, 0, 0, 0, 0x40, 0x20]);
    assert_eq!(
        log.iter().map(|&byte| u32::from(byte)).sum::<u32>() % 256,
        0
    );

    port.issue_queued(1 << 2);
    assert_eq!(port.wait() & TFES, 0);
    assert_eq!(
        machine.rig.read_ram(port.buffer, 512),
        machine.on_disk(3, 512)
    );
}

#[test]
fn each_drive_reads_its_own_disc() {
    let machine = Machine::new();
    for (index, uses_dma) in [(CDROM, false), (SECOND_CDROM, true)] {
        let port = machine.port(index);
        let inquiry = port.packet(&[0x12, 0, 0, 0, 255], uses_dma, 255).unwrap();
        assert_eq!((inquiry.len(), &inquiry[..2]), (36, &[5, 0x80][..]));
        assert_eq!(
            port.packet(&[0x12, 0, 0, 0, 36], uses_dma, 5)
                .unwrap()
                .len(),
            5
        );
        let data = port.packet(&[0x28, 0, 0, 0, 0, 1, 0, 0, 2], uses_dma, 8192);
        assert!(data.unwrap() == pattern(index, 6144)[2048..]);
        assert_eq!(port.read(PX_IS), if uses_dma { 1 } else { 3 });
        assert_eq!(port.received(0x40 + 12, 1), [3]);
    }
}

#[test]
fn a_refused_packet_leaves_its_sense() {
    let machine = Machine::new();
    let port = machine.port(CDROM);
    let past_the_end = [0x28, 0, 0, 0, 1, 0, 0, 0, 1];
    assert_eq!(port.packet(&past_the_end, true, 2048), Err(0x50));
    let sense = port.packet(&[0x03, 0, 0, 0, 18], false, 18).unwrap();
    assert_eq!((sense[2], sense[12]), (5, 0x21));

    assert_eq!(port.run(fis(0xEC, 0, 0, 0), &[0; 512]), Err(ABORTED));
    assert_eq!(port.received(0x40 + 5, 2), [0x14, 0xEB]);
}

#[test]
fn a_port_counts_its_requests() {
    const READ_DMA_EXT: u8 = 0x25;
    const WRITE_DMA_EXT: u8 = 0x35;
    const FLUSH_CACHE_EXT: u8 = 0xEA;
    let machine = Machine::new();
    let port = machine.port(DISK);
    port.run(fis(READ_DMA_EXT, 0, 0, 2), &[0; 1024]).unwrap();
    port.run(fis(WRITE_DMA_EXT, 0, 0, 1), &[0; 512]).unwrap();
    port.run(fis(FLUSH_CACHE_EXT, 0, 0, 0), &[]).unwrap();
    let queue = &machine.rig.platform.activity.disk_queues()[DISK as usize];
    assert_eq!((queue.reads, queue.read_bytes), (1, 1024));
    assert_eq!((queue.writes, queue.written_bytes), (1, 512));
    assert_eq!((queue.others, queue.in_flight), (1, 0));
}
