//! The layout of a packet: a virtio header, then an Ethernet frame.

pub const HEADER_SIZE: usize = 12;
/// Offsets in the header.
pub const FLAGS: usize = 0;
pub const SEGMENTATION: usize = 1;
pub const HEADERS_LENGTH: usize = 2;
pub const SEGMENT_SIZE: usize = 4;
pub const CHECKSUM_START: usize = 6;
pub const CHECKSUM_OFFSET: usize = 8;
pub const BUFFER_COUNT: usize = 10;

pub const ETHERNET_HEADER_SIZE: usize = 14;
pub const VLAN_TAG_SIZE: usize = 4;
pub const ETHER_TYPE: usize = 12;
/// Without its check sequence.
pub const SHORTEST_FRAME: usize = 60;

pub const TYPE_IPV4: u16 = 0x0800;
pub const TYPE_VLAN: u16 = 0x8100;
pub const TYPE_OUTER_VLAN: u16 = 0x88A8;
pub const TYPE_IPV6: u16 = 0x86DD;

pub const IPV6_HEADER_SIZE: usize = 40;
pub const SMALLEST: usize = HEADER_SIZE + ETHERNET_HEADER_SIZE;
/// An IPv6 packet with the longest payload, under two VLAN tags.
pub const LARGEST: usize = SMALLEST + 2 * VLAN_TAG_SIZE + IPV6_HEADER_SIZE + u16::MAX as usize;

/// A frame's type, and what follows it.
pub fn payload(frame: &[u8]) -> Option<(u16, &[u8])> {
    let (kind, rest) = frame.get(ETHER_TYPE..)?.split_first_chunk()?;
    Some((u16::from_be_bytes(*kind), rest))
}
