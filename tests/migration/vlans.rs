//! A guest stays on its VLANs. bridge(8) and ovs-vsctl judge, and so do the frames that announce it.

use std::fs;
use std::process::Command;

use stent_testkit::{OpenVswitch, filtering_bridge, in_private_network, ip, shell, wait_until};

use crate::harness::{Process, STENT, Site};
use crate::proxy::{Message, Proxy};
use crate::refusals::hide_the_settings;

const MAC: &str = "52:54:00:00:00:07";
const LIGHT: &str = "dirty 1 1 1";
const TRUNK: &str = "120 PVID Egress Untagged 200-202";

fn site(card: &str) -> Option<Site> {
    Site::new(&format!("[[net]]\nmac = \"{MAC}\"\n{card}"))
}

fn edit(site: &Site, directory: &str, from: &str, to: &str) {
    let path = site.path(directory).join("vm.toml");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
}

fn set_by_hand(tap: &str) {
    shell(&format!(
        "bridge vlan del dev {tap} vid 1; bridge vlan add dev {tap} vid 120 pvid untagged
         bridge vlan add dev {tap} vid 200-202; bridge link set dev {tap} isolated on"
    ));
}

/// Waits until the guest's announcement has taught the bridge of its host, and gives its port's VLANs.
fn announced_on(vm: &Process, vlan: u16) -> String {
    let bridge = |arguments: &str| shell(&format!("nsenter -n -t {} bridge {arguments}", vm.id()));
    let mut entry = Vec::new();
    wait_until(|| {
        let learned = bridge("fdb show");
        let own = learned.lines().find(|line| line.starts_with(MAC));
        entry = own
            .into_iter()
            .flat_map(str::split_whitespace)
            .map(String::from)
            .collect();
        own.is_some()
    });
    assert_eq!(entry[3..5], ["vlan".into(), vlan.to_string()]);
    let shown = bridge(&format!("-compressvlans vlan show dev {}", entry[2]));
    let words = shown
        .lines()
        .skip(1)
        .flat_map(str::split_whitespace)
        .skip(1);
    Vec::from_iter(words).join(" ")
}

fn migrate(site: &Site, source: &mut Process, from: &str, to: &str) -> Process {
    let destination = site.await_guest(&format!("{to} --incoming in.sock"));
    site.expect(&format!("migrate {from} in.sock"), 0, &[]);
    source.expect(0, &[]);
    site.status_of(&destination, to);
    destination
}

/// Waits in `b` for a guest, in a network of its own whose `br0` has these options.
fn another_host(site: &Site, options: &str) -> Process {
    let script = format!("ip link add br0 up type bridge {options}; exec \"$@\"");
    let mut command = Command::new("unshare");
    command.args(["--net", "sh", "-ec", &script, "sh", STENT]);
    let mut destination = site.spawn_as(command, "run b --incoming in.sock");
    destination.wait_to_say("waiting for the guest at");
    destination
}

#[test]
#[ignore = "needs VLAN filtering, which the lab has"]
fn linux_bridge_vlans_that_were_set_by_hand_survive_a_move_on_the_host() {
    in_private_network(|| {
        let Some(()) = filtering_bridge() else { return };
        for (card, tap) in [
            ("tap = \"tap0\"\nbridge = \"br0\"", "tap0"),
            ("bridge = \"br0\"", "stent0"),
            ("tap = \"tap0\"", "tap0"),
        ] {
            let Some(site) = site(card) else { return };
            let mut source = site.start(LIGHT);
            ip(&format!("link set {tap} master br0"));
            set_by_hand(tap);
            let destination = migrate(&site, &mut source, "a", "b");
            assert_eq!(announced_on(&destination, 120), TRUNK, "{card}");
            assert!(shell("bridge -details link show").contains("isolated on"));
        }
    });
}

#[test]
#[ignore = "needs VLAN filtering, which the lab has"]
fn linux_bridge_vlans_survive_a_source_that_does_not_tell_them() {
    in_private_network(|| {
        let (Some(site), Some(())) = (site("bridge = \"br0\""), filtering_bridge()) else {
            return;
        };
        let _source = site.start(LIGHT);
        set_by_hand("stent0");
        let destination = site.await_guest("a --incoming in.sock");
        Proxy::start(&site, |kind, body| {
            if kind == Message::Blueprint as u32 {
                hide_the_settings(body);
            }
        });
        site.expect("migrate a proxy.sock", 0, &[]);
        assert_eq!(announced_on(&destination, 120), TRUNK);
    });
}

