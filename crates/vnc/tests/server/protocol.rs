//! Versions, formats, limits and costs, on the wire.

use std::io::Write;
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use proptest::prelude::*;
use stent_vnc::MAX_VIEWERS;

use crate::support::{Event, Fixture, SIZE, pattern, wait_until};
use crate::wire::{WHOLE, Wire};

const RAW: i32 = 0;
const ZRLE: i32 = 16;
const DESKTOP_SIZE: i32 = -223;
const EXTENDED_DESKTOP_SIZE: i32 = -308;
const CORNER: [u16; 4] = [0, 0, 1, 1];
const ALL_PIXELS: usize = SIZE.0 as usize * SIZE.1 as usize;

#[test]
fn older_versions_get_their_own_handshakes() {
    let fixture = Fixture::new();
    for version in [b"RFB 003.003\n", b"RFB 003.005\n", b"RFB 003.007\n"] {
        let mut wire = Wire::open(&fixture);
        wire.send(version);
        if version.ends_with(b"7\n") {
            wire.expect(&[1, 1]);
            wire.send(&[1]);
        } else {
            wire.expect(&[0, 0, 0, 1]);
        }
        wire.initialise();
        wire.request(true, WHOLE);
        assert_eq!(wire.count_pixels(), ALL_PIXELS);
    }
}

#[test]
fn any_true_colour_format_is_served() {
    let fixture = Fixture::new();
    fixture.machine.picture.lock().pixels[0] = 0xFF_8000;
    let bytes = |red, green, blue| [(255, red), (255, green), (255, blue)];
    let (rgb565, rgb332) = ([(31, 11), (63, 5), (31, 0)], [(7, 5), (7, 2), (3, 0)]);
    let rgb30 = [(1023, 20), (1023, 10), (1023, 0)];
    for (layout, channels, raw, compact) in [
        ([32, 24, 0], bytes(16, 8, 0), &[0, 0x80, 0xFF, 0][..], 0..3),
        ([32, 24, 1], bytes(16, 8, 0), &[0, 0xFF, 0x80, 0], 1..4),
        ([32, 24, 0], bytes(8, 16, 24), &[0, 0xFF, 0x80, 0], 1..4),
        ([32, 24, 1], bytes(24, 16, 8), &[0xFF, 0x80, 0, 0], 0..3),
        ([32, 30, 1], rgb30, &[0x3F, 0xF8, 0x08, 0], 0..4),
        ([16, 16, 0], rgb565, &[0, 0xFC], 0..2),
        ([16, 16, 1], rgb565, &[0xFC, 0], 0..2),
        ([8, 8, 1], rgb332, &[0xF0], 0..1),
    ] {
        let mut wire = Wire::connect(&fixture);
        wire.set_format(layout, channels);
        wire.request(false, CORNER);
        wire.expect_rectangle(CORNER, RAW);
        wire.expect(raw);

        wire.set_encodings(&[ZRLE, RAW]);
        wire.request(false, CORNER);
        wire.expect_rectangle(CORNER, ZRLE);
        let length = wire.receive(4)[3];
        let mut zlib = flate2::write::ZlibDecoder::new(Vec::new());
        zlib.write_all(&wire.receive(length.into())).unwrap();
        zlib.flush().unwrap();
        assert_eq!(*zlib.get_ref(), [&[1], &raw[compact]].concat());
    }
}

#[test]
fn a_colour_map_comes_before_its_indices() {
    let fixture = Fixture::new();
    fixture.machine.picture.lock().pixels[0] = 0xFF_00FF;
    let mut wire = Wire::connect(&fixture);
    wire.set_format([8, 8, 0], [(0, 0); 3]);
    wire.request(false, CORNER);
    wire.expect(&[1, 0, 0, 0, 1, 0]);
    let map = wire.receive(256 * 6);
    wire.expect_rectangle(CORNER, RAW);
    let index = usize::from(wire.receive(1)[0]);
    assert_eq!(map[6 * index..][..6], [0xFF, 0xFF, 0, 0, 0xFF, 0xFF]);
}

#[test]
fn only_the_changed_tile_is_sent() {
    let fixture = Fixture::new();
    let mut wire = Wire::connect(&fixture);
    wire.request(false, [0, 0, u16::MAX, u16::MAX]);
    assert_eq!(wire.count_pixels(), ALL_PIXELS);
    fixture.machine.picture.lock().pixels[ALL_PIXELS - 1] ^= 1;
    fixture.machine.picture.lock().pixels[0] ^= 1;
    wire.request(true, [0, 0, 100, 100]);
    assert_eq!(wire.count_pixels(), 32 * 32);
    wire.request(true, WHOLE);
    wire.expect_rectangle([320, 128, 13, 3], RAW);
}

#[test]
fn each_kind_of_viewer_copes_with_a_new_size() {
    let fixture = Fixture::new();
    let [mut fixed, mut plain, mut extended] = [(); 3].map(|()| Wire::connect(&fixture));
    *fixture.machine.picture.lock() = pattern((400, 20));
    fixed.request(false, WHOLE);
    assert_eq!(fixed.count_pixels(), ALL_PIXELS);

    plain.set_encodings(&[DESKTOP_SIZE]);
    plain.request(true, WHOLE);
    plain.expect_rectangle([0, 0, 400, 20], DESKTOP_SIZE);
    plain.request(true, WHOLE);
    assert_eq!(plain.count_pixels(), 400 * 20);

    let layout = [
        1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 144, 0, 20, 0, 0, 0, 0,
    ];
    extended.set_encodings(&[DESKTOP_SIZE, EXTENDED_DESKTOP_SIZE]);
    extended.request(true, WHOLE);
    extended.expect_rectangle([0, 0, 400, 20], EXTENDED_DESKTOP_SIZE);
    extended.expect(&layout);
    extended.send(&[&[251, 0, 0, 9, 0, 9, 1, 0], &layout[4..]].concat());
    extended.request(true, WHOLE);
    extended.expect_rectangle([1, 1, 400, 20], EXTENDED_DESKTOP_SIZE);
    extended.expect(&layout);
    assert_eq!(extended.count_pixels(), 400 * 20);
}

