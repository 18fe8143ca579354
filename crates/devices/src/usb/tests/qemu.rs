//! The same driver on QEMU's controller and on ours must see the same things.

use super::driver::*;
use super::{ADDRESS, Stent};
use crate::testing::Qemu;

fn qemu() -> Option<Qemu> {
    let qemu = Qemu::start(&["-S", "-device", "qemu-xhci,addr=3", "-device", "usb-tablet"])?;
    for (offset, value) in [(0x10, BAR), (4, 6)] {
        let address = 1 << 31 | u32::from(ADDRESS.slot) << 11 | offset;
        qemu.ask(&format!("outl 0xcf8 {address}"));
        qemu.ask(&format!("outl 0xcfc {value}"));
    }
    Some(qemu)
}

impl Machine for Qemu {
    fn read(&self, register: u64) -> u32 {
        u32::from_str_radix(&self.ask(&format!("readl {}", BAR + register)), 16).unwrap()
    }

    fn write(&self, register: u64, value: u32) {
        self.ask(&format!("writel {} {value}", BAR + register));
    }

    fn load(&self, address: u64, size: usize) -> Vec<u8> {
        Qemu::load(self, address, size)
    }

    fn store(&self, address: u64, data: &[u8]) {
        Qemu::store(self, address, data);
    }
}

fn transcript(machine: impl Machine) -> Vec<String> {
    let registers = |machine: &dyn Machine| {
        let offsets = (0..0x500).chain(0x1020..0x1240).step_by(4);
        let line = |offset| format!("{offset:#x}: {:#x}", machine.read(offset));
        offsets.map(line).collect::<Vec<_>>()
    };
    let mut lines = registers(&machine);
    let mut driver = Driver::new(machine);
    driver.start();
    driver.enumerate();
    lines.push(format!("{:x?}", &driver.get(GET_DEVICE)[..14]));

    // As edk2 and then Linux shape a control transfer, and with a split buffer.
    let setup = u64::from_le_bytes(GET_DEVICE);
    let (reads, status) = (1 << 16, (4, 0, 0, IOC));
    let split = [
        (3, BUFFER, 8, reads | CHAIN | ISP),
        (1, BUFFER + 8, 56, ISP),
    ];
    for (flags, data) in [
        (IOC, &[(3, BUFFER, 64, reads | ISP | IOC)][..]),
        (0, &[(3, BUFFER, 64, reads | ISP)]),
        (0, &split),
    ] {
        driver.submit(
            CONTROL,
            &[&[(2, setup, 8, IDT | flags)], data, &[status]].concat(),
        );
        driver.events();
    }

    driver.set(0, 3, 1, 0);
    lines.push(format!("{:x?}", driver.get([0x80, 0, 0, 0, 0, 0, 2, 0])));
    driver.ask_for_report();
    driver.command(15, 0, 3 << 16);
    driver.command(16, driver.enqueue_pointer(REPORTS), 3 << 16);
    driver.command(14, 0, 3 << 16);
    driver.command(15, 0, 5 << 16);
    lines.push(format!(
        "{:x?}",
        [0, 3].map(|id| driver.load(OUTPUT + 32 * id))
    ));
    for link in [3, 0] {
        driver.machine.write(PORTSC, POWER | 1 << 16 | link << 5);
        lines.push(format!("{:#x}", driver.machine.read(PORTSC)));
    }
    driver.events();
    for (kind, flags) in [(12, 1 << 9), (17, 0), (10, 0)] {
        driver.command(kind, 0, flags);
        lines.push(driver.endpoint_state(REPORTS).to_string());
    }
    lines.extend(driver.log.iter().map(|event| format!("{event:x?}")));

    for command in [0, 1 << 8, 1 << 9] {
        driver.machine.write(USBCMD, command);
        driver.machine.write(USBSTS, 0x18);
        lines.push(format!("{:#x}", driver.machine.read(USBSTS)));
    }
    driver.machine.write(USBCMD, 2);
    lines.extend(registers(&driver.machine));
    lines
}

#[test]
fn registers_and_events_match_qemu() {
    let Some(qemu) = qemu() else {
        return;
    };
    let (ours, theirs) = (transcript(Stent::new()), transcript(qemu));
    let pairs = ours.iter().zip(&theirs);
    let differences: Vec<_> = pairs.filter(|(ours, theirs)| ours != theirs).collect();
    assert!(
        differences.is_empty(),
        "ours, then QEMU's: {differences:#?}"
    );
    assert_eq!(ours.len(), theirs.len());
}
