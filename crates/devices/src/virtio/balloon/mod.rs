//! The memory balloon (Virtio 1.2, section 5.5).
//!
//! The device says how many pages it wants. The driver takes that many from its guest and lists them
//! on the inflate queue, and lists on the deflate queue those that it takes back. A Linux driver also
//! lends its free memory on the reporting queue, unasked. The host drops the pages in either case.
//! A buffer of statistics waits with the device, which returns it when it wants it filled again.

mod handle;
mod server;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

pub use handle::{BalloonHandle, Reading};

use super::{Description, UNCLASSIFIED, VirtioDevice, Workers};
use crate::registers::read_bytes;
use crate::state::{Saved, StateError};
use server::BalloonServer;

/// The balloon's unit, whatever the size of the guest's pages or the host's.
pub const PAGE: u64 = 4096;

const STATISTICS: u64 = 1 << 1;
const DEFLATE_ON_OOM: u64 = 1 << 2;
/// Without it, a Linux guest that clears its free pages reports none.
const PAGE_POISON: u64 = 1 << 4;
const PAGE_REPORTING: u64 = 1 << 5;

const QUEUES: u16 = 4;
/// Linux wants at least 32 entries for reporting.
const QUEUE_SIZE: u16 = 64;

pub struct Balloon(pub Arc<BalloonHandle>);

impl VirtioDevice for Balloon {
    fn describe(&self) -> Description {
        Description {
            name: "virtio-balloon",
            id: VIRTIO_ID_BALLOON,
            class: UNCLASSIFIED,
            features: STATISTICS | DEFLATE_ON_OOM | PAGE_POISON | PAGE_REPORTING,
            queue_sizes: vec![QUEUE_SIZE; QUEUES.into()],
            msix_vectors: 2,
        }
    }

    fn start(&mut self, workers: &mut Workers) -> io::Result<()> {
        workers.spawn("balloon", (0..QUEUES).collect(), |doorbells| {
            BalloonServer::new(self.0.clone(), &doorbells)
        })
    }

    fn read_config(&self, offset: u64, data: &mut [u8]) {
        read_bytes(self.0.lock().state.config().as_flattened(), offset, data);
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        let state = &mut self.0.lock().state;
        let mut words = state.config();
        let bytes = words.as_flattened_mut().iter_mut().skip(offset as usize);
        bytes.zip(data).for_each(|(byte, new)| *byte = *new);
        [_, state.given_pages, _, state.poison] = words.map(u32::from_le_bytes);
    }

    fn reset(&mut self) {
        self.0.lock().reset();
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&self.0.lock().state)
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        self.0.lock().state = saved.read()?;
        Ok(())
    }
}
