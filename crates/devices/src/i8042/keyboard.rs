//! A PS/2 keyboard with scan code sets 1 and 2. Like many real ones, it refuses set 3.

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::scan_codes::{EXTENDED, PAUSE_PREFIX, RELEASED, in_set_2};

mod command {
    pub const SET_LEDS: u8 = 0xED;
    pub const ECHO: u8 = 0xEE;
    pub const SELECT_SET: u8 = 0xF0;
    pub const IDENTIFY: u8 = 0xF2;
    pub const SET_TYPEMATIC: u8 = 0xF3;
    pub const ENABLE: u8 = 0xF4;
    pub const DISABLE: u8 = 0xF5;
    pub const SET_DEFAULTS: u8 = 0xF6;
    /// From here to [`SET_ALL_REPEAT_AND_RELEASE`], the commands bear only on set 3.
    pub const SET_ALL_REPEAT: u8 = 0xF7;
    pub const SET_ALL_REPEAT_AND_RELEASE: u8 = 0xFA;
    pub const RESEND: u8 = 0xFE;
    pub const RESET: u8 = 0xFF;
}

pub const ACK: u8 = 0xFA;
pub const REFUSED: u8 = 0xFE;
pub const TEST_PASSED: u8 = 0xAA;
const IDENTITY: [u8; 2] = [0xAB, 0x83];

const PAUSE: u16 = 0xE046;
const PRINT_SCREEN: u16 = 0xE037;
const CONTROLS: [u16; 2] = [0x1D, 0xE01D];
const SHIFTS: [u16; 2] = [0x2A, 0x36];
const ALTS: [u16; 2] = [0x38, 0xE038];
const LEFT_SHIFT: u8 = 0x2A;
const LEFT_CONTROL: u8 = 0x1D;
const NUM_LOCK: u8 = 0x45;
const SYS_RQ: u8 = 0x54;

/// With this many bytes waiting, only the release of a held key gets in, so that none sticks.
const QUEUE_LIMIT: usize = 2048;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leds {
    pub scroll_lock: bool,
    pub num_lock: bool,
    pub caps_lock: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Keyboard {
    stopped: bool,
    uses_set_1: bool,
    leds: Leds,
    /// The command whose parameter comes next.
    awaiting: Option<u8>,
    reply: VecDeque<u8>,
    keystrokes: VecDeque<u8>,
    last_sent: u8,
    held: BTreeSet<u16>,
    /// What will release Print Screen, which depends on the modifiers at its press.
    print_screen_release: Vec<u8>,
}

impl Keyboard {
    pub fn is_scanning(&self) -> bool {
        !self.stopped
    }

    pub fn leds(&self) -> Leds {
        self.leds
    }

    pub fn pending_bytes(&self) -> usize {
        self.keystrokes.len()
    }

    pub fn has_reply(&self) -> bool {
        !self.reply.is_empty()
    }

    pub fn read(&mut self) -> Option<u8> {
        let reply = self.reply.pop_front();
        self.last_sent = reply.or_else(|| self.keystrokes.pop_front())?;
        Some(self.last_sent)
    }

    pub fn key(&mut self, code: u16, down: bool) {
        // The releases of 0x60 and 0x61 would be the prefixes.
        let exists = matches!(code.to_be_bytes(), [0 | EXTENDED, 1..0x60 | 0x62..RELEASED]);
        let ends_a_press = !down && self.held.remove(&code);
        if !exists || self.stopped || (self.keystrokes.len() >= QUEUE_LIMIT && !ends_a_press) {
            return;
        }
        if down {
            self.held.insert(code);
        }
        let sequence = self.sequence(code, down);
        if self.uses_set_1 {
            self.keystrokes.extend(sequence);
        } else {
            let converted = sequence.into_iter().flat_map(in_set_2);
            self.keystrokes.extend(converted);
        }
    }

    pub fn release_all(&mut self) {
        while let Some(&code) = self.held.last() {
            self.key(code, false);
        }
    }

    /// A keystroke's bytes in set 1.
    fn sequence(&mut self, code: u16, down: bool) -> Vec<u8> {
        let holds = |keys: [u16; 2]| keys.iter().any(|key| self.held.contains(key));
        let [prefix, make] = code.to_be_bytes();
        let release = make | RELEASED;
        match (code, down) {
            (PAUSE, true) if holds(CONTROLS) => vec![EXTENDED, make, EXTENDED, release],
            (PAUSE, true) => [0, RELEASED]
                .map(|state| [PAUSE_PREFIX, LEFT_CONTROL | state, NUM_LOCK | state])
                .concat(),
            (PAUSE, false) => Vec::new(),
            (PRINT_SCREEN, true) => {
                let press;
                (press, self.print_screen_release) = if holds(ALTS) {
                    (vec![SYS_RQ], vec![SYS_RQ | RELEASED])
                } else if holds(CONTROLS) || holds(SHIFTS) {
                    (vec![EXTENDED, make], vec![EXTENDED, release])
                } else {
                    (
                        vec![EXTENDED, LEFT_SHIFT, EXTENDED, make],
                        vec![EXTENDED, release, EXTENDED, LEFT_SHIFT | RELEASED],
                    )
                };
                press
            }
            (PRINT_SCREEN, false) => std::mem::take(&mut self.print_screen_release),
            _ => {
                let prefix = (prefix == EXTENDED).then_some(prefix);
                let last = if down { make } else { release };
                prefix.into_iter().chain([last]).collect()
            }
        }
    }

    pub fn write(&mut self, byte: u8) {
        // A command takes the place of a parameter that was due.
        let reply = match self.awaiting.take() {
            Some(command) if byte < command::SET_LEDS => self.take_parameter(command, byte),
            _ => self.take_command(byte),
        };
        self.reply = reply.into();
    }

    fn take_command(&mut self, byte: u8) -> Vec<u8> {
        match byte {
            command::SET_LEDS | command::SELECT_SET | command::SET_TYPEMATIC => {
                self.awaiting = Some(byte);
            }
            command::ECHO => return vec![command::ECHO],
            command::IDENTIFY => return [&[ACK][..], &IDENTITY].concat(),
            command::ENABLE => self.stopped = false,
            command::DISABLE | command::SET_DEFAULTS => {
                self.stopped = byte == command::DISABLE;
                self.select_set(false);
            }
            command::SET_ALL_REPEAT..=command::SET_ALL_REPEAT_AND_RELEASE => {}
            command::RESEND => return vec![self.last_sent],
            command::RESET => {
                *self = Self::default();
                return vec![ACK, TEST_PASSED];
            }
            _ => return vec![REFUSED],
        }
        vec![ACK]
    }

    fn take_parameter(&mut self, command: u8, byte: u8) -> Vec<u8> {
        match (command, byte) {
            (command::SET_LEDS, _) => {
                self.leds = Leds {
                    scroll_lock: byte & 1 != 0,
                    num_lock: byte & 2 != 0,
                    caps_lock: byte & 4 != 0,
                };
            }
            (command::SELECT_SET, 0) => return vec![ACK, if self.uses_set_1 { 1 } else { 2 }],
            (command::SELECT_SET, 1 | 2) => self.select_set(byte == 1),
            (command::SELECT_SET, _) => return vec![REFUSED],
            // The typist's own keyboard sets the rate of repeats.
            _ => {}
        }
        vec![ACK]
    }

    fn select_set(&mut self, set_1: bool) {
        self.uses_set_1 = set_1;
        self.keystrokes.clear();
    }
}