#[test]
#[ignore = "needs VLAN filtering, which the lab has"]
fn linux_bridge_on_another_host_gives_the_vlans_or_the_guest_stays() {
    in_private_network(|| {
        let (Some(site), Some(())) = (site("bridge = \"br0\""), filtering_bridge()) else {
            return;
        };
        let mut source = site.start(LIGHT);
        set_by_hand("stent0");
        let mut unfit = another_host(&site, "");
        site.expect(
            "migrate a in.sock",
            2,
            &["refused", "br0 doesn't filter VLANs"],
        );
        unfit.expect(2, &["never ran here"]);
        site.check(&mut source);

        let destination = another_host(&site, "vlan_filtering 1");
        site.expect("migrate a in.sock", 0, &[]);
        assert_eq!(announced_on(&destination, 120), TRUNK);
    });
}

#[test]
#[ignore = "needs VLAN filtering, which the lab has"]
fn linux_bridge_takes_an_edited_vlan_at_the_next_start_and_a_restore_keeps_the_others() {
    in_private_network(|| {
        let (Some(site), Some(())) = (site("bridge = \"br0\"\nvlan = 120"), filtering_bridge())
        else {
            return;
        };
        let mut source = site.start(LIGHT);
        shell("bridge vlan add dev stent0 vid 200-202");
        edit(&site, "a", "vlan = 120", "vlan = 130");
        let mut moved = migrate(&site, &mut source, "a", "a");
        assert_eq!(announced_on(&moved, 120), TRUNK);

        edit(&site, "a", "vlan = 130", "vlan = 120");
        site.expect("save a saved.snapshot", 0, &[]);
        moved.expect(0, &[]);
        let mut restored = site.spawn("run a --restore saved.snapshot");
        site.status_of(&restored, "a");
        let shown = || shell("bridge -compressvlans vlan show dev stent0");
        assert!(
            shown().contains("120 PVID") && shown().contains("200-202"),
            "{}",
            shown()
        );

        edit(&site, "a", "vlan = 120", "vlan = 130");
        site.expect("stop a --force", 0, &[]);
        restored.wait_to_end();
        let _cold = site.start(LIGHT);
        assert!(
            shown().contains("130 PVID") && !shown().contains("120"),
            "{}",
            shown()
        );
    });
}

#[test]
fn open_vswitch_keeps_a_tag_and_trunks_through_a_move() {
    in_private_network(|| {
        let Some(_switch) = OpenVswitch::start() else {
            return;
        };
        for (card, taps) in [
            ("tap = \"tap0\"\nbridge = \"ovs0\"", ["tap0", "tap0"]),
            ("bridge = \"ovs0\"", ["stent0", "stent1"]),
        ] {
            let Some(site) = site(card) else { return };
            let mut source = site.start(LIGHT);
            let [old, new] = taps;
            shell(&format!(
                "ovs-vsctl set port {old} tag=120 trunks=7,8 vlan_mode=native-untagged"
            ));
            let mut destination = migrate(&site, &mut source, "a", "b");
            let columns = || shell(&format!("ovs-vsctl --if-exists get port {new} tag trunks"));
            wait_until(|| !columns().is_empty());
            assert_eq!(columns(), "120\n[7, 8]\n");
            site.expect("stop b --force", 0, &[]);
            destination.wait_to_end();
        }
    });
}

#[test]
fn a_guest_stays_isolated_and_on_its_bridge_whatever_is_edited() {
    in_private_network(|| {
        let Some(site) = site("bridge = \"br0\"") else {
            return;
        };
        shell("ip link add br0 up type bridge; ip link add br1 up type bridge");
        let mut source = site.start(LIGHT);
        shell("bridge link set dev stent0 isolated on");
        for directory in ["a", "b"] {
            edit(&site, directory, "br0", "br1");
        }
        let port = |tap| shell(&format!("bridge -details link show dev {tap}"));
        let mut moved = migrate(&site, &mut source, "a", "a");
        assert!(port("stent1").contains("master br0") && port("stent1").contains("isolated on"));
        // Another directory's bridge is its host's own.
        let _elsewhere = migrate(&site, &mut moved, "a", "b");
        assert!(port("stent0").contains("master br1") && port("stent0").contains("isolated on"));
    });
}
