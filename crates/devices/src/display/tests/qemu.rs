//! The VGA BIOS sets each mode in QEMU. With those registers and the same drawing, ours must show
//! the same picture.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tempfile::TempDir;

use super::super::dispi::register;
use super::super::legacy::{attribute, crtc, graphics, port, sequencer};
use super::super::{DISPI_PORT, Vga};
use super::ADDRESS;
use super::legacy::{Card, GRAPHICS_MEMORY, TEXT_MEMORY, picture, rig};
use crate::Device;
use crate::testing::{Qemu, Rig, wait_until};

/// AX and BX for `int 10h`. The boot sector clears AX after each call.
const CALL: u64 = 0x8000;
const BOOT_SECTOR: &[&[u8]] = &[
    &[0x31, 0xC0, 0x8E, 0xD8],             // xor ax, ax; mov ds, ax
    &[0xC7, 0x06, 0x00, 0x80, 0x00, 0x00], // mov word [CALL], 0
    &[0xC6, 0x06, 0x04, 0x80, 0x01],       // mov byte [CALL + 4], 1
    &[0xFB, 0xF4],                         // sti; hlt
    &[0xA1, 0x00, 0x80],                   // mov ax, [CALL]
    &[0x85, 0xC0, 0x74, 0xF7],             // test ax, ax; jz to the sti
    &[0x8B, 0x1E, 0x02, 0x80],             // mov bx, [CALL + 2]
    &[0xCD, 0x10, 0xEB, 0xE0],             // int 10h; jmp to the start
];

impl Card for Qemu {
    fn input(&self, port: u64) -> u8 {
        u8::from_str_radix(&self.ask(&format!("inb {port}")), 16).unwrap()
    }

    fn output(&self, port: u64, value: u8) {
        self.ask(&format!("outb {port} {value}"));
    }

    fn set_dispi(&self, index: u16, value: u16) {
        self.ask(&format!("outw {DISPI_PORT} {index}"));
        self.ask(&format!("outw {} {value}", DISPI_PORT + 1));
    }

    fn peek(&self, address: u64) -> u8 {
        self.load(address, 1)[0]
    }

    fn poke(&self, address: u64, data: &[u8]) {
        self.store(address, data);
    }
}

/// Whatever is done to it is done to both cards, which must answer alike.
struct Both {
    qemu: Qemu,
    monitor: BufReader<UnixStream>,
    folder: TempDir,
    rig: Rig,
    vga: std::sync::Arc<Vga>,
    random: TestRng,
}

impl Card for Both {
    fn input(&self, port: u64) -> u8 {
        self.rig.input(port);
        self.qemu.input(port)
    }

    fn output(&self, port: u64, value: u8) {
        self.rig.output(port, value);
        self.qemu.output(port, value);
    }

    fn set_dispi(&self, index: u16, value: u16) {
        self.rig.set_dispi(index, value);
        self.qemu.set_dispi(index, value);
    }

    fn peek(&self, address: u64) -> u8 {
        let theirs = self.qemu.peek(address);
        assert_eq!(self.rig.peek(address), theirs, "at {address:#x}");
        theirs
    }

    fn poke(&self, address: u64, data: &[u8]) {
        self.rig.poke(address, data);
        self.qemu.poke(address, data);
    }
}

impl Both {
    fn start() -> Option<Self> {
        let folder = TempDir::new().unwrap();
        let [disk, socket] = ["disk", "monitor"].map(|name| folder.path().join(name));
        let mut image = BOOT_SECTOR.concat();
        image.resize(1 << 20, 0);
        image[510..512].copy_from_slice(&[0x55, 0xAA]);
        fs::write(&disk, image).unwrap();
        let listener = UnixListener::bind(&socket).unwrap();
        let drive = format!("format=raw,file={}", disk.display());
        let monitor = format!("unix:{}", socket.display());
        let qemu = Qemu::start(&["-vga", "std", "-drive", &drive, "-qmp", &monitor])?;
        wait_until(|| qemu.peek(CALL + 4) == 1);
        let rig = rig();
        let mut this = Self {
            qemu,
            monitor: BufReader::new(listener.accept().unwrap().0),
            folder,
            vga: Vga::with_legacy_window(&rig.platform, ADDRESS, (640, 480)).unwrap(),
            rig,
            random: TestRng::deterministic_rng(RngAlgorithm::XorShift),
        };
        this.command(serde_json::json!({"execute": "qmp_capabilities"}));
        Some(this)
    }

