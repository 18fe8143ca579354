//! A card whose guest has just moved here.

use std::net::UdpSocket;

use stent_host::{Tap, TapQueues};
use stent_testkit::{ip, output, require_program};

use super::*;
use crate::Device;

#[test]
fn a_late_tap_carries_frames_and_the_announcement_teaches_a_bridge() {
    in_private_network(|| {
        let Some(bridge) = require_program("bridge", "iproute2") else {
            return;
        };
        let rig = Rig::new();
        let net = Net::unplugged(MAC, Some((2, 1500))).unwrap();
        let handle = net.handle();
        let mut guest = Guest::drive(&rig, net, 0);
        guest.offer(0, 8, 2048);
        guest.send(0, &with_header(&frame([0xFF; 6], 60)));
        assert!(guest.link_is_up());

        ip("link add br0 type bridge mcast_snooping 0");
        ip("link set br0 addrgenmode none up");
        ip("address add 192.0.2.1/24 dev br0");
        let (_tap, queues) = Tap::open(None, Some("br0"), TapQueues::Exactly(2)).unwrap();
        guest.device.quiesce();
        handle.plug(Backend::Tap { queues, mtu: 1500 }).unwrap();
        guest.device.resume();

        let learned = || output(std::process::Command::new(&bridge).args(["fdb", "show"]));
        assert!(!learned().contains(&MAC.to_string()));
        wait_until(|| {
            handle.announce();
            learned().contains(&format!("{MAC} dev stent0"))
        });
        let asked = u64::from(VIRTIO_NET_S_LINK_UP | VIRTIO_NET_S_ANNOUNCE);
        assert_eq!(guest.config(6, 2), asked);
        assert_eq!(guest.driver.take_isr() & 2, 2, "a change of configuration");
        let done = guest.command(VIRTIO_NET_CTRL_ANNOUNCE, VIRTIO_NET_CTRL_ANNOUNCE_ACK, &[0]);
        assert_eq!(done, OK);
        assert!(guest.link_is_up());

        ip(&format!("neighbour add 192.0.2.2 lladdr {MAC} dev br0"));
        let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
        socket.send_to(&pattern(100), "192.0.2.2:9").unwrap();
        while !guest.receive().ends_with(&pattern(100)) {}

        guest.restart(1 << VIRTIO_NET_F_GUEST_ANNOUNCE);
        handle.announce();
        assert!(guest.link_is_up(), "a driver that can't announce was asked");
    });
}
