//! The destination's side.

use std::fmt;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stent_sandbox::Policy;

use super::disks::{self, Disks};
use super::link::Link;
use super::socket::{self, GREETING_PATIENCE, Listener};
use super::watch::Watch;
use super::wire::{Go, Kind, Offer};
use super::{Credentials, MigrationAddress, pages, tls};
use crate::machine::{Arrival, Blueprint, Machine};
use crate::{Config, Error, Pause, Progress, Vm};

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
pub struct Incoming(Door);

enum Door {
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
        Ok(Self(Door::Listener(Listener::bind(address)?, credentials)))
    }

    /// Takes a connected Unix stream socket, whose other end goes to
    /// [`Migration::over`](crate::Migration::over).
    pub fn over(socket: impl Into<OwnedFd>) -> Self {
        Self(Door::Socket(socket.into()))
    }

    /// Where it listens. For port 0, this has the port that the kernel chose.
    pub fn address(&self) -> Option<&MigrationAddress> {
        match &self.0 {
            Door::Listener(listener, _) => Some(&listener.address),
            Door::Socket(_) => None,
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
        let receive = || {
            let link = Arc::new(Mutex::new(self.meet(&watch, config.spec.policy())?));
            // By an error, the machine is gone and its files are free again.
            let outcome = build_and_fill(config, &link);
            match (&outcome, &mut *link.lock()) {
                (Ok(_), link) => _ = link.tell(Kind::Running, &[]),
                (Err(error), link) => link.refuse(error),
            }
            outcome
        };
        watch.over(receive, progress).map_err(|error| {
            let message = format_args!("{error}. The guest never ran here");
            Error::new(error.kind(), message)
        })
    }

    fn meet(self, watch: &Arc<Watch>, policy: Policy) -> Result<Link, Error> {
        let greet = |link: &mut Link| {
            let versions = link.receive_greeting()?;
            link.send_greeting().map(|()| versions)
        };
        let (mut link, versions) = match self.0 {
            Door::Listener(listener, tls) => listener.accept(tls.as_ref(), watch, policy, greet)?,
            Door::Socket(socket) => {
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

impl fmt::Debug for Incoming {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_tuple("Incoming")
            .field(&self.address())
            .finish()
    }
}

fn build_and_fill(mut config: Config, shared: &Arc<Mutex<Link>>) -> Result<Vm, Error> {
    let mut link = shared.lock();
    let offer = link.expect(Kind::Offer)?;
    let offer: Offer = link.parse(&offer)?;
    let patience = Duration::from_millis(offer.timeout_ms).saturating_mul(PATIENCE_FACTOR);
    link.set_patience(patience.clamp(LEAST_PATIENCE, MOST_PATIENCE));
    let blueprint = Blueprint::from_bytes(&link.expect(Kind::Blueprint)?)?;
    drop(link);

    config.start.predecessor = Some(offer.holdings);
    let shared = shared.clone();
    let disks = offer.disks;
    let fill = Box::new(move |machine: &mut Machine| fill(machine, &mut shared.lock(), disks));
    Vm::arrive(config, Arrival { blueprint, fill })
}

fn fill(machine: &mut Machine, link: &mut Link, offered: Option<Disks>) -> Result<(), Error> {
    let deal = disks::accept(machine, offered.as_ref())?;
    let regions: Vec<_> = machine.regions().into_iter().map(|it| it.memory).collect();
    let size = regions.iter().map(|region| region.size() as u64).sum();
    match offered {
        Some(_) => link.tell_value(Kind::Accept, &deal.terms)?,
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
    machine.apply(&state)?;
    let ready = Instant::now();
    link.tell(Kind::Ready, &[])?;
    let go = link.expect(Kind::Go)?;
    let Go { paused, departure } = link.parse(&go)?;
    link.watch().commit()?;
    if paused {
        machine.pause(Pause::Requested)?;
    }
    deal.take(machine, departure, ready)?;
    machine.inherit()?;
    deal.close(machine)?;
    // Before its first instruction, so that a log without this line proves the opposite.
    tracing::info!(target: ARRIVAL_TARGET, "the guest has arrived");
    Ok(())
}
