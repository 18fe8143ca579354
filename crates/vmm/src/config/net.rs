//! A `[[net]]` table.

use std::os::fd::OwnedFd;
use std::str::FromStr;

use serde::Deserialize;
use stent_devices::virtio::net::MacAddress;
use stent_host::Forward;

use super::handed::Handed;
use super::options;
use super::value::{each_parsed, some_parsed};
use crate::Error;

/// A virtio network card. It parses from what `--net` takes:
///
/// - `user[,forward=13389:3389]...` needs no privileges, and goes through passt.
/// - `tap=NAME`, `bridge=NAME` or both, with `queues=N` if wanted, uses a tap.
///
/// Either takes `mac=ADDRESS`.
#[derive(Clone, Debug)]
pub struct Net(pub(super) NetSettings);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NetSettings {
    #[serde(deserialize_with = "some_parsed")]
    pub tap: Option<String>,
    #[serde(deserialize_with = "some_parsed")]
    pub bridge: Option<String>,
    #[serde(deserialize_with = "some_parsed")]
    pub mac: Option<MacAddress>,
    #[serde(deserialize_with = "some_parsed")]
    pub queues: Option<u16>,
    #[serde(deserialize_with = "each_parsed")]
    pub forward: Vec<Forward>,
    #[serde(skip)]
    pub open_tap: Handed<Vec<OwnedFd>>,
}

impl NetSettings {
    pub fn uses_tap(&self) -> bool {
        self.tap.is_some() || self.bridge.is_some() || self.open_tap.was_given()
    }
}

impl FromStr for Net {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (first, rest) = text.split_once(',').unwrap_or((text, ""));
        let is_user = first == "user";
        if is_user || first.contains('=') {
            let settings: NetSettings = options::from_list(if is_user { rest } else { text })?;
            if settings.uses_tap() != is_user {
                return Ok(Self(settings));
            }
        }
        Err(Error::config(
            "give either `user`, or `tap=NAME` or `bridge=NAME`",
        ))
    }
}