    fn command(&mut self, command: serde_json::Value) {
        writeln!(self.monitor.get_mut(), "{command}").unwrap();
        let mut replies = (&mut self.monitor).lines().map(Result::unwrap);
        let reply = replies.find(|it| it.contains("\"return\"") || it.contains("\"error\""));
        assert!(reply.unwrap().contains("\"return\""));
    }

    /// Modes from 0x100 are VBE's.
    fn set_mode(&self, mode: u16) {
        let (theirs, ours) = (&self.qemu, &self.rig);
        let call = match mode {
            ..0x100 => u32::from(mode),
            _ => u32::from(mode) << 16 | 0x4F02,
        };
        theirs.ask(&format!("writel {CALL} {call}"));
        wait_until(|| theirs.load(CALL, 2) == [0, 0]);

        self.vga.reset();
        ours.output(port::MISC_WRITE, theirs.input(port::MISC_READ));
        let sets = [
            (port::SEQUENCER_INDEX, 5),
            (port::GRAPHICS_INDEX, 9),
            (port::CRTC_INDEX, 0x19),
        ];
        for (port, count) in sets {
            (0..count).for_each(|index| ours.set(port, index, theirs.get(port, index)));
        }
        for index in 0..=attribute::COLOUR_SELECT {
            theirs.input(port::STATUS);
            theirs.output(port::ATTRIBUTE, index);
            self.set_attribute(index, theirs.input(port::ATTRIBUTE_READ));
        }
        theirs.output(port::DAC_READ_INDEX, 0);
        (0..3 * 256).for_each(|_| ours.output(port::DAC_DATA, theirs.input(port::DAC_DATA)));
        for index in 1..=4 {
            theirs.ask(&format!("outw {DISPI_PORT} {index}"));
            let value = theirs.ask(&format!("inw {}", DISPI_PORT + 1));
            ours.set_dispi(index, u16::from_str_radix(&value, 16).unwrap());
        }
    }

    fn noise(&mut self, size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        self.random.fill_bytes(&mut bytes);
        bytes
    }

    fn scribble(&mut self, address: u64, size: usize) {
        let bytes = self.noise(size);
        self.poke(address, &bytes);
    }

    fn scribble_on_planes(&mut self, size: usize) {
        for plane in 0..4 {
            self.set(port::SEQUENCER_INDEX, sequencer::WRITTEN_PLANES, 1 << plane);
            self.scribble(GRAPHICS_MEMORY, size);
        }
    }

    #[track_caller]
    fn compare(&mut self, what: &str, size: (u16, u16)) {
        let file = self.folder.path().join("screen.ppm");
        self.command(serde_json::json!({"execute": "screendump", "arguments": {"filename": file}}));
        let file = fs::read(file).unwrap();
        let header = format!("P6\n{} {}\n255\n", size.0, size.1);
        let theirs = file.strip_prefix(header.as_bytes()).expect(what);
        assert_eq!(self.vga.size(), size, "{what}");
        let ours = picture(&self.vga);
        assert!(ours.iter().any(|&pixel| pixel != ours[0]), "{what}");
        // We fill the low bits of a narrow level more evenly.
        let differs = |(ours, &[red, green, blue]): (&u32, &[u8; 3])| {
            (ours ^ u32::from_be_bytes([0, red, green, blue])) & 0xF8_F8F8 != 0
        };
        let first = ours.iter().zip(theirs.as_chunks().0).position(differs);
        let width = usize::from(size.0);
        assert_eq!(first.map(|at| (at % width, at / width)), None, "{what}");
    }
}

