//! The controller's own registers, its interrupt and its resets (AHCI 1.3.1, 3.1 and 10.4).

use std::io;
use std::ops::Range;

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::MIN_PORTS;
use super::port::{Port, SLOTS};
use crate::bus::Doorbell;
use crate::memory::Memory;
use crate::pci::{Function, FunctionState};
use crate::registers::DwordWrite;
use crate::state::{Saved, StateError, require};
use crate::storage::{Unit, UnitState};

const CAPABILITIES: u64 = 0x00;
const CONTROL: u64 = 0x04;
const INTERRUPT_STATUS: u64 = 0x08;
const PORTS_IMPLEMENTED: u64 = 0x0C;
const VERSION: u64 = 0x10;
const FIRST_PORT: u64 = 0x100;
const PORT_SIZE: u64 = 0x80;

const CAPABLE_AHCI_ONLY: u32 = 1 << 18;
const CAPABLE_GENERATION_1: u32 = 1 << 20;
const CAPABLE_QUEUING: u32 = 1 << 30;
const CAPABLE_64_BIT: u32 = 1 << 31;
const VERSION_1_0: u32 = 0x1_0000;

const CONTROL_RESET: u32 = 1 << 0;
const CONTROL_INTERRUPTS: u32 = 1 << 1;
const CONTROL_AHCI: u32 = 1 << 31;

/// All that the guest can see.
#[derive(Serialize, Deserialize)]
pub(super) struct Registers {
    control: u32,
    /// The register that the data port reaches.
    pub index: u32,
    pub ports: Vec<Port>,
}

impl Registers {
    fn new(units: &[Unit]) -> Self {
        Self {
            control: CONTROL_AHCI,
            index: 0,
            ports: (0..port_count(units))
                .map(|port| Port::new(units.get(port)))
                .collect(),
        }
    }

    pub fn read(&self, offset: u64) -> u32 {
        match offset {
            CAPABILITIES => {
                let counts = (SLOTS as u32 - 1) << 8 | (self.ports.len() as u32 - 1);
                counts | CAPABLE_AHCI_ONLY | CAPABLE_GENERATION_1 | CAPABLE_QUEUING | CAPABLE_64_BIT
            }
            CONTROL => self.control,
            INTERRUPT_STATUS => self.interrupting_ports(),
            PORTS_IMPLEMENTED => (1 << self.ports.len()) - 1,
            VERSION => VERSION_1_0,
            _ => self
                .port_at(offset)
                .map_or(0, |(port, offset)| self.ports[port].read(offset)),
        }
    }

    fn interrupting_ports(&self) -> u32 {
        let ports = self.ports.iter().rev();
        ports.fold(0, |bits, port| {
            bits << 1 | u32::from(port.is_interrupting())
        })
    }

    fn port_at(&self, offset: u64) -> Option<(usize, u64)> {
        let port = (offset.checked_sub(FIRST_PORT)? / PORT_SIZE) as usize;
        (port < self.ports.len()).then_some((port, offset % PORT_SIZE))
    }
}

fn port_count(units: &[Unit]) -> usize {
    units.len().max(MIN_PORTS)
}

#[derive(Serialize, Deserialize)]
struct SavedHba<R> {
    function: FunctionState,
    registers: R,
    units: Vec<UnitState>,
}

pub(super) struct State {
    pub registers: Registers,
    pub is_paused: bool,
    pub is_closing: bool,
    is_interrupting: bool,
}

/// What vCPUs and the I/O thread share.
pub(super) struct Hba {
    pub function: Function,
    pub memory: Memory,
    pub units: Vec<Unit>,
    /// Wakes the I/O thread.
    pub doorbell: Doorbell,
    /// Notified when I/O has ended.
    pub progress: Condvar,
    state: Mutex<State>,
}

