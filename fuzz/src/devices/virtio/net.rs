//! virtio-net, from both sides. Socket pairs stand in for passt and for a tap's two queues.

use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use stent_devices::testing::Rig;
use stent_devices::virtio::VirtioPci;
use stent_devices::virtio::net::{Backend, MacAddress, Net, NetHandle};

use super::transport::{ADDRESS, Transport};
use crate::Input;
use crate::devices::machine::Machine;
use crate::devices::{Devices, Guest};

pub const MAC: [u8; 6] = [2; 6];
pub const HEADER_LENGTH: usize = 12;

pub struct Host {
    /// One for each pair of queues.
    sockets: Vec<OwnedFd>,
    is_tap: bool,
    handle: NetHandle,
}

#[derive(Default)]
pub struct Driver(Transport);

/// A frame behind its header.
pub fn packet(input: &mut Input<'_>) -> Vec<u8> {
    let destination = input.pick(&[MAC, MAC, [0xFF; 6], [1; 6], [4; 6]]);
    let types: [&[u8]; _] = [
        b"\x08\0",
        b"\x86\xDD",
        b"\x81\0\0\x01\x08\0",
        b"\x88\xA8\0\0",
    ];
    let mut header = [0; HEADER_LENGTH];
    if input.one_in(4) {
        header[..2].copy_from_slice(&[input.byte() % 4, input.pick(&[0, 1, 4, 0x81, 3])]);
    }
    let mut packet = [&header[..], &destination, &MAC, input.pick(&types)].concat();
    let length = match input.byte() {
        ..208 => 72,
        208..240 => input.index(72),
        240..252 => input.index(9000),
        252.. => 65_530 + input.index(64),
    };
    if input.one_in(2) {
        // An IP header that leads on to ports, or to an extension header.
        let next = input.pick(&[6, 17, 0, 43, 44, 51, 60]);
        packet.extend([
            input.pick(&[0x45, 0x60, 0x4F]),
            0,
            0,
            0,
            0,
            0,
            next,
            0,
            0,
            next,
        ]);
    }
    packet.resize(length, input.pick(&[1, 0, 127]));
    input.damage(8, &mut packet[..length.min(72)]);
    packet
}

fn rss_command(input: &mut Input<'_>) -> Vec<u8> {
    let types: u32 = input.pick(&[0x1FF, 0x3F, 9, 0, 0x200]);
    let (entries, key_length) = (
        input.pick(&[2, 1, 128, 3, 256]),
        input.pick(&[40, 40, 0, 41]),
    );
    let mut numbers = vec![entries - 1, input.pick(&[1, 0, 0, 2])];
    let pairs = input.pick(&[[0, 1], [1, 1], [0, 0], [0, 2]]);
    numbers.extend(pairs.iter().cycle().take(entries.into()));
    numbers.push(input.pick(&[2, 1, 2, 0, 3]));
    let mut command = [&[4, 1][..], &types.to_le_bytes()].concat();
    command.extend(numbers.into_iter().flat_map(u16::to_le_bytes));
    command.push(key_length);
    command.extend((0..key_length).map(|index| index.wrapping_mul(0x6D)));
    command
}

fn control_command(input: &mut Input<'_>) -> Vec<u8> {
    let table = |input: &mut Input<'_>| {
        let count: u32 = input.pick(&[1, 0, 64, 65]);
        [
            &count.to_le_bytes()[..],
            &vec![input.pick(&[4, 1]); 6 * count as usize],
        ]
        .concat()
    };
    let mut command = match input.below(10) {
        0 | 1 => vec![0, input.byte() % 7, input.byte() % 2],
        2 => [vec![1, 0], table(input), table(input)].concat(),
        3 => [&[1, 1][..], &[4; 6]].concat(),
        4 => vec![2, input.byte() % 2, 1, input.pick(&[0, 16])],
        5 => vec![3, 0],
        8 | 9 => rss_command(input),
        6 => vec![4, 0, input.pick(&[2, 1, 3, 0]), 0],
        _ => [&[5, 0][..], &(input.bits(2) & 0x382).to_le_bytes()].concat(),
    };
    input.damage(8, &mut command);
    command
}

impl Guest for Driver {
    type Host = Host;

    fn plug(rig: &Rig, shape: u8) -> (Devices, Host) {
        let is_tap = shape & 1 != 0;
        let kind = if is_tap {
            SocketType::SEQPACKET
        } else {
            SocketType::STREAM
        };
        let pair =
            |_| net::socketpair(AddressFamily::UNIX, kind, SocketFlags::NONBLOCK, None).unwrap();
        let (sockets, mut theirs): (_, Vec<_>) = (0..=shape & 1).map(pair).unzip();
        let card = match is_tap {
            true => Net::unplugged(MacAddress(MAC), Some((2, 1500))).unwrap(),
            false => Net::new(MacAddress(MAC), Backend::Stream(theirs.remove(0).into())),
        };
        let handle = card.handle();
        let device = VirtioPci::new(&rig.platform, ADDRESS, card).unwrap();
        handle.plug_mock_tap(&theirs).unwrap();
        (
            vec![device],
            Host {
                sockets,
                is_tap,
                handle,
            },
        )
    }

    fn start(&mut self, machine: &Machine<Host>, input: &mut Input<'_>) {
        self.0.start(machine, input);
    }

    fn step(&mut self, machine: &Machine<Host>, input: &mut Input<'_>) {
        let Host {
            sockets,
            is_tap,
            handle,
        } = &machine.host;
        let pair = usize::from(*is_tap && input.one_in(4));
        match input.below(16) {
            ..4 => {
                let room = input.pick(&[1536, 40, 12, 5, 4096, 70_000]);
                self.0.submit(machine, input, 2 * pair, (&[], room));
                let has_received = self.0.answered(machine, 2 * pair) != 0;
                input.reach_if(has_received, "a frame to the guest");
            }
            4..7 => {
                let mut packet = packet(input);
                if !is_tap {
                    let frame = packet.get(HEADER_LENGTH..).unwrap_or_default();
                    let length = input.usually(frame.len() as u64) as u32;
                    packet = [&length.to_be_bytes(), frame].concat();
                }
                // A tap is read in batches only during a burst.
                for _ in 0..if *is_tap && input.one_in(8) { 24 } else { 1 } {
                    _ = net::send(&sockets[pair], &packet, SendFlags::NOSIGNAL);
                }
            }
            7..10 => {
                let packet = packet(input);
                self.0.submit(machine, input, 2 * pair + 1, (&packet, 0));
            }
            10 => {
                let goal = if *is_tap {
                    "a frame to the tap"
                } else {
                    "a frame to passt"
                };
                while let Ok((1.., _)) =
                    net::recv(&sockets[pair], &mut [0; 8192], RecvFlags::empty())
                {
                    input.reach_if(true, goal);
                }
                handle.announce();
            }
            11..14 => {
                let (queue, command) =
                    (2 * (1 + input.index(sockets.len())), control_command(input));
                self.0.submit(machine, input, queue, (&command, 1));
            }
            _ => self.0.meddle(machine, input),
        }
    }

    fn check(&mut self, machine: &Machine<Host>) {
        let queue = 2 * machine.host.sockets.len();
        let answer = (self.0).submit(machine, &mut Input::default(), queue, (&[0, 0, 1], 1));
        machine.wait_until(|| self.0.answered(machine, queue) == 1);
        assert_eq!(machine.load(answer, 1), 0);
    }
}
