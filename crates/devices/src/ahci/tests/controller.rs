use super::driver::*;
use crate::Device;
use crate::ahci::{ADDRESS, Ahci};
use crate::testing::{PciDriver, RAM_SIZE, Rig, wait_until};

/// Issues 32 queued reads of 1 MiB each, and returns once the drive has them all.
fn start_long_reads(port: &Port<'_>) -> u64 {
    let buffer = port.rig.allocate(32 << 20);
    for slot in 0..32 {
        let read = fis(0x60, 2048, 0, slot << 3);
        port.prepare(
            slot.into(),
            read,
            &[(buffer + (u64::from(slot) << 20), 1 << 20)],
        );
    }
    port.issue_queued(!0);
    crate::testing::wait_until(|| port.read(PX_CI) == 0);
    buffer
}

#[test]
fn it_is_an_ich9_that_finds_its_drives() {
    let machine = Machine::new();
    let pci = machine.pci();
    assert_eq!(pci.read_config(0, 4), 0x2922_8086);
    assert_eq!(pci.read_config(8, 4), 0x0106_0102);
    assert_eq!(pci.read_config(0x0E, 1), 0x80);
    assert_eq!((pci.capability(0x05), pci.capability(0x12)), (0x80, 0xA8));
    let global = |offset| machine.rig.read_mmio(pci.bar(5) + offset, 4);
    assert_eq!(
        [0, 4, 8, 12, 16].map(global),
        [0xC014_1F05, 1 << 31, 0, 0x3F, 0x1_0000]
    );
    assert_eq!([0x118, 0x120, 0x124].map(global), [6, 0x7F, 0xFFFF_FFFF]);
    machine.rig.write_port(pci.bar(4) + 0x10, 4, 0x128);
    assert_eq!(machine.rig.read_port(pci.bar(4) + 0x14, 4), 0x113);

    let seen = |index| {
        let port = machine.port(index);
        [PX_SSTS, PX_SIG, PX_TFD, PX_IS].map(|offset| port.read(offset))
    };
    assert_eq!(seen(DISK), [0x113, 0x101, 0x150, 0]);
    assert_eq!(seen(CDROM), [0x113, 0xEB14_0101, 0x100, 0]);
    assert_eq!(seen(5), [0, !0, 0x7F, 0]);
}

#[test]
fn every_kind_of_reset_brings_the_signature_back() {
    let machine = Machine::new();
    let port = machine.port(CDROM);
    let expect_signature = || {
        assert_eq!(port.read(PX_SIG), 0xEB14_0101);
        assert_eq!(port.received(0x40, 7), [0x34, 0, 0, 1, 1, 0x14, 0xEB]);
        port.restart();
        assert_eq!(port.packet(&[0], false, 0), Ok(vec![]));
    };
    expect_signature();

    port.write(PX_CMD, 0x10);
    port.write(PX_SCTL, 0x301);
    assert_eq!((port.read(PX_SSTS), port.read(PX_SIG)), (0, !0));
    port.write(PX_SCTL, 0x300);
    expect_signature();

    for (control, status) in [(4, 0x80), (0, 0x100)] {
        let mut frame = [0; 20];
        (frame[0], frame[15]) = (0x27, control);
        port.run(frame, &[]).unwrap();
        assert_eq!(port.read(PX_TFD), status);
    }
    expect_signature();

    port.write_global(GHC, 1);
    assert_eq!(port.read_global(GHC), 1 << 31);
    assert_eq!([PX_CMD, PX_IE, PX_SCTL].map(|at| port.read(at)), [6, 0, 0]);
    port.write(PX_CMD, 0x10);
    expect_signature();
}

#[test]
fn the_pin_follows_the_causes_and_their_masks() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    port.run(fis(0xE7, 0, 0, 0), &[]).unwrap();
    assert!(machine.rig.level(GSI));
    port.write_global(GHC, 0);
    assert!(!machine.rig.level(GSI));
    port.write_global(GHC, 2);
    port.write(PX_IE, 0);
    assert!(!machine.rig.level(GSI));
    port.write(PX_IE, 1);
    assert_eq!((machine.rig.level(GSI), port.read_global(IS)), (true, 1));
    port.write(PX_IS, 1);
    assert_eq!((machine.rig.level(GSI), port.read_global(IS)), (false, 0));
}

#[test]
fn a_driver_that_serves_one_port_per_message_gets_another() {
    let machine = Machine::new();
    let (pci, ports) = (machine.pci(), [machine.port(DISK), machine.port(CDROM)]);
    pci.write_config(0x8C, 2, 0x51);
    pci.write_config(0x82, 2, 1);
    for port in &ports {
        port.run(fis(0xE5, 0, 0, 0), &[]).unwrap();
        assert_eq!(machine.rig.take_messages(), [0x51]);
    }
    for (port, messages) in ports.iter().zip([1, 0]) {
        port.write(PX_IS, 1);
        port.write_global(IS, 1 << port.index);
        assert_eq!(machine.rig.take_messages().len(), messages);
    }
    assert_eq!(machine.rig.take_edges(GSI), 0);
}

