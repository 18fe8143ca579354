//! Which frames the driver wants (section 7.1.1), and on which queue (section 7.1.11).

use super::registers::*;
use crate::net::checksum::get;
use crate::net::flow::{Flow, Transport};
use crate::net::packet::{ETHER_TYPE, IPV6_HEADER_SIZE};
use crate::net::{MacAddress, toeplitz};

const VLAN_ID: u16 = 0xFFF;
const VLAN_CFI: u16 = 1 << 12;
/// Which twelve of an address's last sixteen bits pick its place in `MTA`.
const MULTICAST_SHIFTS: [u16; 4] = [4, 3, 2, 0];

const MRQC_MODE: u32 = 3;
const MRQC_RSS: u32 = 1;
/// The bit that enables a kind of hash is its number above this one.
const MRQC_KINDS: u32 = 1 << 15;
const TCP_IPV4: u32 = 1;
const IPV4: u32 = 2;
const TCP_IPV6: u32 = 3;
const IPV6_EXTENDED: u32 = 4;
const IPV6: u32 = 5;
const RETA_SIZE: u32 = 128;

/// What receive-side scaling makes of a frame.
#[derive(Clone, Copy, Default)]
pub struct Hash {
    pub kind: u32,
    pub value: u32,
    pub queue: usize,
}

impl Registers {
    /// The frame's VLAN tag, without its type.
    pub fn tag_of(&self, frame: &[u8]) -> Option<u16> {
        get(frame, ETHER_TYPE + 2).filter(|_| get(frame, ETHER_TYPE) == Some(self[VET] as u16))
    }

    /// Those that the driver has made valid.
    pub fn addresses(&self) -> impl Iterator<Item = MacAddress> {
        let entries = (0..ADDRESSES).map(|index| RA + 8 * index);
        (entries.filter(|entry| self.has(entry + 4, ADDRESS_VALID)))
            .map(|entry| MacAddress(self.bytes(entry)))
    }

    /// Those that the driver has asked for by number.
    pub fn vlans(&self) -> impl Iterator<Item = u16> {
        (1..VLAN_ID).filter(|&id| self.has(RCTL, rctl::VLAN_FILTER) && self.has_bit(VFTA, id))
    }

    pub fn accepts(&self, frame: &[u8]) -> bool {
        let Some(address) = frame.first_chunk().copied().map(MacAddress) else {
            return false;
        };
        let has = |bits| self.has(RCTL, bits);
        let passes_vlan = self.tag_of(frame).is_none_or(|tag| {
            (!has(rctl::CFI_FILTER) || has(rctl::CFI) == (tag & VLAN_CFI != 0))
                && (!has(rctl::VLAN_FILTER) || self.has_bit(VFTA, tag & VLAN_ID))
        });
        let passes_as_group = || {
            let shift = MULTICAST_SHIFTS[(self[RCTL] >> rctl::MULTICAST_SHIFT & 3) as usize];
            let place = u16::from_le_bytes([address.0[4], address.0[5]]) >> shift & 0xFFF;
            has(rctl::ALL_MULTICAST)
                || address == MacAddress::BROADCAST && has(rctl::BROADCAST)
                || self.has_bit(MTA, place)
        };
        let passes = match address.is_multicast() {
            true => passes_as_group(),
            false => has(rctl::ALL_UNICAST),
        };
        passes_vlan && (passes || self.addresses().any(|own| own == address))
    }

    pub fn hash(&self, flow: &Flow<'_>) -> Option<Hash> {
        if self[MRQC] & MRQC_MODE != MRQC_RSS || !self.has(RXCSUM, rxcsum::HASH) {
            return None;
        }
        let ports = flow.ports.filter(|it| it.0 == Transport::Tcp);
        let is_plain = flow.header_size == IPV6_HEADER_SIZE;
        let kinds: &[_] = match flow.is_ipv6() {
            false => &[TCP_IPV4, IPV4],
            true if !is_plain && self.has(RFCTL, rfctl::NO_IPV6_EXTENSIONS) => &[IPV6],
            true => &[TCP_IPV6, IPV6_EXTENDED, IPV6],
        };
        let (kind, addresses, ports) = (kinds.iter())
            .filter(|&kind| self.has(MRQC, MRQC_KINDS << kind))
            .find_map(|&kind| match kind {
                TCP_IPV4 | TCP_IPV6 => Some((kind, flow.homes, ports?.1)),
                IPV6_EXTENDED => Some((kind, flow.homes, [&[][..]; 2])),
                _ => Some((kind, flow.addresses, [&[][..]; 2])),
            })?;
        let value = toeplitz::hash_of(&self.bytes(RSSRK), addresses, ports);
        let entry = value % RETA_SIZE;
        let queue = (self[RETA + entry].to_le_bytes()[entry as usize % 4] >> 7).into();
        Some(Hash { kind, value, queue })
    }
}
