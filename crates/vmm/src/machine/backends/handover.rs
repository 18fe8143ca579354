//! Backends for a guest that is still on its source, which may be on this very host.
//!
//! Its swtpm starts in `tpm.incoming`, as the source's may have `tpm`. swtpm knows its directory by
//! a descriptor, so at the handover that is simply renamed.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use stent_devices::Device;
use stent_devices::virtio::net::{Jack, Net};
use stent_host::{Conflict, MAX_TAP_QUEUES, Tap};

use super::socket::Socket;
use super::{Backends, explain, is_missing, wish};
use crate::files::sync_directory_of;
use crate::machine::{Machine, identity};
use crate::spec::{Config, NetSpec};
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
    /// As [`Tap::is_lasting`] has it, if the source has told.
    #[serde(default)]
    is_lasting: Option<bool>,
}

fn this_network() -> Option<String> {
    let boot = stent_host::boot_id().ok()?;
    let namespace = fs::read_link("/proc/thread-self/ns/net").ok()?;
    Some(format!("{boot} {}", namespace.display()))
}

impl Machine {
    pub fn holdings(&self) -> Holdings {
        let sockets = &self.backends.sockets;
        let held = sockets.iter().flat_map(|it| &it.tap).map(|tap| HeldTap {
            name: tap.name().into(),
            queues: tap.queues(),
            mtu: tap.mtu(),
            is_lasting: Some(tap.is_lasting()),
        });
        Holdings {
            network: this_network(),
            taps: held.collect(),
            ports: sockets.iter().flat_map(|it| ports(&it.net)).collect(),
        }
    }
}

fn ports(net: &NetSpec) -> impl Iterator<Item = u16> {
    net.forward.iter().map(|forward| forward.host.port())
}

impl Holdings {
    /// The source's tap for a card that names none.
    fn numbered_tap(&self, nets: &[NetSpec], index: usize) -> Option<&HeldTap> {
        let is_numbered = |net: &&NetSpec| net.tap.is_none() && net.bridge.is_some();
        let is_named = |tap: &&HeldTap| nets.iter().any(|net| net.tap.as_ref() == Some(&tap.name));
        let earlier = nets[..index].iter().filter(is_numbered).count();
        let mut taps = self.taps.iter().filter(|tap| !is_named(tap));
        taps.nth(earlier).filter(|_| is_numbered(&&nets[index]))
    }
}

impl HeldTap {
    /// On one host the kernel tells what the source has left out.
    fn complete(&self, net: &mut NetSpec) {
        let Ok(Some((bridge, port))) = Tap::port_of(&self.name) else {
            return;
        };
        let is_same_tap = net.tap.as_ref() == Some(&self.name);
        if net.earlier_port.is_none() && net.vlan.is_none() {
            (net.earlier_port, net.conflict) = (Some(port), Conflict::Refuse);
        }
        // Whoever put the tap on its bridge is not there to do so again.
        if is_same_tap && net.bridge.is_none() && self.is_lasting != Some(true) {
            net.bridge = Some(bridge).filter(|name| Tap::has_bridge(name));
        }
    }
}

impl Backends {
    pub(super) fn card(&mut self, settings: &Config, index: usize) -> Result<Net, Error> {
        let (mut net, mac) = (
            settings.spec.nets[index].clone(),
            identity::mac(&settings.spec, index),
        );
        net.mac = Some(mac);
        let neighbour = (settings.start.predecessor.as_ref())
            .filter(|it| it.network.is_some() && it.network == this_network());
        let mut taps = neighbour.iter().flat_map(|holdings| &holdings.taps);
        let held = taps.find(|tap| Some(&tap.name) == net.tap.as_ref());
        if let Some(tap) = held.or_else(|| neighbour?.numbered_tap(&settings.spec.nets, index)) {
            tap.complete(&mut net);
        }
        if let Some(tap) = held {
            let is_lasting = tap.is_lasting.unwrap_or(true);
            let checked =
                Tap::check_later(&tap.name, net.bridge.as_deref(), is_lasting, &wish(&net));
            checked.map_err(explain)?;
        }
        let has_ports =
            neighbour.is_some_and(|it| ports(&net).any(|port| it.ports.contains(&port)));
        let is_plugged = held.is_none() && !has_ports;
        let (card, tap) = if is_plugged {
            let (backend, tap) =
                self.backend(&net, &settings.descriptors, settings.spec.cpus.vcpus())?;
            (Net::new(mac, backend), tap)
        } else {
            let tap = held.map(|tap| (tap.queues.clamp(1, MAX_TAP_QUEUES), tap.mtu));
            let card = Net::unplugged(mac, tap).map_err(Error::host("make a network card"))?;
            net.queues = tap.map(|(queues, _)| queues);
            (card, None)
        };
        self.sockets.push(Socket {
            jack: card.jack(),
            net,
            tap,
            is_plugged,
        });
        Ok(card)
    }

    /// Gives a card its backend, if it has none yet.
    pub fn plug(
        &mut self,
        settings: &Config,
        index: usize,
        card: &dyn Device,
        is_running: bool,
    ) -> Result<&Jack, Error> {
        if !self.sockets[index].is_plugged {
            let net = self.sockets[index].net.clone();
            let (backend, tap) =
                self.backend(&net, &settings.descriptors, settings.spec.cpus.vcpus())?;
            let socket = &mut self.sockets[index];
            card.quiesce();
            let plugged = socket.jack.plug(backend);
            if is_running {
                card.resume();
            }
            plugged.map_err(Error::host("connect a network card"))?;
            (socket.tap, socket.is_plugged) = (tap, true);
        }
        Ok(&self.sockets[index].jack)
    }

    /// Before the taps close, or this would undo what their next owner does.
    pub fn leave_bridges(&mut self) {
        self.sockets.iter_mut().for_each(|socket| socket.tap = None);
    }

    /// Where swtpm is to keep its state, in `parent`.
    pub(super) fn place_tpm(&mut self, settings: &Config, parent: &Path) -> PathBuf {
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
