//! A `[[net]]` table.

use std::os::fd::OwnedFd;
use std::str::FromStr;

use super::list::Device;
use super::{Descriptors, Net, NetModel, NetSpec, options};
use crate::Error;

impl Net {
    /// A card on a tap that is open already, with a descriptor for each queue. Each must have
    /// `IFF_TAP`, `IFF_NO_PI` and `IFF_VNET_HDR`. The first start takes them, even if it fails.
    pub fn from_tap(queues: Vec<OwnedFd>, mac: [u8; 6]) -> Self {
        let mut descriptors = Descriptors::default();
        let spec = NetSpec {
            mac: Some(stent_devices::virtio::net::MacAddress(mac)),
            open_tap: descriptors.add(queues),
            ..NetSpec::default()
        };
        Self(spec, descriptors)
    }

    /// What kind of card the guest sees. The default is virtio.
    #[must_use]
    pub fn model(mut self, model: NetModel) -> Self {
        self.0.model = model;
        self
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
        NetSpec::from_flag(text).map(|spec| Self(spec, Descriptors::default()))
    }
}

impl Device for NetSpec {
    fn from_flag(text: &str) -> Result<Self, Error> {
        let (first, rest) = text.split_once(',').unwrap_or((text, ""));
        let is_user = first == "user";
        if is_user || first.contains('=') {
            let settings: NetSpec = options::from_list(if is_user { rest } else { text })?;
            if settings.uses_tap() != is_user {
                return settings.check_vlan().map(|()| settings);
            }
        }
        Err(Error::config(
            "give either `user`, or `tap=NAME` or `bridge=NAME`",
        ))
    }
}
