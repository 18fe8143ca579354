use std::os::fd::OwnedFd;

use stent_host::TapQueues::{Exactly, UpTo};
use stent_host::{Tap, TapError};
use stent_testkit::{OpenVswitch, in_private_network, ip, lend_device, shell};

use crate::{NOBODY, as_nobody, assert_refused};

fn open(name: &str, bridge: Option<&str>) -> Result<(Tap, Vec<OwnedFd>), TapError> {
    Tap::open(Some(name), bridge, UpTo(4))
}

#[test]
fn a_new_tap_comes_up_on_its_bridge_and_vanishes() {
    in_private_network(|| {
        ip("link add br0 up type bridge");
        ip("link set br0 mtu 9000");
        let first = Tap::open(None, Some("br0"), Exactly(3)).unwrap();
        let second = Tap::open(None, None, UpTo(1)).unwrap();
        assert_eq!(
            (first.0.name(), first.0.mtu(), first.1.len()),
            ("stent0", 9000, 3)
        );
        assert_eq!((second.0.name(), second.0.mtu()), ("stent1", 1500));
        let shown = ip("-details link show stent0");
        for words in [
            ",UP",
            "mtu 9000",
            "master br0",
            "vnet_hdr on",
            "numqueues 3",
        ] {
            assert!(shown.contains(words), "{shown}");
        }
        drop((first, second));
        assert!(!ip("link").contains("stent"));
    });
}

#[test]
fn the_queues_of_one_open_tap_are_adopted() {
    in_private_network(|| {
        let (_first, mut queues) = open("tap0", None).unwrap();
        ip("link set tap0 mtu 4000");
        let adopted = Tap::adopt(&queues).unwrap();
        assert_eq!((adopted.name(), adopted.mtu()), ("tap0", 4000));
        queues.extend(open("tap1", None).unwrap().1);
        assert!(matches!(Tap::adopt(&queues), Err(TapError::NotQueues)));
    });
}

#[test]
fn a_lasting_tap_leaves_only_the_bridge_that_it_was_made_to_join() {
    in_private_network(|| {
        ip("link add br0 type bridge");
        ip("link add br1 type bridge");
        ip("tuntap add tap0 mode tap");
        let on_bridge = || ip("link show tap0").contains("master br0");
        let tap = open("tap0", Some("br0")).unwrap();
        assert!(on_bridge());
        drop(tap);
        assert!(!on_bridge());
        ip("link set tap0 master br0");
        open("tap0", Some("br0")).unwrap();
        assert_refused(open("tap0", Some("br1")), "sudo ip link set tap0 nomaster");
        assert!(on_bridge());
    });
}

#[test]
fn each_mistake_names_its_remedy() {
    in_private_network(|| {
        ip("tuntap add single mode tap");
        ip("tuntap add tun0 mode tun");
        assert_refused(
            Tap::open(Some("single"), None, Exactly(2)),
            "leave out `queues`",
        );
        for name in ["single", "many"] {
            let _holder = open(name, None).unwrap();
            assert_refused(open(name, None), "is in use");
        }
        for name in ["lo", "tun0"] {
            assert_refused(open(name, None), "is not a tap");
        }
        for name in ["", "sixteen-letters-", "a b", "tap%d", "-x"] {
            assert_refused(open(name, None), "1 to 15 characters");
        }
        assert_refused(Tap::open(None, None, Exactly(0)), "from 1 to 128");
        assert_refused(
            open("tap0", Some("br0")),
            "sudo ip link add br0 up type bridge",
        );
    });
}

#[test]
fn a_user_opens_the_taps_that_are_theirs() {
    in_private_network(|| {
        if rustix::fs::stat("/").unwrap().st_uid != 0 {
            return stent_testkit::skip("only root can give a tap to another user");
        }
        ip("link add br0 type bridge");
        ip(&format!("tuntap add single mode tap user {NOBODY}"));
        ip(&format!(
            "tuntap add many mode tap multi_queue user {NOBODY}"
        ));
        ip(&format!("tuntap add idle mode tap user {NOBODY}"));
        ip("tuntap add roots mode tap user 0");
        ip("link set single up");
        ip("link set many up master br0");
        lend_device("/dev/net/tun", NOBODY);
        as_nobody(|| {
            assert_eq!(open("single", None).unwrap().1.len(), 1);
            assert_eq!(open("many", Some("br0")).unwrap().1.len(), 4);
            assert_refused(open("idle", None), "sudo ip link set idle up");
            assert_refused(open("roots", None), "belongs to another user");
            assert_refused(
                open("new", None),
                "sudo ip tuntap add new mode tap multi_queue user $USER",
            );
            assert_refused(
                open("single", Some("br0")),
                "sudo ip link set single master br0",
            );
        });
        lend_device("/dev/net/tun", 0);
        as_nobody(|| assert_refused(open("single", None), "sudo chmod 666 /dev/net/tun"));
    });
}

#[test]
fn a_tap_joins_and_leaves_open_vswitch() {
    in_private_network(|| {
        let Some(switch) = OpenVswitch::start() else {
            return;
        };
        let ports = || shell("ovs-vsctl list-ports ovs0");

        // As a VM that was killed leaves it.
        shell("ovs-vsctl add-port ovs0 tap0");
        for name in ["tap0", "tap1"] {
            let tap = open(name, Some("ovs0")).unwrap();
            assert_eq!(ports().trim(), name);
            shell(&format!(
                "ovs-vsctl --timeout=60 wait-until interface {name} 'ofport>0'"
            ));
            drop(tap);
            assert_eq!(ports(), "");
        }
        assert_refused(open("tap0", Some("ovs1")), "there is no bridge ovs1");
        drop(switch);
        assert_refused(open("tap0", Some("ovs0")), "database connection failed");
    });
}
