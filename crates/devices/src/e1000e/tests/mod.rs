//! A driver for the card, and frames to give it. Sockets stand in for passt and for a tap.

mod lifecycle;
mod receive;
mod registers;
mod transmit;

use std::io::{Read, Write};
use std::os::unix::net::{UnixDatagram, UnixStream};

use super::registers::*;
use super::*;
use crate::net::packet::HEADER_SIZE;
use crate::net::{Backend, MacAddress};
use crate::registers::value_of;
use crate::testing::{PciDriver, Rig, wait_until};

const ADDRESS: Address = Address::new(8, 0);
const GSI: u8 = 20;
const MAC: MacAddress = MacAddress([0x52, 0x54, 0, 0x12, 0x34, 0x56]);
const SLOTS: u32 = 64;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
const LISTENING: u32 = rctl::ENABLE | rctl::BROADCAST | rctl::STRIP_CRC;

/// Commands of transmit descriptors.
const LAST: u64 = 1 << 24 | 1 << 27;
const DATA: u64 = 1 << 29 | 1 << 20;

enum Peer {
    Passt(UnixStream),
    Tap(UnixDatagram),
}

impl Peer {
    /// For a tap, with its virtio header.
    fn send(&self, bytes: &[u8]) {
        match self {
            Self::Tap(socket) => _ = socket.send(bytes).unwrap(),
            Self::Passt(socket) => {
                let length = (bytes.len() as u32).to_be_bytes();
                (&*socket).write_all(&[&length, bytes].concat()).unwrap();
            }
        }
    }

    fn take(&self) -> Vec<u8> {
        let mut bytes = vec![0; 1 << 17];
        let length = match self {
            Self::Tap(socket) => socket.recv(&mut bytes).unwrap(),
            Self::Passt(socket) => {
                let mut length = [0; 4];
                (&*socket).read_exact(&mut length).unwrap();
                let length = u32::from_be_bytes(length) as usize;
                (&*socket).read_exact(&mut bytes[..length]).unwrap();
                length
            }
        };
        bytes[..length].into()
    }
}

struct Driver<'a> {
    rig: &'a Rig,
    device: Arc<E1000e>,
    pci: PciDriver<'a>,
    peer: Peer,
}

impl<'a> Driver<'a> {
    fn on_passt(rig: &'a Rig) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(PATIENCE).unwrap();
        let cable = Cable::new(Link::new(MAC, Backend::Stream(theirs)));
        Self::plug(rig, cable, Peer::Passt(ours))
    }

    fn on_tap(rig: &'a Rig) -> Self {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        ours.set_read_timeout(PATIENCE).unwrap();
        theirs.set_nonblocking(true).unwrap();
        let cable = Cable::new(Link::unplugged(MAC, Some((1, 1500))).unwrap());
        let this = Self::plug(rig, cable.clone(), Peer::Tap(ours));
        this.device.quiesce();
        cable.handle().plug_mock_tap(&[theirs.into()]).unwrap();
        this.device.resume();
        this
    }

    fn plug(rig: &'a Rig, cable: Arc<Cable>, peer: Peer) -> Self {
        let device = E1000e::new(&rig.platform, ADDRESS, cable, None).unwrap();
        let pci = PciDriver::enable(rig, ADDRESS);
        Self {
            rig,
            device,
            pci,
            peer,
        }
    }

    /// Gives it all four rings, with no buffers yet.
    fn started(self) -> Self {
        for queue in RX.into_iter().chain(TX) {
            let base = self.rig.allocate(16 * SLOTS as usize);
            self.write(queue + BASE_LOW, base as u32);
            self.write(queue + LENGTH, 16 * SLOTS);
        }
        self.write(TCTL, TCTL_ENABLE);
        self.write(RCTL, LISTENING);
        self
    }

    fn read(&self, offset: u32) -> u32 {
        self.rig.read_mmio(self.pci.bar(0) + u64::from(offset), 4) as u32
    }

    fn write(&self, offset: u32, value: u32) {
        (self.rig).write_mmio(self.pci.bar(0) + u64::from(offset), 4, value.into());
    }

    fn set(&self, offset: u32, bits: u32) {
        self.write(offset, self.read(offset) | bits);
    }

    /// Adds a descriptor to a ring, and gives its address.
    fn push(&self, queue: u32, words: &[u64]) -> u64 {
        let tail = self.read(queue + TAIL);
        let address = u64::from(self.read(queue + BASE_LOW) + 16 * tail);
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.rig.write_ram(address, &bytes);
        self.write(queue + TAIL, (tail + words.len() as u32 / 2) % SLOTS);
        address
    }

    fn push_data(&self, queue: u32, bytes: &[u8], command: u64) -> u64 {
        let buffer = self.rig.allocate(bytes.len());
        self.rig.write_ram(buffer, bytes);
        self.push(queue, &[buffer, command | bytes.len() as u64])
    }

    fn offer(&self, queue: usize) -> Offer {
        let buffer = self.rig.allocate(2048);
        let descriptor = self.push(RX[queue], &[buffer, 0]);
        Offer { descriptor, buffer }
    }

