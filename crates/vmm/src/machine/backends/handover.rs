//! Backends for a guest that is still on its source, which may be on this very host.
//!
//! Its swtpm starts in `tpm.incoming`, as the source's may have `tpm`. swtpm knows its directory by
//! a descriptor, so at the handover that is simply renamed.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use stent_devices::Device;
use stent_devices::virtio::net::{Jack, MacAddress, Net};
use stent_host::MAX_TAP_QUEUES;

use super::{Backends, is_missing};
use crate::config::Settings;
use crate::directory::sync_directory_of;
use crate::machine::{Machine, identity};
use crate::{Error, ErrorKind};

const TPM: &str = "tpm";
const INCOMING_TPM: &str = "tpm.incoming";
const REPLACED_TPM: &str = "tpm.replaced";

/// What a source holds that a destination in the same network namespace must wait for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Holdings {
    network: Option<String>,
    taps: Vec<HeldTap>,
    ports: Vec<u16>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct HeldTap {
    name: String,
    queues: u16,
    mtu: u16,
}

pub(super) struct Socket {
    pub jack: Jack,
    pub mac: MacAddress,
    pub is_plugged: bool,
    pub ports: Vec<u16>,
}

fn this_network() -> Option<String> {
    let boot = stent_host::boot_id().ok()?;
    let namespace = fs::read_link("/proc/thread-self/ns/net").ok()?;
    Some(format!("{boot} {}", namespace.display()))
}

impl Machine {
    pub fn holdings(&self) -> Holdings {
        let Backends { taps, sockets, .. } = &self.backends;
        let held = taps.iter().map(|tap| HeldTap {
            name: tap.name().into(),
            queues: tap.queues(),
            mtu: tap.mtu(),
        });
        Holdings {
            network: this_network(),
            taps: held.collect(),
            ports: sockets.iter().flat_map(|it| it.ports.clone()).collect(),
        }
    }
}

impl Backends {
    pub(super) fn card(&mut self, settings: &Settings, index: usize) -> Result<Net, Error> {
        let (net, mac) = (&settings.nets[index], identity::mac(settings, index));
        let ports: Vec<_> = net.forward.iter().map(|it| it.host.port()).collect();
        let neighbour = (settings.predecessor.as_ref())
            .filter(|it| it.network.is_some() && it.network == this_network());
        let held = neighbour.and_then(|holdings| {
            let mut taps = holdings.taps.iter();
            match taps.find(|tap| Some(&tap.name) == net.tap.as_ref()) {
                Some(tap) => Some(Some((tap.queues.clamp(1, MAX_TAP_QUEUES), tap.mtu))),
                None => (ports.iter().any(|it| holdings.ports.contains(it))).then_some(None),
            }
        });
        let card = match held {
            Some(tap) => Net::unplugged(mac, tap).map_err(Error::host("make a network card"))?,
            None => Net::new(mac, self.backend(settings, index)?),
        };
        self.sockets.push(Socket {
            jack: card.jack(),
            mac,
            is_plugged: held.is_none(),
            ports,
        });
        Ok(card)
    }

    /// Gives a card its backend, if it has none yet.
    pub fn plug(
        &mut self,
        settings: &Settings,
        index: usize,
        card: &dyn Device,
        is_running: bool,
    ) -> Result<&Jack, Error> {
        if !self.sockets[index].is_plugged {
            let backend = self.backend(settings, index)?;
            card.quiesce();
            let plugged = self.sockets[index].jack.plug(backend);
            if is_running {
                card.resume();
            }
            if let Err(error) = plugged {
                self.taps.pop();
                return Err(Error::host("connect a network card")(error));
            }
            self.sockets[index].is_plugged = true;
        }
        Ok(&self.sockets[index].jack)
    }

    /// Before the taps close, or this would undo what their next owner does.
    pub fn leave_bridges(&mut self) {
        self.taps.clear();
    }

    /// Where swtpm is to keep its state, in `parent`.
    pub(super) fn place_tpm(&mut self, settings: &Settings, parent: &Path) -> PathBuf {
        self.tpm_parent = Some(parent.into());
        let (usual, incoming) = (parent.join(TPM), parent.join(INCOMING_TPM));
        if File::open(&incoming).is_ok_and(|abandoned| abandoned.try_lock().is_ok()) {
            _ = fs::remove_dir_all(&incoming);
        }
        if settings.is_incoming() {
            return incoming;
        }
        // A destination was killed between its two renames.
        if is_missing(&usual) {
            _ = fs::rename(parent.join(REPLACED_TPM), &usual);
        }
        usual
    }

    pub fn tpm_state(&self) -> Option<PathBuf> {
        Some(self.tpm_parent.as_ref()?.join(TPM))
    }

    pub fn install_tpm_state(&self) -> Result<(), Error> {
        let Some(parent) = &self.tpm_parent else {
            return Ok(());
        };
        let [usual, incoming, replaced] =
            [TPM, INCOMING_TPM, REPLACED_TPM].map(|name| parent.join(name));
        let install = || -> io::Result<()> {
            if !is_missing(&usual) {
                _ = fs::remove_dir_all(&replaced);
                fs::rename(&usual, &replaced)?;
            }
            fs::rename(&incoming, &usual).inspect_err(|_| _ = fs::rename(&replaced, &usual))
        };
        install().map_err(|error| {
            let path = usual.display();
            let message = format_args!("cannot replace {path}: {error}; make it a plain directory");
            Error::new(ErrorKind::Config, message)
        })
    }

    /// The slow part of [`Self::install_tpm_state`], for when the guest runs again.
    pub fn tidy_tpm_state(&self) {
        if let Some(parent) = &self.tpm_parent {
            _ = sync_directory_of(&parent.join(TPM));
            _ = fs::remove_dir_all(parent.join(REPLACED_TPM));
        }
    }
}
