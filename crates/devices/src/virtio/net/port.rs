//! What a pair's thread needs of its backend.

use std::io;
use std::os::fd::AsFd;

use super::receive::Receiver;
use crate::memory::Memory;
use crate::virtio::{Chain, QueueError};

/// A packet whose length is from [`SMALLEST`](super::packet::SMALLEST) to
/// [`LARGEST`](super::packet::LARGEST).
#[derive(Default)]
pub struct Outgoing {
    pub chain: Chain,
    /// The backend's queue that it leaves by.
    pub queue: u16,
}

/// One queue of a backend. An I/O error other than `WouldBlock` means that the backend is gone.
pub trait Port: AsFd + Send + 'static {
    /// Moves one packet towards the driver, or returns false for want of buffers.
    fn receive(&mut self, driver: &mut Receiver<'_>) -> Result<bool, QueueError>;

    /// Returns how many packets it has taken or dropped. That is all of them, unless there is an error.
    /// It is called again, if only with none, once an error has passed.
    fn send(&mut self, memory: &Memory, packets: &[Outgoing]) -> (usize, io::Result<()>);
}
