//! The network card (Virtio 1.2, section 5.1).
//!
//! Queues come in pairs, the even one for receiving and the odd one for sending, and a control queue
//! follows the last pair. A packet is an Ethernet frame behind a 12-byte header, which can leave its
//! checksum or its division into TCP segments to the other side. A tap takes and gives the same
//! header, so there the host's kernel does that work, or spares it altogether.
//!
//! Each pair has a thread, and its own queue of the backend.

mod address;
mod arrival;
mod control;
mod filter;
mod packet;
mod pair;
mod receive;
mod settings;
mod stream;
mod tap;
#[cfg(test)]
mod tests;
mod traffic;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

pub use address::{MacAddress, ParseMacError};
pub use arrival::NetHandle;
pub use traffic::Traffic;

use super::signals::Signals;
use super::{Description, VirtioDevice, Workers};
use crate::registers::read_bytes;
use crate::state::{Outline, Saved, StateError, require};
use pair::{Pair, Port};
use settings::{RECEIVE_OFFLOADS, Settings};
use stream::StreamPort;
use tap::{TapControl, TapPort};

const ETHERNET_CONTROLLER: u32 = 0x02_00_00;
const QUEUE_SIZE: u16 = 256;
const CONTROL_QUEUE_SIZE: u16 = 64;

const BASIC_FEATURES: u64 = 1 << VIRTIO_NET_F_MAC
    | 1 << VIRTIO_NET_F_STATUS
    | 1 << VIRTIO_NET_F_MRG_RXBUF
    | 1 << VIRTIO_NET_F_CTRL_VQ
    | 1 << VIRTIO_NET_F_CTRL_RX
    | 1 << VIRTIO_NET_F_CTRL_RX_EXTRA
    | 1 << VIRTIO_NET_F_CTRL_VLAN
    | 1 << VIRTIO_NET_F_GUEST_ANNOUNCE
    | 1 << VIRTIO_NET_F_CTRL_MAC_ADDR;
const TAP_FEATURES: u64 = RECEIVE_OFFLOADS
    | 1 << VIRTIO_NET_F_CTRL_GUEST_OFFLOADS
    | 1 << VIRTIO_NET_F_CSUM
    | 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_HOST_ECN
    | 1 << VIRTIO_NET_F_MTU;

/// Where the guest's frames go.
#[derive(Debug)]
pub enum Backend {
    /// A tap's queues, opened with `IFF_VNET_HDR` and `IFF_NO_PI`. The card gets a pair for each.
    Tap { queues: Vec<OwnedFd>, mtu: u16 },
    /// A socket to passt. The card gets one pair and no offloads, and DHCP sets the MTU.
    Stream(UnixStream),
}

pub struct Net {
    /// The address that a reset restores.
    mac: MacAddress,
    mtu: u16,
    features: u64,
    card: Arc<CardState>,
}

#[derive(Serialize, Deserialize)]
struct SavedNet<S> {
    /// It may have been chosen at random.
    mac: MacAddress,
    settings: S,
}

/// What the threads share.
struct CardState {
    pairs: u16,
    /// A thread holds this through a batch, so a command is in force by the time it is answered.
    settings: RwLock<Settings>,
    link_is_up: AtomicBool,
    /// False while the backend's descriptors are only stand-ins.
    is_plugged: AtomicBool,
    tap: Option<TapControl>,
    stream: Option<Arc<OwnedFd>>,
    signals: OnceLock<Arc<Signals>>,
    traffic: Traffic,
}

impl Net {
    pub fn new(mac: MacAddress, backend: Backend) -> Self {
        let (pairs, mtu, mut features, tap, stream) = match backend {
            Backend::Tap { queues, mtu } => (
                queues.len() as u16,
                mtu,
                TAP_FEATURES,
                Some(TapControl::new(queues)),
                None,
            ),
            Backend::Stream(socket) => (1, 0, 0, None, Some(Arc::new(socket.into()))),
        };
        features |= BASIC_FEATURES | u64::from(pairs > 1) << VIRTIO_NET_F_MQ;
        let card = CardState {
            pairs,
            settings: RwLock::new(Settings::new(mac)),
            link_is_up: AtomicBool::new(true),
            is_plugged: AtomicBool::new(true),
            tap,
            stream,
            signals: OnceLock::new(),
            traffic: Traffic::new(mac, pairs),
        };
        Self {
            mac,
            mtu,
            features,
            card: Arc::new(card),
        }
    }

