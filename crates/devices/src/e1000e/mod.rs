//! Intel's 82574L network card, for which Windows has a driver (82574 datasheet).
//!
//! It has two rings of descriptors in each direction. A driver fills descriptors and writes a ring's
//! tail; the card marks them done and raises a cause, which leads to an interrupt by pin, MSI or
//! MSI-X. Every write that starts work carries a value, so none can be an ioeventfd. A vCPU only
//! touches registers, and wakes the card's thread if that sleeps.
//!
//! A tap takes checksums and TCP segmentation off the card's hands, and gives it long TCP packets to
//! cut up, which saves a system call for each frame. For passt, the card does it all. It has no flash,
//! management firmware, wake-up or time stamps.

mod card;
mod config;
mod filter;
mod interrupts;
mod nvm;
mod phy;
mod receive;
mod registers;
mod ring;
mod statistics;
#[cfg(test)]
mod tests;
mod transmit;
mod wire;
mod worker;

use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stent_sandbox::{Role, Thread};

use crate::net::tap::TapControl;
use crate::net::{self, ETHERNET_CONTROLLER, Link, Linked, NetHandle};
use crate::pci::{Address, Function, FunctionState, Identity, PciDevice};
use crate::registers::{read_dwords, write_dwords};
use crate::state::{Outline, Saved, StateError, require};
use crate::virtio::polling::DEFAULT_POLL_LIMIT;
use crate::{Device, Platform};
use card::{Card, Chip};
use worker::Worker;

const IDENTITY: Identity = Identity {
    vendor: 0x8086,
    device: 0x10D3,
    revision: 0,
    class: ETHERNET_CONTROLLER,
};
const REGISTER_BAR: usize = 0;
const PORT_BAR: usize = 2;
const ADDRESS_PORT: u64 = 0;
const DATA_PORT: u64 = 4;

const TAP_OFFLOADS: libc::c_uint =
    libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
/// A driver that asks for more VLANs than this wants them all, and is on none in particular.
const MOST_ANNOUNCED_VLANS: usize = 64;

/// A card's link, which the host may hold before there is a machine. It uses one queue of a tap.
pub struct Cable {
    link: Link,
    card: OnceLock<Weak<Card>>,
}

impl Cable {
    pub fn new(link: Link) -> Arc<Self> {
        let card = OnceLock::new();
        Arc::new(Self { link, card })
    }

    pub fn handle(self: &Arc<Self>) -> NetHandle {
        NetHandle::new(self)
    }
}

impl Linked for Cable {
    fn link(&self) -> &Link {
        &self.link
    }

    fn steer(&self, tap: &TapControl) -> io::Result<()> {
        tap.apply(TAP_OFFLOADS, 1)
    }

    /// Its driver can't be asked to, so the card speaks for the address and the VLANs in its filters.
    fn announce(&self) {
        let Some(card) = self.card.get().and_then(Weak::upgrade) else {
            return;
        };
        let registers = card.state.lock().chip.registers.clone();
        let mut own = registers.addresses().filter(|it| !it.is_multicast());
        let address = own.next().unwrap_or(self.link.mac);
        let vlans = registers.vlans().take(MOST_ANNOUNCED_VLANS).map(Some);
        for vlan in [None].into_iter().chain(vlans) {
            self.link.announce(address, vlan);
        }
        // Until a new passt has heard the address, it broadcasts, and guests ignore such connections.
        if self.link.stream.is_some() {
            card.state.lock().announcement = Some(address);
            card.kick();
        }
    }
}

pub struct E1000e {
    card: Arc<Card>,
    thread: Option<Thread>,
}

#[derive(Serialize, Deserialize)]
struct SavedCard {
    function: FunctionState,
    chip: Chip,
}

impl E1000e {
    /// Plugs a card in. `poll_limit` overrides how long its thread may look for work before it sleeps.
    pub fn new(
        platform: &Platform,
        address: Address,
        cable: Arc<Cable>,
        poll_limit: Option<Duration>,
    ) -> io::Result<Arc<Self>> {
        net::prepare_tap(&*cable)?;
        let card = Card::new(platform, address, cable)?;
        _ = card.cable.card.set(Arc::downgrade(&card));
        let worker = Worker::new(card.clone(), poll_limit.unwrap_or(DEFAULT_POLL_LIMIT))?;
        let activity = platform.activity.clone();
        let thread = stent_sandbox::spawn_soon("net0", Role::Network, move || {
            activity.enlist_this_thread();
            if let Err(error) = worker.run() {
                tracing::error!("the network card has stopped: {error}; restart the VM");
            }
        })?;
        let thread = Some(thread);
        let this = Arc::new(Self { card, thread });
        platform.pci.plug(this.clone());
        Ok(this)
    }
}

impl Device for E1000e {
    fn quiesce(&self) {
        let mut state = self.card.state.lock();
        // What the thread has done so far is signalled now, or else after the pause.
        self.card.settle(&mut state);
        state.is_paused = true;
        drop(state);
        drop(self.card.turn.lock());
    }

    fn resume(&self) {
        let state = &mut *self.card.state.lock();
        state.is_paused = false;
        self.card.settle(state);
        self.card.kick();
    }

    fn reset(&self) {
        self.card.power_cycle();
    }

    fn outline(&self) -> Option<Outline> {
        let outline = Outline::new(format_args!("e1000e at {}", self.card.function.address()));
        Some(self.card.cable.link.outline(outline))
    }

    fn save(&self) -> Result<Saved, StateError> {
        let chip = self.card.state.lock().chip.clone();
        let function = self.card.function.save();
        Saved::of(&SavedCard { function, chip })
    }

    fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let SavedCard { function, chip } = saved.read()?;
        require(chip.phy.is_valid(self.card.clock.now()), "PHY")?;
        let state = &mut *self.card.state.lock();
        self.card.function.restore(&function)?;
        self.card.follow_config(state);
        state.chip = chip;
        Ok(())
    }
}

impl PciDevice for E1000e {
    fn function(&self) -> &Function {
        &self.card.function
    }

    /// Under the lock, so that no DMA follows an end to bus mastering.
    fn write_config(&self, offset: usize, data: &[u8]) {
        let (card, state) = (&self.card, &mut *self.card.state.lock());
        card.function.write_config(offset, data);
        if card.follow_config(state) {
            state.chip.interrupts.rewire(&card.function);
        }
        card.settle(state);
        card.kick();
    }

    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) {
        let state = &mut *self.card.state.lock();
        read_dwords(offset, data, |offset| match (bar, offset) {
            (REGISTER_BAR, _) => self.card.read(state, offset as u32),
            (PORT_BAR, ADDRESS_PORT) => state.chip.window,
            (PORT_BAR, DATA_PORT) => self.card.read(state, state.chip.window & !3),
            _ => 0,
        });
    }

    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) {
        let state = &mut *self.card.state.lock();
        write_dwords(offset, data, |offset, write| match (bar, offset) {
            (REGISTER_BAR, _) => self.card.write(state, offset as u32, write),
            (PORT_BAR, ADDRESS_PORT) => write.apply(&mut state.chip.window, u32::MAX),
            (PORT_BAR, DATA_PORT) => self.card.write(state, state.chip.window & !3, write),
            _ => {}
        });
    }
}

impl Drop for E1000e {
    fn drop(&mut self) {
        let mut state = self.card.state.lock();
        (state.is_closing, state.is_paused) = (true, true);
        drop(state);
        self.card.kick();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}