#[test]
fn text_matches_qemu() {
    let Some(mut both) = Both::start() else {
        return;
    };
    both.set_mode(3);
    let fonts = both.noise(24 << 10);
    both.load_fonts(&fonts);
    // QEMU's cursor blinks, its blinking text has a bright background, and it joins up shading too.
    both.set(port::CRTC_INDEX, crtc::CURSOR_START, 0x20);
    both.set_attribute(attribute::MODE, 0x04);
    let mut text = both.noise(16 << 10);
    let shading = text.iter_mut().filter(|code| (0xB0..0xC0).contains(*code));
    shading.for_each(|code| *code += 0x10);
    both.poke(TEXT_MEMORY, &text);
    (0..16).for_each(|at| _ = both.peek(TEXT_MEMORY + at));
    both.compare("80x25", (720, 400));

    both.set(port::SEQUENCER_INDEX, sequencer::FONTS, 0b10_0001);
    both.set(port::CRTC_INDEX, crtc::START, 3);
    both.compare("two fonts, scrolled", (720, 400));
    both.set(port::SEQUENCER_INDEX, sequencer::CLOCKING, 1);
    both.set(port::CRTC_INDEX, crtc::LAST_SCAN, 7);
    both.compare("80x50 of 8 dots", (640, 400));
    both.set(port::CRTC_INDEX, crtc::LINE_COMPARE, 63);
    both.compare("split", (640, 400));
}

#[test]
fn graphics_match_qemu() {
    let Some(mut both) = Both::start() else {
        return;
    };
    for mode in [4, 6] {
        both.set_mode(mode);
        both.scribble(TEXT_MEMORY, 16 << 10);
        both.compare(&format!("CGA mode {mode}"), (640, 400));
    }
    for (mode, size) in [(0xD, (640, 400)), (0x10, (640, 350)), (0x12, (640, 480))] {
        both.set_mode(mode);
        both.scribble_on_planes(38_400);
        both.compare(&format!("mode {mode:#x}"), size);
    }
    for _ in 0..1000 {
        let [planes, index, value, from, to, byte] = both.noise(6).try_into().unwrap();
        both.set(port::SEQUENCER_INDEX, sequencer::WRITTEN_PLANES, planes);
        match index % 9 {
            graphics::MISC => {}
            graphics::MODE => both.set(port::GRAPHICS_INDEX, graphics::MODE, value & 0x0B),
            index => both.set(port::GRAPHICS_INDEX, index, value),
        }
        both.peek(GRAPHICS_MEMORY + u64::from(from));
        both.poke(GRAPHICS_MEMORY + u64::from(to), &[byte]);
    }
    both.compare("every write mode", (640, 480));

    both.set_mode(0x13);
    both.scribble(GRAPHICS_MEMORY, 64_000);
    (0..16).for_each(|at| _ = both.peek(GRAPHICS_MEMORY + at));
    both.compare("mode 0x13", (640, 400));
    both.set(port::SEQUENCER_INDEX, sequencer::MEMORY_MODE, 6);
    both.set(port::CRTC_INDEX, crtc::UNDERLINE, 0);
    both.set(port::CRTC_INDEX, crtc::MODE, 0xE3);
    both.set(port::CRTC_INDEX, crtc::START, 9);
    both.scribble_on_planes(20 << 10);
    both.compare("mode X", (640, 400));
    both.set(port::CRTC_INDEX, crtc::LAST_SCAN, 1);
    both.set(port::CRTC_INDEX, crtc::LINE_COMPARE, 63);
    both.compare("mode X, split", (640, 400));
}

#[test]
fn banked_vbe_modes_match_qemu() {
    let Some(mut both) = Both::start() else {
        return;
    };
    for mode in [0x101, 0x110, 0x111, 0x112] {
        both.set_mode(mode);
        for bank in 0..2 {
            both.set_dispi(register::BANK, bank);
            both.scribble(GRAPHICS_MEMORY, 4096);
            both.peek(GRAPHICS_MEMORY + 5);
            both.peek(TEXT_MEMORY);
        }
        both.compare(&format!("mode {mode:#x}"), (640, 480));
    }
}
