//! What a destination turns down, and a peer that talks nonsense.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use stent_testkit::names_in;

use crate::harness::{Site, WORKLOAD};
use crate::proxy::{GREETING, Message, Proxy};

const NEVER_RAN: &str = "The guest never ran here";

type Edit = fn(&mut Vec<u8>);

#[test]
fn a_machine_that_differs_is_refused_before_any_memory_moves() {
    let Some(site) = Site::new("") else { return };
    let mut source = site.start(WORKLOAD);
    let mut refuses = |options: &str, edit: Edit, cause: &str| {
        let mut destination = site.await_guest(&format!("b --incoming in.sock {options}"));
        let has_moved = Arc::new(AtomicBool::new(false));
        let seen = has_moved.clone();
        Proxy::start(&site, move |kind, body| {
            seen.fetch_or(kind == Message::Pages as u32, Ordering::Relaxed);
            if kind == Message::Blueprint as u32 {
                edit(body);
            }
        });
        site.expect("migrate a proxy.sock", 2, &["refused", cause]);
        destination.expect(2, &[cause, NEVER_RAN]);
        assert!(!has_moved.load(Ordering::Relaxed));
        assert_eq!(names_in(&site.path("b")), ["vm.toml"]);
        site.check(&mut source);
    };
    refuses(
        "--uuid 12345678-9abc-def0-1234-56789abcdef0",
        |_| {},
        "it had the UUID",
    );
    // A released source tells no settings.
    refuses("--memory 128M", |body| hide_the_settings(body), "of memory");
    refuses(
        "--cpus 2",
        |body| hide_the_settings(body),
        "can't go on here",
    );
    refuses(
        "--display 640x480",
        |body| hide_the_settings(body),
        "which this VM has",
    );
    refuses("", |body| rename_the_vendor(body), "the same kind");
    refuses("", |body| set_tsc_khz(body, 1), "TSC");
    refuses("", |body| body.truncate(100), "unreadable");

    fs::copy(site.path("disk.img"), site.path("b/disk.img")).unwrap();
    let settings = fs::read_to_string(site.path("b/vm.toml")).unwrap();
    let with_the_copy = settings.replace("../disk.img", "disk.img");
    fs::write(site.path("b/vm.toml"), with_the_copy).unwrap();
    let _destination = site.await_guest("b --incoming in.sock");
    site.expect(
        "migrate a in.sock",
        2,
        &["not the disk that the guest uses"],
    );
}

/// Renames their field, which is then as unknown as it is to a released destination.
pub fn hide_the_settings(blueprint: &mut [u8]) {
    let at = blueprint.windows(7).position(|it| it == b"carried");
    blueprint[at.unwrap()] = b'm';
}

/// The last letters of AMD's and Intel's names, as CPUID gives them.
fn rename_the_vendor(blueprint: &mut [u8]) {
    let is_the_name = |it: &[u8]| it == b"444d4163" || it == b"6c65746e";
    let at = blueprint.windows(8).position(is_the_name).unwrap();
    blueprint[at..][..8].copy_from_slice(b"58585858");
}

/// In CBOR, the key is followed by a mark and four bytes.
fn set_tsc_khz(blueprint: &mut [u8], khz: u32) {
    let key = b"tsc_khz\x1a";
    let at = blueprint.windows(key.len()).position(|it| it == key);
    blueprint[at.unwrap() + key.len()..][..4].copy_from_slice(&khz.to_be_bytes());
}

#[test]
fn damaged_pages_or_state_end_the_destination_and_spare_the_guest() {
    let Some(site) = Site::new("") else { return };
    let mut source = site.start(WORKLOAD);
    let cases: [(_, Edit, _, _); _] = [
        (Message::Offer, |it| it.truncate(5), 3, "protocol"),
        (Message::Pages, |it| it[0] = 9, 3, "outside"),
        (Message::Pages, |it| it[4..12].fill(0xFF), 3, "outside"),
        (Message::State, |it| it.truncate(999), 2, "state"),
        (Message::Go, |it| it.clear(), 3, "protocol"),
    ];
    for (message, damage, status, cause) in cases {
        let mut destination = site.await_guest("b --incoming in.sock");
        Proxy::start(&site, move |kind, body| {
            if kind == message as u32 {
                damage(body);
            }
        });
        let stays = [cause, "The guest stays here"];
        site.expect("migrate a proxy.sock", status, &stays);
        destination.expect(status, &[cause, NEVER_RAN]);
        site.check(&mut source);
    }
}

#[test]
fn a_destination_outlasts_strangers_and_names_a_version_that_it_lacks() {
    const MOST_CALLERS: usize = 16;
    let Some(site) = Site::new("") else { return };
    let call = |bytes: &[u8]| {
        let mut stream = UnixStream::connect(site.path("in.sock")).unwrap();
        stream.write_all(bytes).unwrap();
        _ = stream.read_to_end(&mut Vec::new());
    };
    let mut destination = site.await_guest("b --incoming in.sock");
    site.expect("run a --incoming in.sock", 5, &["cannot listen"]);
    let connect = |_| UnixStream::connect(site.path("in.sock")).unwrap();
    let mut silent = Vec::from_iter((0..=MOST_CALLERS).map(connect));
    // Well before its time is up.
    let patience = Some(Duration::from_secs(50));
    silent[0].set_read_timeout(patience).unwrap();
    let pushed_out = silent[0].read_to_end(&mut Vec::new());
    assert!(pushed_out.is_ok());
    call(b"GET / HTTP/1.1\r\n\r\n");
    call(b"stentmig\x07\0\0\0\x09\0\0\0");
    destination.expect(2, &["versions 7 to 9", "upgrade", NEVER_RAN]);

    let mut destination = site.await_guest("b --incoming in.sock");
    call(&[GREETING, b"\x01\0\0\0\xff\xff\xff\xff"].concat());
    destination.expect(3, &["4294967295 bytes of Offer"]);

    let mut destination = site.await_guest("b --incoming in.sock");
    destination.signal(Signal::TERM);
    destination.wait_to_say(NEVER_RAN);
    assert!(!site.path("in.sock").exists());
}
