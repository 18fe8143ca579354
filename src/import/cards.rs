//! Which of this host's networks an imported VM's cards join.

use std::collections::BTreeSet;
use std::str::FromStr;

use stent_import::{Card, CardModel, Definition, Vlan};
use stent_vmm::fill_settings;

use crate::create::Os;
use crate::new_vm::{mac_text, new_mac, template};
use crate::{Error, Net};

const MAX_CARDS: usize = 16;

/// Where imported cards go. It parses from `[NETWORK=]BRIDGE[,vlan=ID]`. `NETWORK` is a port group,
/// a switch or a bridge of the old hypervisor, and without one it takes all the other cards.
#[derive(Clone, Debug)]
pub struct Bridge {
    network: Option<String>,
    name: String,
    vlan: Option<u16>,
}

impl FromStr for Bridge {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (rest, vlan) = match text.rsplit_once(",vlan=") {
            Some((rest, vlan)) => (rest, Some(vlan)),
            None => (text, None),
        };
        let (network, name) = match rest.rsplit_once('=') {
            Some((network, name)) => (Some(network.into()), name),
            None => (None, rest),
        };
        if name.is_empty() || name.contains(',') {
            return Err(Error::config(
                "give a bridge as `br0`, or as `NETWORK=br0,vlan=120`",
            ));
        }
        format!("bridge={name},vlan={}", vlan.unwrap_or("1")).parse::<Net>()?;
        let vlan = vlan.and_then(|it| it.trim().parse().ok());
        Ok(Self {
            network,
            name: name.into(),
            vlan,
        })
    }
}

/// The tables, and the position of each card among those that the VM has.
pub(super) fn tables(
    vm: &mut Definition,
    os: Option<Os>,
    bridges: &[Bridge],
) -> Result<(Vec<String>, Vec<Option<usize>>), Error> {
    let cards = vm.cards.clone();
    check(bridges, &cards)?;
    let (mut tables, mut positions, mut count) = (Vec::new(), Vec::new(), 0);
    let mut joined = BTreeSet::new();
    for (index, card) in cards.iter().enumerate() {
        let bridge = [&card.network, &None]
            .into_iter()
            .find_map(|network| bridges.iter().find(|it| it.network == *network));
        let model = match (card.model, os) {
            (CardModel::Virtio, _) | (CardModel::Other, Some(Os::Linux)) => "virtio",
            _ => "e1000e",
        };
        let vlan = bridge.and_then(|bridge| match card.vlan {
            Vlan::Id(id) => bridge.vlan.or(Some(id)),
            _ => bridge.vlan,
        });
        let values = [
            ("net.0.mac", Some(card.mac.map_or_else(new_mac, mac_text))),
            ("net.0.model", Some(model.into())),
            ("net.0.bridge", bridge.map(|it| it.name.clone())),
            ("net.0.vlan", vlan.map(|it| it.to_string())),
        ];
        let values = values
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?)));
        let table = fill_settings("[[net]]\n", &Vec::from_iter(values))?;
        if card.is_unplugged || count == MAX_CARDS {
            let cause = if card.is_unplugged {
                "was not connected"
            } else {
                "is one too many"
            };
            vm.omit(
                format_args!("card {index}, which {cause}"),
                "its table in vm.toml is a comment",
            );
            tables.push(template::commented_out(&table));
            positions.push(None);
            continue;
        }
        omit_network(vm, index, card, bridge);
        if let Some(bridge) = bridge.filter(|it| it.network.is_none()) {
            joined.insert((&bridge.name, vlan, &card.network));
        }
        tables.push(table);
        positions.push(Some(count));
        count += 1;
    }
    let segments = BTreeSet::from_iter(joined.iter().map(|&(bridge, vlan, _)| (bridge, vlan)));
    if segments.len() < joined.len() {
        vm.omit(
            "the separation of its networks, as cards from several now share one",
            "give each its own with `--bridge NETWORK=BRIDGE,vlan=ID`, or in vm.toml",
        );
    }
    if count > 0 {
        vm.omit(
            "its cards' places on the PCI bus",
            match os {
                Some(Os::Linux) => "the interfaces get new names; match them by MAC address",
                _ => "Windows takes them for new cards; set any static addresses again",
            },
        );
    }
    Ok((tables, positions))
}

/// A misspelt network would put its cards on another.
fn check(bridges: &[Bridge], cards: &[Card]) -> Result<(), Error> {
    let networks = BTreeSet::from_iter(cards.iter().filter_map(|it| it.network.as_deref()));
    let mut seen = BTreeSet::new();
    for Bridge { network, .. } in bridges {
        if !seen.insert(network) {
            return Err(Error::config(
                "two `--bridge`s are for the same cards; say which is for which, as in `--bridge \
                 NETWORK=br0`",
            ));
        } else if let Some(network) = network.as_deref().filter(|it| !networks.contains(it)) {
            let known = stent_host::text::shorten(&Vec::from_iter(networks).join("`, `"), 400);
            return Err(Error::config(format_args!(
                "no card is on the network `{network}`; give `--bridge` one of `{known}`"
            )));
        }
    }
    Ok(())
}

fn omit_network(vm: &mut Definition, index: usize, card: &Card, bridge: Option<&Bridge>) {
    let network = card
        .network
        .as_ref()
        .map_or(String::new(), |it| format!(" `{it}`"));
    match (bridge, card.vlan) {
        (None, vlan) => {
            let vlan = match vlan {
                Vlan::Id(id) => format!(" and VLAN {id}"),
                _ => String::new(),
            };
            vm.omit(
                format_args!("card {index}'s network{network}{vlan}"),
                "it is behind passt's NAT; import with `--bridge br0`, or set `bridge` and any \
                 `vlan` in vm.toml",
            );
        }
        (Some(Bridge { vlan: None, .. }), Vlan::Unknown) => vm.omit(
            format_args!(
                "any VLAN of card {index}'s network{network}, which only its switch knows"
            ),
            "if it has one, import with `--bridge NETWORK=br0,vlan=ID`, or set `vlan` in vm.toml",
        ),
        _ => {}
    }
}
