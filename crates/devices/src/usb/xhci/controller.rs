//! The controller's state, and the order in which it does its work.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::commands::CommandRing;
use super::context::Slot;
use super::interrupter::Interrupter;
use super::port::Port;
use super::registers::{command, status};
use super::ring::{Dma, Fault};
use super::trb::{Code, Trb, kind};
use super::{CONNECTORS, INTERRUPTERS, PORTS};
use crate::memory::Memory;
use crate::pci::Function;
use crate::state::{Saved, StateError, require};
use crate::time::{ticks_in, time_of_tick};
use crate::usb::UsbDevice;

/// How many TRBs one ring may consume at a time, so that a ring that loops can't hold a thread.
/// What remains waits for the next register write.
pub const TRB_BUDGET: usize = 1024;
/// The interrupter of every event but a transfer's.
pub const PRIMARY: usize = 0;

const MICROFRAME_HERTZ: u64 = 8000;
const MICROFRAMES_PER_WRAP: u64 = 1 << 14;

/// Counts the microframes for which the controller has run.
#[derive(Default, Serialize, Deserialize)]
pub struct Microframes {
    earlier: u64,
    running_since: Option<Duration>,
    /// The wraps of the index that need no event any more.
    wraps_seen: u64,
}

impl Microframes {
    fn total(&self, now: Duration) -> u64 {
        let run = self.running_since.map(|start| now - start);
        self.earlier + ticks_in(run.unwrap_or_default(), MICROFRAME_HERTZ)
    }

    pub fn index(&self, now: Duration) -> u32 {
        (self.total(now) % MICROFRAMES_PER_WRAP) as u32
    }

    /// Whether the index has wrapped since the last call.
    pub fn take_wrap(&mut self, now: Duration) -> bool {
        let wraps = self.total(now) / MICROFRAMES_PER_WRAP;
        std::mem::replace(&mut self.wraps_seen, wraps) != wraps
    }

    fn is_possible(&self, now: Duration) -> bool {
        self.running_since.is_none_or(|start| start <= now)
            && self.earlier <= ticks_in(now, MICROFRAME_HERTZ)
    }

