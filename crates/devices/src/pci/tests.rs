use std::sync::Arc;

use super::*;
use crate::registers::answer;
use crate::testing::{PciDriver, Rig};

const ADDRESS: Address = Address::new(5, 0);
const GSI: u8 = 21;
const MSI: usize = 0x50;
const MSIX: usize = 0x60;

/// Each BAR reads as its own index.
struct Probe(Function);

impl Device for Probe {
    fn reset(&self) {
        self.0.reset();
    }
}

impl PciDevice for Probe {
    fn function(&self) -> &Function {
        &self.0
    }

    fn read_bar(&self, bar: usize, _: u64, data: &mut [u8]) {
        answer(data, bar as u64);
    }
}

fn plug(rig: &Rig, address: Address) -> Arc<Probe> {
    let identity = Identity {
        vendor: 0x1234,
        device: 0x5678,
        revision: 1,
        class: 0x01_02_03,
    };
    let msix = MsixLayout {
        vectors: 40,
        bar: 1,
        table_offset: 0x400,
        pending_offset: 0x800,
    };
    let function = Builder::new(&rig.platform, address, identity)
        .intx()
        .bar(0, Bar::Io { size: 0x20 })
        .bar(
            1,
            Bar::Memory32 {
                size: 0x1000,
                prefetchable: false,
            },
        )
        .bar(
            2,
            Bar::Memory64 {
                size: 0x4000,
                prefetchable: true,
            },
        )
        .msi(MSI)
        .msix(MSIX, msix);
    let probe = Arc::new(Probe(function.build()));
    rig.platform.pci.plug(probe.clone());
    probe
}

#[test]
fn the_ports_and_ecam_show_the_same_functions() {
    let rig = Rig::new();
    plug(&rig, ADDRESS);
    let through_ports = |address: u64, port, width| {
        rig.write_port(0xCF8, 4, address);
        rig.read_port(port, width)
    };
    let pci = PciDriver::new(&rig, ADDRESS);
    assert_eq!(pci.read_config(0, 4), 0x5678_1234);
    assert_eq!(through_ports(0x8000_2800, 0xCFE, 2), 0x5678);
    assert_eq!(through_ports(0x8000_2808, 0xCFC, 4), 0x0102_0301);
    for absent in [0x0000_2800, 0x8000_2900, 0x8001_2800] {
        assert_eq!(through_ports(absent, 0xCFC, 4), 0xFFFF_FFFF);
    }
    assert_eq!(pci.read_config(0x100, 4), 0xFFFF_FFFF);
    assert_eq!(pci.read_config(0xFE, 4), 0xFFFF_FFFF);
}

#[test]
fn an_express_function_has_an_empty_extended_space() {
    let rig = Rig::new();
    let identity = Identity {
        vendor: 0x1234,
        device: 0x5678,
        revision: 1,
        class: 0,
    };
    let builder = Builder::new(&rig.platform, ADDRESS, identity).express(0xA0);
    let probe = Arc::new(Probe(builder.build()));
    rig.platform.pci.plug(probe.clone());
    let pci = PciDriver::new(&rig, ADDRESS);
    assert_eq!(pci.read_config(pci.capability(0x10), 4), 0x92_0010);
    for offset in [0x100, 0xFFC] {
        pci.write_config(offset, 4, 0xFFFF_FFFF);
        assert_eq!(pci.read_config(offset, 4), 0);
        probe.reset();
    }
}

#[test]
fn bars_tell_their_sizes() {
    let rig = Rig::new();
    plug(&rig, ADDRESS);
    let pci = PciDriver::enable(&rig, ADDRESS);
    let sized = [0, 1, 2, 3, 4].map(|index| {
        pci.write_config(register::bar(index), 4, 0xFFFF_FFFF);
        pci.read_config(register::bar(index), 4)
    });
    assert_eq!(
        sized,
        [0xFFFF_FFE1, 0xFFFF_F000, 0xFFFF_C00C, 0xFFFF_FFFF, 0]
    );
}

#[test]
fn a_bar_follows_each_half_of_its_address_and_the_command() {
    let rig = Rig::new();
    let probe = plug(&rig, ADDRESS);
    let pci = PciDriver::enable(&rig, ADDRESS);
    let (io, covered) = (pci.bar(0), pci.bar(1));
    assert_eq!((rig.read_port(io, 1), rig.read_mmio(covered, 1)), (0, 1));

    pci.write_config(register::bar(2), 4, covered);
    assert_eq!(rig.read_mmio(8 << 30 | covered, 1), 2);
    pci.write_config(register::bar(3), 4, 0);
    assert_eq!(rig.read_mmio(8 << 30 | covered, 1), 0xFF);
    assert_eq!(rig.read_mmio(covered, 1), 2);
    pci.write_config(register::bar(2), 4, 0xD000_0000);
    assert_eq!(rig.read_mmio(covered, 1), 1);

    pci.write_config(register::COMMAND, 2, command::IO.into());
    assert_eq!((rig.read_port(io, 1), rig.read_mmio(covered, 1)), (0, 0xFF));
    probe.reset();
    assert_eq!((rig.read_port(io, 1), pci.bar(0)), (0xFF, 0));
}

