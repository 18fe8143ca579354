//! The card's state, and what reading and writing its registers does.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::interrupts::Interrupts;
use super::nvm::Nvm;
use super::phy::{self, Phy};
use super::receive::Receiver;
use super::registers::*;
use super::transmit::{Context, Transmitter};
use super::{Cable, config, statistics};
use crate::Platform;
use crate::bus::Doorbell;
use crate::memory::Memory;
use crate::net::MacAddress;
use crate::pci::{Address, Function};
use crate::registers::DwordWrite;
use crate::time::{Clock, Timer};

/// All that the guest can see, but for configuration space.
#[derive(Clone, Serialize, Deserialize)]
pub struct Chip {
    pub registers: Registers,
    pub phy: Phy,
    pub nvm: Nvm,
    pub interrupts: Interrupts,
    /// Each queue's last, and its last for segmentation.
    pub contexts: [Context; 2],
    #[serde(default)]
    pub segmentation_contexts: [Context; 2],
    /// The register that the I/O BAR's window shows.
    pub window: u32,
    /// What the driver was last told of the backend.
    pub has_carrier: bool,
}

impl Chip {
    fn new(mac: MacAddress) -> Self {
        let mut this = Self {
            registers: Registers::new(),
            phy: Phy::new(),
            nvm: Nvm::new(mac),
            interrupts: Interrupts::default(),
            contexts: Default::default(),
            segmentation_contexts: Default::default(),
            window: 0,
            has_carrier: true,
        };
        this.reset();
        this
    }

    fn reset(&mut self) {
        self.registers.reset();
        self.phy.reset();
        (self.interrupts, self.contexts, self.segmentation_contexts) = Default::default();
        let [a, b, c, d, e, f] = self.nvm.mac().0;
        self.registers[RA] = u32::from_le_bytes([a, b, c, d]);
        self.registers[RA + 4] = u32::from_le_bytes([e, f, 0, 0]) | ADDRESS_VALID;
    }

    pub fn has_link(&self) -> bool {
        self.has_carrier && self.phy.negotiation.is_none()
    }

    pub fn loops_back(&self) -> bool {
        self.phy.loops_back() || self.registers.has(RCTL, rctl::LOOPBACK)
    }

    fn status(&self) -> u32 {
        let has = |bits| self.registers.has(CTRL, bits);
        let is_forced =
            has(ctrl::FORCE_SPEED) || self.registers.has(CTRL_EXT, ctrl_ext::SPEED_BYPASS);
        let speed = match is_forced {
            true => (self.registers[CTRL] >> ctrl::SPEED_SHIFT & 3).min(status::GIGABIT),
            false => status::GIGABIT,
        };
        let bits = [
            (
                status::FULL_DUPLEX,
                has(ctrl::FULL_DUPLEX) || !has(ctrl::FORCE_DUPLEX),
            ),
            (status::LINK_UP, self.has_link()),
            (status::MASTER_ENABLED, !has(ctrl::MASTER_DISABLE)),
        ];
        let fixed = self.registers[STATUS] | speed << status::SPEED_SHIFT;
        (bits.iter()).fold(fixed, |all, &(bit, is_set)| all | (bit * u32::from(is_set)))
    }
}

pub struct State {
    pub chip: Chip,
    pub is_paused: bool,
    pub is_closing: bool,
    /// The thread holds a frame for which the driver has no room.
    pub is_starved: bool,
    /// The address that the thread is yet to tell passt of.
    pub announcement: Option<MacAddress>,
    /// Counts resets, so that the thread drops what it holds.
    pub resets: u64,
    /// As in configuration space.
    has_msix: bool,
    sends_messages: bool,
    deadline: Option<Duration>,
}

impl State {
    pub fn receiver<'a>(&'a mut self, memory: &'a Memory) -> Receiver<'a> {
        Receiver {
            registers: &mut self.chip.registers,
            memory,
            has_msix: self.has_msix,
        }
    }

    pub fn transmitter<'a>(&'a mut self, memory: &'a Memory, queue: usize) -> Transmitter<'a> {
        Transmitter {
            registers: &mut self.chip.registers,
            context: &mut self.chip.contexts[queue],
            segmentation_context: &mut self.chip.segmentation_contexts[queue],
            memory,
            queue,
            has_msix: self.has_msix,
        }
    }
}

/// The thread touches guest memory only under the lock on `state`, and never waits there.
pub struct Card {
    pub state: Mutex<State>,
    pub function: Function,
    pub memory: Memory,
    pub cable: Arc<Cable>,
    /// The thread holds it while it moves frames.
    pub turn: Mutex<()>,
    pub doorbell: Doorbell,
    pub has_news: AtomicBool,
    pub is_asleep: AtomicBool,
    pub clock: Arc<dyn Clock>,
    timer: Box<dyn Timer>,
}

