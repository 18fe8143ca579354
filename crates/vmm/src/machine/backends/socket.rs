//! What each network card is connected to.

use serde::{Deserialize, Serialize};
use stent_devices::virtio::net::Jack;
use stent_host::{Port, Tap};

use super::Backends;
use crate::spec::NetSpec;

pub(super) struct Socket {
    pub jack: Jack,
    /// With the card's address.
    pub net: NetSpec,
    pub tap: Option<Tap>,
    pub is_plugged: bool,
}

/// Where a card's tap is now. Snapshots hold it, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attachment {
    pub queues: u16,
    /// As [`Tap::is_lasting`] has it.
    pub is_lasting: bool,
    pub bridge: Option<String>,
    pub port: Port,
}

impl Socket {
    fn attachment(&self) -> Option<Attachment> {
        let Some(tap) = &self.tap else {
            // The source of a migration still has it.
            return self.net.uses_tap().then(|| Attachment {
                queues: self.net.queues.unwrap_or(1),
                is_lasting: false,
                bridge: self.net.bridge.clone(),
                port: self.net.earlier_port.clone().unwrap_or_default(),
            });
        };
        let (bridge, port) = tap.port();
        Some(Attachment {
            queues: tap.queues(),
            is_lasting: tap.is_lasting(),
            bridge,
            port,
        })
    }
}

impl Backends {
    /// For each card that has a tap.
    pub fn attachments(&self) -> impl Iterator<Item = Option<Attachment>> {
        self.sockets.iter().map(Socket::attachment)
    }

    /// Gives each card its address, and a tap that came as descriptors its name.
    pub fn spell_out(&self, nets: &mut [NetSpec]) {
        for (net, socket) in nets.iter_mut().zip(&self.sockets) {
            net.mac = socket.net.mac;
            if net.open_tap.is_some() {
                net.tap = socket.tap.as_ref().map(|tap| tap.name().into());
            }
        }
    }
}
