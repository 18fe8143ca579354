//! The screen, the keyboard and the tablet, through libvncclient.

use std::fs;

use stent_vnc::Address;
use stent_vnc::testing::{Picture, Program, Settings, Viewer, keysym};

use super::vm::keepsake;
use crate::support::{Debian, assert_has};

/// Small, as the lab is slow to encode and search pictures.
const WIDTH: u16 = 640;
const HEIGHT: u16 = 480;
/// The tablet's axes have this many steps.
const AXIS: i64 = 0x8000;

// From Linux's input-event-codes.h.
const EV_KEY: u16 = 1;
const EV_ABS: u16 = 3;
const ABS_X: u16 = 0;
const ABS_Y: u16 = 1;
const KEY_1: u16 = 2;
const KEY_ENTER: u16 = 28;
const KEY_A: u16 = 30;
const KEY_LEFTSHIFT: u16 = 42;
const KEY_DOWN: u16 = 108;
const BTN_LEFT: u16 = 0x110;
const REPEAT: i32 = 2;

pub fn connect(guest: &Debian) -> Viewer {
    thread_local! {
        static PROGRAM: Program = Program::build().expect("the viewer can be built");
    }
    let address = Address::Unix(guest.directory.path().join("vnc.sock"));
    PROGRAM.with(|program| program.connect(&address, &Settings::default()).unwrap())
}

fn save(name: &str, picture: &Picture) {
    let path = keepsake(&format!("{name}.png"));
    fs::write(&path, stent_vnc::screenshot_png(picture)).unwrap();
    println!("saved {}", path.display());
}

/// OVMF holds only 32 bytes of scan codes, so each key waits for the last one's echo.
fn type_line(guest: &mut Debian, viewer: &mut Viewer, line: &str) {
    for character in line.chars() {
        viewer.press(character.into());
        // The echo follows the escape sequence that places the cursor.
        guest.stent.wait_for(&format!("H{character}"));
    }
    viewer.press(keysym::ENTER);
    guest.stent.wait_for("\n");
}

/// Needs a machine that is about to start the shell.
pub fn types_into_the_firmwares_shell(guest: &mut Debian) {
    const PROMPT: &str = "Shell> ";
    guest.stent.wait_for("UEFI Interactive Shell");
    let mut viewer = connect(guest);
    // This cuts a countdown short, and does no harm after it.
    viewer.press(keysym::ESCAPE);
    guest.stent.wait_for(PROMPT);
    let mut command = |viewer: &mut Viewer, line: &str| {
        type_line(guest, viewer, line);
        guest.stent.wait_for(PROMPT)
    };

    command(&mut viewer, "cls 1");
    let is_blue = |&&pixel: &&u32| pixel != 0 && pixel >> 8 == 0;
    viewer.wait_for(|picture| picture.pixels.iter().filter(is_blue).count() > 100_000);
    command(&mut viewer, "set -v Word Qz+{7}");
    assert_has(&command(&mut viewer, "echo [%Word%]"), &["[Qz+{7}]"]);
    assert_has(
        &command(&mut viewer, r"type FS0:\EFI\debian\grub.cfg"),
        &["initrd /initrd"],
    );
    // The first viewer has older updates to get through.
    let picture = connect(guest).picture();
    assert_eq!((picture.width, picture.height), (WIDTH, HEIGHT));
    save("firmware-shell", &picture);
    // After a success the firmware would show its menu, and not boot on.
    type_line(guest, &mut viewer, "exit 1");
}

/// Draws a bar of one colour through the frame buffer of `driver`, and finds it in its exact place.
fn shows_pixels(guest: &mut Debian, driver: &str, top: usize, [red, green, blue]: [u8; 3]) {
    let (left, width, height) = (101, 300, 8);
    assert_has(&guest.run("cat /proc/fb"), &[driver]);
    let rows = (top..top + height).map(|y| (4 * (y * usize::from(WIDTH) + left)).to_string());
    guest.run(&format!(
        "printf '\\{blue:o}\\{green:o}\\{red:o}\\0%.0s' $(seq {width}) >/tmp/row && \
         for at in {}; do dd if=/tmp/row of=/dev/fb0 bs=4k seek=$at oflag=seek_bytes \
         conv=notrunc status=none || exit; done",
        rows.collect::<Vec<_>>().join(" ")
    ));

    let colour = u32::from_be_bytes([0, red, green, blue]);
    let coloured = |picture: &Picture| -> Vec<(usize, usize)> {
        let width = usize::from(picture.width);
        let places = (0..picture.pixels.len()).filter(|&index| picture.pixels[index] == colour);
        places.map(|index| (index % width, index / width)).collect()
    };
    let picture = connect(guest).wait_for(|picture| coloured(picture).len() >= width * height);
    save(&driver.to_lowercase(), &picture);
    let bar = (top..top + height).flat_map(|y| (left..left + width).map(move |x| (x, y)));
    assert!(bar.eq(coloured(&picture)), "the bar is out of place");
}

