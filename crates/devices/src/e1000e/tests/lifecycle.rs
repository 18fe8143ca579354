use std::net::UdpSocket;

use stent_host::{Tap, TapQueues};
use stent_testkit::{in_private_network, ip};

use super::*;
use crate::pci::{command, register};
use crate::testing::RAM_SIZE;

#[test]
fn work_waits_for_a_resume_and_for_bus_mastering() {
    let rig = Rig::new();
    let (driver, frame) = (Driver::on_passt(&rig).started(), frame_to(MAC.0, 60));
    let master =
        |bit: u16| (driver.pci).write_config(register::COMMAND, 2, (command::MEMORY | bit).into());
    let switches: [&dyn Fn(bool); 3] = [
        &|on| {
            if on {
                driver.device.resume()
            } else {
                driver.device.quiesce()
            }
        },
        &|on| master(command::BUS_MASTER * u16::from(on)),
        &|on| driver.write(CTRL, ctrl::MASTER_DISABLE * u32::from(!on)),
    ];
    for switch in switches {
        switch(false);
        let heads = || [RX[0], TX[0]].map(|queue| driver.read(queue + HEAD));
        let (before, offer) = (heads(), driver.offer(0));
        driver.peer.send(&frame);
        driver.push_data(TX[0], &frame, LAST);
        wait_until(|| {
            driver
                .device
                .card
                .is_asleep
                .load(std::sync::atomic::Ordering::SeqCst)
        });
        assert_eq!(heads(), before);
        switch(true);
        assert_eq!(driver.peer.take(), frame);
        assert_eq!(driver.take_legacy(offer).1, frame);
    }
}

#[test]
fn a_reset_leaves_the_power_on_state() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig);
    driver.device.reset();
    let fresh = driver.device.save().unwrap();
    PciDriver::enable(&rig, ADDRESS);
    let driver = driver.started();
    driver.write(IMS, cause::ALL);
    driver.write(MDIC, 0x0420_1340);
    driver.push_data(TX[0], &frame_to(MAC.0, 60), LAST);
    wait_until(|| rig.level(GSI));
    driver.device.reset();
    assert_eq!(driver.device.save().unwrap(), fresh);
    assert!(!rig.level(GSI) && rig.clock.is_idle());
}

/// Leaves a context, half of a packet, a buffer, a throttled interrupt and a negotiation.
fn make_busy(driver: &Driver<'_>, frame: &[u8]) -> Offer {
    driver.pci.enable_msix();
    for (offset, value) in [(IVAR, 0xB << 16), (EITR + 12, 1000), (IMS, cause::OTHER)] {
        driver.write(offset, value);
    }
    driver.write(ICS, cause::OTHER);
    driver.read(ICR);
    driver.write(ICS, cause::OTHER);
    driver.write(MDIC, 0x0420_1340);
    driver.done(
        driver.push(TX[0], &[0x3222_0000_0000, 1 << 29 | 1 << 27]),
        3,
    );
    driver.push_data(TX[0], &frame[..30], DATA | 1 << 41);
    driver.offer(0)
}

#[test]
fn a_busy_card_goes_on_elsewhere_from_its_state_and_from_version_1s() {
    let (here, segment) = (Rig::new(), Segment::of(false, b"some data"));
    let (old, frame) = (
        Driver::on_passt(&here).started(),
        segment.frame(Field::PseudoHeader),
    );
    let offer = make_busy(&old, &frame);
    old.device.quiesce();
    let saved = old.device.save().unwrap();
    for saved in [saved, Saved(include_bytes!("version-1.cbor").into())] {
        let there = Rig::new();
        let new = Driver::on_passt(&there);
        there.write_ram(0, &here.read_ram(0, 1 << 20));
        there.allocate(RAM_SIZE as usize / 2);
        new.device.quiesce();
        new.device.restore(&saved).unwrap();
        new.device.resume();
        assert_eq!(there.take_messages(), [0; 0]);
        there.clock.advance(Duration::from_millis(1));
        assert_eq!(there.take_messages(), [3]);
        new.push_data(TX[0], &frame[30..], DATA | LAST);
        assert_eq!(new.peer.take(), segment.frame(Field::Checksum));
        new.peer.send(&frame);
        there.clock.advance(Duration::from_millis(500));
        assert_eq!(new.take_legacy(offer).1, frame);
    }
}

#[test]
fn a_backend_that_ends_takes_the_link_down_and_sending_goes_on() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig).started();
    driver.write(IMS, cause::LINK);
    let Peer::Passt(socket) = &driver.peer else {
        unreachable!()
    };
    socket.shutdown(std::net::Shutdown::Both).unwrap();
    wait_until(|| rig.level(GSI));
    driver.done(driver.push_data(TX[0], &frame_to(MAC.0, 60), LAST), 3);
    driver.write(CTRL, ctrl::RESET);
    assert_eq!(driver.read(STATUS) & status::LINK_UP, 0);
}

#[test]
fn the_announcement_has_the_drivers_address_on_each_of_its_vlans() {
    let rig = Rig::new();
    let driver = Driver::on_tap(&rig).started();
    driver.write(RA, 0x0606_0606);
    driver.write(VFTA, 1 << 7 | 1);
    driver.set(RCTL, rctl::VLAN_FILTER);
    driver.device.card.cable.handle().announce();
    let start = [&[0xFF; 6][..], &[6, 6, 6, 6, 0x34, 0x56], &[0x80, 0x35]].concat();
    for start in [start.clone(), tagged(&start, 7)] {
        assert!(driver.peer.take()[HEADER_SIZE..].starts_with(&start));
    }
}

#[test]
fn passt_hears_the_announcement_too() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig).started();
    driver.device.card.cable.handle().announce();
    assert_eq!(driver.peer.take()[6..12], MAC.0);
}

#[test]
fn a_late_tap_with_several_queues_brings_every_flow() {
    in_private_network(|| {
        let rig = Rig::new();
        let cable = Cable::new(Link::unplugged(MAC, Some((2, 1500))).unwrap());
        let unused = Peer::Tap(UnixDatagram::unbound().unwrap());
        let driver = Driver::plug(&rig, cable.clone(), unused).started();
        driver.done(driver.push_data(TX[0], &frame_to(MAC.0, 60), LAST), 3);
        assert_ne!(driver.read(STATUS) & status::LINK_UP, 0);

        let (_tap, queues) = Tap::open(Some("tap0"), None, TapQueues::Exactly(2)).unwrap();
        driver.device.quiesce();
        (cable.handle().plug(Backend::Tap { queues, mtu: 1500 })).unwrap();
        driver.device.resume();
        ip("address add 192.0.2.1/24 dev tap0");
        ip(&format!("neighbour add 192.0.2.2 lladdr {MAC} dev tap0"));
        for _ in 0..20 {
            let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
            socket.send_to(&pattern(101), "192.0.2.2:9").unwrap();
            let (status, frame) = driver.take_legacy(driver.offer(0));
            assert_eq!((status, &frame[42..]), (0x73, &pattern(101)[..]));
            assert_eq!(sum(&[&[0, 17, 0, 109], &frame[26..]]), u16::MAX);
        }
    });
}
