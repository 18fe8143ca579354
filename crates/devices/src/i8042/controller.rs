//! The controller's commands, and its choice of the next byte for the guest.

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::keyboard::Keyboard;
use super::mouse::Mouse;
use super::scan_codes::translate;
use crate::PowerRequest;

mod command {
    pub const READ_MODE: u8 = 0x20;
    pub const WRITE_MODE: u8 = 0x60;
    pub const DISABLE_MOUSE: u8 = 0xA7;
    pub const ENABLE_MOUSE: u8 = 0xA8;
    pub const TEST_MOUSE_WIRES: u8 = 0xA9;
    pub const SELF_TEST: u8 = 0xAA;
    pub const TEST_KEYBOARD_WIRES: u8 = 0xAB;
    pub const DISABLE_KEYBOARD: u8 = 0xAD;
    pub const ENABLE_KEYBOARD: u8 = 0xAE;
    pub const READ_INPUT_PORT: u8 = 0xC0;
    pub const READ_OUTPUT_PORT: u8 = 0xD0;
    pub const WRITE_OUTPUT_PORT: u8 = 0xD1;
    pub const ECHO_AS_KEYBOARD: u8 = 0xD2;
    pub const ECHO_AS_MOUSE: u8 = 0xD3;
    pub const WRITE_TO_MOUSE: u8 = 0xD4;
    pub const DISABLE_A20: u8 = 0xDD;
    pub const ENABLE_A20: u8 = 0xDF;
    /// The zeros among the low four bits say which bits of the output port to pulse.
    pub const PULSE: u8 = 0xF0;
}

mod status {
    pub const FULL: u8 = 0x01;
    pub const SYSTEM: u8 = 0x04;
    pub const COMMAND: u8 = 0x08;
    pub const UNLOCKED: u8 = 0x10;
    pub const FROM_MOUSE: u8 = 0x20;
}

/// The "command byte".
mod mode {
    pub const KEYBOARD_INTERRUPT: u8 = 0x01;
    pub const MOUSE_INTERRUPT: u8 = 0x02;
    pub const KEYBOARD_DISABLED: u8 = 0x10;
    pub const MOUSE_DISABLED: u8 = 0x20;
    pub const TRANSLATE: u8 = 0x40;
}

mod output_port {
    pub const RUNNING: u8 = 0x01;
    /// Only remembered: addresses never wrap at 1 MiB.
    pub const A20: u8 = 0x02;
    pub const CLOCKS_AND_DATA: u8 = 0xCC;
}

const SELF_TEST_PASSED: u8 = 0x55;
const WIRES_ARE_SOUND: u8 = 0x00;
const INPUT_PORT_UNLOCKED: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ps2Port {
    Keyboard,
    Mouse,
}

#[derive(Clone, Copy)]
enum Source {
    Controller(Ps2Port),
    Keyboard,
    Mouse,
}

impl Source {
    fn channel(self) -> Ps2Port {
        match self {
            Self::Controller(channel) => channel,
            Self::Keyboard => Ps2Port::Keyboard,
            Self::Mouse => Ps2Port::Mouse,
        }
    }
}

#[derive(Serialize, Deserialize, SmartDefault)]
pub struct Controller {
    pub keyboard: Keyboard,
    mouse: Mouse,
    #[default(mode::KEYBOARD_INTERRUPT | mode::MOUSE_INTERRUPT)]
    mode: u8,
    #[default(output_port::RUNNING | output_port::A20 | output_port::CLOCKS_AND_DATA)]
    output_port: u8,
    tested: bool,
    /// The command whose parameter comes next.
    awaiting: Option<u8>,
    reply: Option<(Ps2Port, u8)>,
    /// What the data port repeats while nothing is new.
    last_read: u8,
}

impl Controller {
    fn has(&self, bit: u8) -> bool {
        self.mode & bit != 0
    }

    /// Keystrokes come last, so one can't get between a command and its reply, or between a read
    /// of the status and the read of the data that it describes.
    fn source(&self) -> Option<Source> {
        let keyboard_enabled = !self.has(mode::KEYBOARD_DISABLED);
        if let Some((channel, _)) = self.reply {
            Some(Source::Controller(channel))
        } else if keyboard_enabled && self.keyboard.has_reply() {
            Some(Source::Keyboard)
        } else if !self.has(mode::MOUSE_DISABLED) && self.mouse.has_reply() {
            Some(Source::Mouse)
        } else {
            (keyboard_enabled && self.keyboard.pending_bytes() > 0).then_some(Source::Keyboard)
        }
    }

