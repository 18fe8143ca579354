//! A `[[net]]` table.

use std::str::FromStr;

use super::field::Device;
use super::{Descriptors, NetSpec, options};
use crate::Error;

/// A virtio network card. It parses from what `--net` takes:
///
/// - `user[,forward=13389:3389]...` needs no privileges, and goes through passt.
/// - `tap=NAME`, `bridge=NAME` or both, with `vlan=ID` and `queues=N` if wanted, uses a tap.
///
/// Either takes `mac=ADDRESS`.
#[derive(Clone, Debug)]
pub struct Net(pub(super) NetSpec, pub(super) Descriptors);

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
