//! A `[[net]]` table.

use std::str::FromStr;

use serde::Deserialize;
use stent_devices::virtio::net::MacAddress;
use stent_host::{Forward, VLAN_IDS};

use super::value::{each_parsed, some_parsed};
use super::{DescriptorId, Descriptors, options};
use crate::Error;

/// A virtio network card. It parses from what `--net` takes:
///
/// - `user[,forward=13389:3389]...` needs no privileges, and goes through passt.
/// - `tap=NAME`, `bridge=NAME` or both, with `vlan=ID` and `queues=N` if wanted, uses a tap.
///
/// Either takes `mac=ADDRESS`.
#[derive(Clone, Debug)]
pub struct Net(pub(super) NetSpec, pub(super) Descriptors);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NetSpec {
    #[serde(deserialize_with = "some_parsed")]
    pub tap: Option<String>,
    #[serde(deserialize_with = "some_parsed")]
    pub bridge: Option<String>,
    #[serde(deserialize_with = "some_parsed")]
    pub vlan: Option<Vlan>,
    #[serde(deserialize_with = "some_parsed")]
    pub mac: Option<MacAddress>,
    #[serde(deserialize_with = "some_parsed")]
    pub queues: Option<u16>,
    #[serde(deserialize_with = "each_parsed")]
    pub forward: Vec<Forward>,
    #[serde(skip)]
    pub open_tap: Option<DescriptorId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Vlan(pub u16);

impl FromStr for Vlan {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let id = text.trim().parse().ok().filter(|id| VLAN_IDS.contains(id));
        id.map(Self).ok_or_else(|| {
            Error::config(format_args!(
                "`{text}` is not a VLAN; give one number from {} to {}",
                VLAN_IDS.start(),
                VLAN_IDS.end()
            ))
        })
    }
}

impl NetSpec {
    pub fn uses_tap(&self) -> bool {
        self.tap.is_some() || self.bridge.is_some() || self.open_tap.is_some()
    }

    pub fn check_vlan(&self) -> Result<(), Error> {
        match self.vlan.is_some() && !self.uses_tap() {
            true => Err(Error::config(
                "`vlan` needs a bridge; add `bridge`, or remove it",
            )),
            false => Ok(()),
        }
    }
}

impl FromStr for Net {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (first, rest) = text.split_once(',').unwrap_or((text, ""));
        let is_user = first == "user";
        if is_user || first.contains('=') {
            let settings: NetSpec = options::from_list(if is_user { rest } else { text })?;
            if settings.uses_tap() != is_user {
                return settings
                    .check_vlan()
                    .map(|()| Self(settings, Descriptors::default()));
            }
        }
        Err(Error::config(
            "give either `user`, or `tap=NAME` or `bridge=NAME`",
        ))
    }
}
