//! Bridges that know of VLANs, within [`in_private_network`](crate::in_private_network).

use std::process::{Command, Stdio};

use crate::{Process, ip, output, require_program, skip};

/// Runs a line of `sh`, which must succeed, and returns what it printed.
#[track_caller]
pub fn shell(line: &str) -> String {
    output(Command::new("sh").args(["-ec", line]))
}

/// Makes `br0`, or skips the test on a kernel without VLAN filtering.
pub fn filtering_bridge() -> Option<()> {
    ip("link add br0 up type bridge");
    let filtered = shell("ip link set br0 type bridge vlan_filtering 1 && echo yes || true");
    if filtered.is_empty() {
        skip("this kernel's bridges can't filter VLANs; run the test with `cargo xtask lab amd`");
    }
    (!filtered.is_empty()).then_some(())
}

/// An Open vSwitch of the test's own, with the bridge `ovs0`. It needs no module.
pub struct OpenVswitch(#[expect(dead_code, reason = "dropping them ends them")] [Process; 2]);

impl OpenVswitch {
    pub fn start() -> Option<Self> {
        let program = |name| require_program(name, "openvswitch-switch");
        let (database, switch) = (program("ovsdb-server")?, program("ovs-vswitchd")?);
        let start = |program, arguments: &[&str]| {
            let mut command = Command::new(program);
            command.args(arguments).stdout(Stdio::null());
            Process(command.stderr(Stdio::null()).spawn().unwrap())
        };
        // This fails outside a private network.
        ip("link");
        // This hides any Open vSwitch that the machine runs.
        shell(
            "mount -n -t tmpfs none /run; mkdir /run/openvswitch; ovsdb-tool create /run/test.db",
        );
        let socket = "--remote=punix:/run/openvswitch/db.sock";
        let database = start(database, &["/run/test.db", socket]);
        shell("ovs-vsctl --retry --timeout=60 --no-wait init");
        let switch = start(switch, &["--disable-system"]);
        shell("ovs-vsctl --timeout=60 add-br ovs0 -- set bridge ovs0 datapath_type=netdev");
        Some(Self([switch, database]))
    }
}