    fn next_wrap(&self) -> Option<Duration> {
        let microframes = (self.wraps_seen + 1) * MICROFRAMES_PER_WRAP - self.earlier;
        Some(self.running_since? + time_of_tick(microframes, MICROFRAME_HERTZ))
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub command: u32,
    pub status: u32,
    pub notifications: u32,
    pub config: u32,
    /// Where the pointers to the slots' contexts are.
    pub context_table: u64,
    pub microframes: Microframes,
    pub commands: CommandRing,
    pub ports: [Port; PORTS],
    pub interrupters: [Interrupter; INTERRUPTERS],
    pub enabled_slots: BTreeSet<u8>,
    /// At most one for each device.
    pub slots: BTreeMap<u8, Slot>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedController {
    state: Saved,
    devices: Vec<Saved>,
}

pub struct Devices(Vec<Box<dyn UsbDevice>>);

impl Devices {
    pub fn at(&self, port: usize) -> Option<&dyn UsbDevice> {
        self.0.get(port.checked_sub(CONNECTORS)?).map(Box::as_ref)
    }
}

pub struct Controller {
    pub state: State,
    pub dma: Dma,
    pub devices: Devices,
    pub quiesced: bool,
    /// The time of the access or the input at hand.
    pub now: Duration,
    /// When the guest has asked for something to happen unprompted.
    pub next_look: Option<Duration>,
}

impl Controller {
    pub fn new(memory: Memory, devices: Vec<Box<dyn UsbDevice>>) -> Self {
        let mut this = Self {
            state: State::default(),
            dma: Dma(memory),
            devices: Devices(devices),
            quiesced: false,
            now: Duration::ZERO,
            next_look: None,
        };
        this.reset();
        this
    }

    pub fn reset(&mut self) {
        self.state = State {
            ports: std::array::from_fn(|port| Port::new(self.devices.at(port))),
            ..State::default()
        };
    }

    pub fn save(&self) -> Result<SavedController, StateError> {
        let devices = self.devices.0.iter().map(|device| device.save());
        Ok(SavedController {
            state: Saved::of(&self.state)?,
            devices: devices.collect::<Result<_, _>>()?,
        })
    }

    pub fn restore(&mut self, saved: &SavedController, now: Duration) -> Result<(), StateError> {
        let state: State = saved.state.read()?;
        require(state.microframes.is_possible(now), "time")?;
        let has_rings = state.interrupters.iter().all(Interrupter::is_possible);
        require(has_rings, "event ring")?;
        let has_ports = state.slots.values().all(|slot| slot.port < PORTS);
        require(has_ports && state.slots.len() <= PORTS, "slot")?;
        let devices = &self.devices.0;
        require(saved.devices.len() == devices.len(), "number of devices")?;
        for (device, saved) in devices.iter().zip(&saved.devices) {
            device.restore(saved, now)?;
        }
        self.state = state;
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.state.command & command::RUN != 0
    }

    /// After an internal error, only a reset lets it run again.
    pub fn set_running(&mut self, wanted: bool) {
        let runs = wanted && self.state.status & status::INTERNAL_ERROR == 0;
        if runs != self.is_running() {
            let state = &mut self.state;
            state.command ^= command::RUN;
            state.microframes.earlier = state.microframes.total(self.now);
            state.microframes.running_since = runs.then_some(self.now);
            state.commands.halt();
        }
    }

    pub fn fail(&mut self, fault: Fault) {
        self.state.status |= match fault {
            Fault::OutsideMemory(_) => status::SYSTEM_ERROR,
            Fault::EndlessLinks | Fault::BadEventRing => status::INTERNAL_ERROR,
        };
        self.set_running(false);
        self.next_look = None;
    }

    pub fn look_again_at(&mut self, time: Option<Duration>) {
        self.next_look = self.next_look.into_iter().chain(time).min();
    }

    /// Whether work must wait for the driver to make room for its events.
    pub fn is_blocked(&self) -> bool {
        self.state.interrupters.iter().any(Interrupter::is_full)
    }

    /// An event for an interrupter that the driver has not set up goes to the primary.
    pub fn post(&mut self, target: usize, event: Trb) -> Result<(), Fault> {
        let interrupters = &mut self.state.interrupters;
        let usable = interrupters.get(target).is_some_and(Interrupter::has_ring);
        let index = if usable { target } else { PRIMARY };
        interrupters[index].queue(event);
        self.flush(index)
    }

    fn flush(&mut self, index: usize) -> Result<(), Fault> {
        if self.state.interrupters[index].flush(&self.dma)? {
            self.state.status |= status::EVENT;
        }
        Ok(())
    }

    pub fn work(&mut self) -> Result<(), Fault> {
        if !self.is_running() {
            return Ok(());
        }
        (0..INTERRUPTERS).try_for_each(|index| self.flush(index))?;
        self.announce_ports()?;
        self.announce_wrap()?;
        self.run_commands()?;
        self.run_transfers()
    }

    fn announce_ports(&mut self) -> Result<(), Fault> {
        for port in 0..PORTS {
            if let Some(device) = self.devices.at(port) {
                self.state.ports[port].listen(device);
            }
            if !self.is_blocked() && self.state.ports[port].take_event() {
                self.state.status |= status::PORT_CHANGE;
                let number = (port as u64 + 1) << 24;
                self.post(PRIMARY, Trb::event(kind::PORT_EVENT, Code::Success, number))?;
            }
        }
        Ok(())
    }

    fn announce_wrap(&mut self) -> Result<(), Fault> {
        if self.state.command & command::WRAP_EVENTS != 0 && !self.is_blocked() {
            if self.state.microframes.take_wrap(self.now) {
                self.post(PRIMARY, Trb::event(kind::WRAP_EVENT, Code::Success, 0))?;
            }
            self.look_again_at(self.state.microframes.next_wrap());
        }
        Ok(())
    }

    pub fn interrupt(&mut self, function: &Function) {
        let state = &mut self.state;
        let enabled = state.command & command::INTERRUPTS != 0;
        for (vector, interrupter) in (0..).zip(&mut state.interrupters) {
            if enabled && interrupter.call_handler() {
                state.status |= status::EVENT;
            }
            if enabled && interrupter.is_interrupting() && function.sends_messages() {
                interrupter.message_sent();
                function.send_message(vector);
            }
        }
        function.set_intx(enabled && state.interrupters[PRIMARY].is_interrupting());
    }
}
