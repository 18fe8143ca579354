//! Receive-side scaling on a real tap.

use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use stent_testkit::ip;

use super::tap::connect;
use super::*;
use crate::Device;
use crate::virtio::net::rss::tests::{KEY, UDP, VECTORS, frame_of};
use crate::virtio::net::rss::{HASH_TYPES, TABLE_SIZE};

const PAIRS: u16 = 3;

fn settings(types: u32, table: &[u16], [unclassified, senders]: [u16; 2], key: &[u8]) -> Vec<u8> {
    let numbers = [&[table.len() as u16 - 1, unclassified], table, &[senders]].concat();
    let mut data = types.to_le_bytes().to_vec();
    data.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    [&data, &[key.len() as u8][..], key].concat()
}

fn configure(guest: &mut Guest<'_>, data: &[u8]) -> u8 {
    guest.command(VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_RSS_CONFIG, data)
}

fn table(shift: u16) -> Vec<u16> {
    Vec::from_iter((0..TABLE_SIZE as u16).map(|index| (index + shift) % PAIRS))
}

/// The host's sockets for Microsoft's IPv4 flows, each with its hash.
fn flows() -> Vec<(UdpSocket, u32)> {
    let open = |&(source, destination, _, hash): &(&str, &str, _, _)| {
        let [own, other] = [source, destination].map(|it| it.split_once(':').unwrap().0);
        ip(&format!("address add {own} peer {other} dev tap0"));
        ip(&format!("neighbour add {other} lladdr {MAC} dev tap0"));
        let socket = UdpSocket::bind(source).unwrap();
        socket.connect(destination).unwrap();
        (socket, hash)
    };
    VECTORS[..5].iter().map(open).collect()
}

/// The pair on which a datagram of that length arrives.
fn arrival(guest: &mut Guest<'_>, socket: &UdpSocket, length: usize) -> u16 {
    socket.send(&pattern(length)).unwrap();
    let mut found = None;
    wait_until(|| {
        found = (0..PAIRS).find_map(|pair| Some((pair, guest.poll(pair)?)));
        found.is_some()
    });
    let (pair, packet) = found.unwrap();
    assert!(packet.ends_with(&pattern(length)));
    pair
}

/// Enough short datagrams that they are read in both ways, and a long one.
fn assert_steered(guest: &mut Guest<'_>, flows: &[(UdpSocket, u32)], table: &[u16]) {
    for (socket, hash) in flows {
        for length in (0..20).chain([8000]) {
            let wanted = table[*hash as usize % table.len()];
            assert_eq!(arrival(guest, socket, length), wanted);
        }
    }
}

#[test]
fn packets_go_to_the_pair_that_the_table_names_until_a_reset() {
    in_private_network(|| {
        let rig = Rig::new();
        let mut guest = connect(&rig, PAIRS, 9000, 1 << VIRTIO_NET_F_MQ);
        let limits = [(17, 1), (18, 2), (20, 4)].map(|(at, width)| guest.config(at, width));
        assert_eq!(limits, [40, 128, 0x1FF]);
        let flows = flows();
        (0..PAIRS).for_each(|pair| guest.offer(pair, 16, 2048));
        for table in [table(0), table(1), vec![2, 0]] {
            assert_eq!(
                configure(&mut guest, &settings(HASH_TYPES, &table, [0, 1], &KEY)),
                OK
            );
            assert_steered(&mut guest, &flows, &table);
        }

        let only_tcp = settings(VIRTIO_NET_RSS_HASH_TYPE_TCPv4, &[0], [1, PAIRS], &KEY);
        assert_eq!(configure(&mut guest, &only_tcp), OK);
        assert!(
            flows
                .iter()
                .all(|(socket, _)| arrival(&mut guest, socket, 10) == 1)
        );
        wait_for_sleep(|| {});

        guest.restart(0);
        guest.offer(0, 16, 2048);
        assert_steered(&mut guest, &flows, &[0]);
    });
}

