//! A guest goes on while stent's threads are stuck on viewers and clients.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::io::ioctl_fionread;
use stent::control::Client;
use stent_testkit::{require_kvm, wait_until};

use crate::harness::{SCREEN, Site, drawn_colour};

/// The version, no security, a shared screen, and a request for all of it: 1.2 MB of raw pixels.
const VIEWER: &[u8] = b"RFB 003.008\n\x01\x01\x03\0\0\0\0\0\xff\xff\xff\xff";
const CLIENT: &[u8] = b"GET /v1/events HTTP/1.1\r\n\r\n";
/// Their events are several times the 280 small writes that a socket holds.
const PAUSES: usize = 400;

#[test]
fn viewers_and_clients_that_trickle_or_never_read_stall_no_vcpu() {
    if !require_kvm() {
        return;
    }
    let site = Site::new(SCREEN);
    let mut vm = site.start(&[]);
    let connect = |name| UnixStream::connect(site.file(name)).unwrap();
    let [mut deaf_viewer, mut slow_viewer] = ["vnc.sock"; 2].map(connect);
    let [mut deaf_client, mut slow_client] = ["control.sock"; 2].map(connect);

    deaf_viewer.write_all(VIEWER).unwrap();
    wait_until(|| ioctl_fionread(&deaf_viewer).unwrap() > 4096);
    deaf_client.write_all(CLIENT).unwrap();
    wait_until(|| ioctl_fionread(&deaf_client).unwrap() > 0);
    let client = Client::new(&site.directory).unwrap();
    for _ in 0..PAUSES {
        client.pause().unwrap();
        client.resume().unwrap();
    }

    // Drawing takes the display's lock, and the serial port carries each answer.
    for (colour, (viewers, clients)) in (1..).zip(VIEWER.iter().zip(CLIENT)) {
        slow_viewer.write_all(&[*viewers]).unwrap();
        // On a loaded host, this one may run out of time.
        _ = slow_client.write_all(&[*clients]);
        vm.tell(&format!("draw {colour:x}"));
        assert_eq!(drawn_colour(&client.screenshot().unwrap()), Some(colour));
    }
    vm.reboot();
    vm.power_off();

    let mut pixels = Vec::new();
    _ = deaf_viewer.read_to_end(&mut pixels);
    assert!(pixels.len() < 640 * 480 * 4, "its update was never stuck");
}
