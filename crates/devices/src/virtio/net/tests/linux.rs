//! Linux's own network stack as the guest. It lives in a second network namespace, behind a tap of its
//! own, and the test's driver carries packets between that tap and the card.

#![expect(unsafe_code, reason = "a thread enters a new network namespace")]

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::mpsc;

use rustix::thread::{UnshareFlags, unshare_unsafe};
use stent_host::{Tap, TapQueues, start_passt};
use stent_testkit::{ip, require_program};

use super::*;

const DATA_SIZE: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// The longest packets that crossed the card.
#[derive(Debug, Default)]
struct Longest {
    sent: usize,
    received: usize,
}

/// Runs `inside` in the guest's namespace, where the card is `eth0`, and `outside` in the host's.
fn run(
    guest: &mut Guest<'_>,
    inside: impl FnOnce() + Send + 'static,
    outside: impl FnOnce() + Send + 'static,
) -> Longest {
    let mut settings = Settings::new(MAC);
    settings.set_offloads(if has(guest.offered_features, VIRTIO_NET_F_CSUM) {
        RECEIVE_OFFLOADS
    } else {
        0
    });
    let (give, take) = mpsc::channel();
    let inside = thread::spawn(move || {
        // SAFETY: Only unsharing the descriptor table is unsound.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        let control = TapControl::new(
            Tap::open(Some("eth0"), None, TapQueues::Exactly(1))
                .unwrap()
                .1,
        );
        crate::virtio::net::tap::apply(&control, &settings).unwrap();
        net::tap::prepare(&control.queues()[0]).unwrap();
        let port = control.queues()[0].try_clone().unwrap();
        ip(&format!("link set eth0 address {MAC}"));
        give.send(port).unwrap();
        inside();
    });
    let (eth0, outside) = (take.recv().unwrap(), thread::spawn(outside));

    guest.offer(0, QUEUE_SIZE.into(), 1536);
    let (mut longest, mut buffer) = (Longest::default(), vec![0; packet::LARGEST]);
    wait_until(|| {
        while let Some(packet) = guest.poll(0) {
            longest.received = longest.received.max(packet.len());
            rustix::io::write(&eth0, &packet).unwrap();
        }
        while let Ok(length) = rustix::io::read(&eth0, &mut buffer[..]) {
            longest.sent = longest.sent.max(length);
            guest.send(0, &buffer[..length]);
        }
        inside.is_finished() && outside.is_finished()
    });
    inside.join().unwrap();
    outside.join().unwrap();
    longest
}

/// Neither side closes early, as the passt of 2023 drops the rest of a half-closed connection.
fn echo(listener: &TcpListener) {
    let (mut stream, mut data) = (listener.accept().unwrap().0, vec![0; DATA_SIZE]);
    stream.read_exact(&mut data).unwrap();
    stream.write_all(&data).unwrap();
    stream.read_exact(&mut [0]).unwrap();
}

fn check_echo(address: &str) {
    let mut stream = TcpStream::connect(address).unwrap();
    let (data, mut echoed) = (pattern(DATA_SIZE), vec![0; DATA_SIZE]);
    stream.write_all(&data).unwrap();
    stream.read_exact(&mut echoed).unwrap();
    assert!(echoed == data, "the data came back changed");
    stream.write_all(&[0]).unwrap();
}

#[test]
fn tcp_crosses_a_tap_in_large_segments_both_ways() {
    in_private_network(|| {
        for server in ["192.0.2.1:7", "[2001:db8::1]:7"] {
            let rig = Rig::new();
            let mut guest = tap::connect(&rig, 1, 1500, 0);
            ip("address add 2001:db8::1/64 dev tap0 nodad");
            let mut listener = None;
            wait_until(|| {
                listener = TcpListener::bind(server).ok();
                listener.is_some()
            });
            let inside = || {
                ip("address add 192.0.2.2/24 dev eth0");
                ip("address add 2001:db8::2/64 dev eth0 nodad");
                check_echo(server);
            };
            let longest = run(&mut guest, inside, move || echo(&listener.unwrap()));
            assert!(
                longest.sent > 4000 && longest.received > 4000,
                "{longest:?}"
            );
            ip("link delete tap0");
        }
    });
}

/// Configures `eth0` with busybox's DHCP client, and returns the lease.
fn lease() -> String {
    let directory = tempfile::tempdir().unwrap();
    let script = directory.path().join("script");
    fs::write(
        &script,
        "#!/bin/sh\n[ $1 = deconfig ] || echo $ip/$mask $router $mtu\n",
    )
    .unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    let options = "udhcpc -i eth0 -f -q -n -t 50 -T 1 -O mtu -s".split(' ');
    let output = Command::new("busybox")
        .args(options)
        .arg(script)
        .output()
        .unwrap();
    let lease = String::from_utf8_lossy(&output.stdout);
    let [address, router, mtu] = lease.split_whitespace().collect::<Vec<_>>()[..] else {
        panic!("{output:?}");
    };
    ip(&format!("link set eth0 mtu {mtu}"));
    ip(&format!("address add {address} dev eth0"));
    ip(&format!("route add default via {router}"));
    lease.trim().into()
}

#[test]
fn passt_gives_a_lease_forwards_ports_and_hides_the_hosts_loopback() {
    if require_program("passt", "passt")
        .and(require_program("busybox", "busybox-static"))
        .is_none()
    {
        return;
    }
    in_private_network(|| {
        // Stands in for the outside world.
        ip("address add 192.0.2.1/32 dev lo");
        let (public, _private) = (
            TcpListener::bind("192.0.2.1:7").unwrap(),
            TcpListener::bind("127.0.0.1:5900").unwrap(),
        );
        let forwards = ["13389:3389", "5353:53/udp"].map(|text| text.parse().unwrap());
        let (_passt, socket) = start_passt(&forwards).unwrap();
        let rig = Rig::new();
        let mut guest = Guest::start(&rig, Backend::Stream(socket), 0);

        let (ready, listening) = mpsc::channel();
        let inside = move || {
            assert_eq!(lease(), "10.0.2.15/24 10.0.2.2 65520");
            let (tcp, udp) = (
                TcpListener::bind("0.0.0.0:3389").unwrap(),
                UdpSocket::bind("0.0.0.0:53").unwrap(),
            );
            ready.send(()).unwrap();
            echo(&tcp);
            let mut query = [0; 5];
            udp.set_read_timeout(Some(PATIENCE)).unwrap();
            udp.recv(&mut query).unwrap();
            assert_eq!(&query, b"query");
            check_echo("192.0.2.1:7");
            let gateway = "10.0.2.2:5900".parse().unwrap();
            let refusal = TcpStream::connect_timeout(&gateway, Duration::from_secs(1)).unwrap_err();
            assert!(matches!(
                refusal.kind(),
                io::ErrorKind::ConnectionRefused | io::ErrorKind::TimedOut
            ));
        };
        let outside = move || {
            listening.recv().unwrap();
            check_echo("127.0.0.1:13389");
            UdpSocket::bind("127.0.0.1:0")
                .unwrap()
                .send_to(b"query", "127.0.0.1:5353")
                .unwrap();
            echo(&public);
        };
        run(&mut guest, inside, outside);
    });
}