#[test]
fn the_table_moves_with_the_guest_to_a_card_that_has_rss() {
    in_private_network(|| {
        let rig = Rig::new();
        let mut guest = connect(&rig, PAIRS, 9000, 0);
        let flows = flows();
        (0..PAIRS).for_each(|pair| guest.offer(pair, 16, 2048));
        assert_eq!(
            configure(
                &mut guest,
                &settings(HASH_TYPES, &table(2), [0, PAIRS], &KEY)
            ),
            OK
        );
        guest.device.quiesce();
        let saved = guest.device.save().unwrap();
        guest.device.reset();
        guest.device.restore(&saved).unwrap();
        guest.device.resume();
        assert_steered(&mut guest, &flows, &table(2));

        let elsewhere = Rig::new();
        let older = Net::unplugged(MAC, Some((PAIRS, 9000)))
            .unwrap()
            .with_rss(false);
        let older = VirtioPci::new(&elsewhere.platform, ADDRESS, older).unwrap();
        let outlines = [&guest.device, &older].map(|it| it.outline().unwrap());
        assert_eq!(outlines.each_ref().map(Net::offers_rss), [true, false]);
        assert!(older.restore(&saved).is_err());
        guest.device.quiesce();
        guest.device.restore(&older.save().unwrap()).unwrap();
    });
}

#[test]
fn a_pair_without_buffers_holds_up_no_other_and_loses_nothing() {
    in_private_network(|| {
        let rig = Rig::new();
        let mut guest = connect(&rig, PAIRS, 9000, 0);
        assert_eq!(
            configure(&mut guest, &settings(HASH_TYPES, &[1], [1, PAIRS], &KEY)),
            OK
        );
        for length in 0..100 {
            let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
            socket.send_to(&pattern(length), "192.0.2.2:9").unwrap();
        }
        wait_for_sleep(|| {});
        guest.offer(1, 4, 2048);
        let mut lengths = Vec::new();
        wait_until(|| {
            lengths.extend(guest.poll(1).map(|packet| packet.len() - HEADER_SIZE - 42));
            lengths.len() == 100
        });
        lengths.sort_unstable();
        assert!(lengths.into_iter().eq(0..100));
    });
}

/// A card whose every flow belongs to pair 1, and the far end of each of its tap's queues.
fn on_sockets(rig: &Rig) -> (Guest<'_>, Vec<UnixDatagram>) {
    let net = Net::unplugged(MAC, Some((2, 9000))).unwrap();
    let handle = net.handle();
    let mut guest = Guest::drive(rig, net, 0);
    let pairs = (0..2).map(|_| UnixDatagram::pair().unwrap());
    let (near, far): (Vec<_>, Vec<_>) = pairs.unzip();
    (near.iter().chain(&far)).for_each(|it| it.set_nonblocking(true).unwrap());
    guest.device.quiesce();
    let near = Vec::from_iter(near.into_iter().map(OwnedFd::from));
    handle.plug_mock_tap(&near).unwrap();
    guest.device.resume();
    let to_pair_1 = settings(HASH_TYPES, &[1], [1, 2], &KEY);
    assert_eq!(configure(&mut guest, &to_pair_1), OK);
    (guest, far)
}

fn numbered(number: u8, length: usize) -> Vec<u8> {
    let mut frame = frame_of(VECTORS[0].0, VECTORS[0].1, UDP);
    frame[..6].copy_from_slice(&MAC.0);
    frame.resize(length, number);
    with_header(&frame)
}

#[test]
fn a_flow_that_changes_over_waits_behind_its_packets_in_the_inbox() {
    in_private_network(|| {
        let rig = Rig::new();
        let (mut guest, queues) = on_sockets(&rig);
        for (queue, numbers) in queues.iter().zip([0..95, 95..100]) {
            numbers.for_each(|it| wait_until(|| queue.send(&numbered(it, 100)).is_ok()));
            wait_for_sleep(|| {});
        }
        guest.device.quiesce();
        guest.offer(1, 100, 2048);
        guest.device.resume();
        let mut numbers = Vec::new();
        wait_until(|| {
            numbers.extend(guest.poll(1).and_then(|mut packet| packet.pop()));
            numbers.len() == 100
        });
        assert_eq!(numbers, Vec::from_iter(0..100));
    });
}