impl Card {
    pub fn new(platform: &Platform, address: Address, cable: Arc<Cable>) -> io::Result<Arc<Self>> {
        let doorbell = Doorbell::new()?;
        let state = State {
            chip: Chip::new(cable.link.mac),
            is_paused: false,
            is_closing: false,
            is_starved: false,
            announcement: None,
            resets: 0,
            has_msix: false,
            sends_messages: false,
            deadline: None,
        };
        Ok(Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let expired = move || this.upgrade().iter().for_each(|card| card.expire());
            Self {
                state: Mutex::new(state),
                function: config::function(platform, address, cable.link.mac),
                memory: platform.memory.clone(),
                cable,
                turn: Mutex::new(()),
                doorbell,
                has_news: AtomicBool::new(false),
                is_asleep: AtomicBool::new(false),
                clock: platform.clock.clone(),
                timer: platform.clock.timer(Box::new(expired)),
            }
        }))
    }

    /// Has the thread look at the state. That takes a system call only if it sleeps.
    pub fn kick(&self) {
        self.has_news.store(true, SeqCst);
        if self.is_asleep.swap(false, SeqCst) {
            self.doorbell.ring();
        }
    }

    pub fn may_use_memory(&self, state: &State) -> bool {
        !state.is_paused
            && self.function.is_bus_master()
            && !state.chip.registers.has(CTRL, ctrl::MASTER_DISABLE)
    }

    /// Follows any change: sends the interrupts that are due, and has the timer wait for the rest.
    pub fn settle(&self, state: &mut State) {
        if state.is_paused {
            return;
        }
        let (chip, now) = (&mut state.chip, || self.clock.now());
        if chip.phy.negotiation.take_if(|end| *end <= now()).is_some() && chip.has_carrier {
            chip.registers[CTRL] |= ctrl::FLOW_CONTROL * u32::from(chip.phy.negotiates());
            chip.registers.raise(cause::LINK);
            self.kick();
        }
        if chip.has_carrier != self.cable.link.has_carrier() {
            chip.has_carrier = !chip.has_carrier;
            chip.registers.raise(cause::LINK);
        }
        let has_msix = state.has_msix;
        let due = (chip.interrupts).deliver(&mut chip.registers, &self.function, has_msix, now);
        let deadline = due.into_iter().chain(chip.phy.negotiation).min();
        if std::mem::replace(&mut state.deadline, deadline) != deadline {
            self.timer.set(deadline);
        }
    }

    fn expire(&self) {
        let state = &mut *self.state.lock();
        state.deadline = None;
        self.settle(state);
    }

    /// Configuration space has been written or restored. Returns whether the kind of interrupt changed.
    pub fn follow_config(&self, state: &mut State) -> bool {
        let before = (state.has_msix, state.sends_messages);
        state.has_msix = config::has_msix(&self.function);
        state.sends_messages = self.function.sends_messages();
        before != (state.has_msix, state.sends_messages)
    }

    pub fn power_cycle(&self) {
        let state = &mut *self.state.lock();
        self.function.reset();
        self.follow_config(state);
        state.chip.window = 0;
        self.reset(state);
        self.settle(state);
    }

    fn reset(&self, state: &mut State) {
        state.chip.reset();
        state.resets += 1;
        self.function.set_intx(false);
        self.kick();
    }

    pub fn read(&self, state: &mut State, offset: u32) -> u32 {
        let registers = &mut state.chip.registers;
        match resolve_alias(offset) {
            STATUS => state.chip.status(),
            ICS => registers.causes(),
            ICR => {
                let causes = registers.read_causes(state.has_msix);
                self.settle(state);
                causes
            }
            SWSM => {
                let value = registers[SWSM];
                registers[SWSM] |= SWSM_TAKEN;
                value
            }
            offset if statistics::is_counter(offset) => registers.read_counter(offset),
            offset => registers.get(offset),
        }
    }

    pub fn write(&self, state: &mut State, offset: u32, write: DwordWrite) {
        let (offset, has_link) = (resolve_alias(offset), state.chip.has_link());
        let Chip {
            registers,
            phy,
            nvm,
            ..
        } = &mut state.chip;
        let merged = write.merge(registers.get(offset));
        if let Some(writable) = writable(offset) {
            write.apply(&mut registers[offset], writable);
        }
        match offset {
            _ if TX.iter().any(|queue| offset == queue + TAIL) => return self.kick(),
            _ if RX.iter().any(|queue| offset == queue + TAIL) => {
                if std::mem::take(&mut state.is_starved) {
                    self.kick();
                }
                return;
            }
            ICR => registers.acknowledge(write.value),
            ICS => registers.raise(write.value),
            IMS => registers[IMS] |= write.value & cause::ALL,
            IMC => registers[IMS] &= !write.value,
            STATUS => registers[STATUS] &= merged | !status::PHY_WAS_RESET,
            EERD | EEWR => registers[offset] = nvm.access(merged, offset == EEWR),
            MDIC => {
                let looped_back = phy.loops_back();
                registers[MDIC] = phy.access(merged, has_link, self.clock.now());
                registers.raise(cause::MDIO_DONE * u32::from(merged & phy::INTERRUPT != 0));
                if phy.loops_back() != looped_back {
                    self.kick();
                }
            }
            CTRL => {
                if merged & ctrl::RESET != 0 {
                    // How the packet buffer is divided takes effect at a reset.
                    let kept = [PBA, PBS, FLA].map(|offset| (offset, registers[offset]));
                    self.reset(state);
                    for (offset, value) in kept {
                        state.chip.registers[offset] = value;
                    }
                }
                if merged & ctrl::PHY_RESET != 0 {
                    state.chip.registers[STATUS] |= status::PHY_WAS_RESET;
                }
                self.kick();
            }
            // These start a ring, or may make room for a frame that waits.
            RCTL | TCTL | PSRCTL | RFCTL | MRQC => self.kick(),
            _ if is_of_ring(offset) || TX.iter().any(|queue| offset == queue + TARC) => self.kick(),
            _ => {}
        }
        self.settle(state);
    }
}