    /// Waits until the dword at `index` says that the descriptor is done, and gives all eight.
    fn done(&self, descriptor: u64, index: usize) -> [u32; 8] {
        let dword = |at: usize| value_of(&self.rig.read_ram(descriptor + 4 * at as u64, 4)) as u32;
        wait_until(|| dword(index) & 1 != 0);
        // The card's lock is free only once all of a frame has been dealt with.
        self.read(STATUS);
        std::array::from_fn(dword)
    }

    /// The status and errors, and the bytes.
    fn take_legacy(&self, offer: Offer) -> (u32, Vec<u8>) {
        let [_, _, length, status, ..] = self.done(offer.descriptor, 3);
        (status, self.rig.read_ram(offer.buffer, length as usize))
    }
}

#[derive(Clone, Copy)]
struct Offer {
    descriptor: u64,
    buffer: u64,
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

/// Of a type that is for experiments.
fn frame_to(destination: [u8; 6], length: usize) -> Vec<u8> {
    [
        &destination[..],
        &[2; 6],
        &[0x88, 0xB5],
        &pattern(length - 14),
    ]
    .concat()
}

fn tagged(frame: &[u8], tag: u16) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &tag.to_be_bytes(), &frame[12..]].concat()
}

/// As RFC 1071 defines it, a word at a time.
fn sum(parts: &[&[u8]]) -> u16 {
    let add = |sum: u16, pair: &[u8]| {
        let (sum, carry) =
            sum.overflowing_add(u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    };
    parts.concat().chunks(2).fold(0, add)
}

/// A TCP segment of a flow whose RSS hash Microsoft has published.
#[derive(Clone, Copy, Debug)]
struct Segment<'a> {
    is_ipv6: bool,
    id: u16,
    sequence: u32,
    flags: u8,
    payload: &'a [u8],
}

/// What a TCP checksum's field holds.
#[derive(Clone, Copy)]
enum Field {
    Checksum,
    PseudoHeader,
    PseudoHeaderWithoutLength,
}

impl<'a> Segment<'a> {
    /// With CWR, ACK, PSH and FIN.
    fn of(is_ipv6: bool, payload: &'a [u8]) -> Self {
        Self {
            is_ipv6,
            id: 0xFFFE,
            sequence: 0xFFFF_FF00,
            flags: 0x99,
            payload,
        }
    }

    /// Where the TCP header starts.
    fn transport(self) -> usize {
        if self.is_ipv6 { 54 } else { 34 }
    }

    fn frame(self, field: Field) -> Vec<u8> {
        let length = (20 + self.payload.len()) as u16;
        let (mut ip, addresses) = if self.is_ipv6 {
            let ends = ["3ffe:2501:200:1fff::7", "3ffe:2501:200:3::1"];
            let ends = ends.map(|it| it.parse::<std::net::Ipv6Addr>().unwrap().octets());
            let [high, low] = length.to_be_bytes();
            (
                vec![0x86, 0xDD, 0x60, 0, 0, 0, high, low, 6, 64],
                ends.concat(),
            )
        } else {
            let words = [
                0x0800,
                0x4500,
                length.wrapping_add(20),
                self.id,
                0x4000,
                0x4006,
            ];
            let start = words.map(u16::to_be_bytes).concat();
            (start, vec![66, 9, 149, 187, 161, 142, 100, 80])
        };
        if !self.is_ipv6 {
            ip.extend((!sum(&[&ip[2..], &addresses])).to_be_bytes());
        }
        let mut tcp = [2794, 1766].map(u16::to_be_bytes).concat();
        tcp.extend(self.sequence.to_be_bytes());
        tcp.extend([0, 0, 0, 1, 0x50, self.flags, 0x10, 0, 0, 0, 0, 0]);
        tcp.extend(self.payload);
        let seed = sum(&[&addresses, &[0, 6]]).to_be_bytes();
        let value = match field {
            Field::Checksum => !sum(&[&seed, &length.to_be_bytes(), &tcp]),
            Field::PseudoHeader => sum(&[&seed, &length.to_be_bytes()]),
            Field::PseudoHeaderWithoutLength => sum(&[&seed]),
        };
        tcp[16..18].copy_from_slice(&value.to_be_bytes());
        [&MAC.0[..], &[2; 6], &ip, &addresses, &tcp].concat()
    }

    /// The frames that a wire would carry.
    fn cut(self, size: usize) -> Vec<Vec<u8>> {
        let count = self.payload.len().div_ceil(size);
        let frame = |(index, payload): (usize, &[u8])| {
            let unwanted = 0x80 * u8::from(index > 0) + 0x09 * u8::from(index + 1 < count);
            let segment = Segment {
                id: self.id.wrapping_add(index as u16),
                sequence: self.sequence.wrapping_add((index * size) as u32),
                flags: self.flags & !unwanted,
                payload,
                ..self
            };
            segment.frame(Field::Checksum)
        };
        self.payload.chunks(size).enumerate().map(frame).collect()
    }

    /// The virtio header that leaves the checksum, and the cutting unless `size` is zero.
    fn virtio_header(self, size: u16) -> Vec<u8> {
        let transport = self.transport() as u16;
        let kind = if self.is_ipv6 { 0x84 } else { 0x81 };
        let [kind, headers] = [kind, transport + 20].map(|it| if size == 0 { 0 } else { it });
        let words = [1 | kind << 8, headers, size, transport, 16, 0];
        words.map(u16::to_le_bytes).concat()
    }
}
