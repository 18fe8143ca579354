//! Taking packets from the driver (section 7.2).
//!
//! A packet is a run of legacy or data descriptors. Its offloads follow the queue's last context
//! descriptor, but a driver may count on the one for segmentation being kept apart, as the 8254x did.
//! It is copied and handed back as a whole, once its last descriptor is in the ring.

use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};

use super::registers::*;
use super::ring::Ring;
use super::statistics::{NOT_SEGMENTED, SEGMENTED, SENT};
use crate::memory::Memory;
use crate::net::checksum::layout;
use crate::net::flow::{Flow, Transport};
use crate::net::offload::{Packet, Segments};
use crate::net::packet::ETHERNET_HEADER_SIZE;

/// The most that the card segments, behind the longest headers.
const LONGEST_PACKET: usize = (256 << 10) + 255;
pub const LONGEST_FRAME: usize = 16 << 10;

/// Bits of a descriptor's second half.
const LEGACY_LENGTH: u64 = 0xFFFF;
const DATA_LENGTH: u64 = 0xF_FFFF;
const DATA: u64 = 1 << 20;
const END_OF_PACKET: u64 = 1 << 24;
const CONTEXT_TCP: u64 = 1 << 24;
const LEGACY_CHECKSUM: u64 = 1 << 26;
const SEGMENT: u64 = 1 << 26;
const REPORT: u64 = 1 << 27;
const EXTENDED: u64 = 1 << 29;
const INSERT_TAG: u64 = 1 << 30;
const IP_CHECKSUM: u64 = 1 << 40;
const TRANSPORT_CHECKSUM: u64 = 1 << 41;
const STATUS_DWORD: usize = 3;
const DONE: u32 = 1;

/// A context descriptor, as the driver wrote it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Context([u64; 2]);

impl Context {
    fn apply(self, packet: &mut Packet, options: u64, registers: &mut Registers) -> bool {
        let [offsets, sizes] = self.0;
        let [network, _, _, _, transport, field, ..] = offsets.to_le_bytes().map(usize::from);
        if options & SEGMENT != 0 {
            let fits = packet.leave_segments(Segments {
                network,
                transport,
                payload: sizes.to_le_bytes()[5].into(),
                protocol: match sizes & CONTEXT_TCP {
                    0 => Transport::Udp,
                    _ => Transport::Tcp,
                },
                size: (sizes >> 48) as usize,
            });
            registers.count(if fits { SEGMENTED } else { NOT_SEGMENTED }, 1);
            return fits;
        }
        // A context for segmentation may be of another protocol's packet.
        let own = (sizes & SEGMENT != 0).then(|| offsets_in(packet.frame()));
        let [network, transport, field] = own.flatten().unwrap_or([network, transport, field]);
        if options & IP_CHECKSUM != 0 {
            packet.sum_ipv4_header(network);
        }
        if options & TRANSPORT_CHECKSUM != 0 {
            let last = (offsets >> 48) as usize;
            packet.leave_checksum(transport, field, (last != 0).then_some(last + 1));
        }
        true
    }
}

/// Where a frame of TCP or UDP has its two headers, and its checksum.
fn offsets_in(frame: &[u8]) -> Option<[usize; 3]> {
    let flow = Flow::of(frame)?;
    let network = frame.len() - flow.packet.len();
    let (transport, (_, field)) = (network + flow.header_size, layout(flow.ports?.0));
    Some([network, transport, transport + field])
}

fn is_context(command: u64) -> bool {
    command & (EXTENDED | DATA) == EXTENDED
}

pub struct Transmitter<'a> {
    pub registers: &'a mut Registers,
    pub context: &'a mut Context,
    pub segmentation_context: &'a mut Context,
    pub memory: &'a Memory,
    pub queue: usize,
    pub has_msix: bool,
}

impl Transmitter<'_> {
    /// Returns whether it has used any descriptors. `packet` stays done if they had none to send.
    pub fn take(mut self, packet: &mut Packet) -> bool {
        let (registers, queue) = (&*self.registers, TX[self.queue]);
        if !registers.has(TCTL, TCTL_ENABLE) || !registers.has(queue + TARC, TARC_ENABLE) {
            return false;
        }
        let ring = Ring::of(registers, queue);
        let Some(count) = self.gather(ring, packet) else {
            packet.clear();
            return false;
        };
        if !packet.is_done() {
            for (length, number) in packet.lengths() {
                (self.registers).count_frames(&SENT, packet.frame(), length, number);
            }
        }
        self.hand_back(ring, count);
        true
    }

    /// Returns how many descriptors the packet has, if all are there.
    fn gather(&mut self, mut ring: Ring, packet: &mut Packet) -> Option<u32> {
        let (mut first, mut is_whole) = (None, true);
        for count in 1..=ring.owned() {
            let descriptor @ [address, command] = ring.read(self.memory);
            ring.advance(1);
            let length = match command & EXTENDED {
                _ if is_context(command) => 0,
                0 => command & LEGACY_LENGTH,
                _ => command & DATA_LENGTH,
            } as usize;
            if is_context(command) {
                *self.context = Context(descriptor);
                if command & SEGMENT != 0 {
                    *self.segmentation_context = Context(descriptor);
                }
            }
            if length == 0 && first.is_none() {
                return Some(count);
            }
            let first = *first.get_or_insert(command);
            is_whole = is_whole
                && packet.frame().len() + length <= LONGEST_PACKET
                && (self.memory)
                    .read_slice(packet.extend(length), GuestAddress(address))
                    .is_ok();
            if command & END_OF_PACKET != 0 && !is_context(command) {
                if !(is_whole && self.finish(packet, first, command)) {
                    packet.clear();
                }
                return Some(count);
            }
        }
        None
    }

    /// Does what the first and the last descriptor ask. Returns whether the packet can be sent.
    fn finish(&mut self, packet: &mut Packet, first: u64, last: u64) -> bool {
        if packet.frame().len() < ETHERNET_HEADER_SIZE {
            return false;
        }
        if first & EXTENDED != 0 {
            let context = match first & SEGMENT {
                0 => *self.context,
                _ => *self.segmentation_context,
            };
            if !context.apply(packet, first, self.registers) {
                return false;
            }
        } else if last & LEGACY_CHECKSUM != 0 {
            let [_, _, field, _, _, start, ..] = last.to_le_bytes().map(usize::from);
            packet.leave_checksum(start, field, None);
        }
        let tagger = [last, first].into_iter().find(|it| it & INSERT_TAG != 0);
        if let Some(command) = tagger.filter(|_| self.registers.has(CTRL, ctrl::VLAN_MODE)) {
            packet.insert_tag(self.registers[VET] as u16, (command >> 48) as u16);
        }
        (packet.lengths().iter()).all(|&(length, number)| length <= LONGEST_FRAME || number == 0)
    }

    fn hand_back(&mut self, mut ring: Ring, count: u32) {
        let reports_all = self.registers.has(IVAR, IVAR_EVERY_WRITE);
        for _ in 0..count {
            let [_, command] = ring.read(self.memory);
            if command & REPORT != 0 || reports_all {
                ring.hand_over(self.memory, STATUS_DWORD, (command >> 32) as u32 | DONE);
                self.registers.raise(match self.has_msix {
                    true => cause::TX_QUEUE << self.queue,
                    false => cause::TX_WRITTEN,
                });
            }
            ring.advance(1);
        }
        self.registers[TX[self.queue] + HEAD] = ring.head;
        if ring.owned() == 0 {
            self.registers.raise(cause::TX_EMPTY);
        }
    }
}
