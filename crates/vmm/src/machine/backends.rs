//! What stands behind the network cards and the TPM on the host: taps, passt and swtpm.

mod handover;
mod socket;

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use stent_devices::tpm;
use stent_devices::virtio::net::{self, Net};
use stent_host::{
    Companion, PasstError, PortWish, Swtpm, SwtpmError, Tap, TapError, TapQueues, start_passt,
};
use tempfile::TempDir;

pub(crate) use handover::Holdings;
pub(super) use socket::Attachment;

use super::slot;
use crate::operations::backup;
use crate::spec::{Config, Descriptors, NetSpec};
use crate::{Error, ErrorKind};

/// More pairs than this rarely help, and each costs a thread.
const DEFAULT_PAIRS_LIMIT: u32 = 8;

/// Dropping it stops the programs and lets go of the taps, so it must outlast the devices.
#[derive(Default)]
pub(super) struct Backends {
    /// One for each network card.
    sockets: Vec<socket::Socket>,
    passts: Vec<Companion>,
    swtpm: Option<Swtpm>,
    tpm_parent: Option<PathBuf>,
    temporary_tpm_state: Option<TempDir>,
    new_tpm_state: Unused,
    new_store: Unused,
}

/// A file or a directory that this start has made, and that goes again if the start fails.
#[derive(Default)]
struct Unused(Option<PathBuf>);

impl Drop for Unused {
    fn drop(&mut self) {
        if let Some(path) = &self.0 {
            _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
    }
}

impl Backends {
    pub fn network_cards(&mut self, settings: &Config) -> Result<Vec<Net>, Error> {
        if settings.spec.nets.len() > slot::MAX_NETS {
            return Err(Error::config(format_args!(
                "a VM can't have {} network cards; keep at most {}",
                settings.spec.nets.len(),
                slot::MAX_NETS
            )));
        }
        let cards = (0..settings.spec.nets.len()).map(|index| self.card(settings, index));
        cards.collect()
    }

    fn backend(
        &mut self,
        net: &NetSpec,
        descriptors: &Descriptors,
        vcpus: u32,
    ) -> Result<(net::Backend, Option<Tap>), Error> {
        net.check_vlan()?;
        match net.uses_tap() {
            true => tap(net, descriptors, vcpus).map(|(backend, tap)| (backend, Some(tap))),
            false => self.passt(net).map(|backend| (backend, None)),
        }
    }

    fn passt(&mut self, net: &NetSpec) -> Result<net::Backend, Error> {
        if net.queues.is_some_and(|queues| queues != 1) {
            return Err(Error::config(
                "passt has one queue; remove `queues`, or use a tap",
            ));
        }
        let (passt, socket) = start_passt(&net.forward).map_err(|error| {
            let kind = match &error {
                PasstError::Port { cause, .. } if cause.kind() == io::ErrorKind::AddrInUse => {
                    ErrorKind::Busy
                }
                PasstError::Port { .. } | PasstError::SamePort(..) => ErrorKind::Config,
                _ => ErrorKind::Host,
            };
            Error::new(kind, error)
        })?;
        self.passts.push(passt);
        Ok(net::Backend::Stream(socket))
    }

    /// Also gives the file of the TPM's mailbox. A guest that `arrives` brings its own state.
    pub fn tpm(&mut self, settings: &Config, arrives: bool) -> Result<(tpm::Backend, File), Error> {
        let parent = match &settings.directory {
            Some(directory) => directory.clone(),
            None => {
                let temporary = tempfile::Builder::new()
                    .prefix("stent-")
                    .permissions(Permissions::from_mode(0o700))
                    .tempdir()
                    .map_err(Error::host("make a temporary directory"))?;
                self.temporary_tpm_state.insert(temporary).path().into()
            }
        };
        let state = self.place_tpm(settings, &parent);
        let is_new = is_missing(&state);
        let (swtpm, sockets) = Swtpm::start(&state).map_err(explain_tpm)?;
        let swtpm = self.swtpm.insert(swtpm);
        self.new_tpm_state.0 = is_new.then_some(state);
        // A backup must still match its checksums if its first start fails.
        if !arrives
            && !backup::is_unstarted(&parent)
            && let Err(refusal) = swtpm.endorse(&sockets).map_err(explain_tpm)?
        {
            tracing::info!(
                "the TPM lacks an endorsement certificate, as it is full or its guest has set an \
                 endorsement password ({refusal}); each start tries again"
            );
        }
        let requests = swtpm.open_mailbox().map_err(explain_tpm)?;
        Ok((tpm::Backend::new(sockets.control, sockets.data), requests))
    }

    /// `install` may create the variable store, which then goes again if the start fails.
    pub fn with_store<T>(
        &mut self,
        settings: &Config,
        install: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let new = crate::firmware::store_path(settings).filter(|path| is_missing(path));
        install().inspect(|_| self.new_store.0 = new)
    }

    pub fn end_runs_a_program(&self) -> bool {
        self.sockets
            .iter()
            .flat_map(|it| &it.tap)
            .any(Tap::leaves_by_program)
    }

    /// The guest is about to run, so a new TPM's state and a new variable store must last.
    pub fn keep_state(&mut self) {
        (self.new_tpm_state.0, self.new_store.0) = (None, None);
    }
}

fn tap(net: &NetSpec, descriptors: &Descriptors, vcpus: u32) -> Result<(net::Backend, Tap), Error> {
    if !net.forward.is_empty() {
        return Err(Error::config(
            "`forward` works only without a tap or a bridge; remove it, and connect to the \
             guest's own address",
        ));
    }
    let default = TapQueues::UpTo(vcpus.min(DEFAULT_PAIRS_LIMIT) as u16);
    let queues = net.queues.map_or(default, TapQueues::Exactly);
    let opened = match descriptors.tap(net.open_tap)? {
        Some(queues) => Tap::adopt(&queues).map(|tap| (tap, queues)),
        None => Tap::open_with(
            net.tap.as_deref(),
            net.bridge.as_deref(),
            queues,
            &wish(net),
        ),
    };
    let (tap, queues) = opened.map_err(explain)?;
    let mtu = tap.mtu();
    Ok((net::Backend::Tap { queues, mtu }, tap))
}

fn wish(net: &NetSpec) -> PortWish {
    PortWish {
        vlan: net.vlan.map(|vlan| vlan.0),
        earlier: net.earlier_port.clone().unwrap_or_default(),
        conflict: net.conflict,
    }
}

fn explain(error: TapError) -> Error {
    let kind = match error {
        TapError::Busy(_) => ErrorKind::Busy,
        TapError::Driver(_)
        | TapError::DriverDenied
        | TapError::Kernel { .. }
        | TapError::OpenVswitch { .. } => ErrorKind::Host,
        _ => ErrorKind::Config,
    };
    Error::new(kind, error)
}

fn explain_tpm(error: SwtpmError) -> Error {
    let kind = match error {
        SwtpmError::InUse { .. } => ErrorKind::Busy,
        SwtpmError::Directory { .. } | SwtpmError::Damaged { .. } => ErrorKind::Config,
        _ => ErrorKind::Host,
    };
    Error::new(kind, error)
}

fn is_missing(path: &Path) -> bool {
    matches!(fs::symlink_metadata(path), Err(error) if error.kind() == io::ErrorKind::NotFound)
}
