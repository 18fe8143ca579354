//! COM1, a 16550A (National Semiconductor PC16550D datasheet).
//!
//! The line has no speed: a byte is sent as it is written. vm-superio's model reports two pending
//! interrupts as one wrong one, which only Linux's driver forgives.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::bus::{Access, BusDevice};
use crate::irq::IrqLine;
use crate::state::{Outline, Saved, StateError};
use crate::{Device, Platform};

const BASE: u64 = 0x3F8;
const IRQ: u8 = 4;
const INPUT_LIMIT: usize = 256;

const DATA: u64 = 0;
const INTERRUPT_ENABLE: u64 = 1;
/// FIFO control when written.
const INTERRUPT_ID: u64 = 2;
const LINE_CONTROL: u64 = 3;
const MODEM_CONTROL: u64 = 4;
const LINE_STATUS: u64 = 5;
const MODEM_STATUS: u64 = 6;
const SCRATCH: u64 = 7;

const ENABLE_RECEIVED: u8 = 1 << 0;
const ENABLE_SENT: u8 = 1 << 1;
const ID_NONE: u8 = 0x01;
const ID_SENT: u8 = 0x02;
const ID_RECEIVED: u8 = 0x04;
const ID_FIFOS: u8 = 0xC0;
const DIVISOR_LATCH: u8 = 1 << 7;
const LOOPBACK: u8 = 1 << 4;
const DATA_READY: u8 = 1 << 0;
const TRANSMITTER_EMPTY: u8 = 0x60;
/// Carrier, data set ready and clear to send.
const CONNECTED: u8 = 0xB0;

/// The far end of the cable. Neither call may block.
pub trait Console: Send + Sync {
    fn transmit(&self, byte: u8);

    /// The guest has read all its input, and [`Uart::receive`] has room again.
    fn input_drained(&self);
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    divisor: [u8; 2],
    interrupt_enable: u8,
    fifos_enabled: bool,
    line_control: u8,
    modem_control: u8,
    scratch: u8,
    sent_interrupt: bool,
    /// Resets keep this: what was typed ahead is still on its way.
    input: VecDeque<u8>,
    looped_back: VecDeque<u8>,
}

pub struct Uart {
    state: Mutex<State>,
    irq: IrqLine,
    console: Arc<dyn Console>,
}

impl Uart {
    pub fn new(platform: &Platform, console: Arc<dyn Console>) -> Arc<Self> {
        let uart = Arc::new(Self {
            state: Mutex::default(),
            irq: platform.irq(IRQ),
            console,
        });
        platform.ports.map(BASE, 8, uart.clone());
        uart
    }

    /// How many bytes [`Uart::receive`] would take.
    pub fn room(&self) -> usize {
        INPUT_LIMIT.saturating_sub(self.state.lock().input.len())
    }

    /// Gives the guest input. The caller stays within [`Uart::room`].
    pub fn receive(&self, bytes: &[u8]) {
        self.change(|state| state.input.extend(bytes));
    }

    fn change(&self, edit: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        edit(&mut state);
        self.irq.set(state.interrupt() != ID_NONE);
    }

    fn read_register(&self, state: &mut State, register: u64) -> u8 {
        match register {
            DATA | INTERRUPT_ENABLE if state.line_control & DIVISOR_LATCH != 0 => {
                state.divisor[register as usize]
            }
            DATA if state.loops_back() => state.looped_back.pop_front().unwrap_or(0),
            DATA => {
                let byte = state.input.pop_front();
                if byte.is_some() && state.input.is_empty() {
                    self.console.input_drained();
                }
                byte.unwrap_or(0)
            }
            INTERRUPT_ENABLE => state.interrupt_enable,
            INTERRUPT_ID => {
                let id = state.interrupt();
                state.sent_interrupt &= id != ID_SENT;
                id | if state.fifos_enabled { ID_FIFOS } else { 0 }
            }
            LINE_CONTROL => state.line_control,
            MODEM_CONTROL => state.modem_control,
            LINE_STATUS => TRANSMITTER_EMPTY | if state.has_input() { DATA_READY } else { 0 },
            MODEM_STATUS if state.loops_back() => {
                // DTR returns as DSR, RTS as CTS, OUT1 as ring and OUT2 as carrier.
                let lines = state.modem_control;
                (lines & 1) << 5 | (lines & 2) << 3 | (lines & 0xC) << 4
            }
            MODEM_STATUS => CONNECTED,
            _ => state.scratch,
        }
    }

