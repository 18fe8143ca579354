//! Building a network card of either model.

use std::io;
use std::time::Duration;

use stent_devices::Platform;
use stent_devices::pci::Address;
use stent_devices::virtio::VirtioPci;
use stent_devices::virtio::net::Net;

use super::devices::Devices;

pub(super) fn add(
    devices: &mut Devices,
    platform: &Platform,
    slot: Address,
    card: Net,
    has_rss: bool,
    poll: Option<Duration>,
) -> io::Result<()> {
    let card = VirtioPci::new(platform, slot, card.with_rss(has_rss).tuned(poll))?;
    devices.all.push(card.clone());
    devices.cards.push(card);
    Ok(())
}
