//! The destination's side.

use std::ops::{ControlFlow, RangeInclusive};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::disks::{self, Disks};
use super::link::Link;
use super::socket::{self, GREETING_PATIENCE, Listener};
use super::watch::Watch;
use super::wire::{Go, Kind, Offer};
use super::{Credentials, MigrationAddress, pages, tls};
use crate::instance::{Context, Instance};
use crate::lifecycle::Request;
use crate::operations::admit;
use crate::plan::Blueprint;
use crate::resources::Tpm;
use crate::{Config, Error, Progress, Vm};

/// The target of the message that a guest has arrived. A log must write that before it returns.
pub const ARRIVAL_TARGET: &str = "stent::arrival";

/// The source gives up first, and may spend a while on its disks.
const PATIENCE_FACTOR: u32 = 4;
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
const MOST_PATIENCE: Duration = Duration::from_secs(3600);

/// A place that waits for one guest from [`Vm::migrate`].
///
/// ```no_run
/// # use std::ops::ControlFlow;
/// # use stent::{Config, Credentials, Incoming};
/// let credentials = Credentials::load("/etc/stent/tls")?;
/// let incoming = Incoming::listen(&"0.0.0.0:4780".parse()?, Some(credentials))?;
/// let vm = incoming.receive(Config::load("ehr1")?, |_| ControlFlow::Continue(()))?;
/// # Ok::<(), stent::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Incoming({:?})", self.address())]
pub struct Incoming(Entrance);

enum Entrance {
    Listener(Listener, Option<Credentials>),
    Socket(OwnedFd),
}

impl Incoming {
    /// Takes the address. TCP needs the credentials, and only this user can reach a Unix socket.
    pub fn listen(
        address: &MigrationAddress,
        credentials: Option<Credentials>,
    ) -> Result<Self, Error> {
        let credentials = match address.path() {
            Some(_) => None,
            None => Some(credentials.ok_or_else(tls::required)?),
        };
        Ok(Self(Entrance::Listener(
            Listener::bind(address)?,
            credentials,
        )))
    }

    /// Takes a connected Unix stream socket, whose other end goes to
    /// [`Migration::over`](crate::Migration::over).
    pub fn over(socket: impl Into<OwnedFd>) -> Self {
        Self(Entrance::Socket(socket.into()))
    }

    /// Where it listens. For port 0, this has the port that the kernel chose.
    pub fn address(&self) -> Option<&MigrationAddress> {
        match &self.0 {
            Entrance::Listener(listener, _) => Some(&listener.address),
            Entrance::Socket(_) => None,
        }
    }

    /// Waits for the guest, and returns once it runs here. It is paused if its owner had paused it.
    ///
    /// After an error it has never run here, and none of its disks has changed.
    pub fn receive(
        self,
        config: Config,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Vm, Error> {
        let watch = Arc::new(Watch::new("waiting for the guest"));
        let ((working, attend), watched) = (watch.follow(progress), watch.clone());
        let receive = move |config, context: &Context| {
            let (_working, mut link) = (working, self.meet(&watched)?);
            // By an error, the machine is gone and its files are free again.
            let outcome = build_and_fill(config, &mut link, context);
            match &outcome {
                Ok(_) => _ = link.tell(Kind::Running, &[]),
                Err(error) => link.refuse(error),
            }
            outcome
        };
        Vm::launch(config, receive, attend).map_err(|error| {
            let message = format_args!("{error}. The guest never ran here");
            Error::new(error.kind(), message)
        })
    }

    fn meet(self, watch: &Arc<Watch>) -> Result<Link, Error> {
        let (mut link, versions) = match self.0 {
            Entrance::Listener(listener, tls) => listener.accept(tls.as_ref(), watch, greet)?,
            Entrance::Socket(socket) => {
                let socket = socket::given(socket)?;
                let mut link = Link::new(socket, None, "source", watch.clone(), Duration::MAX);
                let versions = greet(&mut link)?;
                (link, versions)
            }
        };
        link.set_watch(watch.clone());
        link.set_patience(GREETING_PATIENCE);
        link.check_versions(&versions)?;
        Ok(link)
    }
}

fn greet(link: &mut Link) -> Result<RangeInclusive<u32>, Error> {
    let versions = link.receive_greeting()?;
    link.send_greeting().map(|()| versions)
}

fn build_and_fill(config: Config, link: &mut Link, context: &Context) -> Result<Instance, Error> {
    let offer = link.expect(Kind::Offer)?;
    let offer: Offer = link.parse(&offer)?;
    let patience = Duration::from_millis(offer.timeout_ms).saturating_mul(PATIENCE_FACTOR);
    link.set_patience(patience.clamp(LEAST_PATIENCE, MOST_PATIENCE));
    let blueprint = Blueprint::from_bytes(&link.expect(Kind::Blueprint)?)?;
    let fill = |instance: &mut Instance| fill(instance, link, offer.disks);
    admit::arrive(config, &blueprint, Some(offer.network), context, fill)
}

fn fill(instance: &mut Instance, link: &mut Link, offered: Option<Disks>) -> Result<(), Error> {
    let agreement = disks::accept(&instance.resources.drives, offered.as_ref())?;
    let regions = Vec::from_iter(instance.machine.regions().into_iter().map(|it| it.memory));
    let size = regions.iter().map(|region| region.size() as u64).sum();
    match offered {
        Some(_) => link.tell_value(Kind::Accept, &agreement.terms)?,
        None => link.tell(Kind::Accept, &[])?,
    }
    let state = loop {
        match link.next()? {
            (Kind::Pages, list) => {
                let bytes = pages::receive(link, &regions, &list)?;
                link.watch().update(|progress| {
                    progress.step = "receiving memory";
                    progress.done = progress.done.saturating_add(bytes);
                    progress.total = progress.done.max(size);
                });
            }
            (Kind::Sync, _) => link.tell(Kind::Synced, &[])?,
            (Kind::State, state) => break state,
            (kind, _) => return Err(link.violation(format_args!("{kind:?} among the pages"))),
        }
    };
    instance.machine.apply(&state)?;
    let ready = Instant::now();
    link.tell(Kind::Ready, &[])?;
    let go = link.expect(Kind::Go)?;
    let Go { paused, departure } = link.parse(&go)?;
    link.watch().commit()?;
    if paused {
        instance.apply(Request::Pause)?;
    }
    let resources = &mut instance.resources;
    agreement.take(resources, departure, ready)?;
    // Last of the files, as it can't be undone.
    resources.tpm.iter().try_for_each(Tpm::install_state)?;
    agreement.close(&resources.drives)?;
    // Before its first instruction, so that a log without this line proves the opposite.
    tracing::info!(target: ARRIVAL_TARGET, "the guest has arrived");
    Ok(())
}
