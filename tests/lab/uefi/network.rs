//! virtio-net under Linux's driver. The tests run in a network namespace of their own.

use std::fs;
use std::process::{Child, Command, Stdio};

use stent_testkit::ip;

use crate::linux::traffic::{exchange, lease, serve};
use crate::support::{Debian, assert_has};

pub const OPTIONS: &str = "--cpus 2 --net tap=tap0,queues=2 --net user,forward=17000:7000";
/// A frame that is longer than this was not cut into segments.
const LONGEST_FRAME: u64 = 1514;

const DHCP_SERVER: &str = "interface tap0\nstart 192.0.2.77\nend 192.0.2.77\n\
    option subnet 255.255.255.0\nlease_file leases\npidfile udhcpd.pid\n";

/// A process that ends with this value.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn steer_all_to(guest: &mut Debian, pair: u16) {
    guest.run(&format!("ethtool -X eth0 weight {} {pair}", 1 - pair));
}

pub fn crosses_a_tap(guest: &mut Debian) {
    ip("address add 192.0.2.1/24 dev tap0");
    ip("link set tap0 up");
    fs::write(guest.directory.path().join("udhcpd.conf"), DHCP_SERVER).unwrap();
    let server = Command::new("busybox")
        .args(["udhcpd", "-f", "udhcpd.conf"])
        .current_dir(&guest.directory)
        .stderr(Stdio::null())
        .spawn();
    let _server = Server(server.expect("busybox starts"));
    guest.run("modprobe virtio_net");
    assert_has(&lease(guest, "eth0"), &["leased 192.0.2.77/24"]);

    assert_has(
        &guest.run("ethtool -k eth0 | grep ': on' && ethtool -l eth0 | tail -n 1"),
        &[
            "rx-checksumming: on",
            "tx-checksumming: on",
            "tx-tcp-segmentation: on",
            "rx-gro-hw: on",
            "Combined: 2",
        ],
    );

    // A vCPU sends on its own queue, and the table sends the answers to the same pair.
    for cpu in 0..2 {
        steer_all_to(guest, cpu);
        let port = 7001 + cpu;
        let queues = ["input", "output"].map(|way| format!("00:08.0.*-{way}.{cpu}"));
        let before = queues.clone().map(|queue| guest.interrupts(&queue));
        serve(guest, port, cpu);
        exchange(guest, &format!("192.0.2.77:{port}"));
        for (queue, before) in queues.iter().zip(before) {
            assert!(guest.interrupts(queue) > before, "{queue} stayed idle");
        }
    }

    for way in ["rx", "tx"] {
        let statistics = format!("/sys/class/net/eth0/statistics/{way}");
        let [bytes, packets] =
            ["bytes", "packets"].map(|unit| guest.number(&format!("cat {statistics}_{unit}")));
        assert!(
            bytes > packets * LONGEST_FRAME,
            "{way}: {bytes} in {packets}"
        );
    }
}

/// After [`crosses_a_tap`]. The server's vCPU sends on the other pair, where the tap alone would answer.
pub fn follows_the_rss_table(guest: &mut Debian) {
    for pair in 0..2 {
        steer_all_to(guest, pair);
        let queues = [pair, 1 - pair].map(|it| format!("00:08.0.*-input.{it}"));
        let before = queues.clone().map(|queue| guest.interrupts(&queue));
        exchange(guest, &format!("192.0.2.77:{}", 7002 - pair));
        // ARP has no hash, and goes to the first pair.
        let [named, other] = [0, 1].map(|it| guest.interrupts(&queues[it]) - before[it]);
        assert!(
            named > other,
            "pair {pair} had {named}, and the other {other}"
        );
    }
}

pub fn crosses_passt(guest: &mut Debian) {
    guest.run("modprobe virtio_net");
    assert_has(&lease(guest, "eth1"), &["leased 10.0.2.15/24 via 10.0.2.2"]);
    serve(guest, 7000, 0);
    exchange(guest, "127.0.0.1:17000");
}
