//! The 82574L: its registers, its rings and its offloads. A socket stands in for passt or for a tap.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use stent_devices::e1000e::{Cable, E1000e};
use stent_devices::net::{Backend, Link, MacAddress};
use stent_devices::pci::Address;
use stent_devices::testing::{PciDriver, Rig};

use super::machine::{Arena, Machine, aim};
use super::virtio::net::{HEADER_LENGTH, MAC, packet};
use super::{Devices, Guest, drive};
use crate::Input;

const ADDRESS: Address = Address::new(8, 0);

const CTRL: u64 = 0x0000;
const MDIC: u64 = 0x0020;
const IMS: u64 = 0x00D0;
const IVAR: u64 = 0x00E4;
const RCTL: u64 = 0x0100;
const TCTL: u64 = 0x0400;
const RXCSUM: u64 = 0x5000;
const RFCTL: u64 = 0x5008;
const RA: u64 = 0x5400;
const MRQC: u64 = 0x5818;
const RETA: u64 = 0x5C00;
const SEGMENTED: u64 = 0x40F8;
/// The receive queues, and then the transmit queues.
const QUEUES: [u64; 4] = [0x2800, 0x2900, 0x3800, 0x3900];
const HEAD: u64 = 0x10;
const TAIL: u64 = 0x18;
const SLOTS: u64 = 32;
/// The start and the size of each group of registers that does something.
const GROUPS: [(u64, u64); 9] = [
    (CTRL, 0x40),
    (0xC0, 0x44),
    (0x1000, 0x30),
    (0x2170, 4),
    (0x2800, 0x20),
    (0x3800, 0x20),
    (0x4000, 0x130),
    (RXCSUM, 0x10),
    (0, 0x2_0000),
];

const SPLIT: u64 = 1 << 10;
const LOOPBACK: u64 = 1 << 6;
const SEGMENT: u64 = 1 << 26;
const LAST: u64 = 1 << 24 | 1 << 27;
const EXTENDED: u64 = 1 << 29;
const DATA: u64 = EXTENDED | 1 << 20;

pub fn run(input: &mut Input<'_>) {
    drive::<Driver>(input);
}

struct Host {
    socket: OwnedFd,
    is_tap: bool,
    cable: Arc<Cable>,
}

#[derive(Default)]
struct Driver(Arena);

fn read(machine: &Machine<Host>, offset: u64) -> u64 {
    machine.read_mmio(machine.pci(ADDRESS).bar(0).wrapping_add(offset), 4)
}

fn write(machine: &Machine<Host>, offset: u64, value: u64) {
    machine.write_mmio(machine.pci(ADDRESS).bar(0).wrapping_add(offset), 4, value);
}

fn ring_of(queue: usize) -> u64 {
    0x1000 * (1 + queue as u64)
}

fn push(machine: &Machine<Host>, queue: usize, words: [u64; 2]) {
    let tail = read(machine, QUEUES[queue] + TAIL) % SLOTS;
    machine.store_words(ring_of(queue) + 16 * tail, words);
    write(machine, QUEUES[queue] + TAIL, (tail + 1) % SLOTS);
}

/// A TCP segment behind a virtio header that asks for it to be cut, and where its TCP header starts.
fn long_segment(input: &mut Input<'_>) -> (Vec<u8>, u8) {
    let (ip, kind, transport): (&[u8], _, _) = match input.one_in(2) {
        true => (b"\x86\xDD\x60\0\0\0\0\0\x06", 4, 54),
        false => (b"\x08\0\x45\0\0\0\0\0\0\0\0\x06", 1, 34),
    };
    let [low, high] = input.pick(&[1400u16, 536, 9000, 1]).to_le_bytes();
    let flags = input.pick(&[1, 1, 2]);
    let header = [flags, kind, 0, 0, low, high, transport, 0, 16, 0, 0, 0];
    let mut packet = [&header[..], &MAC, &MAC, ip].concat();
    packet.resize(input.pick(&[3000, 100, 86, 66, 20_000]), 0x50);
    input.damage(8, &mut packet[..66]);
    (packet, transport)
}

impl Driver {
    fn send(&mut self, machine: &Machine<Host>, input: &mut Input<'_>) {
        let queue = 2 + input.index(2);
        let (packet, transport) = match input.one_in(2) {
            true => long_segment(input),
            false => (packet(input), 34),
        };
        let transport = u64::from(transport);
        let mut command = input.bits(8) & 0xFFFF_0300_4400_0000;
        if input.one_in(4) {
            command |= input.bits(8) & 0xFF00_00FF_0000;
        } else {
            let offsets = 0x21_180E | transport << 32 | (transport + 16) << 40;
            let size = input.pick(&[1400, 536, 9000, 1, 0xFFFF]) << 48;
            let sizes =
                size | (transport + 20) << 40 | EXTENDED | u64::from(!input.one_in(8)) << 24;
            let mut context = [offsets, sizes | command & SEGMENT].map(u64::to_le_bytes);
            input.damage(4, context.as_flattened_mut());
            push(machine, queue, context.map(u64::from_le_bytes));
            command |= DATA;
        }
        let frame = packet.get(HEADER_LENGTH..).unwrap_or_default();
        let mut pieces = self.0.scatter(machine, input, frame);
        pieces.truncate(SLOTS as usize);
        for (index, &(address, length)) in pieces.iter().enumerate() {
            let last = if index + 1 == pieces.len() { LAST } else { 0 };
            push(machine, queue, [address, command | last | length]);
        }
    }
}

