//! A PS/2 mouse that lies still. Drivers unlock its wheel with a pattern of sample rates.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::keyboard::{ACK, REFUSED, TEST_PASSED};

mod command {
    pub const SCALE_LINEARLY: u8 = 0xE6;
    pub const SCALE_DOUBLY: u8 = 0xE7;
    pub const SET_RESOLUTION: u8 = 0xE8;
    pub const GET_STATUS: u8 = 0xE9;
    pub const STREAM: u8 = 0xEA;
    pub const POLL: u8 = 0xEB;
    pub const STOP_ECHOING: u8 = 0xEC;
    pub const ECHO: u8 = 0xEE;
    pub const AWAIT_POLLS: u8 = 0xF0;
    pub const IDENTIFY: u8 = 0xF2;
    pub const SET_RATE: u8 = 0xF3;
    pub const ENABLE: u8 = 0xF4;
    pub const DISABLE: u8 = 0xF5;
    pub const SET_DEFAULTS: u8 = 0xF6;
    pub const RESET: u8 = 0xFF;
}

mod status {
    pub const SCALED: u8 = 0x10;
    pub const ENABLED: u8 = 0x20;
    pub const POLLED: u8 = 0x40;
}

const PLAIN: u8 = 0;
const WITH_WHEEL: u8 = 3;
const WITH_FIVE_BUTTONS: u8 = 4;
const RATES_FOR_WHEEL: [u8; 3] = [200, 100, 80];
const RATES_FOR_FIVE_BUTTONS: [u8; 3] = [200, 200, 80];
const DEFAULT_RATE: u8 = 100;
/// Four counts to the millimetre.
const DEFAULT_RESOLUTION: u8 = 2;
/// The first bit that is always set, and no movement.
const STILL_PACKET: [u8; 4] = [0x08, 0, 0, 0];

#[derive(Serialize, Deserialize, SmartDefault)]
pub struct Mouse {
    #[default(PLAIN)]
    identity: u8,
    status: u8,
    #[default(DEFAULT_RESOLUTION)]
    resolution: u8,
    /// The last is in force.
    #[default([DEFAULT_RATE; 3])]
    rates: [u8; 3],
    echoing: bool,
    /// The command whose parameter comes next.
    awaiting: Option<u8>,
    reply: VecDeque<u8>,
}

impl Mouse {
    pub fn has_reply(&self) -> bool {
        !self.reply.is_empty()
    }

    pub fn read(&mut self) -> Option<u8> {
        self.reply.pop_front()
    }

    pub fn write(&mut self, byte: u8) {
        self.reply = [ACK].into();
        match self.awaiting.take() {
            _ if byte == command::RESET => self.take_command(byte),
            Some(command::SET_RATE) => self.set_rate(byte),
            Some(_) => self.resolution = byte,
            None if self.echoing && byte != command::STOP_ECHOING => self.reply = [byte].into(),
            None => self.take_command(byte),
        }
    }

    fn take_command(&mut self, byte: u8) {
        match byte {
            command::SCALE_LINEARLY => self.status &= !status::SCALED,
            command::SCALE_DOUBLY => self.status |= status::SCALED,
            command::STREAM => self.status &= !status::POLLED,
            command::AWAIT_POLLS => self.status |= status::POLLED,
            command::DISABLE => self.status &= !status::ENABLED,
            command::ENABLE => self.status |= status::ENABLED,
            command::ECHO | command::STOP_ECHOING => self.echoing = byte == command::ECHO,
            command::SET_RESOLUTION | command::SET_RATE => self.awaiting = Some(byte),
            command::IDENTIFY => self.reply.push_back(self.identity),
            command::GET_STATUS => {
                let [.., rate] = self.rates;
                self.reply.extend([self.status, self.resolution, rate]);
            }
            command::POLL => {
                let length = if self.identity == PLAIN { 3 } else { 4 };
                self.reply.extend(&STILL_PACKET[..length]);
            }
            command::SET_DEFAULTS => {
                *self = Self {
                    identity: self.identity,
                    reply: [ACK].into(),
                    ..Self::default()
                };
            }
            command::RESET => {
                *self = Self::default();
                self.reply = [ACK, TEST_PASSED, PLAIN].into();
            }
            _ => self.reply = [REFUSED].into(),
        }
    }

    fn set_rate(&mut self, rate: u8) {
        self.rates = [self.rates[1], self.rates[2], rate];
        match self.rates {
            RATES_FOR_WHEEL => self.identity = WITH_WHEEL,
            RATES_FOR_FIVE_BUTTONS => self.identity = WITH_FIVE_BUTTONS,
            _ => {}
        }
    }
}
