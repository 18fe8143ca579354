//! What a real client sees and sends.

use stent_vnc::testing::{Program, Settings, Viewer, keysym};
use stent_vnc::{button, screenshot_png};

use crate::support::Event::{Down, Pointer, Up};
use crate::support::{Fixture, SIZE, decode_png, free_loopback_port, pattern, resembles};

const SHIFT: u16 = 0x2A;

fn connect(fixture: &Fixture) -> Option<Viewer> {
    let viewer = Program::build()?.connect(fixture.server.address(), &Settings::default());
    Some(viewer.unwrap())
}

#[test]
fn libvncclient_follows_changes_and_resizes() {
    let Some(program) = Program::build() else {
        return;
    };
    for (encodings, bits_per_pixel, tolerance) in [
        ("zrle", 32, 0),
        ("raw", 32, 0),
        ("zrle", 16, 5),
        ("zrle", 8, 43),
        ("raw", 16, 5),
    ] {
        let fixture = Fixture::with(|options, _| options.address = free_loopback_port());
        let settings = Settings {
            encodings,
            bits_per_pixel,
            ..Settings::default()
        };
        let mut viewer = (program.connect(fixture.server.address(), &settings)).unwrap();
        let first = viewer.picture();
        assert!(resembles(&first, &pattern(SIZE), tolerance), "{settings:?}");

        let mut dotted = pattern(SIZE);
        for pixel in dotted.pixels.iter_mut().step_by(5003) {
            *pixel ^= 0x80_8080;
        }
        for next in [dotted, pattern((705, 97)), pattern((65, 33))] {
            *fixture.machine.picture.lock() = next.clone();
            viewer.wait_for(|picture| resembles(picture, &next, tolerance));
        }
    }
}

#[test]
fn a_screenshot_has_the_screens_pixels() {
    let fixture = Fixture::new();
    assert!(decode_png(&screenshot_png(&*fixture.machine)) == pattern(SIZE));
}

#[test]
fn symbols_are_typed_whatever_the_viewers_layout() {
    let fixture = Fixture::new();
    let Some(mut viewer) = connect(&fixture) else {
        return;
    };
    let expect = |events: &[_]| assert_eq!(fixture.machine.take_events(events.len()), events);
    viewer.type_text("a\n");
    expect(&[Down(0x1E), Up(0x1E), Down(0x1C), Up(0x1C)]);

    // On a German keyboard, @ needs AltGr and / needs Shift.
    let (alt_gr, caps_lock, keypad_7) = (0xFE03, 0xFFE5, 0xFFB7);
    viewer.key(alt_gr, true);
    viewer.type_text("@");
    viewer.key(alt_gr, false);
    expect(&[Down(SHIFT), Down(0x03), Up(0x03), Up(SHIFT)]);
    viewer.key(keysym::SHIFT, true);
    viewer.type_text("/");
    expect(&[Down(SHIFT), Up(SHIFT), Down(0x35), Up(0x35), Down(SHIFT)]);

    // Shift goes up first, so the key comes up under another symbol.
    viewer.key('A'.into(), true);
    viewer.key(keysym::SHIFT, false);
    viewer.key('a'.into(), false);
    expect(&[Down(0x1E), Up(SHIFT), Up(0x1E)]);

    viewer.press(caps_lock);
    viewer.type_text("é");
    viewer.press(keypad_7);
    viewer.key(keysym::CONTROL, true);
    viewer.type_text("C");
    expect(&[Down(0x08), Up(0x08), Down(0x1D), Down(0x2E), Up(0x2E)]);
    drop(viewer);
    expect(&[Up(0x1D)]);
}

#[test]
fn scan_codes_pass_untouched() {
    let fixture = Fixture::new();
    let Some(mut viewer) = connect(&fixture) else {
        return;
    };
    let numbers = [0x3A, 0x56, 0xD3, 0xC6, 0xB7, 0x54];
    let codes = [0x3A, 0x56, 0xE053, 0xE046, 0xE037, 0xE037];
    for (number, code) in numbers.into_iter().zip(codes) {
        viewer.scan_code(number, true);
        viewer.scan_code(number, false);
        assert_eq!(fixture.machine.take_events(2), [Down(code), Up(code)]);
    }
}

#[test]
fn the_pointer_lands_on_its_pixel() {
    let fixture = Fixture::new();
    let Some(mut viewer) = connect(&fixture) else {
        return;
    };
    let expect = |wanted: (u16, u16, u8, i8)| {
        let [Pointer(x, y, buttons, wheel)] = fixture.machine.take_events(1)[..] else {
            panic!("one pointer event should have come");
        };
        let pixel = |value: u16, size: u16| (u32::from(value) * u32::from(size) / 0x8000) as u16;
        assert_eq!((pixel(x, SIZE.0), pixel(y, SIZE.1), buttons, wheel), wanted);
    };
    for (x, y, mask, buttons, wheel) in [
        (0, 0, 1, button::LEFT, 0),
        (332, 130, 2, button::MIDDLE, 0),
        (1, 129, 8, 0, 1),
        (2, 128, 8, 0, 0),
        (166, 65, 16, 0, -1),
        (200, 7, 4, button::RIGHT, 0),
    ] {
        viewer.pointer(x, y, mask);
        expect((x, y, buttons, wheel));
    }
    drop(viewer);
    expect((200, 7, 0, 0));
}
