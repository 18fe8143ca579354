//! Writes down all that a guest can learn of its machine, to compare one VMM with another.

mod busy;
mod e1000e;
mod platform;
mod processor;
mod sata;
mod usb;

use alloc::string::String;
use core::fmt::{Display, Write};

use runtime::io::read;
use runtime::memory::Buffer;
use runtime::virtio::scsi::{BLOCK, Controller, Options, Request};
use runtime::{boot, console, power};

use crate::reset::show_devices;

/// Lines of `KEY = VALUE`.
struct Report(String);

impl Report {
    fn text(&mut self, key: impl Display, value: impl Display) {
        writeln!(self.0, "{key} = {value}").expect("a string takes any text");
    }

    fn number(&mut self, key: impl Display, value: impl Into<u64>) {
        self.text(key, format_args!("{:#x}", value.into()));
    }

    /// A line for each bit that is set.
    fn bits(&mut self, key: impl Display, value: impl Into<u64>) {
        let value = value.into();
        for bit in (0..u64::BITS).filter(|bit| value >> bit & 1 != 0) {
            self.text(format_args!("{key} bit {bit}"), "set");
        }
    }

    fn bytes(&mut self, key: impl Display, bytes: impl IntoIterator<Item = u8>) {
        let digits = bytes.into_iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
        let digits = digits.filter_map(|digit| char::from_digit(digit.into(), 16));
        self.text(key, digits.collect::<String>());
    }

    /// A line for each 32-bit register.
    fn registers(&mut self, key: impl Display, base: u64, offsets: impl Iterator<Item = u64>) {
        for offset in offsets.step_by(4) {
            self.number(
                format_args!("{key} {offset:#x}"),
                read::<u32>(base + offset),
            );
        }
    }
}

/// With `tpm=true`, looks at the TPM and the ACPI tables instead, and with `e1000e=true` only at that
/// card. The report goes to the start of disk 0, as the serial port would take seconds. It then asks
/// `reset?`, and on `yes` does so with every device at work.
pub fn all() {
    let has_tpm = boot::option("tpm") == Some(true);
    let has_card = boot::option("e1000e") == Some(true);
    let mut report = Report(String::new());
    if has_card {
        e1000e::describe(&mut report);
    } else if has_tpm {
        show_devices();
        platform::describe_tpm(&mut report);
    } else {
        // First, so that its rings lie at the same addresses under any VMM.
        usb::describe(&mut report);
        show_devices();
        platform::describe(&mut report);
        processor::describe(&mut report);
        sata::describe(&mut report);
    }

    let text = Buffer::allocate((report.0.len() as u32).next_multiple_of(BLOCK));
    text.fill(report.0.bytes());
    Controller::start(Options::default()).run(0, &Request::write(0, 0, &[text]));

    if console::ask("reset?") == "yes" {
        if !has_card {
            busy::make_all(has_tpm);
        }
        power::reset_by_chipset();
    }
}
