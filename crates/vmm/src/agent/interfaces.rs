//! A guest's network interfaces, as its agent lists them.

use std::fmt;
use std::net::IpAddr;

use serde::Deserialize;

use super::protocol::tame;

/// A network interface of a guest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The guest's name for it, with any control characters spelled out.
    pub name: String,
    /// Its hardware address, as in `52:54:00:12:34:56`.
    pub mac: Option<String>,
    /// Its IP addresses.
    pub addresses: Vec<Address>,
}

/// An address of an [`Interface`]. It displays as `192.0.2.7/24`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// The address itself.
    pub ip: IpAddr,
    /// The length of its network's prefix, if the guest knows.
    pub prefix: Option<u8>,
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.ip)?;
        (self.prefix).map_or(Ok(()), |prefix| write!(formatter, "/{prefix}"))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct ListedInterface {
    name: String,
    hardware_address: Option<String>,
    #[serde(default)]
    ip_addresses: Vec<ListedAddress>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct ListedAddress {
    ip_address: String,
    prefix: i64,
}

pub(super) fn read(listed: Vec<ListedInterface>) -> Vec<Interface> {
    let address = |listed: &ListedAddress| {
        // Windows adds a zone to a link-local address, and gives -1 for a prefix that it lacks.
        let ip = listed.ip_address.split('%').next()?.parse().ok()?;
        let prefix = listed.prefix.try_into().ok();
        Some(Address { ip, prefix })
    };
    let interface = |listed: ListedInterface| Interface {
        name: tame(&listed.name),
        mac: listed.hardware_address.as_deref().map(tame),
        addresses: listed.ip_addresses.iter().filter_map(address).collect(),
    };
    listed.into_iter().map(interface).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zones_missing_prefixes_and_escapes_are_taken_in() {
        let json = r#"[{"name": "Réseau\u001b[2J", "ip-addresses": [
            {"ip-address": "fe80::1%12", "prefix": 64}, {"ip-address": "nonsense", "prefix": 1},
            {"ip-address": "192.0.2.7", "prefix": -1}]}, {"name": "down"}]"#;
        let interfaces = read(serde_json::from_str(json).unwrap());
        assert_eq!(interfaces[0].name, r"Réseau\u{1b}[2J");
        let shown = interfaces[0].addresses.iter().map(Address::to_string);
        assert!(shown.eq(["fe80::1/64", "192.0.2.7"]));
        assert!(interfaces[1].addresses.is_empty());
    }
}