#[test]
fn a_full_tap_makes_steered_packets_wait() {
    in_private_network(|| {
        let rig = Rig::new();
        let (mut guest, queues) = on_sockets(&rig);
        guest.device.quiesce();
        for number in 0..100 {
            let packet = Buffer::with(&rig, &numbered(number, 8000));
            (guest.driver).submit_descriptors(1, &Descriptor::chain(&[packet]));
        }
        guest.device.resume();
        wait_for_sleep(|| {});
        let (mut numbers, mut packet) = (Vec::new(), [0; 9000]);
        wait_until(|| {
            for queue in queues.iter().rev() {
                while let Ok(length) = queue.recv(&mut packet) {
                    numbers.push(packet[length - 1]);
                }
            }
            numbers.len() == 100
        });
        assert_eq!(numbers, Vec::from_iter(0..100));
    });
}

#[test]
fn the_tap_learns_to_answer_on_the_tables_pair() {
    in_private_network(|| {
        let rig = Rig::new();
        let mut guest = connect(&rig, PAIRS, 9000, 0);
        let (flows, table) = (flows(), table(1));
        (0..PAIRS).for_each(|pair| guest.offer(pair, 16, 2048));
        for ((socket, hash), (source, destination, ..)) in flows.iter().zip(VECTORS) {
            let wanted = table[*hash as usize % TABLE_SIZE];
            // The tap forgets a flow in a few seconds.
            wait_until(|| {
                assert_eq!(
                    configure(&mut guest, &settings(HASH_TYPES, &table, [0, PAIRS], &KEY)),
                    OK
                );
                guest.send(
                    (wanted + 1) % PAIRS,
                    &with_header(&frame_of(destination, source, UDP)),
                );
                // NetKVM's way to turn RSS off, which leaves the choice to the tap.
                assert_eq!(
                    configure(&mut guest, &settings(0, &[0], [0, PAIRS], &[])),
                    OK
                );
                arrival(&mut guest, socket, 10) == wanted
            });
        }
    });
}

#[test]
fn impossible_settings_are_refused_and_change_nothing() {
    in_private_network(|| {
        let rig = Rig::new();
        let mut guest = connect(&rig, PAIRS, 9000, 0);
        let flows = flows();
        (0..PAIRS).for_each(|pair| guest.offer(pair, 16, 2048));
        let good = settings(HASH_TYPES, &table(0), [0, PAIRS], &KEY);
        assert_eq!(configure(&mut guest, &good), OK);
        for bad in [
            settings(HASH_TYPES + 1, &[0], [0, 1], &KEY),
            settings(HASH_TYPES, &[0; 3], [0, 1], &KEY),
            settings(HASH_TYPES, &[0; 256], [0, 1], &KEY),
            settings(HASH_TYPES, &[0, PAIRS], [0, 1], &KEY),
            settings(HASH_TYPES, &[0], [u16::MAX, 1], &KEY),
            settings(HASH_TYPES, &[0], [0, 0], &KEY),
            settings(HASH_TYPES, &[0], [0, PAIRS + 1], &KEY),
            settings(HASH_TYPES, &[0], [0, 1], &[1; 41]),
            good[..good.len() - 1].to_vec(),
        ] {
            assert_eq!(configure(&mut guest, &bad), REFUSED);
        }
        assert_steered(&mut guest, &flows, &table(0));

        assert_eq!(
            guest.command(VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET, &[1, 0]),
            OK
        );
        assert_steered(&mut guest, &flows, &[0]);
        guest.restart(RSS);
        assert_eq!(configure(&mut guest, &good), REFUSED);
    });
}
