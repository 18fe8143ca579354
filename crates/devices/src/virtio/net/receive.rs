//! Putting packets in the driver's buffers (Virtio 1.2, section 5.1.6.4).
//!
//! A packet fills one buffer, or with mergeable buffers as many as it needs. A tap doesn't say how
//! long a packet is before it is read, so buffers are taken ahead, and held until they are used.

use std::collections::VecDeque;

use stent_block::Segment;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_MRG_RXBUF};

use super::settings::Settings;
use super::traffic::Flow;
use super::{has, packet};
use crate::memory::{Memory, ScatterList};
use crate::virtio::{Chain, QueueError, Virtqueue};

/// As much of a packet as decides whether the driver gets it.
const PREFIX_SIZE: usize = packet::SMALLEST + packet::VLAN_TAG_SIZE;

/// The buffers that have been taken from the ring and not yet filled, oldest first.
#[derive(Default)]
pub struct HeldBuffers {
    /// Each with the number of its segments.
    chains: VecDeque<(Chain, usize)>,
    segments: VecDeque<Segment>,
    room: usize,
    /// Kept so that a packet costs no allocation.
    spare: Vec<Chain>,
}

impl HeldBuffers {
    pub fn put_back(self, queue: &mut Virtqueue) {
        queue.put_back(self.chains.len() as u16);
    }
}

/// A receive queue, for the length of a batch.
pub struct Receiver<'a> {
    pub queue: &'a mut Virtqueue,
    pub held: &'a mut HeldBuffers,
    pub memory: &'a Memory,
    pub settings: &'a Settings,
    pub flow: &'a Flow,
}

impl Receiver<'_> {
    /// Takes buffers until they have room for `length` bytes, if it can. Returns the room they have.
    pub fn reserve(&mut self, length: usize) -> Result<usize, QueueError> {
        while self.held.room < length && self.may_hold_more() {
            let held = &mut *self.held;
            let mut chain = held.spare.pop().unwrap_or_default();
            if !self.queue.pop(&mut chain)? {
                held.spare.push(chain);
                break;
            }
            if chain.writable.len() < packet::HEADER_SIZE {
                return Err(QueueError::Malformed(
                    "a receive buffer too small for a header",
                ));
            }
            // It is of no use, and as it gives no room, nothing would bound how much is held.
            chain.readable.clear();
            let before = held.segments.len();
            held.segments
                .extend(chain.writable.segments(self.memory, 0..packet::LARGEST));
            held.room += room_in(&chain);
            held.chains.push_back((chain, held.segments.len() - before));
        }
        Ok(self.held.room)
    }

    /// The reserved room, in host memory. Once the kernel has written to it, call
    /// [`Receiver::mark_dirty`].
    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        self.held.segments.iter().copied()
    }

    /// Hands over the packet of `length` bytes that lies in the reserved room, if the driver wants it.
    pub fn commit(&mut self, length: usize) -> Result<(), QueueError> {
        let prefix = &mut [0; PREFIX_SIZE][..length.min(PREFIX_SIZE)];
        self.read(prefix);
        match prefix.split_at_checked(packet::HEADER_SIZE) {
            Some((header, frame)) if self.wants(header, frame) => self.complete(length),
            _ => Ok(()),
        }
    }

    /// Copies a packet to the driver, or drops it if it is unwanted or can never fit. Returns false
    /// if it must wait for buffers.
    pub fn deliver(&mut self, header: &[u8], frame: &[u8]) -> Result<bool, QueueError> {
        let length = header.len() + frame.len();
        if !self.wants(header, frame) {
            return Ok(true);
        }
        if self.reserve(length)? < length {
            return Ok(!self.may_hold_more());
        }
        self.write(0, header);
        self.write(header.len(), frame);
        self.complete(length)?;
        Ok(true)
    }

    /// Copies out the start of the reserved room.
    pub fn read(&self, data: &mut [u8]) {
        self.for_each_piece(0, data.len(), |buffer, start, done, count| {
            buffer.read(self.memory, start, &mut data[done..done + count]);
        });
    }

    /// Records that the kernel has written `length` bytes of the reserved room.
    pub fn mark_dirty(&self, length: usize) {
        self.for_each_piece(0, length, |buffer, start, _, count| {
            buffer.mark_dirty(self.memory, start..start + count)
        });
    }

    fn write(&self, offset: usize, data: &[u8]) {
        self.for_each_piece(offset, data.len(), |buffer, start, done, count| {
            buffer.write(self.memory, start, &data[done..done + count]);
        });
    }

    /// Visits each buffer under a range with the offset in it, the bytes before it, and its share.
    fn for_each_piece(
        &self,
        mut offset: usize,
        length: usize,
        mut visit: impl FnMut(&ScatterList, usize, usize, usize),
    ) {
        let mut done = 0;
        for (chain, _) in &self.held.chains {
            if done == length {
                break;
            }
            let count = room_in(chain).saturating_sub(offset).min(length - done);
            visit(&chain.writable, offset, done, count);
            offset = offset.saturating_sub(room_in(chain));
            done += count;
        }
    }

    fn wants(&self, header: &[u8], frame: &[u8]) -> bool {
        self.settings.understands(header) && self.settings.filter.accepts(frame)
    }

    fn may_hold_more(&self) -> bool {
        let most = match has(self.settings.features, VIRTIO_NET_F_MRG_RXBUF) {
            true => self.queue.size(),
            false => 1,
        };
        self.held.chains.len() < most.into()
    }

    fn complete(&mut self, mut length: usize) -> Result<(), QueueError> {
        self.flow.count(length);
        let mut count = 0u16;
        self.for_each_piece(0, length, |_, _, _, _| count += 1);
        self.write(packet::BUFFER_COUNT, &count.to_le_bytes());
        // A tap vouches for checksums whether or not it was asked to.
        if !has(self.settings.features, VIRTIO_NET_F_GUEST_CSUM) {
            self.write(packet::FLAGS, &[0]);
        }
        let held = &mut *self.held;
        for (mut chain, segments) in held.chains.drain(..usize::from(count)) {
            let written = room_in(&chain).min(length);
            self.queue.complete(chain.head, written as u32)?;
            length -= written;
            held.room -= room_in(&chain);
            held.segments.drain(..segments);
            chain.clear();
            held.spare.push(chain);
        }
        Ok(())
    }
}

fn room_in(chain: &Chain) -> usize {
    chain.writable.len().min(packet::LARGEST)
}
