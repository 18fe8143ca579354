//! The console device with one named port, for the guest agent (Virtio 1.2, section 5.3).
//!
//! Port 0 is kept for a console, and is never added. Queues 2 and 3 carry control messages: the
//! driver says that it is ready, the device adds port 1, the driver says that the port is ready, and
//! the device names it and opens its own end. The driver then tells whenever a program opens or
//! closes the port. Queues 4 and 5 carry the port's bytes.

mod channel;
mod server;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;

pub use channel::{Channel, ChannelError, Connection};

use super::{Description, VirtioDevice, Workers};
use crate::registers::read_bytes;
use crate::state::{Saved, StateError};
use server::SerialServer;

const COMMUNICATION_CONTROLLER: u32 = 0x07_80_00;
const MULTIPORT: u64 = 1 << 1;
const PORTS: u32 = 2;
const PORT: u32 = 1;
const PORT_NAME: &[u8] = b"org.qemu.guest_agent.0\0";
/// A driver fills each receive queue with a page for every entry.
const QUEUE_SIZE: u16 = 32;
const QUEUES: usize = 2 * (PORTS as usize + 1);

pub struct Serial(pub Arc<Channel>);

impl VirtioDevice for Serial {
    fn describe(&self) -> Description {
        Description {
            name: "virtio-serial",
            id: VIRTIO_ID_CONSOLE,
            class: COMMUNICATION_CONTROLLER,
            features: MULTIPORT,
            queue_sizes: vec![QUEUE_SIZE; QUEUES],
            // Windows asks for no more.
            msix_vectors: 2,
        }
    }

    fn start(&mut self, workers: &mut Workers) -> io::Result<()> {
        workers.spawn("agent", server::QUEUES.into(), |doorbells| {
            SerialServer::new(self.0.clone(), &doorbells)
        })
    }

    fn read_config(&self, offset: u64, data: &mut [u8]) {
        // After the columns and rows of a console.
        read_bytes(&[[0; 4], PORTS.to_le_bytes()].concat(), offset, data);
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn save(&self) -> Result<Saved, StateError> {
        self.0.save()
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        self.0.restore(saved)
    }
}

impl Drop for Serial {
    fn drop(&mut self) {
        self.0.reset();
    }
}
