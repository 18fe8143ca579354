//! COM1, a 16550 UART (the PC16550D data sheet).

use alloc::string::String;
use core::fmt;

use crate::apic::{self, Trigger};
use crate::interrupts;
use crate::io::{input, output};

pub const DATA: u16 = 0x3f8;
pub const INTERRUPT_ENABLE: u16 = DATA + 1;
pub const LINE_CONTROL: u16 = DATA + 3;
pub const MODEM_CONTROL: u16 = DATA + 4;
const LINE_STATUS: u16 = DATA + 5;
pub const SCRATCH: u16 = DATA + 7;
pub const IRQ: u32 = 4;

const RECEIVE_INTERRUPT: u8 = 1 << 0;
const EIGHT_BITS: u8 = 0b11;
/// DTR, RTS, and OUT2, which connects the interrupt on a PC.
const MODEM_READY: u8 = 0b1011;
const DATA_READY: u8 = 1 << 0;
const TRANSMITTER_READY: u8 = 1 << 5;
pub const VECTOR: u8 = 0x34;

pub fn write_byte(byte: u8) {
    while input::<u8>(LINE_STATUS) & TRANSMITTER_READY == 0 {}
    output(DATA, byte);
}

/// Turns on the interrupt that [`read_byte`] sleeps on.
pub fn enable_input() {
    apic::route(IRQ, VECTOR, Trigger::Edge);
    output(LINE_CONTROL, EIGHT_BITS);
    output(MODEM_CONTROL, MODEM_READY);
    output(INTERRUPT_ENABLE, RECEIVE_INTERRUPT);
}

pub fn has_input() -> bool {
    input::<u8>(LINE_STATUS) & DATA_READY != 0
}

/// Halts until a byte arrives. Other interrupts are dropped meanwhile.
pub fn read_byte() -> u8 {
    while !has_input() {
        interrupts::wait();
        apic::end_of_interrupt();
    }
    input(DATA)
}

/// Halts until a whole line has arrived, and returns it without its newline.
pub fn read_line() -> String {
    let bytes = core::iter::repeat_with(read_byte).take_while(|&byte| byte != b'\n');
    String::from_utf8(bytes.collect()).expect("a UTF-8 line")
}

/// Prints a line, and halts until the host answers with one.
pub fn ask(question: &str) -> String {
    enable_input();
    print_line(format_args!("{question}"));
    let answer = read_line();
    output(INTERRUPT_ENABLE, 0u8);
    apic::mask(IRQ);
    interrupts::drain();
    answer
}

struct Console;

impl fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(write_byte);
        Ok(())
    }
}

#[doc(hidden)]
pub fn print_line(arguments: fmt::Arguments) {
    let _ = fmt::write(&mut Console, arguments);
    write_byte(b'\n');
}

#[macro_export]
macro_rules! println {
    ($($argument:tt)*) => {
        $crate::console::print_line(format_args!($($argument)*))
    };
}