impl Guest for Driver {
    type Host = Host;

    fn plug(rig: &Rig, shape: u8) -> (Devices, Host) {
        let is_tap = shape & 1 != 0;
        let kind = [SocketType::STREAM, SocketType::SEQPACKET][usize::from(is_tap)];
        let (socket, theirs) =
            net::socketpair(AddressFamily::UNIX, kind, SocketFlags::NONBLOCK, None).unwrap();
        let stream = || Backend::Stream(theirs.try_clone().unwrap().into());
        let cable = Cable::new(match is_tap {
            true => Link::unplugged(MacAddress(MAC), Some((1, 1500))).unwrap(),
            false => Link::new(MacAddress(MAC), stream()),
        });
        let device = E1000e::new(&rig.platform, ADDRESS, cable.clone(), None).unwrap();
        cable.handle().plug_mock_tap(&[theirs]).unwrap();
        let host = Host {
            socket,
            is_tap,
            cable,
        };
        (vec![device], host)
    }

    fn start(&mut self, machine: &Machine<Host>, input: &mut Input<'_>) {
        let pci = PciDriver::enable(machine, ADDRESS);
        if input.one_in(2) {
            pci.enable_msix();
        }
        for (queue, base) in QUEUES.into_iter().enumerate() {
            let address = aim(input, ring_of(queue));
            for (offset, value) in [(0, address), (4, address >> 32), (8, 16 * SLOTS)] {
                write(machine, base + offset, value);
            }
        }
        for (offset, value) in [
            // The EEPROM may have been given another.
            (RA, 0x0202_0202),
            (RA + 4, 0x8000_0202),
            (CTRL, input.pick(&[0, 1 << 30])),
            (IVAR, input.usually(0xC_BA98)),
            (IMS, u64::MAX),
            (RFCTL, input.pick(&[0, 1 << 15])),
            (RXCSUM, input.pick(&[0x300, 0x2300])),
            (MRQC, input.bits(1) << 16 | 1),
            (RETA, input.bits(4)),
            (TCTL, 2),
            (
                RCTL,
                0x8022 | input.pick(&[0, 1 << 26, SPLIT, 3 << 16, LOOPBACK]),
            ),
        ] {
            write(machine, offset, value);
        }
    }

    fn step(&mut self, machine: &Machine<Host>, input: &mut Input<'_>) {
        let host = &machine.host;
        match input.below(16) {
            ..3 => {
                let queue = usize::from(input.one_in(4));
                for _ in 0..input.pick(&[2, 1, 8]) {
                    push(
                        machine,
                        queue,
                        [(); 2].map(|()| aim(input, self.0.take(4096))),
                    );
                }
                let has_received = !read(machine, QUEUES[0] + HEAD).is_multiple_of(SLOTS);
                input.reach_if(has_received, "a frame to the guest");
            }
            3..6 => {
                let mut packet = match input.one_in(2) {
                    true => long_segment(input).0,
                    false => packet(input),
                };
                if !host.is_tap {
                    let frame = packet.get(HEADER_LENGTH..).unwrap_or_default();
                    let length = input.usually(frame.len() as u64) as u32;
                    packet = [&length.to_be_bytes(), frame].concat();
                }
                _ = net::send(&host.socket, &packet, SendFlags::NOSIGNAL);
            }
            6..10 => self.send(machine, input),
            10 => {
                machine.settle();
                let goal = ["a frame to passt", "a frame to the tap"][usize::from(host.is_tap)];
                while let Ok((1.., _)) = net::recv(&host.socket, &mut [0; 8192], RecvFlags::empty())
                {
                    input.reach_if(true, goal);
                }
                input.reach_if(read(machine, SEGMENTED) == 1, "a segmentation");
                host.cable.handle().announce();
            }
            11 => write(machine, MDIC, 1 << 21 | input.bits(4) & 0x2C1F_FFFF),
            12 => machine.poke_config(input, ADDRESS),
            13 => machine.poke_port(input, machine.pci(ADDRESS).bar(2), 8),
            _ => {
                let (start, size) = input.pick(&GROUPS);
                machine.poke(input, machine.pci(ADDRESS).bar(0).wrapping_add(start), size);
            }
        }
    }

    /// By loopback, as the backend may have been lost.
    fn check(&mut self, machine: &Machine<Host>) {
        let (frame, room) = (self.0.take(60), self.0.take(2048));
        machine.store(frame, &[2; 60]);
        machine.store(room, &[0; 60]);
        write(machine, RCTL, 2 | LOOPBACK);
        push(machine, 0, [room, 0]);
        push(machine, 2, [frame, LAST | 60]);
        machine.wait_until(|| read(machine, QUEUES[0] + HEAD) == 1);
        assert_eq!(machine.read_ram(room, 60), [2; 60]);
    }
}
