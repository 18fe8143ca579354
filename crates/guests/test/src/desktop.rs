//! A guest with a screen and a keyboard, for tests that watch and type from outside.

use alloc::vec::Vec;
use core::time::Duration;

use runtime::io::{input, output, read, write};
use runtime::memory::{Buffer, PAGE};
use runtime::pci::{self, Function};
use runtime::virtio::scsi::{BLOCK, Controller, Options, Request};
use runtime::{acpi, apic, console, interrupts, power, println, ring0};

const BOCHS_VGA: (u16, u16) = (0x1234, 0x1111);
const SIZE: (u16, u16) = (64, 48);
const DISPI_INDEX: u16 = 0x1ce;
const DISPI_DATA: u16 = 0x1cf;
const DISPI_WIDTH: u16 = 1;
const DISPI_HEIGHT: u16 = 2;
const DISPI_DEPTH: u16 = 3;
const DISPI_ENABLE: u16 = 4;
const ON_AND_LINEAR: u16 = 0x41;
const VGA_ATTRIBUTE: u16 = 0x3c0;
const UNBLANKED: u8 = 1 << 5;

const KEYBOARD_DATA: u16 = 0x60;
const KEYBOARD_STATUS: u16 = 0x64;
const OUTPUT_FULL: u8 = 1 << 0;
const WRITE_MODE: u8 = 0x60;
/// To scan code set 1, with no interrupts.
const TRANSLATE: u8 = 1 << 6;

const HV_CRASH_P0: u32 = 0x4000_0100;
const HV_CRASH_CONTROL: u32 = 0x4000_0105;
const HV_CRASH_NOTIFY: u64 = 1 << 63;
const EMPTY_PORT: u16 = 0x2e8;
const POLL: Duration = Duration::from_millis(2);

/// Prints `ready`, then obeys lines of serial input, and prints `done` after each:
///
/// | Line | Does |
/// |---|---|
/// | `draw RGB` | fills a 64x48 screen with that colour, and its first pixel with white |
/// | `keys COUNT` | reads that many bytes of scan codes, and prints them |
/// | `button` | waits for a press of the power button, and ignores it |
/// | `probe` | reads port 0x2e8, where there is nothing |
/// | `crash CODE` | reports a crash through Hyper-V's registers, with parameters 1, 2, 3 and all ones |
/// | `write BBTNNNNN` | fills page NNNNN of SCSI target T with the byte BB, and flushes it |
/// | `read TNNNNN` | prints the first byte of that page |
/// | `churn COUNT` | until the next line, writes step S's number to page 17 * (S % COUNT) of target 0, checking what was there; then prints how many steps it made |
/// | `reboot`, `off` | as they say |
///
/// Numbers are hexadecimal.
pub fn obey() {
    output(KEYBOARD_STATUS, WRITE_MODE);
    output(KEYBOARD_DATA, TRANSLATE);
    let fadt = acpi::fadt();
    power::enable_acpi();
    output(fadt.pm1_enable, power::POWER_BUTTON);
    console::enable_input();
    let mut disks = None;
    println!("ready");
    loop {
        let line = console::read_line();
        let (verb, number) = line.split_once(' ').unwrap_or((&line, "0"));
        let number = u32::from_str_radix(number, 16).expect("a hexadecimal number");
        match verb {
            "draw" => draw(number),
            "keys" => {
                let codes: Vec<_> = (0..number).map(|_| scan_code()).collect();
                println!("{codes:02x?}");
            }
            "button" => {
                wait_for(|| input::<u16>(fadt.pm1_status) & power::POWER_BUTTON != 0);
                output(fadt.pm1_status, power::POWER_BUTTON);
            }
            "probe" => _ = input::<u8>(EMPTY_PORT),
            "crash" => crash(number.into()),
            "write" => disks.get_or_insert_with(Disks::start).write(number),
            "read" => disks.get_or_insert_with(Disks::start).read(number),
            "churn" => disks.get_or_insert_with(Disks::start).churn(number),
            "reboot" => power::reset_by_chipset(),
            "off" => return,
            other => panic!("no command is called {other:?}"),
        }
        println!("done");
    }
}

struct Disks {
    controller: Controller,
    page: Buffer,
}

impl Disks {
    const BLOCKS: u32 = PAGE as u32 / BLOCK;

    fn start() -> Self {
        Self {
            controller: Controller::start(Options::default()),
            page: Buffer::allocate(PAGE as u32),
        }
    }

    /// The target, which is ready, and the block.
    fn find(&mut self, place: u32) -> (u8, u32) {
        let target = (place >> 20 & 0xf) as u8;
        self.controller.ready(target);
        (target, (place & 0xf_ffff) * Self::BLOCKS)
    }

    fn write(&mut self, place: u32) {
        let (target, block) = self.find(place);
        self.page.fill(core::iter::repeat((place >> 24) as u8));
        (self.controller).run(0, &Request::write(target, block, &[self.page]));
        self.controller.run(0, &Request::flush(target));
    }

    fn read(&mut self, place: u32) {
        let (target, block) = self.find(place);
        (self.controller).run(0, &Request::read(target, block, &[self.page]));
        println!("{:02x}", read::<u8>(self.page.address));
    }

    fn churn(&mut self, count: u32) {
        self.find(0);
        self.page.fill(core::iter::repeat(0));
        let requests = [Request::read, Request::write].map(|make| make(0, 0, &[self.page]));
        let mut step = 0;
        while !console::has_input() {
            let block = 17 * (step % count) * Self::BLOCKS;
            requests.iter().for_each(|request| request.move_to(block));
            if step >= count {
                self.controller.run(0, &requests[0]);
                assert_eq!(read::<u32>(self.page.address), step - count);
            }
            write(self.page.address, step);
            self.controller.run(0, &requests[1]);
            step += 1;
        }
        self.controller.run(0, &Request::flush(0));
        println!("{step}");
    }
}

fn draw(colour: u32) {
    let vga = Function::find(BOCHS_VGA.0, BOCHS_VGA.1).expect("a display");
    vga.set_bits(pci::COMMAND, pci::COMMAND_MEMORY, true);
    for (register, value) in [
        (DISPI_WIDTH, SIZE.0),
        (DISPI_HEIGHT, SIZE.1),
        (DISPI_DEPTH, 32),
        (DISPI_ENABLE, ON_AND_LINEAR),
    ] {
        output(DISPI_INDEX, register);
        output(DISPI_DATA, value);
    }
    // The port takes an index and a value by turns.
    output(VGA_ATTRIBUTE, UNBLANKED);
    output(VGA_ATTRIBUTE, 0u8);
    let pixels = u64::from(SIZE.0 * SIZE.1);
    let frame = vga.bar(0).map(4 * pixels);
    (0..pixels).for_each(|pixel| write(frame + 4 * pixel, colour));
    write(frame, 0xff_ffffu32);
}

fn scan_code() -> u8 {
    wait_for(|| input::<u8>(KEYBOARD_STATUS) & OUTPUT_FULL != 0);
    input(KEYBOARD_DATA)
}

fn crash(code: u64) {
    for (register, value) in (HV_CRASH_P0..).zip([code, 1, 2, 3, u64::MAX]) {
        ring0::write_msr(register, value);
    }
    ring0::write_msr(HV_CRASH_CONTROL, HV_CRASH_NOTIFY);
}

fn wait_for(mut condition: impl FnMut() -> bool) {
    while !condition() {
        if interrupts::wait_timeout(POLL).is_some() {
            apic::end_of_interrupt();
        }
    }
}
