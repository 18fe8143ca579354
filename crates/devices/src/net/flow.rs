//! The addresses and ports of a frame, as far as they can be found in its start.

use super::packet::{self, TYPE_IPV4, TYPE_IPV6, TYPE_VLAN};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

pub const IPV4_HEADER_SIZE: usize = 20;
const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3FFF;

/// IPv6's extension headers (RFC 8200), and what Mobile IPv6 puts in them (RFC 6275).
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;
const ROUTE_TO_HOME: u8 = 2;
const PAD_1: u8 = 0;
const HOME_ADDRESS: u8 = 0xC9;
const IPV6_ADDRESS_SIZE: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Udp,
}

/// Each pair is the source and then the destination.
pub struct Flow<'a> {
    pub addresses: [&'a [u8]; 2],
    /// The same, but for the home address of a mobile IPv6 node.
    pub homes: [&'a [u8]; 2],
    /// A fragment has none, so that all of a datagram goes one way.
    pub ports: Option<(Transport, [&'a [u8]; 2])>,
    /// The frame from its IP header on.
    pub packet: &'a [u8],
    /// With options and extension headers. The packet may be shorter.
    pub header_size: usize,
}

impl<'a> Flow<'a> {
    pub fn of(frame: &'a [u8]) -> Option<Self> {
        let (kind, payload) = match packet::payload(frame)? {
            (TYPE_VLAN, _) => packet::payload(&frame[packet::VLAN_TAG_SIZE..])?,
            untagged => untagged,
        };
        match kind {
            TYPE_IPV4 => Self::of_ipv4(payload),
            TYPE_IPV6 => Self::of_ipv6(payload),
            _ => None,
        }
    }

    pub fn is_ipv6(&self) -> bool {
        self.addresses[0].len() == IPV6_ADDRESS_SIZE
    }

    /// The flow of the answers.
    pub fn reversed(mut self) -> Self {
        self.addresses.reverse();
        self.homes.reverse();
        self.ports.iter_mut().for_each(|(_, ports)| ports.reverse());
        self
    }

    fn of_ipv4(packet: &'a [u8]) -> Option<Self> {
        let header: &[u8; IPV4_HEADER_SIZE] = packet.first_chunk()?;
        let (version, length) = (header[0] >> 4, 4 * usize::from(header[0] & 0xF));
        let is_whole = u16::from_be_bytes([header[6], header[7]]) & MORE_FRAGMENTS_AND_OFFSET == 0;
        let (addresses, rest) = ([&header[12..16], &header[16..]], packet.get(length..));
        (version == 4 && length >= IPV4_HEADER_SIZE).then(|| Self {
            addresses,
            homes: addresses,
            ports: rest
                .filter(|_| is_whole)
                .and_then(|it| ports(header[9], it)),
            packet,
            header_size: length,
        })
    }

    fn of_ipv6(packet: &'a [u8]) -> Option<Self> {
        let (header, mut rest) = packet.split_at_checked(packet::IPV6_HEADER_SIZE)?;
        let addresses = [&header[8..24], &header[24..]];
        let (mut homes, mut kind) = (addresses, header[6]);
        while let Some((extension, after)) = split_extension(kind, rest) {
            match kind {
                DESTINATION_OPTIONS => homes[0] = home_option(&extension[2..]).unwrap_or(homes[0]),
                ROUTING if extension[2] == ROUTE_TO_HOME => {
                    homes[1] = extension.get(8..8 + IPV6_ADDRESS_SIZE).unwrap_or(homes[1]);
                }
                _ => {}
            }
            (kind, rest) = (extension[0], after);
        }
        (header[0] >> 4 == 6).then(|| Self {
            addresses,
            homes,
            ports: ports(kind, rest),
            packet,
            header_size: packet.len() - rest.len(),
        })
    }
}

/// An extension header has at least eight bytes.
fn split_extension(kind: u8, bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let unit = match kind {
        HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS => 8,
        AUTHENTICATION => 4,
        _ => return None,
    };
    bytes.split_at_checked(8 + unit * usize::from(*bytes.get(1)?))
}

fn home_option(mut options: &[u8]) -> Option<&[u8]> {
    loop {
        options = match *options {
            [PAD_1, ref rest @ ..] => rest,
            [HOME_ADDRESS, _, ref rest @ ..] => return rest.get(..IPV6_ADDRESS_SIZE),
            [_, length, ref rest @ ..] => rest.get(length.into()..)?,
            _ => return None,
        };
    }
}

fn ports(protocol: u8, header: &[u8]) -> Option<(Transport, [&[u8]; 2])> {
    let transport = match protocol {
        TCP => Transport::Tcp,
        UDP => Transport::Udp,
        _ => return None,
    };
    Some((transport, [header.get(..2)?, header.get(2..4)?]))
}
