//! Modern virtio devices on PCI, with split rings (Virtio 1.2).
//!
//! [`VirtioPci`] is the transport, and runs on vCPU threads. A [`VirtioDevice`] adds its
//! configuration and starts worker threads, each a [`QueueServer`] that owns some of the queues. A
//! kick reaches a worker through an eventfd, and its interrupts leave without the transport's lock.

pub mod balloon;
pub(crate) mod common;
pub mod net;
pub(crate) mod pci;
pub(crate) mod polling;
mod queue;
pub mod rng;
pub mod scsi;
pub mod serial;
mod signals;
mod sleeper;
#[cfg(test)]
mod tests;
pub mod vhost_user;
mod worker;

use std::io;

use crate::state::{Outline, Saved, StateError};
pub use pci::VirtioPci;
pub use queue::{Chain, MAX_DESCRIPTORS, QueueError, Virtqueue};
pub use worker::{Doorbells, QueueServer, Session, Workers};

/// The PCI class of a device that fits no other.
const UNCLASSIFIED: u32 = 0x00_FF_00;

/// What never changes about a device.
pub struct Description {
    /// For messages, as in `virtio-scsi`.
    pub name: &'static str,
    /// The virtio device id.
    pub id: u32,
    /// The PCI class, subclass and programming interface.
    pub class: u32,
    /// The device's own features. The transport adds those of the rings.
    pub features: u64,
    /// The most entries that each queue can have.
    pub queue_sizes: Vec<u16>,
    pub msix_vectors: u16,
}

pub trait VirtioDevice: Send + 'static {
    fn describe(&self) -> Description;

    /// Those of the transport's features that the device can't have.
    fn withheld_features(&self) -> u64 {
        0
    }

    /// Starts the device's threads. It is called once, before the guest runs.
    fn start(&mut self, workers: &mut Workers) -> io::Result<()>;

    /// The device-specific configuration.
    fn read_config(&self, _offset: u64, data: &mut [u8]) {
        data.fill(0);
    }

    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}

    /// Returns to the power-on state. No server is running.
    fn reset(&mut self) {}

    /// Adds what the description leaves out.
    fn outline(&self, outline: Outline) -> Outline {
        outline
    }

    /// The device's own state, without the transport's. No server is running.
    fn save(&self) -> Result<Saved, StateError> {
        Ok(Saved::default())
    }

    fn restore(&mut self, _saved: &Saved) -> Result<(), StateError> {
        Ok(())
    }
}
