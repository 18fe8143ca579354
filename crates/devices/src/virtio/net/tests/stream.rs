//! The test plays passt's part.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use proptest::prelude::*;

use super::*;
use crate::Device;
use crate::testing::RAM_SIZE;

pub(super) struct Peer(UnixStream);

impl Peer {
    pub(super) fn connect(rig: &Rig, declined: u64) -> (Guest<'_>, Self) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        (
            Guest::start(rig, Backend::Stream(theirs), declined),
            Self(ours),
        )
    }

    pub(super) fn send(&mut self, frame: &[u8]) {
        self.0.write_all(&with_length(frame)).unwrap();
    }

    fn receive(&mut self) -> Vec<u8> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut frame).unwrap();
        frame
    }
}

fn with_length(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

#[test]
fn frames_cross_whole_however_the_stream_and_the_buffers_divide_them() {
    in_private_network(|| {
        let rig = Rig::new();
        let (mut guest, mut peer) = Peer::connect(&rig, 0);
        assert_eq!(guest.offered_features & TAP_FEATURES, 0);
        guest.offer(0, 200, 500);
        for length in [14, 488, 489, 1514, 65535] {
            let frame = frame(MAC.0, length);
            let bytes = with_length(&frame);
            for part in [&bytes[..2], &bytes[2..9], &bytes[9..]] {
                peer.0.write_all(part).unwrap();
            }
            assert_eq!(guest.receive(), frame);
            guest.send(0, &with_header(&frame));
            assert_eq!(peer.receive(), frame);
        }
    });
}

#[test]
fn a_frame_that_can_never_cross_is_dropped_alone() {
    in_private_network(|| {
        let rig = Rig::new();
        let (mut guest, mut peer) = Peer::connect(&rig, 1 << VIRTIO_NET_F_MRG_RXBUF);
        guest.offer(0, 4, HEADER_SIZE + 1514);
        for length in [0, 13, 1515, 1514] {
            peer.send(&frame(MAC.0, length));
        }
        assert_eq!(guest.receive(), frame(MAC.0, 1514));
        for length in [0, 13, 65536, 100_000, 60] {
            guest.send(0, &with_header(&frame(MAC.0, length)));
        }
        assert_eq!(peer.receive(), frame(MAC.0, 60));
    });
}

#[test]
fn frames_for_loopback_addresses_never_reach_passt() {
    in_private_network(|| {
        let rig = Rig::new();
        let (mut guest, mut peer) = Peer::connect(&rig, 0);
        let to = |address: &str| match address.parse().unwrap() {
            std::net::IpAddr::V4(address) => {
                [&[2; 12][..], &[0x08, 0], &[0; 16], &address.octets()].concat()
            }
            std::net::IpAddr::V6(address) => {
                [&[2; 12][..], &[0x86, 0xDD], &[0; 24], &address.octets()].concat()
            }
        };
        for address in [
            "127.0.0.1",
            "127.9.9.9",
            "0.0.0.0",
            "192.0.2.1",
            "::1",
            "::",
            "::ffff:127.0.0.1",
            "2001:db8::1",
        ] {
            guest.send(0, &with_header(&to(address)));
        }
        assert_eq!(
            [peer.receive(), peer.receive()],
            [to("192.0.2.1"), to("2001:db8::1")]
        );
    });
}

#[test]
fn a_full_side_makes_the_thread_sleep_and_loses_nothing_even_across_a_pause() {
    in_private_network(|| {
        let rig = Rig::new();
        let (mut guest, mut peer) = Peer::connect(&rig, 0);
        let large = |index: usize| frame(MAC.0, 20_000 + index);
        for index in 0..100 {
            guest
                .driver
                .submit(1, &[Buffer::with(&rig, &with_header(&large(index)))]);
        }
        guest.offer(0, 1, 1000);
        let mut sent = 0;
        wait_for_sleep(|| {
            peer.send(&frame(MAC.0, 1500 + sent));
            sent += 1;
        });
        let completed = std::iter::from_fn(|| guest.driver.poll(1)).count();
        assert!(completed < 100 && guest.poll(0).is_none());

        guest.device.quiesce();
        guest.device.resume();
        assert!((0..100).all(|index| peer.receive() == large(index)));
        guest.offer(0, 1, 1000);
        assert!((0..sent).all(|index| guest.receive() == frame(MAC.0, 1500 + index)));
    });
}

#[test]
fn a_peer_that_hangs_up_or_babbles_takes_down_only_the_link() {
    in_private_network(|| {
        for babbles in [false, true] {
            let rig = Rig::new();
            let (mut guest, mut peer) = Peer::connect(&rig, 0);
            assert!(guest.link_is_up());
            peer.0
                .write_all(if babbles { &[0xFF; 4] } else { &[0] })
                .unwrap();
            let _peer = babbles.then_some(peer);
            wait_until(|| rig.take_messages().contains(&0));
            assert!(!guest.link_is_up() && !guest.driver.needs_reset());
            guest.restart(0);
            guest.send(0, &with_header(&frame(MAC.0, 60)));
            wait_for_sleep(|| {});
            assert!(!guest.link_is_up() && !rig.take_messages().contains(&0));
        }
    });
}

#[test]
fn after_any_requests_a_reset_makes_the_card_work() {
    in_private_network(|| {
        let address = prop_oneof![9 => RAM_SIZE / 2..RAM_SIZE / 2 + 64, 1 => any::<u64>()];
        let length = prop_oneof![9 => 0..40u32, 2 => 0..70_000u32, 1 => any::<u32>()];
        let buffer =
            (address, length, any::<bool>()).prop_map(|(address, length, device_writes)| Buffer {
                address,
                length,
                device_writes,
            });
        let requests = prop::collection::vec((0..3u16, prop::collection::vec(buffer, 1..4)), 1..8);
        let memory = prop::collection::vec(prop_oneof![0..6u8, any::<u8>()], 128);
        proptest!(stent_testkit::seeded(96), |(requests in requests, memory in memory)| {
            let rig = Rig::new();
            let (mut guest, mut peer) = Peer::connect(&rig, 0);
            rig.write_ram(RAM_SIZE / 2, &memory);
            for (queue, mut buffers) in requests {
                buffers.sort_by_key(|buffer| buffer.device_writes);
                guest.driver.submit(queue, &buffers);
                peer.send(&frame(MAC.0, 60));
            }
            // The thread has had a turn at each queue once this is answered.
            let last = guest.driver.submit(2, &[Buffer::room(&rig, 1)]);
            wait_until(|| guest.driver.needs_reset() || guest.driver.poll(2) == Some((last, 1)));

            guest.restart(0);
            guest.offer(0, 8, 2048);
            peer.send(&frame(MAC.0, 61));
            while guest.receive() != frame(MAC.0, 61) {}
            guest.driver.submit(1, &[Buffer::with(&rig, &with_header(&frame(MAC.0, 62)))]);
            while peer.receive() != frame(MAC.0, 62) {}
        });
    });
}