impl Hba {
    pub fn new(function: Function, memory: Memory, units: Vec<Unit>) -> io::Result<Self> {
        Ok(Self {
            state: Mutex::new(State {
                registers: Registers::new(&units),
                is_paused: false,
                is_closing: false,
                is_interrupting: false,
            }),
            function,
            memory,
            units,
            doorbell: Doorbell::new()?,
            progress: Condvar::new(),
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Guest memory, while the controller may touch it.
    pub fn dma(&self) -> Option<&Memory> {
        self.function.is_bus_master().then_some(&self.memory)
    }

    pub fn write(&self, offset: u64, write: DwordWrite) {
        let mut state = self.lock();
        let mut has_work = false;
        if let Some((index, offset)) = state.registers.port_at(offset) {
            if Port::is_link_reset(offset, write) {
                self.drain(&mut state, index..index + 1);
            }
            let port = &mut state.registers.ports[index];
            has_work = port.write(offset, write, self.dma());
        } else if offset == CONTROL && write.value & CONTROL_RESET != 0 {
            self.drain(&mut state, self.ports());
            state.registers.control = CONTROL_AHCI;
            state.registers.ports.iter_mut().for_each(Port::reset);
        } else if offset == CONTROL {
            write.apply(&mut state.registers.control, CONTROL_INTERRUPTS);
        }
        // Windows serves one port per message, and counts on another if more are waiting.
        self.signal(&mut state, offset == INTERRUPT_STATUS);
        drop(state);
        if has_work {
            self.doorbell.ring();
        }
    }

    pub fn write_config(&self, offset: usize, data: &[u8]) {
        let mut state = self.lock();
        let sent_messages = self.function.sends_messages();
        self.function.write_config(offset, data);
        self.signal(&mut state, !sent_messages);
        self.progress.wait_while(&mut state, |state| {
            !self.function.is_bus_master() && state.registers.ports.iter().any(Port::has_io)
        });
        // Commands wait for the function to become a bus master.
        if state.registers.ports.iter().any(Port::has_commands) {
            self.doorbell.ring();
        }
    }

    /// Brings the interrupt up to date. A message goes out for each new cause, or if `repeat`.
    pub fn signal(&self, state: &mut State, repeat: bool) {
        let registers = &mut state.registers;
        let mut is_news = repeat;
        for port in &mut registers.ports {
            is_news |= port.take_news();
        }
        let level =
            registers.control & CONTROL_INTERRUPTS != 0 && registers.interrupting_ports() != 0;
        if level != state.is_interrupting {
            (state.is_interrupting, is_news) = (level, true);
            self.function.set_intx(level);
        }
        if level && is_news && self.function.sends_messages() {
            self.function.send_message(0);
        }
    }

    fn ports(&self) -> Range<usize> {
        0..port_count(&self.units)
    }

    /// Stops some ports, and waits until the host has finished with their buffers.
    fn drain(&self, state: &mut MutexGuard<'_, State>, ports: Range<usize>) {
        self.progress.wait_while(state, |state| {
            let ports = &mut state.registers.ports[ports.clone()];
            ports.iter_mut().for_each(Port::stop);
            ports.iter().any(Port::has_io)
        });
    }

    pub fn quiesce(&self) {
        let mut state = self.lock();
        state.is_paused = true;
        self.progress.wait_while(&mut state, |state| {
            state.registers.ports.iter().any(Port::has_io)
        });
    }

    pub fn resume(&self) {
        let mut state = self.lock();
        state.is_paused = false;
        for port in &mut state.registers.ports {
            port.is_held = false;
        }
        self.doorbell.ring();
    }

    pub fn power_cycle(&self) {
        let mut state = self.lock();
        self.drain(&mut state, self.ports());
        state.registers = Registers::new(&self.units);
        self.signal(&mut state, false);
        self.units.iter().for_each(Unit::reset);
        self.function.reset();
    }

    pub fn save(&self) -> Result<Saved, StateError> {
        let state = self.lock();
        Saved::of(&SavedHba {
            function: self.function.save(),
            registers: &state.registers,
            units: self.units.iter().map(Unit::save).collect(),
        })
    }

    pub fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let new: SavedHba<Registers> = saved.read()?;
        require(new.units.len() == self.units.len(), "number of drives")?;
        require(
            new.registers.ports.len() == self.ports().len(),
            "number of ports",
        )?;
        for (index, port) in new.registers.ports.iter().enumerate() {
            require(port.is_possible(self.units.get(index)), "port")?;
        }
        let mut state = self.lock();
        self.function.restore(&new.function)?;
        for (unit, saved) in self.units.iter().zip(new.units) {
            unit.restore(saved);
        }
        state.registers = new.registers;
        self.signal(&mut state, false);
        Ok(())
    }
}
