use vm_memory::GuestMemoryBackend;
use vm_memory::bitmap::Bitmap;

use super::*;

/// Microsoft's, from "Verifying the RSS Hash Calculation".
const KEY: [u32; 10] = [
    0x6d5a56da, 0x255b0ec2, 0x4167253d, 0x43a38fb0, 0xd0ca2bcb, 0xae7b30b4, 0x77cb2da3, 0x8030f20c,
    0x6a42b73b, 0xbeac01fa,
];

impl Driver<'_> {
    /// The card takes frames in order, so one that it wants shows what became of the one before.
    fn wants(&self, frame: &[u8]) -> bool {
        let (marker, offer) = (frame_to(MAC.0, 77), self.offer(0));
        self.peer.send(frame);
        self.peer.send(&marker);
        let is_wanted = self.take_legacy(offer).1 != marker;
        if is_wanted {
            assert_eq!(self.take_legacy(self.offer(0)).1, marker);
        }
        is_wanted
    }
}

#[test]
fn a_frame_waits_for_buffers_fills_several_and_is_logged_as_dirty() {
    let rig = Rig::new();
    let (driver, frame) = (Driver::on_passt(&rig).started(), frame_to(MAC.0, 5000));
    driver.write(RCTL, LISTENING & !rctl::STRIP_CRC | rctl::LONG_PACKETS);
    driver.peer.send(&frame);
    let first = [driver.offer(0), driver.offer(0)];
    wait_until(|| driver.device.card.state.lock().is_starved);
    let region = rig.platform.memory.iter().next().unwrap().get_mmap();
    region.bitmap().start();
    let offers = [first[0], first[1], driver.offer(0)];
    let parts = offers.map(|offer| driver.take_legacy(offer));
    assert_eq!(parts.each_ref().map(|part| part.0), [1, 1, 3]);
    let bytes = parts.map(|part| part.1).concat();
    assert_eq!(bytes[..5000], frame);
    assert_eq!(
        crc32fast::hash(&bytes),
        0x2144_DF1C,
        "the residue of a right CRC"
    );
    assert!(
        offers
            .iter()
            .all(|it| region.bitmap().dirty_at(it.buffer as usize))
    );
    assert_eq!(
        driver
            .device
            .card
            .cable
            .link
            .traffic()
            .read()
            .received_bytes,
        5000
    );
}

#[test]
fn a_short_frame_is_padded_and_a_descriptor_without_a_buffer_is_passed() {
    let rig = Rig::new();
    let (driver, frame) = (Driver::on_passt(&rig).started(), frame_to(MAC.0, 42));
    let (empty, offer) = (driver.push(RX[0], &[0, 0]), driver.offer(0));
    driver.peer.send(&frame);
    assert_eq!(
        driver.take_legacy(offer),
        (3, [frame, vec![0; 18]].concat())
    );
    assert_eq!(driver.done(empty, 3)[2..4], [0, 1]);
}

#[test]
fn the_filters_go_by_address_vlan_and_length() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig).started();
    let [other, group, all] =
        [[6; 6], [1, 0, 0x5E, 0, 0x34, 0x12], [0xFF; 6]].map(|it| frame_to(it, 60));
    let wanted = || [&other, &group, &all].map(|frame| driver.wants(frame));
    assert_eq!(wanted(), [false, false, true]);
    driver.write(RCTL, LISTENING & !rctl::BROADCAST | rctl::ALL_UNICAST);
    assert_eq!(wanted(), [true, false, false]);
    driver.write(RCTL, LISTENING | rctl::ALL_MULTICAST);
    assert_eq!(wanted(), [false, true, true]);
    driver.write(RCTL, LISTENING);
    driver.write(RA + 120, 0x0606_0606);
    driver.write(RA + 124, 0x0606 | ADDRESS_VALID);
    driver.write(MTA + 4 * (0x123 / 32), 1 << (0x123 % 32));
    assert_eq!(wanted(), [true; 3]);

    driver.set(RCTL, rctl::VLAN_FILTER);
    driver.write(VFTA + 4 * (120 / 32), 1 << (120 % 32));
    assert_eq!(
        [120, 121].map(|id| driver.wants(&tagged(&all, id))),
        [true, false]
    );
    let lengths = [1518, 1519].map(|length| driver.wants(&frame_to(MAC.0, length)));
    assert_eq!(
        (lengths, driver.read(statistics::OVERSIZE)),
        ([true, false], 1)
    );

    driver.set(CTRL, ctrl::VLAN_MODE);
    driver.peer.send(&tagged(&all, 0xA000 | 120));
    assert_eq!(driver.take_legacy(driver.offer(0)), (0xA078_000B, all));
}

