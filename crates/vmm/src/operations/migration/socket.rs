//! Making the connection, from either end.

use std::io::{self, ErrorKind as IoKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use stent_devices::LogLimit;

use stent_sandbox::Role;

use super::address::Endpoint;
use super::link::{self, Link};
use super::watch::{TICK, Watch};
use super::{Credentials, MigrationAddress};
use crate::{Error, ErrorKind};

/// One more caller that has yet to greet pushes out the oldest.
const MOST_CALLERS: usize = 16;
pub(super) const GREETING_PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn connect(
    address: &MigrationAddress,
    watch: &Watch,
    patience: Duration,
) -> Result<OwnedFd, Error> {
    let to_peer = |peer: SocketAddr| {
        let family = match peer {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let socket = new_socket(family)?;
        match net::connect(&socket, &peer) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        link::wait(&socket, PollFlags::OUT, watch, patience)?;
        sockopt::socket_error(&socket)??;
        Ok(socket)
    };
    let connected = match &address.0 {
        Endpoint::Unix(path) => connect_unix(path),
        Endpoint::Tcp { host, port } => {
            (host.as_str(), *port).to_socket_addrs().and_then(|peers| {
                let none = Err(io::Error::from(IoKind::NotFound));
                peers.fold(none, |so_far, peer| so_far.or_else(|_| to_peer(peer)))
            })
        }
    };
    watch.check()?;
    connected.map_err(|error| {
        let is_early = matches!(error.kind(), IoKind::ConnectionRefused | IoKind::NotFound);
        Error::new(
            if is_early {
                ErrorKind::Busy
            } else {
                ErrorKind::Host
            },
            format_args!(
                "cannot connect to {address}: {error}; check the address, and start the \
                 destination first with `stent run DIR --incoming`"
            ),
        )
    })
}

/// Refuses all but a Unix stream socket, as memory crosses no network without TLS.
pub(super) fn given(socket: OwnedFd) -> Result<OwnedFd, Error> {
    let kind = (
        sockopt::socket_domain(&socket),
        sockopt::socket_type(&socket),
    );
    match kind == (Ok(AddressFamily::UNIX), Ok(SocketType::STREAM)) {
        true => Ok(socket),
        false => Err(Error::config(
            "the descriptor for the migration is not a Unix stream socket; give a connected one, \
             or for TCP an address and credentials",
        )),
    }
}

fn new_socket(family: AddressFamily) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(family, SocketType::STREAM, flags, None)?)
}

fn connect_unix(path: &Path) -> io::Result<OwnedFd> {
    let socket = new_socket(AddressFamily::UNIX)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

pub(super) struct Listener {
    inner: stent_host::Listener,
    /// With the port that the kernel chose, if it was asked to.
    pub address: MigrationAddress,
}

impl Listener {
    pub fn bind(address: &MigrationAddress) -> Result<Self, Error> {
        let mut address = address.clone();
        let bound = match &mut address.0 {
            Endpoint::Unix(path) => stent_host::Listener::unix(path),
            Endpoint::Tcp { host, port } => stent_host::Listener::tcp((host.as_str(), *port))
                .inspect(|(_, chosen)| *port = chosen.port())
                .map(|(listener, _)| listener),
        };
        let inner = bound.map_err(|error| {
            let (kind, remedy) = match (error.kind(), address.path()) {
                (IoKind::AddrInUse, _) => (ErrorKind::Busy, "choose one that is free"),
                (IoKind::InvalidFilename, _) => (ErrorKind::Config, "keep it under 108 bytes"),
                (_, Some(_)) => (ErrorKind::Config, "choose a directory that you can write"),
                (IoKind::PermissionDenied, _) => (ErrorKind::Config, "choose a port above 1023"),
                _ => (ErrorKind::Config, "choose an address that this host has"),
            };
            Error::new(
                kind,
                format_args!("cannot listen on {address}: {error}; {remedy}"),
            )
        })?;
        Ok(Self { inner, address })
    }

    /// Gives the first caller that gets through `greet`. Strangers, silent or not, hold up no one.
    pub fn accept<T: Send + 'static>(
        self,
        credentials: Option<&Credentials>,
        watch: &Watch,
        greet: fn(&mut Link) -> Result<T, Error>,
    ) -> Result<(Link, T), Error> {
        let (log, mut callers) = (Arc::<LogLimit>::default(), Callers::default());
        let (admit, admitted) = mpsc::channel();
        loop {
            watch.check()?;
            if let Some(socket) = self.next_caller() {
                let tls = credentials.map(Credentials::server).transpose()?;
                let (caller, admit, log) = (Arc::new(Watch::new("")), admit.clone(), log.clone());
                let mut link = Link::new(socket, tls, "source", caller.clone(), GREETING_PATIENCE);
                let meet = move || match greet(&mut link) {
                    Ok(greeting) => _ = admit.send((link, greeting)),
                    Err(error) if error.kind() != ErrorKind::Cancelled && log.allows() => {
                        tracing::warn!(
                            "still waiting for the guest, after a call that failed: {error}"
                        );
                    }
                    Err(_) => {}
                };
                // Anyone may call, so the thread that reads a stranger's bytes can do little else.
                if let Ok(thread) = stent_sandbox::spawn("migration", Role::Stream, meet) {
                    callers.add(caller, thread);
                }
            }
            if let Ok(first) = admitted.try_recv() {
                return Ok(first);
            }
        }
    }

    fn next_caller(&self) -> Option<OwnedFd> {
        let (socket, tick) = (&self.inner.socket, Timespec::try_from(TICK).ok());
        _ = poll(&mut [PollFd::new(socket, PollFlags::IN)], tick.as_ref());
        let accepted = net::accept_with(socket, SocketFlags::CLOEXEC);
        // Out of descriptors, say.
        if accepted.as_ref().is_err_and(|&error| error != Errno::AGAIN) {
            thread::sleep(TICK);
        }
        accepted.ok()
    }
}

/// Those that have yet to greet. Dropping them hangs up.
#[derive(Default)]
struct Callers(Vec<(Arc<Watch>, JoinHandle<()>)>);

impl Callers {
    fn add(&mut self, caller: Arc<Watch>, thread: JoinHandle<()>) {
        self.0.retain(|(_, thread)| !thread.is_finished());
        if self.0.len() == MOST_CALLERS {
            self.0.remove(0).0.cancel();
        }
        self.0.push((caller, thread));
    }
}

impl Drop for Callers {
    fn drop(&mut self) {
        self.0.iter().for_each(|(caller, _)| _ = caller.cancel());
        self.0.drain(..).for_each(|(_, thread)| _ = thread.join());
    }
}