    fn write_register(&self, state: &mut State, register: u64, value: u8) {
        match register {
            DATA | INTERRUPT_ENABLE if state.line_control & DIVISOR_LATCH != 0 => {
                state.divisor[register as usize] = value;
            }
            DATA => {
                if !state.loops_back() {
                    self.console.transmit(value);
                } else if state.looped_back.len() < 16 {
                    state.looped_back.push_back(value);
                }
                // The write ends the last interrupt, so that the next is a new edge.
                state.sent_interrupt = false;
                self.irq.set(state.interrupt() != ID_NONE);
                state.sent_interrupt = true;
            }
            INTERRUPT_ENABLE => {
                state.sent_interrupt |= value & !state.interrupt_enable & ENABLE_SENT != 0;
                state.interrupt_enable = value & 0x0F;
            }
            INTERRUPT_ID => {
                state.fifos_enabled = value & 1 != 0;
                state.looped_back.clear();
            }
            LINE_CONTROL => state.line_control = value,
            MODEM_CONTROL => state.modem_control = value & 0x1F,
            SCRATCH => state.scratch = value,
            _ => {}
        }
    }
}

impl State {
    fn loops_back(&self) -> bool {
        self.modem_control & LOOPBACK != 0
    }

    fn has_input(&self) -> bool {
        match self.loops_back() {
            true => !self.looped_back.is_empty(),
            false => !self.input.is_empty(),
        }
    }

    fn interrupt(&self) -> u8 {
        if self.interrupt_enable & ENABLE_RECEIVED != 0 && self.has_input() {
            ID_RECEIVED
        } else if self.interrupt_enable & ENABLE_SENT != 0 && self.sent_interrupt {
            ID_SENT
        } else {
            ID_NONE
        }
    }
}

impl BusDevice for Uart {
    fn read(&self, access: Access, data: &mut [u8]) {
        self.change(|state| {
            for (register, byte) in (access.offset..).zip(data) {
                *byte = self.read_register(state, register);
            }
        });
    }

    fn write(&self, access: Access, data: &[u8]) {
        self.change(|state| {
            for (register, &byte) in (access.offset..).zip(data) {
                self.write_register(state, register, byte);
            }
        });
    }
}

impl Device for Uart {
    fn reset(&self) {
        self.change(|state| {
            *state = State {
                input: std::mem::take(&mut state.input),
                ..State::default()
            };
        });
    }

    fn outline(&self) -> Option<Outline> {
        Some(Outline::new("serial port"))
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&*self.state.lock())
    }

    fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let mut new: State = saved.read()?;
        self.change(|state| {
            // What has been typed here follows what was typed there.
            new.input.append(&mut state.input);
            *state = new;
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Rig;

    #[derive(Default)]
    struct Paper(Mutex<Vec<u8>>);

    impl Console for Paper {
        fn transmit(&self, byte: u8) {
            self.0.lock().push(byte);
        }

        fn input_drained(&self) {
            self.0.lock().push(b'|');
        }
    }

    #[test]
    fn two_pending_interrupts_are_reported_in_turn() {
        let (rig, paper) = (Rig::new(), Arc::<Paper>::default());
        let uart = Uart::new(&rig.platform, paper.clone());
        let read = |register| rig.read_port(BASE + register, 1) as u8;
        rig.write_port(BASE + INTERRUPT_ID, 1, 1);
        rig.write_port(BASE + INTERRUPT_ENABLE, 1, 3);
        rig.write_port(BASE, 1, b'>'.into());
        assert_eq!(rig.take_edges(IRQ), 2);

        uart.receive(b"hi");
        let reads = [INTERRUPT_ID, DATA, INTERRUPT_ID, DATA, INTERRUPT_ID];
        assert_eq!(reads.map(read), [0xC4, b'h', 0xC4, b'i', 0xC2]);
        assert_eq!((read(INTERRUPT_ID), rig.level(IRQ)), (0xC1, false));
        assert_eq!(*paper.0.lock(), b">|");
    }

    #[test]
    fn probing_and_reset_lose_no_input() {
        let (rig, paper) = (Rig::new(), Arc::<Paper>::default());
        let uart = Uart::new(&rig.platform, paper.clone());
        let read = |register| rig.read_port(BASE + register, 1) as u8;
        uart.receive(b"a");
        rig.write_port(BASE + MODEM_CONTROL, 1, 0x1A);
        rig.write_port(BASE, 1, 7);
        let reads = [MODEM_STATUS, LINE_STATUS, DATA, LINE_STATUS];
        assert_eq!(reads.map(read), [0x90, 0x61, 7, 0x60]);
        rig.write_port(BASE + LINE_CONTROL, 1, 0x83);
        rig.write_port(BASE, 2, 0x0180);
        assert_eq!(rig.read_port(BASE, 2), 0x0180);

        uart.reset();
        assert_eq!([LINE_CONTROL, DATA].map(read), [0, b'a']);
        assert_eq!(*paper.0.lock(), b"|");
    }
}
