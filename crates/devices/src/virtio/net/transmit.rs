//! Taking packets from the driver (Virtio 1.2, section 5.1.6.2).

use std::io;

use virtio_bindings::virtio_net::VIRTIO_NET_F_RSS;

use super::port::{Outgoing, Port};
use super::{CardState, has, packet, rss};
use crate::memory::Memory;
use crate::virtio::{QueueError, Virtqueue};

/// The most that is sent between two interrupts, and before the other direction has its turn.
const MOST_PACKETS: usize = 64;
const MOST_BYTES: usize = 1 << 20;

/// A pair's batch, which is kept so that a packet costs no allocation.
pub struct Transmitter {
    pair: u16,
    packets: Vec<Outgoing>,
    pub features: u64,
}

impl Transmitter {
    pub fn new(pair: u16) -> Self {
        let (packets, features) = (Vec::new(), 0);
        Self {
            pair,
            packets,
            features,
        }
    }

    /// Sends one batch. Returns how many of the driver's requests that has ended, and the port's word.
    pub fn send(
        &mut self,
        card: &CardState,
        queue: &mut Virtqueue,
        memory: &Memory,
        port: &mut impl Port,
    ) -> Result<(usize, io::Result<()>), QueueError> {
        let link_is_up = card.link.is_up();
        let (mut count, mut bytes, mut dropped) = (0, 0, 0);
        while count < MOST_PACKETS && bytes < MOST_BYTES {
            if count == self.packets.len() {
                self.packets.push(Outgoing::default());
            }
            let chain = &mut self.packets[count].chain;
            if !queue.pop(chain)? {
                break;
            }
            let length = chain.readable.len();
            // It is of no use, and nothing else bounds its pieces.
            chain.writable.clear();
            if !link_is_up || !(packet::SMALLEST..=packet::LARGEST).contains(&length) {
                // Requests end in order, so one that is dropped is a batch by itself.
                match count {
                    0 => dropped = queue.complete(chain.head, 0).map(|()| 1)?,
                    _ => queue.put_back(1),
                }
                chain.clear();
                break;
            }
            self.packets[count].queue = self.pair;
            (count, bytes) = (count + 1, bytes + length);
        }
        if !link_is_up {
            return Ok((dropped, Ok(())));
        }
        let packets = &mut self.packets[..count];
        if has(self.features, VIRTIO_NET_F_RSS) && count > 0 {
            steer(card, memory, packets);
        }
        let (taken, outcome) = match port.send(memory, packets) {
            // A backend that is gone will never take the rest.
            (_, Err(error)) if error.kind() != io::ErrorKind::WouldBlock => (count, Err(error)),
            sent => sent,
        };
        for Outgoing { chain, .. } in &packets[..taken] {
            card.link.traffic.pairs[usize::from(self.pair)]
                .sent
                .count(chain.readable.len());
            queue.complete(chain.head, 0)?;
        }
        queue.put_back((count - taken) as u16);
        packets.iter_mut().for_each(|packet| packet.chain.clear());
        Ok((dropped + taken, outcome))
    }
}

/// Has each packet leave by the tap's queue on which the driver wants its answers.
fn steer(card: &CardState, memory: &Memory, packets: &mut [Outgoing]) {
    let Some(rss) = &card.settings.read().rss else {
        return;
    };
    let mut headers = [0; rss::HEADERS_SIZE];
    for Outgoing { chain, queue } in packets {
        let length = chain
            .readable
            .read(memory, packet::HEADER_SIZE, &mut headers);
        *queue = rss.pair_for_answers(&headers[..length]).unwrap_or(*queue);
    }
}
