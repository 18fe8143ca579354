//! Building a network card of either model.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use stent_devices::e1000e::E1000e;
use stent_devices::pci::Address;
use stent_devices::virtio::VirtioPci;
use stent_devices::{Device, Platform};

use super::devices::Devices;
use crate::resources::Nic;

pub(super) fn add(
    devices: &mut Devices,
    platform: &Platform,
    slot: Address,
    card: Nic,
    has_rss: bool,
    poll: Option<Duration>,
) -> io::Result<()> {
    let card: Arc<dyn Device> = match card {
        Nic::Virtio(net) => VirtioPci::new(platform, slot, net.with_rss(has_rss).tuned(poll))?,
        Nic::E1000e(cable) => E1000e::new(platform, slot, cable, poll)?,
    };
    devices.all.push(card.clone());
    devices.cards.push(card);
    Ok(())
}