#[test]
fn checksums_are_judged() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig).started();
    for (is_ipv6, spoilt, status) in [
        (false, 6, 0x0063),
        (false, 22, 0x4063),
        (false, 55, 0x2063),
        (true, 6, 0x0023),
        (true, 75, 0x2023),
    ] {
        let mut frame = Segment::of(is_ipv6, b"odd").frame(Field::Checksum);
        frame[spoilt] ^= 1;
        driver.peer.send(&frame);
        assert_eq!(driver.take_legacy(driver.offer(0)).0, status, "at {spoilt}");
    }
}

#[test]
fn what_a_tap_leaves_undone_is_done() {
    let rig = Rig::new();
    let (driver, payload) = (Driver::on_tap(&rig).started(), pattern(10_001));
    for (is_ipv6, size) in [(false, 1400), (true, 1400), (false, 0), (true, 0)] {
        let segment = Segment::of(is_ipv6, &payload[..if size == 0 { 1001 } else { 10_001 }]);
        let packet = [
            segment.virtio_header(size),
            segment.frame(Field::PseudoHeader),
        ];
        driver.peer.send(&packet.concat());
        for frame in segment.cut(1400) {
            assert_eq!(driver.take_legacy(driver.offer(0)).1, frame);
        }
    }
    // As the host's own card merges them, and under a provider's tag.
    let segment = Segment::of(false, &payload);
    let retag = |frame: &[u8]| [&frame[..12], &[0x88, 0xA8, 0, 9], &frame[12..]].concat();
    let header = [2, 1, 0, 0, 0x78, 5, 0, 0, 0, 0, 0, 0];
    driver
        .peer
        .send(&[&header[..], &retag(&segment.frame(Field::Checksum))].concat());
    for frame in segment.cut(1400) {
        assert_eq!(driver.take_legacy(driver.offer(0)).1, retag(&frame));
    }
}

#[test]
fn rss_gives_microsofts_hashes_and_follows_the_table() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig).started();
    driver.write(RFCTL, rfctl::EXTENDED);
    driver.set(RXCSUM, rxcsum::HASH);
    for (offset, word) in (RSSRK..).step_by(4).zip(KEY) {
        driver.write(offset, word.swap_bytes());
    }
    for (is_ipv6, kinds, kind, hash) in [
        (false, 0x1F, 1, 0x51cc_c178),
        (false, 0x1E, 2, 0x323e_8fc2),
        (true, 0x1F, 3, 0x4020_7d3d),
        (true, 0x18, 4, 0x2cc1_8cd5),
        (true, 0x10, 5, 0x2cc1_8cd5),
    ] {
        driver.write(MRQC, kinds << 16 | 1);
        let entry = hash % 128;
        for queue in 0..2 {
            driver.write(RETA + entry / 4 * 4, queue << 7 << (8 * (entry % 4)));
            let offer = driver.offer(queue as usize);
            driver
                .peer
                .send(&Segment::of(is_ipv6, b"").frame(Field::Checksum));
            assert_eq!(
                driver.done(offer.descriptor, 2)[..2],
                [kind | queue << 8, hash]
            );
        }
    }
}

#[test]
fn a_split_descriptor_has_the_headers_apart() {
    let rig = Rig::new();
    let (driver, payload) = (Driver::on_passt(&rig).started(), pattern(4000));
    driver.write(PSRCTL, 0x0001_0202);
    driver.set(RCTL, rctl::SPLIT | rctl::LONG_PACKETS);
    let buffers = [(); 2].map(|()| [(); 4].map(|()| rig.allocate(2048)));
    let descriptors = buffers.map(|it| driver.push(RX[0], &it));
    let frame = Segment::of(false, &payload).frame(Field::Checksum);
    driver.peer.send(&frame);
    let [first, second] = descriptors.map(|it| driver.done(it, 2));
    assert_eq!(first[2..6], [1, 54, 2048 << 16 | 0x8000 | 54, 1024]);
    assert_eq!(second[2..6], [0x2_8263, 0, 928 << 16, 0]);
    let pieces = [(0, 0, 54), (0, 1, 2048), (0, 2, 1024), (1, 1, 928)];
    let bytes = pieces.map(|(one, other, length)| rig.read_ram(buffers[one][other], length));
    assert_eq!(bytes.concat(), frame);
}

#[test]
fn loopback_keeps_frames_off_the_wire_and_counts_what_it_misses() {
    let rig = Rig::new();
    let (driver, frame) = (Driver::on_passt(&rig).started(), frame_to(MAC.0, 100));
    driver.set(RCTL, rctl::LOOPBACK);
    let offer = driver.offer(0);
    driver.push_data(TX[0], &frame, LAST);
    driver.done(driver.push_data(TX[0], &frame, LAST), 3);
    assert_eq!(driver.take_legacy(offer).1, frame);
    assert_eq!(driver.read(statistics::MISSED), 1);
    driver.write(RCTL, LISTENING);
    driver.push_data(TX[0], &frame[..80], LAST);
    assert_eq!(driver.peer.take(), frame[..80]);
}