    pub fn traffic(&self) -> Traffic {
        self.card.traffic.clone()
    }

    fn spawn(&self, workers: &mut Workers, index: u16, port: impl Port) -> io::Result<()> {
        let mut queues = vec![2 * index, 2 * index + 1];
        if index == 0 {
            queues.push(2 * self.card.pairs);
        }
        workers.spawn(&format!("net{index}"), queues, |doorbells| {
            Pair::new(index, self.card.clone(), port, &doorbells)
        })
    }
}

impl VirtioDevice for Net {
    fn describe(&self) -> Description {
        let mut queue_sizes = vec![QUEUE_SIZE; 2 * usize::from(self.card.pairs)];
        queue_sizes.push(CONTROL_QUEUE_SIZE);
        Description {
            name: "virtio-net",
            id: VIRTIO_ID_NET,
            class: ETHERNET_CONTROLLER,
            features: self.features,
            queue_sizes,
            // With fewer, Windows leaves pairs unused.
            msix_vectors: 2 * self.card.pairs + 2,
        }
    }

    fn start(&mut self, workers: &mut Workers) -> io::Result<()> {
        _ = self.card.signals.set(workers.signals.clone());
        if let Some(socket) = self.card.stream.clone() {
            self.spawn(workers, 0, StreamPort::new(socket))?;
        }
        if let Some(tap) = &self.card.tap {
            for (index, queue) in (0..).zip(tap.queues()) {
                self.spawn(workers, index, TapPort::new(queue.clone()))?;
            }
            if self.card.is_plugged() {
                tap.queues().iter().try_for_each(|it| tap::prepare(it))?;
                tap.apply(&self.card.settings.read())?;
            }
        }
        Ok(())
    }

    fn read_config(&self, offset: u64, data: &mut [u8]) {
        let settings = self.card.settings.read();
        // The wait for a plug is too short to be worth the guest's leases and connections.
        let is_up = self.card.link_is_up.load(Ordering::Acquire);
        let status = u16::from(is_up) * VIRTIO_NET_S_LINK_UP as u16
            + u16::from(settings.announcing) * VIRTIO_NET_S_ANNOUNCE as u16;
        let mac = settings.filter.address;
        let rest = [status, self.card.pairs, self.mtu].map(u16::to_le_bytes);
        read_bytes(&[&mac.0, rest.as_flattened()].concat(), offset, data);
    }

    fn reset(&mut self) {
        self.card
            .change(|settings| *settings = Settings::new(self.mac));
    }

    fn outline(&self, outline: Outline) -> Outline {
        match self.card.tap {
            Some(_) => outline.with("backend", "tap").with("MTU", self.mtu),
            None => outline.with("backend", "user"),
        }
    }

    fn save(&self) -> Result<Saved, StateError> {
        let settings = &*self.card.settings.read();
        Saved::of(&SavedNet {
            mac: self.mac,
            settings,
        })
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        let SavedNet::<Settings> { mac, settings: new } = saved.read()?;
        let has_pairs = (1..=self.card.pairs).contains(&new.active_pairs);
        require(has_pairs, "number of queues")?;
        require(
            new.offloads & !(self.features & RECEIVE_OFFLOADS) == 0,
            "offload",
        )?;
        self.mac = mac;
        self.card.change(|settings| *settings = new);
        Ok(())
    }
}

impl CardState {
    /// Changes the settings, and the tap to match.
    fn change<T>(&self, edit: impl FnOnce(&mut Settings) -> T) -> T {
        let mut settings = self.settings.write();
        let before = (settings.offloads, settings.active_pairs);
        let result = edit(&mut settings);
        if let Some(tap) = &self.tap
            && self.is_plugged()
            && before != (settings.offloads, settings.active_pairs)
        {
            // It fails only on a tap that has been deleted, which the first pair reports.
            _ = tap.apply(&settings);
        }
        result
    }

    fn link_is_up(&self) -> bool {
        self.link_is_up.load(Ordering::Acquire) && self.is_plugged()
    }

    fn is_plugged(&self) -> bool {
        self.is_plugged.load(Ordering::Acquire)
    }
}

fn has(features: u64, feature: u32) -> bool {
    features & 1 << feature != 0
}