#[test]
fn a_pin_is_shared_routed_and_can_be_disabled() {
    let rig = Rig::new();
    let (first, second) = (plug(&rig, ADDRESS), plug(&rig, Address::new(9, 0)));
    let pci = PciDriver::enable(&rig, ADDRESS);
    assert_eq!(pci.read_config(register::INTERRUPT_LINE, 1), u64::from(GSI));
    first.0.set_intx(true);
    second.0.set_intx(true);
    second.0.set_intx(false);
    assert!(rig.level(GSI));

    rig.platform.pirqs.route(5, Some(10));
    assert!(rig.level(10));
    rig.platform.pirqs.route(5, Some(11));
    assert_eq!((rig.level(10), rig.level(11)), (false, true));

    pci.write_config(register::COMMAND, 2, command::INTX_DISABLE.into());
    assert_eq!((rig.level(GSI), rig.level(11)), (false, false));
    assert_eq!(pci.read_config(register::STATUS, 2), 0x18);
}

#[test]
fn a_masked_vector_is_sent_when_it_is_unmasked() {
    let rig = Rig::new();
    let probe = plug(&rig, ADDRESS);
    let pci = PciDriver::enable(&rig, ADDRESS);
    let table = pci.enable_msix();
    let pending = || rig.read_mmio(pci.bar(1) + 0x800, 8);

    rig.write_mmio(table + 33 * 16 + 12, 4, 1);
    for vector in [33, 33, 2, 40] {
        probe.0.send_message(vector);
    }
    assert_eq!((rig.take_messages(), pending()), (vec![2], 1 << 33));
    pci.write_config(MSIX + 2, 2, 0xC000);
    rig.write_mmio(table + 33 * 16 + 12, 4, 0);
    probe.0.send_message(2);
    assert_eq!((rig.take_messages(), pending()), (vec![], 1 << 33 | 1 << 2));
    pci.write_config(MSIX + 2, 2, 0x8000);
    assert_eq!((rig.take_messages(), pending()), (vec![2, 33], 0));
}

#[test]
fn msi_silences_the_pin() {
    let rig = Rig::new();
    let probe = plug(&rig, ADDRESS);
    let pci = PciDriver::enable(&rig, ADDRESS);
    probe.0.set_intx(true);
    probe.0.send_message(0);
    pci.write_config(MSI + 12, 2, 0x41);
    pci.write_config(MSI + 2, 2, 1);
    probe.0.send_message(0);
    assert_eq!((rig.take_messages(), rig.level(GSI)), (vec![0x41], false));
}

#[test]
fn an_expansion_rom_answers_while_both_of_its_switches_are_on_and_is_saved() {
    const BASE: u64 = 0xC001_0000;
    let build = |fill| {
        let rig = Rig::new();
        plug(&rig, ADDRESS);
        let rom = ExpansionRom::new(&rig.platform, ADDRESS, &[fill; 0x2000]).unwrap();
        (rig, rom)
    };
    let (rig, rom) = build(7);
    let driver = PciDriver::new(&rig, ADDRESS);
    driver.write_config(register::EXPANSION_ROM, 4, 0xFFFF_FFFE);
    assert_eq!(driver.read_config(register::EXPANSION_ROM, 4), 0xFFFF_E000);
    assert_eq!(driver.read_config(register::EXPANSION_ROM + 1, 1), 0xE0);
    for (enable, command, expected) in [(0, 2, 0xFF), (1, 0, 0xFF), (1, 2, 7)] {
        driver.write_config(register::EXPANSION_ROM, 4, BASE | enable);
        driver.write_config(register::COMMAND, 2, command);
        rig.write_mmio(BASE + 0x1FFF, 1, 9);
        assert_eq!(rig.read_mmio(BASE + 0x1FFF, 1), expected);
    }
    assert!(rig.backing_at(BASE).unwrap().read_only);

    // Another host's file differs in its contents alone.
    let (there, other) = build(8);
    assert_eq!(other.outline(), rom.outline());
    other.restore(&rom.save().unwrap()).unwrap();
    let [from, to] = [&rom, &other].map(|it| it.memories().remove(0).memory);
    from.bytes().copy_to_volatile_slice(to.bytes());
    assert_eq!(there.read_mmio(BASE, 1), 7);

    rom.reset();
    assert_eq!(driver.read_config(register::EXPANSION_ROM, 4), 0);
    assert_eq!(rig.read_mmio(BASE, 1), 0xFF);
}
