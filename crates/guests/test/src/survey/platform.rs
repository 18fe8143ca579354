//! The PCI functions, the firmware's tables and the registers of the simpler devices.

use alloc::format;

use runtime::io::{read, write};
use runtime::pci::{self, Function};
use runtime::virtio::Transport;
use runtime::{acpi, apic, fw_cfg, rtc};

use super::Report;
use crate::windows::{platform::HPET, tpm};

pub(super) const VIRTIO_VENDOR: u16 = 0x1af4;
const NET_CONTROL_AND_MULTIQUEUE: u64 = 1 << 17 | 1 << 22;
pub(super) const DISPI: u64 = 0x500;
const CLASS: u8 = 0x0b;
const BRIDGE: u8 = 6;
const HEADER_SIZE: u8 = 0x40;
const OPTION_ROM: u8 = 0x30;
const EXTENDED_CONFIGURATION: u64 = 0x100;

pub(super) fn describe(report: &mut Report) {
    for function in Function::present() {
        configuration(report, function);
        if function.read::<u16>(pci::VENDOR) == VIRTIO_VENDOR {
            virtio(report, function);
        }
    }
    tables(report);
    smbios(report);
    vga(report);
    report.registers("hpet", HPET, 0..0x160);
    for index in 0..3u32 {
        write(apic::IO_BASE, index);
        report.number(format!("ioapic {index}"), read::<u32>(apic::IO_BASE + 0x10));
    }
    let divider = rtc::read(rtc::REGISTER_A) & !rtc::UPDATE_IN_PROGRESS;
    report.bytes("rtc settings", [divider, rtc::read(rtc::REGISTER_B)]);
}

/// What firmware chooses is left out: addresses, the command, the line and the chipset's settings.
pub(super) fn configuration(report: &mut Report, function: Function) {
    let key = format!("pci {:02x}.{}", function.0 >> 3, function.0 & 7);
    let is_bridge = function.read::<u8>(CLASS) == BRIDGE;
    let last = if is_bridge { HEADER_SIZE - 1 } else { u8::MAX };
    let bars = pci::BAR0..pci::BAR0 + 4 * pci::BAR_COUNT;
    function.set_bits(pci::COMMAND, pci::COMMAND_MEMORY, false);
    for offset in (0..=last).step_by(4) {
        let mut value = function.read::<u32>(offset);
        if bars.contains(&offset) || offset == OPTION_ROM {
            function.write(offset, !1u32);
            let size_and_kind = function.read(offset);
            function.write(offset, value);
            value = size_and_kind;
        }
        value &= match offset {
            pci::COMMAND => !0xffff,
            pci::INTERRUPT_LINE => !0xff,
            _ => !0,
        };
        report.number(format!("{key} {offset:#x}"), value);
    }
    let extended = read::<u32>(function.ecam() + EXTENDED_CONFIGURATION);
    report.number(format!("{key} extended"), extended);
    function.enable();
}

fn virtio(report: &mut Report, function: Function) {
    let (name, config_size) = match function.read::<u16>(pci::VENDOR + 2) {
        0x1041 => ("net", 12),
        0x1048 => ("scsi", 36),
        _ => ("rng", 0),
    };
    let transport = Transport::locate(function);
    report.bits(
        format!("virtio-{name} feature"),
        transport.offered_features(),
    );
    report.number(format!("virtio-{name} status"), transport.status());
    // QEMU shows a network card's other queues only to a driver that takes them.
    transport.negotiate(transport.offered_features() & NET_CONTROL_AND_MULTIQUEUE);
    for queue in 0..transport.queue_count() {
        report.text(
            format!("virtio-{name} queue {queue}"),
            transport.queue_size(queue),
        );
    }
    for offset in (0..config_size).step_by(4) {
        let value = transport.device_config::<u32>(offset);
        report.number(format!("virtio-{name} config {offset}"), value);
    }
}

pub(super) fn describe_tpm(report: &mut Report) {
    tables(report);
    report.registers("tpm", tpm::BASE, 0..0x80);
}

fn tables(report: &mut Report) {
    for table in acpi::tables().chain([acpi::fadt().dsdt]) {
        report.bytes(
            format!("table {}", table.signature()),
            table.0.iter().copied(),
        );
    }
}

/// QEMU's quick firmware leaves the structures in fw_cfg.
fn smbios(report: &mut Report) {
    let mut places = (0xf_0000..0x10_0000).step_by(16);
    match places.find(|&at| read::<u64>(at).to_le_bytes().starts_with(b"_SM3_")) {
        Some(anchor) => {
            let (size, start) = (read::<u32>(anchor + 12), read::<u64>(anchor + 16));
            report.bytes("smbios anchor", (anchor..anchor + 24).map(read));
            report.bytes("smbios tables", (start..start + u64::from(size)).map(read));
        }
        None => {
            report.bytes("smbios anchor", fw_cfg::file("etc/smbios/smbios-anchor"));
            report.bytes("smbios tables", fw_cfg::file("etc/smbios/smbios-tables"));
        }
    }
}

fn vga(report: &mut Report) {
    const EDID_SIZE: u64 = 128;
    const EXTENSIONS: u64 = 0x600;
    const LEGACY_WINDOW: u64 = 0xa_0000;

    let function = Function::find(0x1234, 0x1111).expect("a VGA");
    let registers = function.bar(2).address();
    let edid = |offset| read::<u8>(registers + offset);
    report.bytes("vga edid", (0..EDID_SIZE).map(edid));
    let pixels = |at| u16::from(edid(at)) | u16::from(edid(at + 2) >> 4) << 8;
    report.text(
        "vga preferred size",
        format!("{}x{}", pixels(56), pixels(59)),
    );
    for index in 0..=10 {
        let value = read::<u16>(registers + DISPI + 2 * index);
        report.number(format!("vga dispi {index}"), value);
    }
    report.registers("vga", registers, EXTENSIONS..EXTENSIONS + 8);
    write(LEGACY_WINDOW, 0x5au8);
    report.number("vga legacy window", read::<u8>(LEGACY_WINDOW));
}