pub fn efifb_shows_pixels(guest: &mut Debian) {
    shows_pixels(guest, "EFI", 301, [0xF0, 0x80, 0x11]);
}

pub fn bochs_shows_pixels(guest: &mut Debian) {
    guest.run("modprobe bochs && echo drawn by Linux on the Bochs VGA >/dev/tty0");
    shows_pixels(guest, "bochs", 402, [0x12, 0xC0, 0x55]);
}

/// Waits for the input device with `name` in its name, and returns its path.
pub fn input_device(guest: &mut Debian, name: &str) -> String {
    let found = guest.run(&format!(
        "until grep -l '{name}' /sys/class/input/event*/device/name; do sleep 0.2; done"
    ));
    format!("/dev/input/{}", found.split('/').nth(4).unwrap())
}

/// Records the events of an input device, as type, code and value, from now until a key is released.
fn record(guest: &mut Debian, name: &str, last: u16, act: impl FnOnce()) -> Vec<(u16, u16, i32)> {
    let device = input_device(guest, name);
    guest.run(&format!(
        "exec 3<{device} && : >/tmp/events && {{ dd bs=1536 <&3 >/tmp/events 2>&1 & echo $! >/tmp/recorder; }}"
    ));
    act();
    // An event is four words of time, one of code and type, and one of value.
    let released = format!(" {} +0$", u32::from(last) << 16 | u32::from(EV_KEY));
    let events = guest.run(&format!(
        "until od -An -v -w24 -td4 /tmp/events >/tmp/text && grep -qE '{released}' /tmp/text; \
         do sleep 0.2; done; kill -9 $(cat /tmp/recorder) && cat /tmp/text"
    ));
    let parse = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let both: u32 = words[4].parse().unwrap();
        (both as u16, (both >> 16) as u16, words[5].parse().unwrap())
    };
    events.lines().map(parse).collect()
}

pub fn keys_arrive(guest: &mut Debian) {
    let mut viewer = connect(guest);
    let events = record(guest, "keyboard", KEY_ENTER, || {
        viewer.type_text("a!");
        viewer.press(keysym::DOWN);
        viewer.press(keysym::ENTER);
    });
    let presses = events
        .iter()
        .filter(|&&(kind, _, value)| kind == EV_KEY && value != 0 && value != REPEAT);
    assert_eq!(
        presses.map(|&(_, code, _)| code).collect::<Vec<_>>(),
        [KEY_A, KEY_LEFTSHIFT, KEY_1, KEY_DOWN, KEY_ENTER]
    );
}

pub fn pointer_is_exact(guest: &mut Debian) {
    guest.run("modprobe -a xhci_pci usbhid hid_generic");
    let mut viewer = connect(guest);
    for target in [(123, 457), (WIDTH - 1, HEIGHT - 1), (0, 0)] {
        let events = record(guest, "Tablet", BTN_LEFT, || {
            viewer.pointer(target.0, target.1, 1);
            viewer.pointer(target.0, target.1, 0);
        });
        let click = events
            .iter()
            .position(|&event| event == (EV_KEY, BTN_LEFT, 1));
        assert!(click.is_some(), "{events:?}");
        // This is how libinput finds the pixel.
        let pixel = |axis: u16, size: u16| {
            let mut moves = events
                .iter()
                .filter(|event| (event.0, event.1) == (EV_ABS, axis));
            let value = moves.next_back().expect("the pointer has moved").2;
            u16::try_from(i64::from(value) * i64::from(size) / AXIS).unwrap()
        };
        assert_eq!((pixel(ABS_X, WIDTH), pixel(ABS_Y, HEIGHT)), target);
    }
}
