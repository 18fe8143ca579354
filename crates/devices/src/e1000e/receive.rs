//! Giving frames to the driver, in legacy, extended or packet-split descriptors (section 7.1).

use vm_memory::{Bytes, GuestAddress};

use super::filter::Hash;
use super::registers::*;
use super::ring::Ring;
use super::statistics::{CRC_SIZE, MISSED, OVERSIZE, RECEIVED};
use super::transmit::LONGEST_FRAME;
use crate::memory::Memory;
use crate::net::checksum::{self, IPV4_ID, TCP_FLAGS};
use crate::net::flow::{Flow, Transport};
use crate::net::packet::{ETHER_TYPE, SHORTEST_FRAME, VLAN_TAG_SIZE};

/// With a tag, and without the check sequence.
const LONGEST_STANDARD_FRAME: usize = 1518;
const TCP_ACK: u8 = 0x10;

/// A descriptor's extended status and errors. A legacy one has the lowest and the highest byte.
const DONE: u32 = 1 << 0;
const END_OF_PACKET: u32 = 1 << 1;
const TAGGED: u32 = 1 << 3;
const UDP_CHECKED: u32 = 1 << 4;
const TRANSPORT_CHECKED: u32 = 1 << 5;
const IP_CHECKED: u32 = 1 << 6;
const HAS_IP_ID: u32 = 1 << 9;
const IS_ACK: u32 = 1 << 15;
const IS_IPV4: u32 = 1 << 16;
const IS_IPV6: u32 = 5 << 16;
/// Added to either of those for TCP and UDP.
const HAS_PORTS: u32 = 1 << 16;
const TRANSPORT_ERROR: u32 = 1 << 29;
const IP_ERROR: u32 = 1 << 30;
const HEADER_IS_SPLIT: u32 = 1 << 15;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Delivered,
    Dropped,
    /// Nothing has happened, and the frame may be offered again.
    NoRoom,
}

/// What the last of a frame's descriptors says of it.
#[derive(Clone, Copy, Default)]
struct Report {
    status: u32,
    tag: u16,
    hash: Hash,
    /// The hash, or the IP id.
    detail: u32,
}

pub struct Receiver<'a> {
    pub registers: &'a mut Registers,
    pub memory: &'a Memory,
    pub has_msix: bool,
}

