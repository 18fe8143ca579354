//! Reading and changing network interfaces, through rtnetlink(7).
//!
//! sysfs would show the network namespace of whoever mounted it, and not whether a tap is in use.

use std::ffi::CStr;
use std::io;

use rustix::io::Errno;

use crate::netlink::{self, Scope, number};

pub(super) const INTERFACE_HEADER: usize = 16;
const IFLA_BR_VLAN_FILTERING: u16 = 7;

/// The attributes of a tun or tap device, from `linux/if_link.h`.
mod tun {
    pub const TYPE: u16 = 3;
    pub const MULTI_QUEUE: u16 = 7;
    pub const QUEUES: u16 = 8;
    pub const DISABLED_QUEUES: u16 = 9;
}

pub(super) struct Link {
    pub name: String,
    pub index: u32,
    pub is_up: bool,
    pub mtu: u32,
    /// The index of the bridge that it has joined, or 0.
    pub master: u32,
    pub kind: Kind,
    /// Its attributes as a port of that bridge.
    pub as_port: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// The kernel counts `open_queues` only on a multiqueue tap.
    Tap {
        multiqueue: bool,
        open_queues: u32,
    },
    Bridge {
        filters_vlans: bool,
    },
    OpenVswitch,
    Other,
}

pub(super) fn find(name: &str) -> io::Result<Option<Link>> {
    let name = [name.as_bytes(), &[0]].concat();
    get(0, Some((libc::IFLA_IFNAME, &name)))
}

pub(super) fn at(index: u32) -> io::Result<Option<Link>> {
    get(index, None)
}

fn get(index: u32, name: Option<(u16, &[u8])>) -> io::Result<Option<Link>> {
    let reply = match request(libc::RTM_GETLINK, index, None, name) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NODEV) => return Ok(None),
        reply => reply?,
    };
    let (header, attributes) = reply
        .first()
        .and_then(|body| body.split_at_checked(INTERFACE_HEADER))
        .ok_or_else(netlink::malformed)?;
    let details = attribute(attributes, libc::IFLA_LINKINFO);
    let name = CStr::from_bytes_until_nul(attribute(attributes, libc::IFLA_IFNAME));
    let detail = |kind| number(attribute(attribute(details, libc::IFLA_INFO_DATA), kind));
    Ok(Some(Link {
        name: name.unwrap_or_default().to_string_lossy().into(),
        as_port: attribute(details, libc::IFLA_INFO_SLAVE_DATA).into(),
        index: number(&header[4..]),
        is_up: number(&header[8..]) & libc::IFF_UP as u32 != 0,
        mtu: number(attribute(attributes, libc::IFLA_MTU)),
        master: number(attribute(attributes, libc::IFLA_MASTER)),
        kind: match attribute(details, libc::IFLA_INFO_KIND) {
            b"bridge\0" => Kind::Bridge {
                filters_vlans: detail(IFLA_BR_VLAN_FILTERING) != 0,
            },
            b"openvswitch\0" => Kind::OpenVswitch,
            b"tun\0" if detail(tun::TYPE) == libc::IFF_TAP as u32 => Kind::Tap {
                multiqueue: detail(tun::MULTI_QUEUE) != 0,
                open_queues: detail(tun::QUEUES) + detail(tun::DISABLED_QUEUES),
            },
            _ => Kind::Other,
        },
    }))
}

pub(super) fn set_up(index: u32, is_up: bool) -> io::Result<()> {
    request(libc::RTM_SETLINK, index, Some(is_up), None).map(drop)
}

/// Asks for no change, which takes the same privilege as any.
pub(super) fn check_privilege(index: u32) -> io::Result<()> {
    request(libc::RTM_SETLINK, index, None, None).map(drop)
}

pub(super) fn set_mtu(index: u32, mtu: u32) -> io::Result<()> {
    set_number(index, libc::IFLA_MTU, mtu)
}

/// Joins the bridge whose index is `master`, or with 0 leaves it.
pub(super) fn set_master(index: u32, master: u32) -> io::Result<()> {
    set_number(index, libc::IFLA_MASTER, master)
}

fn set_number(index: u32, kind: u16, value: u32) -> io::Result<()> {
    let value = value.to_ne_bytes();
    request(libc::RTM_SETLINK, index, None, Some((kind, &value))).map(drop)
}

fn request(
    kind: u16,
    index: u32,
    is_up: Option<bool>,
    attribute: Option<(u16, &[u8])>,
) -> io::Result<Vec<Vec<u8>>> {
    let [flags, mask] =
        [is_up == Some(true), is_up.is_some()].map(|it| u32::from(it) * libc::IFF_UP as u32);
    let mut body = [0, index, flags, mask].map(u32::to_ne_bytes).concat();
    if let Some((kind, value)) = attribute {
        netlink::append(&mut body, kind, value);
    }
    netlink::ask(netlink::ROUTE, kind, Scope::One, &body)
}

/// An attribute's value, which is empty if there is none.
pub(super) fn attribute(list: &[u8], wanted: u16) -> &[u8] {
    netlink::attribute(list, wanted).unwrap_or_default()
}
