//! Putting packets in the driver's buffers (Virtio 1.2, section 5.1.6.4).
//!
//! A packet fills one buffer, or with mergeable buffers as many as it needs. A tap doesn't say how
//! long a packet is before it is read, so buffers are taken ahead, and held until they are used.

use virtio_bindings::virtio_net::{VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_MRG_RXBUF};

use super::held::HeldBuffers;
use super::inbox::Inbox;
use super::settings::Settings;
use super::{has, packet, rss};
use crate::memory::Memory;
use crate::net::traffic::Flow;
use crate::virtio::{QueueError, Virtqueue};

/// As much of a packet as decides whether the driver gets it.
const PREFIX_SIZE: usize = packet::SMALLEST + packet::VLAN_TAG_SIZE;
/// As much as decides on which pair.
const RSS_PREFIX_SIZE: usize = packet::HEADER_SIZE + rss::HEADERS_SIZE;

/// A receive queue, for the length of a batch.
pub struct Receiver<'a> {
    pub queue: &'a mut Virtqueue,
    pub held: &'a mut HeldBuffers,
    pub memory: &'a Memory,
    pub settings: &'a Settings,
    pub flow: &'a Flow,
    pub pair: u16,
    /// One for each pair, if the card has RSS.
    pub inboxes: &'a [Inbox],
    /// Its own still holds packets, which newer ones must not overtake.
    pub is_behind: bool,
    /// How many the driver has been given.
    pub bytes: usize,
}

impl<'a> Receiver<'a> {
    /// Takes buffers until they have room for `length` bytes, if it can. Returns the room they have.
    pub fn reserve(&mut self, length: usize) -> Result<usize, QueueError> {
        while self.held.room() < length
            && self.may_hold_more()
            && self.held.take(self.queue, self.memory)?
        {}
        Ok(self.held.room())
    }

    /// Hands over the packet of `length` bytes that lies in the reserved room, if the driver wants it.
    pub fn commit(&mut self, length: usize) -> Result<(), QueueError> {
        let needed = if self.settings.rss.is_some() {
            RSS_PREFIX_SIZE
        } else {
            PREFIX_SIZE
        };
        let prefix = &mut [0; RSS_PREFIX_SIZE][..length.min(needed)];
        self.held.read(self.memory, prefix);
        let parts = prefix.split_at_checked(packet::HEADER_SIZE);
        let Some((header, frame)) = parts.filter(|(header, frame)| self.wants(header, frame))
        else {
            return Ok(());
        };
        let Some(inbox) = self.inbox_for(frame) else {
            return self.complete(header, length);
        };
        let mut packet = vec![0; length];
        self.held.read(self.memory, &mut packet);
        inbox.push(packet);
        Ok(())
    }

    /// Copies a packet to the driver, or drops it if it is unwanted or can never fit. Returns false
    /// if it must wait for buffers.
    pub fn deliver(&mut self, header: &[u8], frame: &[u8]) -> Result<bool, QueueError> {
        let length = header.len() + frame.len();
        if !self.wants(header, frame) {
            return Ok(true);
        }
        if let Some(inbox) = self.inbox_for(frame) {
            inbox.push([header, frame].concat());
            return Ok(true);
        }
        if self.reserve(length)? < length {
            return Ok(!self.may_hold_more());
        }
        self.held.write(self.memory, header.len(), frame);
        self.complete(header, length)?;
        Ok(true)
    }

    /// Like [`Receiver::deliver`] for the next packet in the pair's own inbox, if there is one.
    pub fn deliver_from_inbox(&mut self) -> Result<Option<bool>, QueueError> {
        let inbox =
            (self.settings.rss.as_ref()).and_then(|_| self.inboxes.get(usize::from(self.pair)));
        let Some((inbox, packet)) = inbox.and_then(|inbox| Some((inbox, inbox.pop()?))) else {
            return Ok(None);
        };
        let (header, frame) = packet.split_at(packet::HEADER_SIZE);
        let is_done = self.deliver(header, frame)?;
        if !is_done {
            inbox.put_back(packet);
        }
        Ok(Some(is_done))
    }

    fn wants(&self, header: &[u8], frame: &[u8]) -> bool {
        self.settings.understands(header) && self.settings.filter.accepts(frame)
    }

    /// Where the frame must wait, unless it can go straight to the driver.
    fn inbox_for(&self, frame: &[u8]) -> Option<&'a Inbox> {
        let pair = self.settings.rss.as_ref()?.pair_for(frame);
        self.inboxes
            .get(usize::from(pair))
            .filter(|_| pair != self.pair || self.is_behind)
    }

    fn may_hold_more(&self) -> bool {
        let most = match has(self.settings.features, VIRTIO_NET_F_MRG_RXBUF) {
            true => self.queue.size(),
            false => 1,
        };
        self.held.count() < most.into()
    }

    /// Writes the header of a packet whose frame is in place, and ends its buffers.
    fn complete(&mut self, given: &[u8], length: usize) -> Result<(), QueueError> {
        self.flow.count(length);
        self.bytes += length;
        let count = self.held.needed_for(length);
        let mut header = [0; packet::HEADER_SIZE];
        header.copy_from_slice(given);
        header[packet::BUFFER_COUNT..].copy_from_slice(&count.to_le_bytes());
        // A tap vouches for checksums whether or not it was asked to.
        if !has(self.settings.features, VIRTIO_NET_F_GUEST_CSUM) {
            header[packet::FLAGS] = 0;
        }
        self.held.write(self.memory, 0, &header);
        self.held.complete(self.queue, length)
    }
}