#[test]
fn the_screen_is_read_only_on_request() {
    let fixture = Fixture::new();
    let mut wire = Wire::connect(&fixture);
    let clipboard = [&[6, 0, 0, 0, 0, 0x10, 0, 0][..], &vec![b'x'; 1 << 20]].concat();
    wire.send(&clipboard);
    wire.send(&[4, 1, 0, 0, 0, 0, 0, b'a']);
    assert_eq!(fixture.machine.take_events(1), [Event::Down(0x1E)]);

    let machine = fixture.machine.clone();
    drop(fixture);
    assert_eq!(Arc::strong_count(&machine), 1, "every thread has ended");
    assert_eq!(machine.reads.load(Ordering::Relaxed), 0);
    assert_eq!(machine.take_events(1), [Event::Up(0x1E)]);
    assert_eq!(wire.rest(), "");
}

#[test]
fn a_viewer_that_stops_reading_holds_up_nobody() {
    let fixture = Fixture::new();
    let mut deaf = Wire::connect(&fixture);
    fixture.machine.picture.lock().pixels.resize(4 << 20, 0);
    fixture.machine.picture.lock().height = 12_000;
    deaf.set_encodings(&[DESKTOP_SIZE]);
    deaf.request(false, WHOLE);
    deaf.expect_rectangle([0, 0, SIZE.0, 12_000], DESKTOP_SIZE);
    deaf.request(false, WHOLE);
    deaf.receive(1);

    let mut other = Wire::connect(&fixture);
    other.request(false, WHOLE);
    assert_eq!(other.count_pixels(), ALL_PIXELS);
    drop(fixture);
}

#[test]
fn viewers_and_handshakes_are_bounded() {
    let fixture = Fixture::new();
    let mut silent: Vec<_> = (0..17).map(|_| Wire::open(&fixture)).collect();
    assert_eq!(silent.remove(0).rest(), "");

    let mut viewers: Vec<_> = (0..MAX_VIEWERS).map(|_| Wire::connect(&fixture)).collect();
    assert!(Wire::knock(&fixture).rest().contains("too many viewers"));
    viewers.pop();
    wait_until(|| Wire::knock(&fixture).receive(4) == [0; 4]);
}

#[test]
fn a_clipboard_may_reach_its_limit_and_not_pass_it() {
    const LIMIT: u32 = 64 << 20;
    let fixture = Fixture::new();
    let mut wire = Wire::connect(&fixture);
    let announce = |length: u32| [[6, 0, 0, 0], length.to_be_bytes()].concat();
    wire.send(&announce(LIMIT));
    wire.send(&vec![0; LIMIT as usize]);
    wire.request(false, CORNER);
    wire.expect(&[0, 0]);

    let mut wire = Wire::connect(&fixture);
    wire.send(&announce(LIMIT + 1));
    assert_eq!(wire.rest(), "");
}

#[test]
fn a_bad_message_ends_the_connection() {
    let fixture = Fixture::new();
    for message in [&[7][..], &[255, 1], &[6, 0, 0, 0, 0xFF, 0xFF, 0xFF, 0xFF]] {
        let mut wire = Wire::connect(&fixture);
        wire.send(message);
        assert_eq!(wire.rest(), "");
    }
    for (bits, channel) in [(0, (1, 0)), (24, (1, 0)), (32, (1, 200)), (8, (255, 1))] {
        let mut wire = Wire::connect(&fixture);
        wire.set_format([bits, bits, 0], [channel; 3]);
        assert_eq!(wire.rest(), "");
    }
}

proptest! {
    #![proptest_config(stent_testkit::seeded(32))]

    #[test]
    fn no_arguments_break_a_session(
        messages in prop::collection::vec(
            (
                prop::sample::select(&[(3, 9), (4, 7), (5, 5)][..]),
                prop::array::uniform9(prop_oneof![Just(0), Just(0xFF), any::<u8>()]),
            ),
            0..40,
        ),
        encoding in prop::sample::select(&[RAW, ZRLE][..]),
    ) {
        let fixture = Fixture::new();
        let mut wire = Wire::connect(&fixture);
        wire.set_encodings(&[encoding]);
        for ((kind, length), body) in messages {
            wire.send(&[&[kind], &body[..length]].concat());
        }
        wire.request(false, CORNER);
        wire.expect(&[0, 0]);
        let (f12_down, f12) = ([4, 1, 0, 0, 0, 0, 0xFF, 0xC9], 0x58);
        wire.send(&f12_down);
        wire.0.shutdown(Shutdown::Write).unwrap();
        wire.rest();

        let events = fixture.machine.take_events(0);
        prop_assert!(events.contains(&Event::Down(f12)), "the session ended early");
        let mut held = std::collections::BTreeSet::new();
        for event in events {
            match event {
                Event::Down(code) => _ = held.insert(code),
                Event::Up(code) => prop_assert!(held.remove(&code)),
                Event::Pointer(x, y, buttons, _) => prop_assert!(x.max(y) < 0x8000 && buttons < 8),
            }
        }
        prop_assert!(held.is_empty());
    }
}
