mod legacy;
mod qemu;

use std::process::Command;

use proptest::prelude::*;
use vm_memory::Bytes;

use super::dispi::{enable, register};
use super::legacy::port;
use super::*;
use crate::pci;
use crate::testing::{PciDriver, Rig};

const ADDRESS: Address = Address::new(1, 0);

struct Driver<'a> {
    pci: PciDriver<'a>,
    vga: Arc<Vga>,
}

impl<'a> Driver<'a> {
    fn new(rig: &'a Rig, preferred: (u16, u16)) -> Self {
        let vga = Vga::new(&rig.platform, ADDRESS, preferred).unwrap();
        let pci = PciDriver::enable(rig, ADDRESS);
        Self { pci, vga }
    }

    fn read(&self, at: u64, width: usize) -> u64 {
        (self.pci.rig).read_mmio(self.pci.bar(REGISTER_BAR) + at, width)
    }

    fn write(&self, at: u64, width: usize, value: u64) {
        (self.pci.rig).write_mmio(self.pci.bar(REGISTER_BAR) + at, width, value);
    }

    fn get(&self, index: u16) -> u16 {
        self.read(offset::DISPI + 2 * u64::from(index), 2) as u16
    }

    fn set(&self, index: u16, value: u16) {
        self.write(offset::DISPI + 2 * u64::from(index), 2, value.into());
    }

    /// As Linux does it.
    fn blank(&self, blank: bool) {
        let at = |port| offset::VGA + port - FIRST_VGA_PORT;
        self.write(at(port::MISC_WRITE), 1, 1);
        self.read(at(port::STATUS), 1);
        self.write(at(port::ATTRIBUTE), 1, if blank { 0 } else { 0x20 });
    }

    fn set_mode(&self, (width, height): (u16, u16), depth: u16) {
        self.blank(false);
        self.set(register::ENABLE, 0);
        self.set(register::DEPTH, depth);
        self.set(register::WIDTH, width);
        self.set(register::HEIGHT, height);
        self.set(register::ENABLE, enable::ON);
    }

    /// Writes as a guest does, with no exit.
    fn draw(&self, at: usize, bytes: &[u8]) {
        let backing = self.pci.rig.backing_at(self.pci.bar(MEMORY_BAR)).unwrap();
        backing.memory.bytes().write_slice(bytes, at).unwrap();
    }

    fn pixel(&self, x: u16, y: u16) -> u32 {
        let mut row = vec![0x55; usize::from(x) + 1];
        self.vga.read_rows(y, x + 1, &mut row);
        row[usize::from(x)] & 0xFF_FFFF
    }
}

#[test]
fn it_looks_like_qemus_vga() {
    let rig = Rig::new();
    let driver = Driver::new(&rig, (1920, 1080));
    let pci = driver.pci;
    assert_eq!(pci.read_config(pci::register::VENDOR, 4), 0x1111_1234);
    assert_eq!(pci.read_config(pci::register::REVISION, 4), 0x0300_0002);
    assert_eq!(driver.get(register::ID), 0xB0C5);
    assert_eq!(driver.get(register::MEMORY_BANKS), 256);
    assert_eq!(driver.read(offset::EXTENSION, 8), 0x1E1E_1E1E_0000_0008);
    driver.set(register::ENABLE, enable::READ_LIMITS);
    assert_eq!([1, 2, 3].map(|index| driver.get(index)), [16000, 12000, 32]);
    for (bar, sized) in [(0, 0xFF00_0008), (1, 0), (2, 0xFFFF_F000)] {
        pci.write_config(pci::register::bar(bar), 4, u32::MAX.into());
        assert_eq!(pci.read_config(pci::register::bar(bar), 4), sized);
    }
}

