//! The checksums of IPv4, TCP and UDP (RFC 1071), and the fields of their headers.

use std::ops::Range;

use super::flow::{self, Flow, IPV4_HEADER_SIZE, Transport};
use super::packet::IPV6_HEADER_SIZE;

pub const IPV4_LENGTH: usize = 2;
pub const IPV4_ID: usize = 4;
pub const IPV4_CHECKSUM: usize = 10;
pub const IPV6_LENGTH: usize = 4;

pub const TCP_HEADER_SIZE: usize = 20;
pub const TCP_SEQUENCE: usize = 4;
pub const TCP_DATA_OFFSET: usize = 12;
pub const TCP_FLAGS: usize = 13;
pub const TCP_CHECKSUM: usize = 16;
pub const FIN_AND_PSH: u8 = 0x09;
pub const CWR: u8 = 0x80;

pub const UDP_HEADER_SIZE: usize = 8;
pub const UDP_LENGTH: usize = 4;
pub const UDP_CHECKSUM: usize = 6;

/// The least size of the protocol's header, and where that has its checksum.
pub fn layout(protocol: Transport) -> (usize, usize) {
    match protocol {
        Transport::Tcp => (TCP_HEADER_SIZE, TCP_CHECKSUM),
        Transport::Udp => (UDP_HEADER_SIZE, UDP_CHECKSUM),
    }
}

/// With TCP's options.
pub fn transport_header_size(flow: &Flow<'_>) -> Option<usize> {
    match flow.ports?.0 {
        Transport::Udp => Some(UDP_HEADER_SIZE),
        Transport::Tcp => {
            let offset = flow.packet.get(flow.header_size + TCP_DATA_OFFSET)?;
            Some(4 * usize::from(offset >> 4))
        }
    }
}

/// Whether the header's checksum is right, if it is IPv4's.
pub fn check_ipv4(flow: &Flow<'_>) -> Option<bool> {
    let header = flow.packet.get(..flow.header_size)?;
    (!flow.is_ipv6()).then(|| sum(header) == u16::MAX)
}

/// Whether TCP's or UDP's checksum is right, if it has one and its pseudo-header is plain to see.
pub fn check_transport(flow: &Flow<'_>, is_vouched_for: bool) -> Option<bool> {
    let (protocol, _) = flow.ports?;
    let length = match flow.is_ipv6() {
        true if flow.header_size > IPV6_HEADER_SIZE => return None,
        true => IPV6_HEADER_SIZE + usize::from(get(flow.packet, IPV6_LENGTH)?),
        false => get(flow.packet, IPV4_LENGTH)?.into(),
    };
    let bytes = flow.packet.get(flow.header_size..length)?;
    let number = match (protocol, get(bytes, layout(protocol).1)?) {
        (Transport::Udp, 0) => return None,
        (Transport::Udp, _) => flow::UDP,
        (Transport::Tcp, _) => flow::TCP,
    };
    let seed = add_length(pseudo_header(flow, number), bytes.len());
    Some(is_vouched_for || add(&[seed, sum(bytes)]) == u16::MAX)
}

/// Without its length.
pub fn pseudo_header(flow: &Flow<'_>, protocol: u8) -> u16 {
    add(&[sum(flow.homes[0]), sum(flow.homes[1]), protocol.into()])
}

pub fn ipv4_header(bytes: &mut [u8]) -> Option<&mut [u8]> {
    let (version, length) = bytes
        .first()
        .map(|it| (it >> 4, 4 * usize::from(it & 0xF)))?;
    (bytes.get_mut(..length)).filter(|_| version == 4 && length >= IPV4_HEADER_SIZE)
}

pub fn set_ipv4_checksum(header: &mut [u8]) {
    put(header, IPV4_CHECKSUM, 0);
    put(header, IPV4_CHECKSUM, !sum(header));
}

/// Sums `range` into `field`, which holds the seed if it lies there.
pub fn complete(frame: &mut [u8], range: Range<usize>, field: usize) {
    let is_udp = field == range.start + UDP_CHECKSUM;
    match !sum(&frame[range]) {
        // To UDP, zero means that there is no checksum.
        0 if is_udp => put(frame, field, u16::MAX),
        checksum => put(frame, field, checksum),
    }
}

/// The ones' complement sum of big-endian words. Adding them in any byte order and width gives it.
pub fn sum(bytes: &[u8]) -> u16 {
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let words = words
        .iter()
        .map(|&word| u64::from(u32::from_le_bytes(word)));
    fold(words.sum::<u64>() + u64::from(u32::from_le_bytes(last))).swap_bytes()
}

pub fn add(words: &[u16]) -> u16 {
    fold(words.iter().copied().map(u64::from).sum())
}

pub fn add_length(seed: u16, length: usize) -> u16 {
    fold(u64::from(seed) + length as u64)
}

fn fold(mut sum: u64) -> u16 {
    while sum > u16::MAX.into() {
        sum = (sum >> 16) + (sum & 0xFFFF);
    }
    sum as u16
}

pub fn get(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub fn put(bytes: &mut [u8], offset: usize, value: u16) {
    bytes[offset..][..2].copy_from_slice(&value.to_be_bytes());
}
