//! The 82574L under Linux's driver: `eth0` is on a bridge, and `eth1` on passt.

use std::process::Command;

use stent_testkit::{in_private_network, ip};

use super::platform::kernel_has_no_complaint;
use super::traffic::{self, Echo, exchange, lease, serve, wait_until};
use crate::support::{Debian, Run, assert_has};

const OPTIONS: &str =
    ". --memory 256M --net bridge=br0,model=e1000e --net user,forward=17001:7001,model=e1000e";
const IPV4: &str = "192.0.2.77:7001";
const IPV6: &str = "[2001:db8::77]:7001";
const VECTORS: [&str; 2] = ["eth0-rx-0", "eth0-tx-0"];

fn command() -> Command {
    let mut command = Debian::command("vmlinux", "");
    command.args(OPTIONS.split(' '));
    command
}

#[test]
#[ignore = "needs a KVM that can run a stock kernel; run `cargo xtask lab-test`"]
fn linux_drives_an_e1000e_through_a_migration() {
    in_private_network(|| {
        traffic::make_bridge();
        ip("address add 2001:db8::1/64 dev br0 nodad");
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("vm.toml"), "").unwrap();
        Debian::boot(&mut command(), directory).check(&[
            ("link", comes_up),
            ("self-test", passes_the_drivers_self_test),
            ("IPv4", |guest| moves_data_with_offloads(guest, IPV4)),
            ("passt", crosses_passt),
            ("migration", keeps_a_connection_through_a_migration),
            ("IPv6", |guest| moves_data_with_offloads(guest, IPV6)),
            ("jumbo frames", moves_jumbo_frames_in_split_descriptors),
            ("kernel log", kernel_has_no_complaint),
        ]);
    });
}

fn wait_for_link(guest: &mut Debian) {
    guest.run("until grep -q up /sys/class/net/eth0/operstate; do sleep 0.2; done");
}

/// One of the driver's, or of the card's own.
fn counter(guest: &mut Debian, name: &str) -> u64 {
    guest.number(&format!("ethtool -S eth0 | sed -n 's/^ *{name}: //p'"))
}

fn comes_up(guest: &mut Debian) {
    guest.run(
        "modprobe e1000e && cd /proc/sys/net/ipv6/conf/eth0 && echo 0 >accept_dad && \
         echo 1 >keep_addr_on_down && ip address add 192.0.2.77/24 dev eth0 && \
         ip address add 2001:db8::77/64 dev eth0 && ip link set eth0 up",
    );
    wait_for_link(guest);
    assert_has(
        &guest.run("ethtool eth0 | grep -E 'Speed|Duplex'; ethtool -k eth0 | grep ': on'"),
        &[
            "Speed: 1000Mb/s Duplex: Full",
            "rx-checksumming: on",
            "tx-checksumming: on",
            "tx-tcp-segmentation: on",
            "tx-tcp6-segmentation: on",
        ],
    );
    serve(guest, 7001, 0);
}

/// Registers, the EEPROM, interrupts by pin, loopback and the link.
fn passes_the_drivers_self_test(guest: &mut Debian) {
    assert_has(&guest.run("ethtool -t eth0 offline"), &["result is PASS"]);
    wait_for_link(guest);
}

fn moves_data_with_offloads(guest: &mut Debian, address: &str) {
    let counts = |guest: &mut Debian| {
        let [segmented, checked] =
            ["tx_tcp_seg_good", "rx_csum_offload_good"].map(|name| counter(guest, name));
        let [received, sent] = VECTORS.map(|vector| guest.interrupts(vector));
        [segmented, checked, received, sent]
    };
    let before = counts(guest);
    exchange(guest, address);
    let after = counts(guest);
    let all_rose = before.iter().zip(after).all(|(&then, now)| now > then);
    assert!(all_rose, "from {before:?} to {after:?}");
    assert_eq!(counter(guest, "rx_csum_offload_errors"), 0);
}

/// The card cuts the segments itself.
fn crosses_passt(guest: &mut Debian) {
    assert_has(&lease(guest, "eth1"), &["leased 10.0.2.15/24"]);
    exchange(guest, "127.0.0.1:17001");
}

fn keeps_a_connection_through_a_migration(guest: &mut Debian) {
    let changes = "cat /sys/class/net/eth0/carrier_changes";
    let (before, echo) = (guest.number(changes), Echo::start(guest, "192.0.2.77"));
    wait_until("the first echoes", || echo.blocks() > 4);
    let directory = guest.directory.path().to_owned();
    guest.stent = traffic::migrate(guest, &directory, |option| {
        Run::start(command().args(option.split(' ')).current_dir(&directory))
    });
    let arrival = echo.blocks();
    wait_until("more echoes", || echo.blocks() > arrival + 16);
    echo.finish();
    assert_eq!(guest.number(changes), before, "the link went down");
    exchange(guest, "127.0.0.1:17001");
}

/// With receive offload off, Linux itself checks the segments that the card cuts for it.
fn moves_jumbo_frames_in_split_descriptors(guest: &mut Debian) {
    let is_tap = |name: &&str| name.starts_with("stent");
    let links = stent_testkit::output(Command::new("ip").args(["-brief", "link"]));
    for link in links.split_whitespace().filter(is_tap).chain(["br0"]) {
        ip(&format!("link set {link} mtu 9000"));
    }
    guest.run("ip link set eth0 mtu 9000 && ethtool -K eth0 rx off");
    wait_for_link(guest);
    exchange(guest, IPV4);
    assert_ne!(counter(guest, "rx_header_split"), 0);
    let errors = "awk '/^Tcp:/ { count = $NF } END { print count }' /proc/net/snmp";
    assert_eq!(guest.number(errors), 0, "InCsumErrors");
}