#[test]
fn the_edid_conforms_and_prefers_the_mode() {
    let Some(decoder) = stent_testkit::require_program("edid-decode", "edid-decode") else {
        return;
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    let widths = [640, 1280, 1366, 1920, 3840, 4095, 640, 4095];
    let heights = [480, 800, 768, 1080, 2160, 4095, 4095, 480];
    for (width, height) in widths.into_iter().zip(heights) {
        let rig = Rig::new();
        let driver = Driver::new(&rig, (width, height));
        let edid: Vec<u8> = (0..128).map(|at| driver.read(at, 1) as u8).collect();
        std::fs::write(&file, &edid).unwrap();
        let mut decode = Command::new(&decoder);
        let output = decode.arg("--check").arg(file.path()).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("EDID conformity: PASS"), "{report}");
        let first = report.split("DTD 1:").nth(1).unwrap().trim_start();
        assert!(first.starts_with(&format!("{width}x{height} ")), "{report}");

        driver.set_mode((width, height), 32);
        assert_eq!(driver.vga.size(), (width, height));
        assert!(driver.get(register::VIRTUAL_HEIGHT) >= 2 * height);
    }
}

#[test]
fn an_impossible_size_names_the_possible_ones() {
    for size in [(639, 480), (640, 479), (4096, 2160), (0, 0)] {
        let error = Vga::new(&Rig::new().platform, ADDRESS, size).err().unwrap();
        assert!(error.to_string().contains("640x480 to 4095x4095"));
    }
}

#[test]
fn every_depth_shows_its_colours_in_both_byte_orders() {
    let rig = Rig::new();
    let driver = Driver::new(&rig, (640, 480));
    rig.write_port(port::DAC_WRITE_INDEX, 1, 7);
    for level in [0x3F, 0x20, 0x01] {
        rig.write_port(port::DAC_DATA, 1, level);
    }
    for (depth, bytes, colour) in [
        (8, &[7][..], 0xFF_8204),
        (15, &[0x01, 0x7E], 0xFF_8408),
        (16, &[0x01, 0xFC], 0xFF_8208),
        (24, &[0x56, 0x34, 0x12], 0x12_3456),
        (32, &[0x56, 0x34, 0x12, 0xFF], 0x12_3456),
    ] {
        driver.set_mode((1366, 768), depth);
        let at = (767 * 1366 + 1365) * bytes.len();
        driver.write(offset::BYTE_ORDER, 4, LITTLE_ENDIAN.into());
        driver.draw(at, bytes);
        assert_eq!(driver.pixel(1365, 767), colour, "depth {depth}");
        driver.write(offset::BYTE_ORDER, 4, BIG_ENDIAN.into());
        driver.draw(at, &bytes.iter().rev().copied().collect::<Vec<_>>());
        assert_eq!(driver.pixel(1365, 767), colour, "depth {depth}");
    }
    driver.set_mode((640, 480), 8);
    driver.set(register::ENABLE, enable::ON | enable::DAC_8_BITS);
    driver.draw(0, &[7]);
    assert_eq!(driver.pixel(0, 0), 0x3F_2001);
}

#[test]
fn the_stride_and_offsets_pan_the_picture() {
    let rig = Rig::new();
    let driver = Driver::new(&rig, (640, 480));
    driver.set_mode((640, 480), 32);
    driver.set(register::VIRTUAL_WIDTH, 1000);
    driver.set(register::X_OFFSET, 3);
    driver.set(register::Y_OFFSET, 480);
    for (x, y, shown) in [(0, 0, 9), (639, 479, 9), (640, 0, 0), (0, 480, 0)] {
        driver.draw(
            4 * ((usize::from(y) + 480) * 1000 + usize::from(x) + 3),
            &[9],
        );
        assert_eq!(driver.pixel(x, y), shown);
    }
    driver.set(register::Y_OFFSET, 4000);
    assert_eq!(driver.get(register::Y_OFFSET), 0);
}

