use proptest::prelude::*;

use super::*;

const SEGMENT: u64 = 1 << 26;
const TAG: u64 = 1 << 30;
const CHECKSUMS: u64 = 3 << 40;

impl Driver<'_> {
    /// As drivers do it, with no length or checksum in the IP header of what is to be cut.
    fn send_segment(&self, segment: Segment<'_>, size: u16, command: u64) {
        let transport = segment.transport() as u64;
        let sizes = u64::from(size) << 48 | (transport + 20) << 40 | segment.payload.len() as u64;
        let kind =
            1 << 29 | 1 << 24 | u64::from(size != 0) << 26 | u64::from(!segment.is_ipv6) << 25;
        let offsets = 0x21_180E | transport << 32 | (transport + 16) << 40;
        self.push(TX[0], &[offsets, sizes | kind]);
        let mut frame = segment.frame(match size {
            0 => Field::PseudoHeader,
            _ => Field::PseudoHeaderWithoutLength,
        });
        if size != 0 {
            frame[if segment.is_ipv6 { 18 } else { 16 }..][..2].fill(0);
        }
        if !segment.is_ipv6 {
            frame[24..26].fill(0);
        }
        let command = command | DATA | CHECKSUMS | if size == 0 { 0 } else { SEGMENT };
        self.push_data(TX[0], &frame[..30], command);
        self.push_data(TX[0], &frame[30..], command | LAST);
    }
}

#[test]
fn legacy_descriptors_make_frames_on_both_queues_round_the_ring() {
    let rig = Rig::new();
    let driver = Driver::on_passt(&rig).started();
    for index in 0..3 * SLOTS as usize {
        let (queue, frame) = (TX[index % 2], frame_to([0xFF; 6], 60 + index));
        let first = driver.push_data(queue, &frame[..20], 0);
        let last = driver.push_data(queue, &frame[20..], LAST);
        assert_eq!(driver.peer.take(), frame);
        driver.done(last, 3);
        assert_eq!(rig.read_ram(first + 12, 1), [0], "no report was asked for");
        assert_eq!(driver.read(queue + HEAD), driver.read(queue + TAIL));
    }
    assert_eq!(
        driver.read(ICR),
        cause::ASSERTED | cause::TX_WRITTEN | cause::TX_EMPTY
    );
    let bytes: u32 = (0..3 * SLOTS).map(|index| 64 + index).sum();
    let counters = [0x4080, 0x40F4, 0x4090, 0x4090, 0x4094, 0x4090, 0x4080];
    let expected = [3 * SLOTS, 3 * SLOTS, bytes, bytes, 0, 0, 0];
    assert_eq!(counters.map(|it| driver.read(it)), expected);
    let traffic = driver.device.card.cable.link.traffic().read();
    assert_eq!(traffic.sent_bytes, u64::from(bytes - 12 * SLOTS));
}

#[test]
fn a_legacy_descriptor_gets_its_checksum() {
    let rig = Rig::new();
    let (driver, segment) = (Driver::on_passt(&rig).started(), Segment::of(false, b"odd"));
    let command = LAST | 1 << 26 | 50 << 16 | 34 << 40;
    driver.push_data(TX[0], &segment.frame(Field::PseudoHeader), command);
    assert_eq!(driver.peer.take(), segment.frame(Field::Checksum));
}

#[test]
fn segmentation_and_checksums_keep_their_contexts_apart() {
    let rig = Rig::new();
    let (driver, payload) = (Driver::on_passt(&rig).started(), pattern(2000));
    let (long, short) = (Segment::of(false, &payload), Segment::of(true, b"short"));
    let expect = |frames: Vec<Vec<u8>>| {
        (frames.iter()).for_each(|frame| assert_eq!(&driver.peer.take(), frame));
    };
    driver.send_segment(long, 1400, 0);
    expect(long.cut(1400));
    let command = DATA | CHECKSUMS | LAST;
    driver.push_data(TX[0], &short.frame(Field::PseudoHeader), command);
    expect(short.cut(1400));

    driver.send_segment(short, 0, 0);
    expect(short.cut(1400));
    let frame = long.frame(Field::PseudoHeaderWithoutLength);
    driver.push_data(TX[0], &frame, command | SEGMENT);
    expect(long.cut(1400));
}