    pub fn is_scanning(&self) -> bool {
        self.keyboard.is_scanning() && !self.has(mode::KEYBOARD_DISABLED)
    }

    pub fn interrupting(&self) -> Option<Ps2Port> {
        let channel = self.source()?.channel();
        let enabled = match channel {
            Ps2Port::Keyboard => {
                self.has(mode::KEYBOARD_INTERRUPT) && !self.has(mode::KEYBOARD_DISABLED)
            }
            Ps2Port::Mouse => self.has(mode::MOUSE_INTERRUPT),
        };
        enabled.then_some(channel)
    }

    pub fn status(&self) -> u8 {
        let output = match self.source().map(Source::channel) {
            None => 0,
            Some(Ps2Port::Keyboard) => status::FULL,
            Some(Ps2Port::Mouse) => status::FULL | status::FROM_MOUSE,
        };
        let system = if self.tested { status::SYSTEM } else { 0 };
        output | system | status::COMMAND | status::UNLOCKED
    }

    pub fn read_data(&mut self) -> u8 {
        let next = self.source().and_then(|source| match source {
            Source::Controller(_) => self.reply.take().map(|(_, byte)| byte),
            Source::Keyboard if self.has(mode::TRANSLATE) => translate(|| self.keyboard.read()),
            Source::Keyboard => self.keyboard.read(),
            Source::Mouse => self.mouse.read(),
        });
        self.last_read = next.unwrap_or(self.last_read);
        self.last_read
    }

    pub fn write_command(&mut self, byte: u8) -> Option<PowerRequest> {
        self.awaiting = None;
        match byte {
            command::READ_MODE => self.answer(self.mode),
            command::DISABLE_MOUSE => self.mode |= mode::MOUSE_DISABLED,
            command::ENABLE_MOUSE => self.mode &= !mode::MOUSE_DISABLED,
            command::DISABLE_KEYBOARD => self.mode |= mode::KEYBOARD_DISABLED,
            command::ENABLE_KEYBOARD => self.mode &= !mode::KEYBOARD_DISABLED,
            command::TEST_MOUSE_WIRES | command::TEST_KEYBOARD_WIRES => {
                self.answer(WIRES_ARE_SOUND);
            }
            command::SELF_TEST => {
                self.tested = true;
                self.answer(SELF_TEST_PASSED);
            }
            command::READ_INPUT_PORT => self.answer(INPUT_PORT_UNLOCKED),
            command::READ_OUTPUT_PORT => self.answer(self.output_port),
            command::DISABLE_A20 => self.output_port &= !output_port::A20,
            command::ENABLE_A20 => self.output_port |= output_port::A20,
            command::WRITE_MODE | command::WRITE_OUTPUT_PORT..=command::WRITE_TO_MOUSE => {
                self.awaiting = Some(byte);
            }
            command::PULSE.. => return reset_if_low(byte),
            _ => {}
        }
        None
    }

    pub fn write_data(&mut self, byte: u8) -> Option<PowerRequest> {
        // Sending to a device releases its clock, which enables it.
        match self.awaiting.take() {
            Some(command::WRITE_MODE) => self.mode = byte,
            Some(command::WRITE_OUTPUT_PORT) => {
                self.output_port = byte;
                return reset_if_low(byte);
            }
            Some(command::ECHO_AS_KEYBOARD) => self.answer(byte),
            Some(command::ECHO_AS_MOUSE) => self.reply = Some((Ps2Port::Mouse, byte)),
            Some(command::WRITE_TO_MOUSE) => {
                self.mode &= !mode::MOUSE_DISABLED;
                self.mouse.write(byte);
            }
            _ => {
                self.mode &= !mode::KEYBOARD_DISABLED;
                self.keyboard.write(byte);
            }
        }
        None
    }

    fn answer(&mut self, byte: u8) {
        self.reply = Some((Ps2Port::Keyboard, byte));
    }
}

fn reset_if_low(port: u8) -> Option<PowerRequest> {
    (port & output_port::RUNNING == 0).then_some(PowerRequest::Reset)
}