#[test]
fn blanking_and_mode_changes_hide_or_clear_the_picture() {
    let rig = Rig::new();
    let driver = Driver::new(&rig, (1280, 800));
    assert_eq!(driver.vga.size(), (1280, 800));
    driver.set_mode((800, 600), 32);
    // This way the write exits, as it does while another window hides part of the memory.
    rig.write_mmio(driver.pci.bar(MEMORY_BAR), 4, 0xAB_CDEF);
    assert_eq!(rig.read_mmio(driver.pci.bar(MEMORY_BAR) + 1, 2), 0xABCD);
    driver.blank(true);
    assert_eq!(driver.pixel(0, 0), 0);
    driver.blank(false);
    assert_eq!(driver.pixel(0, 0), 0xAB_CDEF);

    driver.set(register::ENABLE, 0);
    assert_eq!((driver.pixel(0, 0), driver.vga.size()), (0, (800, 600)));
    driver.set(register::ENABLE, enable::ON | enable::KEEP_MEMORY);
    assert_eq!(driver.pixel(0, 0), 0xAB_CDEF);
    driver.set(register::DEPTH, 4);
    assert_eq!(driver.pixel(0, 0), 0);
    driver.set_mode((800, 600), 32);
    assert_eq!(driver.pixel(0, 0), 0);
}

#[test]
fn the_ports_reach_the_same_registers() {
    let rig = Rig::new();
    let driver = Driver::new(&rig, (640, 480));
    for data_port in [0x1CF, 0x1D0] {
        rig.write_port(DISPI_PORT, 2, register::WIDTH.into());
        rig.write_port(data_port, 2, data_port);
        assert_eq!(rig.read_port(data_port, 2), data_port);
        assert_eq!(u64::from(driver.get(register::WIDTH)), data_port);
    }
    rig.write_port(port::SEQUENCER_INDEX, 2, 0xFF02);
    assert_eq!(driver.read(offset::VGA + 4, 2), 0x0F02);

    rig.write_port(0x3B4, 2, 0x5A01);
    assert_eq!(rig.read_port(port::CRTC_INDEX, 2), 0xFFFF);
    rig.write_port(port::MISC_WRITE, 1, 1);
    rig.write_port(port::CRTC_INDEX, 2, 0x8011);
    rig.write_port(port::CRTC_INDEX, 2, 0x0001);
    assert_eq!(rig.read_port(port::CRTC_DATA, 1), 0x5A, "it is locked");
    assert_eq!([0; 2].map(|_| rig.read_port(port::STATUS, 1)), [9, 0]);
}

proptest! {
    #![proptest_config(stent_testkit::seeded(64))]

    #[test]
    fn no_register_values_break_it(
        accesses in prop::collection::vec(
            (
                prop_oneof![4 => (0..11u64).prop_map(|index| 0x500 + 2 * index), 1 => 0..0x610u64],
                prop_oneof![4 => Just(2), 1 => 1..=8usize],
                prop_oneof![any::<u64>(), 0..40u64, prop::sample::select(&[4, 15, 24, 32][..])],
                prop_oneof![0x1CE..0x1D2u64, 0x3B0..0x3E0u64],
            ),
            0..60,
        ),
    ) {
        let rig = Rig::new();
        let driver = Driver::new(&rig, (640, 480));
        driver.set_mode((640, 480), 32);
        for (at, width, value, port) in accesses {
            driver.write(at, width, value);
            driver.read(at, width);
            rig.write_port(port, width.min(4), value);
            rig.read_port(port, width.min(4));
            let (width, height) = driver.vga.size();
            prop_assert!(width > 0 && height > 0);
            prop_assert!(usize::from(width) * usize::from(height) <= MIN_MEMORY_SIZE);
            driver.pixel(width - 1, height - 1);
            prop_assert_eq!(driver.pixel(0, height), 0);
        }

        driver.vga.reset();
        prop_assert_eq!(driver.vga.size(), (640, 480));
        PciDriver::enable(&rig, ADDRESS);
        driver.set_mode((800, 600), 32);
        driver.draw(4 * 801, &[1, 2, 3]);
        prop_assert_eq!(driver.pixel(1, 1), 0x03_0201);
    }
}