#[test]
fn a_tap_is_left_the_checksum_and_the_cutting() {
    let rig = Rig::new();
    let (driver, payload) = (Driver::on_tap(&rig).started(), pattern(9000));
    for (is_ipv6, size) in [(false, 0), (true, 0), (false, 1400), (true, 1400)] {
        let segment = Segment::of(is_ipv6, &payload);
        driver.send_segment(segment, size, 0);
        let expected = [
            segment.virtio_header(size),
            segment.frame(Field::PseudoHeader),
        ];
        assert_eq!(driver.peer.take(), expected.concat());
    }
    assert_eq!(driver.read(0x4080), 2 + 2 * 7, "frames on the wire");
}

#[test]
fn the_card_cuts_what_is_too_long_for_a_tap() {
    let rig = Rig::new();
    let (driver, payload) = (Driver::on_tap(&rig).started(), pattern(200_000));
    let segment = Segment::of(false, &payload);
    driver.send_segment(segment, 8960, 0);
    for frame in segment.cut(8960) {
        assert_eq!(driver.peer.take(), [vec![0; HEADER_SIZE], frame].concat());
    }
}

#[test]
fn what_is_wrong_is_dropped_and_handed_back() {
    let rig = Rig::new();
    let (driver, frame) = (Driver::on_passt(&rig).started(), frame_to([2; 6], 100));
    let wrong = [
        driver.push(TX[0], &[1 << 40, LAST | 100]),
        driver.push_data(TX[0], &frame[..13], LAST),
        driver.push_data(TX[0], &frame, LAST | DATA | SEGMENT),
        driver.push_data(TX[0], &frame_to([2; 6], 20_000), LAST),
        driver.push(TX[0], &[0x1000, LAST | DATA | 0xF_FFFF]),
        driver.push(TX[0], &[0, LAST]),
    ];
    wrong.into_iter().for_each(|it| _ = driver.done(it, 3));
    driver.push_data(TX[0], &frame, LAST);
    assert_eq!(driver.peer.take(), frame);
    assert_eq!(driver.read(statistics::NOT_SEGMENTED), 1);
}

#[test]
fn a_backend_that_is_slow_to_read_loses_nothing() {
    let rig = Rig::new();
    let (driver, payload) = (Driver::on_passt(&rig).started(), pattern(60_000));
    let segment = Segment::of(true, &payload);
    (0..20).for_each(|_| driver.send_segment(segment, 1440, 0));
    let frames = segment.cut(1440);
    for frame in (0..20).flat_map(|_| &frames) {
        assert_eq!(&driver.peer.take(), frame);
    }
}

proptest! {
    #![proptest_config(stent_testkit::seeded(48))]

    #[test]
    fn passt_gets_the_frames_that_a_wire_would_carry(
        is_ipv6: bool,
        payload in prop::collection::vec(any::<u8>(), 1..6000),
        size in prop_oneof![Just(0), 40..3000u16],
        tag: Option<u16>,
    ) {
        let rig = Rig::new();
        let (driver, segment) = (Driver::on_passt(&rig).started(), Segment::of(is_ipv6, &payload));
        driver.set(CTRL, ctrl::VLAN_MODE);
        driver.send_segment(segment, size, tag.map_or(0, |tag| TAG | u64::from(tag) << 48));
        for frame in segment.cut(if size == 0 { payload.len() } else { size.into() }) {
            prop_assert_eq!(driver.peer.take(), tag.map_or(frame.clone(), |it| tagged(&frame, it)));
        }
    }
}
