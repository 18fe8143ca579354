//! A new VM's network cards.

use std::net::Ipv4Addr;
use std::path::Path;
use std::str::FromStr;

use stent_host::{Forward, PasstError, start_passt};

use super::{Os, Report};
use crate::new_vm::new_mac;
use crate::new_vm::ports::Ports;
use crate::{Error, ErrorKind, Net};

const RDP: u16 = 3389;
const SSH: u16 = 22;

/// A new VM's network card. It parses from what `stent run --net` takes, or from `none`.
#[derive(Clone, Debug)]
pub struct Network(Option<Card>);

#[derive(Clone, Debug, Default)]
pub(super) struct Card {
    /// Keys and values, other than `forward`.
    pub options: Vec<(String, String)>,
    pub forwards: Vec<Forward>,
    /// The host can't give it yet, so it is written as a comment.
    pub disabled: bool,
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text == "none" {
            return Ok(Self(None));
        }
        text.parse::<Net>().map_err(Error::config)?;
        let mut card = Card::default();
        for (key, value) in text.split(',').filter_map(|part| part.split_once('=')) {
            match key {
                "forward" => card.forwards.push(value.parse().map_err(Error::config)?),
                _ => card.options.push((key.into(), value.into())),
            }
        }
        if card.uses_tap() && !card.forwards.is_empty() {
            return Err(Error::config(
                "`forward` works only with `user`; remove it, and connect to the guest's own address",
            ));
        }
        if !card.uses_tap() && card.has("queues") {
            return Err(Error::config(
                "passt has one queue; remove `queues`, or use a tap",
            ));
        }
        Ok(Self(Some(card)))
    }
}

impl Card {
    fn has(&self, key: &str) -> bool {
        self.options.iter().any(|(name, _)| name == key)
    }

    pub fn uses_tap(&self) -> bool {
        self.has("tap") || self.has("bridge")
    }
}

/// The cards that were asked for or else the default one, each with an address. A first card on
/// passt that forwards nothing gets a port for RDP or SSH.
pub(super) fn choose(
    wanted: &[Network],
    os: Os,
    lacks_driver: bool,
    directory: &Path,
    report: &mut Report,
) -> Result<Vec<Card>, Error> {
    let mut cards: Vec<_> = wanted.iter().filter_map(|net| net.0.clone()).collect();
    if wanted.is_empty() {
        cards.push(Card::default());
    } else if wanted.len() > 1 && cards.len() < wanted.len() {
        return Err(Error::config(
            "`--net none` contradicts the other `--net`; remove one",
        ));
    }
    let service = match os {
        Os::Windows => RDP,
        Os::Linux => SSH,
    };
    for (index, card) in cards.iter_mut().enumerate() {
        if !card.has("mac") {
            card.options.push(("mac".into(), new_mac()));
        }
        if lacks_driver && !card.has("model") && !card.has("queues") {
            card.options.push(("model".into(), "e1000e".into()));
            if index == 0 {
                report.note(
                    "the network card is an e1000e, which Windows drives by itself; vm.toml says \
                     how to move to the faster virtio",
                );
            }
        }
        if card.uses_tap() {
            continue;
        }
        // Only running passt shows whether the host allows its sandbox.
        match start_passt(&card.forwards) {
            Ok(_) => {}
            Err(error) if wanted.is_empty() => {
                card.disabled = true;
                report.warn(format!(
                    "the VM has no network: {error}. Then uncomment `[[net]]` in vm.toml"
                ));
            }
            Err(error @ (PasstError::Port { .. } | PasstError::SamePort(..))) => {
                return Err(Error::config(error));
            }
            Err(error) => return Err(Error::new(ErrorKind::Host, error)),
        }
        if index == 0 && card.forwards.is_empty() {
            let forward = format!("{}:{service}", Ports::beside(directory).take()?);
            card.forwards.push(forward.parse().map_err(Error::config)?);
        }
    }
    report.remote_port = (cards.iter().filter(|card| !card.disabled))
        .flat_map(|card| &card.forwards)
        .find(|forward| forward.guest_port == service && forward.host.ip() == Ipv4Addr::LOCALHOST)
        .map(|forward| forward.host.port());
    Ok(cards)
}