#[test]
fn a_failed_command_halts_the_port_at_its_slot() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    for (slot, opcode) in [(3, 0xE7), (4, 0xFF), (5, 0xE7)] {
        port.prepare(slot, fis(opcode, 0, 0, 0), &[]);
    }
    port.write(PX_CI, 0b111 << 3);
    assert_eq!(port.wait(), TFES | 1);
    assert_eq!(port.read(PX_CI), 0b11 << 4);
    assert_eq!(port.read(PX_CMD) >> 8 & 0x1F, 4);
    assert_eq!(port.received(0x40, 4), [0x34, 0x40, 0x41, 4]);
    port.restart();
    port.write(PX_CI, 1 << 5);
    assert_eq!((port.wait(), port.read(PX_TFD)), (1, 0x50));
}

#[test]
fn a_buffer_that_is_short_or_outside_ram_writes_nothing() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    let first = (port.buffer, 512);
    for (regions, causes) in [
        (&[first][..], TFES | 1 << 24 | 1),
        (&[first, (RAM_SIZE - 2, 512)], HBFS),
    ] {
        port.prepare(0, fis(0x35, 0, 0, 2), regions);
        port.write(PX_CI, 1);
        assert_eq!(port.wait(), causes);
        port.restart();
    }
    assert_eq!(machine.on_disk(0, 1024), pattern(DISK, 1024));
}

#[test]
fn commands_wait_for_bus_mastering_and_for_the_end_of_a_pause() {
    let machine = Machine::new();
    let port = machine.port(DISK);
    let pci = PciDriver::new(&machine.rig, ADDRESS);
    port.prepare(0, fis(0xEC, 0, 0, 0), &[(port.buffer, 512)]);
    pci.write_config(4, 2, 2);
    port.write(PX_CI, 1);
    machine.ahci.quiesce();
    pci.write_config(4, 2, 6);
    assert_eq!(port.read(PX_CI), 1);
    machine.ahci.resume();
    assert_eq!(port.wait(), 3);
}

#[test]
fn stops_resets_and_pauses_end_after_the_io_in_flight() {
    let ways: [fn(&Machine, &Port<'_>); 5] = [
        |_, port| port.restart(),
        |_, port| port.write(PX_SCTL, 1),
        |_, port| port.write_global(GHC, 1),
        |machine, _| machine.ahci.reset(),
        |machine, _| machine.ahci.quiesce(),
    ];
    for way in ways {
        let machine = Machine::new();
        let port = machine.port(DISK);
        let buffer = start_long_reads(&port);
        way(&machine, &port);
        for slot in (0..32).rev() {
            let arrived = machine.rig.read_ram(buffer + (slot << 20), 512);
            assert_eq!(arrived, pattern(DISK, 512));
        }
    }
}

#[test]
fn it_has_a_port_for_each_drive_from_six_to_thirty() {
    let mut machine = Machine::new();
    let disk = machine.units[DISK as usize].clone();
    for (drives, ports) in [(1, 6), (7, 7), (30, 30)] {
        machine.rig = Rig::new();
        let units = vec![disk.clone(); drives];
        machine.ahci = Ahci::new(&machine.rig.platform, ADDRESS, units).unwrap();
        let register = |offset| machine.rig.read_mmio(machine.pci().bar(5) + offset, 4);
        assert_eq!(register(0) % 32 + 1, ports);
        assert_eq!(register(0x0C), (1 << ports) - 1);
        let port = machine.port(drives as u64 - 1);
        port.prepare(0, fis(0x25, 0, 0, 1), &[(port.buffer, 512)]);
        port.write(PX_CI, 1);
        wait_until(|| port.read(PX_CI) == 0);
        assert_eq!(machine.rig.read_ram(port.buffer, 512), pattern(DISK, 512));
        assert_eq!(register(0x08), 1 << (drives - 1));
    }
    let error = Ahci::new(&Rig::new().platform, ADDRESS, vec![disk; 31]).err();
    assert!(
        error
            .unwrap()
            .to_string()
            .contains("move some to `bus=scsi`")
    );
}

#[test]
fn a_buffer_ends_at_the_limit_on_regions() {
    let machine = Machine::new();
    let mut port = machine.port(DISK);
    port.tables = machine.rig.allocate(1 << 17);
    let limit = crate::ahci::command::MAX_REGIONS as usize;
    for (count, causes) in [(limit, 1), (limit + 1, HBFS)] {
        let regions = vec![(port.buffer, 512); count];
        port.prepare(0, fis(0x25, 0, 0, count as u16), &regions);
        port.write(PX_IS, !0);
        port.write(PX_CI, 1);
        assert_eq!(port.wait(), causes);
    }
}