impl Receiver<'_> {
    /// `is_vouched_for` spares checking its TCP or UDP checksum.
    pub fn deliver(&mut self, frame: &[u8], is_vouched_for: bool) -> Outcome {
        let registers = &mut *self.registers;
        if !registers.accepts(frame) {
            return Outcome::Dropped;
        }
        let longest = match registers.has(RCTL, rctl::LONG_PACKETS | rctl::STORE_BAD) {
            true => LONGEST_FRAME,
            false => LONGEST_STANDARD_FRAME,
        };
        if frame.len() > longest {
            registers.count(OVERSIZE, 1);
            return Outcome::Dropped;
        }
        let mut padded = [0; SHORTEST_FRAME];
        let frame = match padded.get_mut(..frame.len()) {
            Some(start) => {
                start.copy_from_slice(frame);
                &padded
            }
            None => frame,
        };
        let flow = Flow::of(frame);
        let flow = flow.filter(|it| !it.is_ipv6() || !registers.has(RFCTL, rfctl::NO_IPV6));
        let mut report =
            (flow.as_ref()).map_or_else(Report::default, |it| self.inspect(it, is_vouched_for));

        let registers = &*self.registers;
        let tag = (registers.tag_of(frame)).filter(|_| registers.has(CTRL, ctrl::VLAN_MODE));
        let stripped = tag.map_or(0, |_| VLAN_TAG_SIZE);
        report.tag = tag.unwrap_or(0);
        report.status |= END_OF_PACKET | tag.map_or(0, |_| TAGGED);
        let crc = (!registers.has(RCTL, rctl::STRIP_CRC)).then(|| crc32fast::hash(frame));
        let crc = crc.map(u32::to_le_bytes);
        let mut source = Source([
            &frame[..ETHER_TYPE],
            &frame[ETHER_TYPE + stripped..],
            crc.as_ref().map_or(&[], |crc| &crc[..CRC_SIZE]),
        ]);
        let length = source.len();
        let headers = flow.and_then(|flow| self.headers_of(frame, &flow));
        let headers = headers.map(|size| size - stripped);

        let outcome = self.scatter(&mut source, headers, report);
        let registers = &mut *self.registers;
        match outcome {
            Outcome::NoRoom => {}
            Outcome::Dropped => self.miss(),
            Outcome::Delivered => {
                registers.count_frames(&RECEIVED, frame, frame.len(), 1);
                if length <= registers[RSRPD] as usize {
                    registers.raise(cause::SMALL_PACKET);
                }
                if report.status & IS_ACK != 0 && !registers.has(RFCTL, rfctl::NO_ACK_INTERRUPT) {
                    registers.raise(cause::ACK & registers[IMS]);
                }
            }
        }
        outcome
    }

    /// A frame is lost for want of room.
    pub fn miss(&mut self) {
        self.registers.count(MISSED, 1);
        self.registers.raise(cause::RX_OVERRUN);
    }

    fn inspect(&self, flow: &Flow<'_>, is_vouched_for: bool) -> Report {
        let registers = &*self.registers;
        let mut report = Report::default();
        let protocol = flow.ports.map(|(protocol, _)| protocol);
        report.status = if flow.is_ipv6() { IS_IPV6 } else { IS_IPV4 };
        report.status += protocol.map_or(0, |_| HAS_PORTS);
        let flags = flow.packet.get(flow.header_size + TCP_FLAGS);
        if protocol == Some(Transport::Tcp) && flags.is_some_and(|flags| flags & TCP_ACK != 0) {
            report.status |= IS_ACK;
        }
        if registers.has(RXCSUM, rxcsum::HASH) {
            let hash = registers.hash(flow).filter(|_| self.is_extended());
            report.hash = hash.unwrap_or_default();
            report.detail = report.hash.value;
        } else if !flow.is_ipv6() {
            report.status |= HAS_IP_ID;
            report.detail = checksum::get(flow.packet, IPV4_ID).unwrap_or(0).into();
        }
        if registers.has(RXCSUM, rxcsum::IP)
            && let Some(is_right) = checksum::check_ipv4(flow)
        {
            report.status |= IP_CHECKED | if is_right { 0 } else { IP_ERROR };
        }
        if registers.has(RXCSUM, rxcsum::TRANSPORT)
            && !(flow.is_ipv6() && registers.has(RFCTL, rfctl::NO_IPV6_CHECKSUM))
            && let Some(is_right) = checksum::check_transport(flow, is_vouched_for)
        {
            report.status |= TRANSPORT_CHECKED | if is_right { 0 } else { TRANSPORT_ERROR };
            report.status |= UDP_CHECKED * u32::from(protocol == Some(Transport::Udp));
        }
        report
    }

    /// How much of the frame's start belongs in a buffer for headers.
    fn headers_of(&self, frame: &[u8], flow: &Flow<'_>) -> Option<usize> {
        let transport = checksum::transport_header_size(flow);
        let splits = transport.is_some() || !self.registers.has(RFCTL, rfctl::NO_FRAGMENT_SPLIT);
        let size = frame.len() - flow.packet.len() + flow.header_size + transport.unwrap_or(0);
        (self.is_split() && splits && size <= frame.len()).then_some(size)
    }

    fn is_split(&self) -> bool {
        self.registers.has(RCTL, rctl::SPLIT)
    }

    fn is_extended(&self) -> bool {
        self.is_split() || self.registers.has(RFCTL, rfctl::EXTENDED)
    }

    /// Those of a descriptor's buffers.
    fn buffer_sizes(&self) -> [usize; 4] {
        if self.is_split() {
            let [first, rest @ ..] = self.registers[PSRCTL].to_le_bytes().map(usize::from);
            let [second, third, fourth] = rest.map(|kilobytes| (kilobytes & 0x3F) << 10);
            return [(first & 0x7F) * 128, second, third, fourth];
        }
        let control = self.registers[RCTL];
        let code = control >> rctl::SIZE_SHIFT & 3;
        let size = match (control >> rctl::KILOBYTES_SHIFT & 0xF) as usize {
            0 if control & rctl::SIZE_EXTENSION != 0 && code != 0 => 32768 >> code,
            0 => 2048 >> code,
            kilobytes => kilobytes << 10,
        };
        [size, 0, 0, 0]
    }

    fn scatter(
        &mut self,
        source: &mut Source<'_>,
        headers: Option<usize>,
        report: Report,
    ) -> Outcome {
        let queue = report.hash.queue;
        let mut ring = Ring::of(self.registers, RX[queue]);
        let (slots, mut sizes) = (1 + u32::from(self.is_split()), self.buffer_sizes());
        // A descriptor without a buffer is padding.
        while ring.owned() >= slots && ring.read(self.memory) == [0] {
            self.write_back(&ring, [0; 4], false, Report::default());
            self.advance(&mut ring, queue, slots);
        }
        // Headers have the first descriptor's first buffer to themselves, and the others stay empty.
        let headers = headers.filter(|&size| size <= sizes[0] && sizes[1] > 0);
        let room: usize = sizes[usize::from(headers.is_some())..].iter().sum();
        if room == 0 {
            return Outcome::Dropped;
        }
        let count = (source.len() - headers.unwrap_or(0)).div_ceil(room).max(1) as u32;
        if count * slots >= ring.size {
            return Outcome::Dropped;
        } else if count * slots > ring.owned() {
            return Outcome::NoRoom;
        }
        for index in 0..count {
            if let Some(size) = headers {
                sizes[0] = if index == 0 { size } else { 0 };
            }
            let addresses = match self.is_split() {
                true => ring.read(self.memory),
                false => [ring.read::<1>(self.memory)[0], 0, 0, 0],
            };
            let lengths = [0, 1, 2, 3].map(|it| source.copy(self.memory, addresses[it], sizes[it]));
            let report = if index + 1 == count {
                report
            } else {
                Report::default()
            };
            self.write_back(&ring, lengths, headers.is_some() && index == 0, report);
            self.advance(&mut ring, queue, slots);
        }
        Outcome::Delivered
    }

    fn advance(&mut self, ring: &mut Ring, queue: usize, slots: u32) {
        let shift = (self.registers[RCTL] >> rctl::THRESHOLD_SHIFT & 3) + 1;
        let is_low = |ring: &Ring| ring.owned() <= ring.size >> shift;
        let was_low = is_low(ring);
        ring.advance(slots);
        self.registers[RX[queue] + HEAD] = ring.head;
        let low = cause::RX_LOW * u32::from(is_low(ring) && !was_low);
        self.registers.raise(match self.has_msix {
            true => cause::RX_QUEUE << queue,
            false => cause::RX_WRITTEN | low,
        });
    }

    fn write_back(&self, ring: &Ring, lengths: [u32; 4], has_headers: bool, report: Report) {
        let (status, tag) = (report.status | DONE, u32::from(report.tag) << 16);
        if !self.is_extended() {
            ring.hand_over(self.memory, 2, lengths[0]);
            return ring.hand_over(self.memory, 3, status & 0xFF | status >> 24 << 8 | tag);
        }
        let headers = (HEADER_IS_SPLIT | lengths[0]) * u32::from(has_headers);
        let dwords = [
            report.hash.kind | (report.hash.queue as u32) << 8,
            report.detail,
            status,
            lengths[0] | tag,
            headers | lengths[1] << 16,
            lengths[2] | lengths[3] << 16,
            0,
            0,
        ];
        let count = if self.is_split() { 8 } else { 4 };
        ring.write(self.memory, &dwords[..count], 2);
    }
}

/// What is left of a frame for the driver.
struct Source<'a>([&'a [u8]; 3]);

impl Source<'_> {
    fn len(&self) -> usize {
        self.0.iter().map(|part| part.len()).sum()
    }

    /// Moves up to `room` bytes, and returns how many. What is not in RAM is lost.
    fn copy(&mut self, memory: &Memory, address: u64, room: usize) -> u32 {
        let mut done = 0;
        for part in &mut self.0 {
            let taken;
            (taken, *part) = part.split_at(part.len().min(room - done));
            if !taken.is_empty() && address != 0 {
                _ = memory.write_slice(taken, GuestAddress(address.wrapping_add(done as u64)));
            }
            done += taken.len();
        }
        done as u32
    }
}
