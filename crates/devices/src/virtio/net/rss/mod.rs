//! Receive-side scaling (Virtio 1.2, sections 5.1.6.4.3 and 5.1.6.5.7).
//!
//! The hash of a frame's addresses and ports picks an entry of the driver's table, which names a pair.
//! A tap could do that only with eBPF, which takes privileges. So the thread that reads a frame passes
//! it to the right pair's inbox. That soon stops, as a tap answers a flow on the queue that last sent
//! for it, and the card sends on the queue where the driver wants the answers.
//!
//! The hash is not reported. Windows' driver works it out again in any case.

#[cfg(test)]
pub(super) mod tests;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_net::*;

use crate::net::flow::{Flow, Transport};
use crate::net::toeplitz;
pub use crate::net::toeplitz::KEY_SIZE;

/// Windows' driver does without RSS if the table or the key is any shorter.
pub const TABLE_SIZE: usize = 128;
/// All that the specification has.
pub const HASH_TYPES: u32 = 2 * VIRTIO_NET_RSS_HASH_TYPE_UDP_EX - 1;
/// How much of a frame is looked at.
pub const HEADERS_SIZE: usize = 256;

#[derive(Serialize, Deserialize)]
pub struct Rss {
    pub hash_types: u32,
    #[serde(with = "serde_bytes")]
    pub key: [u8; KEY_SIZE],
    pub table: Vec<u16>,
    /// The pair for frames that have no hash.
    pub unclassified: u16,
}

impl Rss {
    pub fn is_valid(&self) -> bool {
        let length = self.table.len();
        self.hash_types & !HASH_TYPES == 0 && length.is_power_of_two() && length <= TABLE_SIZE
    }

    pub fn last_pair(&self) -> u16 {
        self.table.iter().copied().fold(self.unclassified, u16::max)
    }

    pub fn pair_for(&self, frame: &[u8]) -> u16 {
        let headers = &frame[..frame.len().min(HEADERS_SIZE)];
        let pair = Flow::of(headers).and_then(|flow| self.look_up(&flow));
        pair.unwrap_or(self.unclassified)
    }

    /// Where the answers to a frame that the driver sends will go, if they have a hash.
    pub fn pair_for_answers(&self, frame: &[u8]) -> Option<u16> {
        self.look_up(&Flow::of(frame)?.reversed())
    }

    fn look_up(&self, flow: &Flow<'_>) -> Option<u16> {
        Some(self.table[self.hash(flow)? as usize & (self.table.len() - 1)])
    }

    /// As in Windows' driver, ports count if any type allows, and then home addresses.
    fn hash(&self, flow: &Flow<'_>) -> Option<u32> {
        // The types that hash the plain addresses, and the home addresses.
        let types = |transport| match (flow.is_ipv6(), transport) {
            (false, None) => [VIRTIO_NET_RSS_HASH_TYPE_IPv4, 0],
            (false, Some(Transport::Tcp)) => [VIRTIO_NET_RSS_HASH_TYPE_TCPv4, 0],
            (false, Some(Transport::Udp)) => [VIRTIO_NET_RSS_HASH_TYPE_UDPv4, 0],
            (true, None) => [
                VIRTIO_NET_RSS_HASH_TYPE_IPv6,
                VIRTIO_NET_RSS_HASH_TYPE_IP_EX,
            ],
            (true, Some(Transport::Tcp)) => [
                VIRTIO_NET_RSS_HASH_TYPE_TCPv6,
                VIRTIO_NET_RSS_HASH_TYPE_TCP_EX,
            ],
            (true, Some(Transport::Udp)) => [
                VIRTIO_NET_RSS_HASH_TYPE_UDPv6,
                VIRTIO_NET_RSS_HASH_TYPE_UDP_EX,
            ],
        };
        let addresses = |transport| match types(transport).map(|it| self.hash_types & it != 0) {
            [_, true] => Some(flow.homes),
            [true, _] => Some(flow.addresses),
            _ => None,
        };
        let parts = (flow.ports)
            .and_then(|(transport, ports)| Some([addresses(Some(transport))?, ports]))
            .or_else(|| Some([addresses(None)?, [&[]; 2]]))?;
        Some(toeplitz::hash_of(&self.key, parts[0], parts[1]))
    }
}
