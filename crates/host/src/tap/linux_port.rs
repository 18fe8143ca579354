//! A Linux bridge's port, through rtnetlink (`linux/if_bridge.h`).

use std::io;

use super::link::{self, INTERFACE_HEADER, Link};
use super::port::{ISOLATED, Port, Run, VLAN_IDS, Vlans};
use crate::netlink::{self, Scope, number};

const RTEXT_FILTER_BRVLAN_COMPRESSED: u32 = 1 << 2;
const IFLA_BRIDGE_VLAN_INFO: u16 = 2;
const PVID: u16 = 1 << 1;
const UNTAGGED: u16 = 1 << 2;
const RANGE_BEGIN: u16 = 1 << 3;
const RANGE_END: u16 = 1 << 4;
/// With their `IFLA_BRPORT_` attributes. All are off on a new port.
const FLAGS: [(&str, u16); 4] = [
    ("hairpin", 4),
    ("guard", 5),
    ("root_block", 6),
    (ISOLATED, 33),
];

pub(super) fn read(tap: &Link, filters_vlans: bool) -> io::Result<Port> {
    let is_on = |kind| netlink::attribute(&tap.as_port, kind).map_or(0, number) != 0;
    let flags = FLAGS.iter().filter(|&&(_, kind)| is_on(kind));
    let runs = filters_vlans.then(|| runs(tap.index)).transpose()?;
    Ok(Port {
        vlans: runs.map(|runs| match runs[..] {
            [only] if only == Run::access(only.first) => Vlans::Access(only.first),
            _ => Vlans::Linux(runs),
        }),
        flags: flags.map(|&(name, _)| name.into()).collect(),
    })
}

/// Whether [`change`] can do all of it, on a bridge that filters VLANs.
pub(super) fn can_be(port: &Port) -> bool {
    let is_known = |flag: &String| FLAGS.iter().any(|(name, _)| name == flag);
    let are_valid = |runs: Vec<Run>| {
        let is_valid = |run: &Run| {
            (VLAN_IDS.contains(&run.first) && VLAN_IDS.contains(&run.last))
                && (run.first == run.last || run.first < run.last && !run.is_pvid)
        };
        runs.iter().all(is_valid) && runs.is_sorted_by(|one, next| one.last < next.first)
    };
    let mut vlans = port.vlans.iter();
    port.flags.iter().all(is_known) && vlans.all(|it| runs_of(it).is_some_and(are_valid))
}

/// Replaces the VLANs, if `port` has any, and turns its flags on.
pub(super) fn change(index: u32, port: &Port) -> io::Result<()> {
    if let Some(wanted) = port.vlans.as_ref().and_then(runs_of) {
        tell_runs(libc::RTM_DELLINK, index, &runs(index)?)?;
        tell_runs(libc::RTM_SETLINK, index, &wanted)?;
    }
    let mut flags = Vec::new();
    for (_, kind) in FLAGS.iter().filter(|(name, _)| port.flags.contains(*name)) {
        netlink::append(&mut flags, *kind, &[1]);
    }
    tell(libc::RTM_SETLINK, index, libc::IFLA_PROTINFO, &flags)
}

fn runs_of(vlans: &Vlans) -> Option<Vec<Run>> {
    match vlans {
        Vlans::Access(id) => Some(vec![Run::access(*id)]),
        Vlans::Linux(runs) => Some(runs.clone()),
        Vlans::OpenVswitch(_) | Vlans::Hidden => None,
    }
}

/// The kernel tells them only in a dump of every port.
fn runs(index: u32) -> io::Result<Vec<Run>> {
    let mut body = header(0);
    let mask = RTEXT_FILTER_BRVLAN_COMPRESSED.to_ne_bytes();
    netlink::append(&mut body, libc::IFLA_EXT_MASK, &mask);
    let ports = netlink::ask(netlink::ROUTE, libc::RTM_GETLINK, Scope::All, &body)?;
    let mut ports = ports
        .iter()
        .flat_map(|it| it.split_at_checked(INTERFACE_HEADER));
    let own = ports.find(|(header, _)| number(&header[4..]) == index);
    let (_, attributes) = own.ok_or_else(netlink::malformed)?;
    let mut runs = Vec::<Run>::new();
    for (kind, value) in netlink::attributes(link::attribute(attributes, libc::IFLA_AF_SPEC)) {
        let (flags, id) = (number(value) as u16, (number(value) >> 16) as u16);
        match runs.last_mut() {
            _ if kind != IFLA_BRIDGE_VLAN_INFO => {}
            Some(run) if flags & RANGE_END != 0 => run.last = id,
            _ => runs.push(Run {
                first: id,
                last: id,
                is_pvid: flags & PVID != 0,
                is_untagged: flags & UNTAGGED != 0,
            }),
        }
    }
    Ok(runs)
}

fn tell_runs(request: u16, index: u32, runs: &[Run]) -> io::Result<()> {
    let mut list = Vec::new();
    for run in runs {
        let flags = u16::from(run.is_pvid) * PVID + u16::from(run.is_untagged) * UNTAGGED;
        let mut add = |mark: u16, id: u16| {
            let info = [flags | mark, id].map(u16::to_ne_bytes);
            netlink::append(&mut list, IFLA_BRIDGE_VLAN_INFO, info.as_flattened());
        };
        if run.first == run.last {
            add(0, run.first);
        } else {
            add(RANGE_BEGIN, run.first);
            add(RANGE_END, run.last);
        }
    }
    tell(request, index, libc::IFLA_AF_SPEC, &list)
}

fn tell(request: u16, index: u32, kind: u16, list: &[u8]) -> io::Result<()> {
    if list.is_empty() {
        return Ok(());
    }
    let mut body = header(index);
    netlink::append(&mut body, kind | libc::NLA_F_NESTED as u16, list);
    netlink::ask(netlink::ROUTE, request, Scope::One, &body).map(drop)
}

fn header(index: u32) -> Vec<u8> {
    let words = [libc::AF_BRIDGE as u32, index, 0, 0];
    words.map(u32::to_ne_bytes).concat()
}
