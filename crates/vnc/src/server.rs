//! Accepts viewers, bounds their number, and ends them.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use stent_sandbox::{Role, Thread};

use crate::connection::{Connection, hang_up};
use crate::listener::Listener;
use crate::security::Security;
use crate::{Address, Error, Input, Screen, handshake, session};

/// How many viewers may watch at once.
pub const MAX_VIEWERS: usize = 8;
/// One more connection that has yet to authenticate pushes out the oldest.
const MAX_HANDSHAKES: usize = 16;
/// Long enough for a person to look at a certificate and type a password.
const HANDSHAKE_TIME: Duration = Duration::from_secs(60);
/// The pause while the process is out of descriptors or threads.
const RETRY_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct Options {
    pub address: Address,
    /// The title of a viewer's window.
    pub name: String,
    pub tls: Option<TlsFiles>,
    pub password_file: Option<PathBuf>,
}

/// PEM files, which may be one and the same.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The server's certificate, then any intermediate ones.
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// Dropping it disconnects the viewers, joins every thread and removes a Unix socket's file.
pub struct Server {
    shared: Arc<Shared>,
    acceptors: Vec<Thread>,
}

struct Shared {
    listener: Listener,
    security: Security,
    name: String,
    stop: OwnedFd,
    /// Oldest first.
    peers: Mutex<Vec<Peer>>,
}

/// A connection, which has ended once its socket is gone.
struct Peer {
    socket: Weak<OwnedFd>,
    admitted: bool,
}

impl Peer {
    fn hang_up(self) {
        if let Some(socket) = self.socket.upgrade() {
            hang_up(&socket);
        }
    }
}

impl Server {
    /// Reads the files and takes the address. Viewers wait until [`Server::start`].
    pub fn bind(options: &Options) -> Result<Self, Error> {
        let security = Security::load(options)?;
        let shared = Arc::new(Shared {
            listener: Listener::bind(&options.address)?,
            security,
            name: options.name.clone(),
            stop: eventfd(0, EventfdFlags::CLOEXEC).map_err(|error| Error::Start(error.into()))?,
            peers: Mutex::default(),
        });
        Ok(Self {
            shared,
            acceptors: Vec::new(),
        })
    }

    /// Where it listens. For port 0, this has the port that the kernel chose.
    pub fn address(&self) -> &Address {
        &self.shared.listener.address
    }

    /// Begins to serve viewers. Call it once.
    pub fn start(&mut self, screen: Arc<dyn Screen>, input: Arc<dyn Input>) -> Result<(), Error> {
        let shared = self.shared.clone();
        let accept = move || shared.accept_until_stopped(&*screen, &*input);
        let acceptor = stent_sandbox::spawn_soon("vnc", Role::Vnc, accept);
        self.acceptors.push(acceptor.map_err(Error::Start)?);
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = rustix::io::write(&self.shared.stop, &1u64.to_ne_bytes());
        for acceptor in self.acceptors.drain(..) {
            acceptor.join();
        }
    }
}

impl Shared {
    fn accept_until_stopped(&self, screen: &dyn Screen, input: &dyn Input) {
        thread::scope(|scope| {
            while self.wait_for_connection() {
                let started = self.listener.accept().and_then(|socket| {
                    let socket = Arc::new(socket);
                    self.register(&socket);
                    let viewer = thread::Builder::new().name("vnc-viewer".into());
                    viewer.spawn_scoped(scope, move || {
                        if let Err(error) = self.serve(socket, screen, input) {
                            tracing::debug!("a VNC connection ended: {error}");
                        }
                    })
                });
                if started.is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                    thread::sleep(RETRY_TIME);
                }
            }
            self.peers.lock().drain(..).for_each(Peer::hang_up);
        });
    }

    /// Returns false once the server is to stop.
    fn wait_for_connection(&self) -> bool {
        let mut sources = [
            PollFd::new(&self.stop, PollFlags::IN),
            PollFd::new(&self.listener, PollFlags::IN),
        ];
        _ = poll(&mut sources, None);
        sources[0].revents().is_empty()
    }

    fn register(&self, socket: &Arc<OwnedFd>) {
        let mut peers = self.peers.lock();
        peers.retain(|peer| peer.socket.strong_count() > 0);
        if peers.iter().filter(|peer| !peer.admitted).count() >= MAX_HANDSHAKES
            && let Some(oldest) = peers.iter().position(|peer| !peer.admitted)
        {
            peers.remove(oldest).hang_up();
        }
        peers.push(Peer {
            socket: Arc::downgrade(socket),
            admitted: false,
        });
    }

    fn admit(&self, socket: &Weak<OwnedFd>) -> bool {
        let mut peers = self.peers.lock();
        peers.retain(|peer| peer.socket.strong_count() > 0);
        let has_room = peers.iter().filter(|peer| peer.admitted).count() < MAX_VIEWERS;
        let peer = peers.iter_mut().find(|peer| peer.socket.ptr_eq(socket));
        peer.is_some_and(|peer| {
            peer.admitted = has_room;
            has_room
        })
    }

    fn serve(
        &self,
        socket: Arc<OwnedFd>,
        screen: &dyn Screen,
        input: &dyn Input,
    ) -> io::Result<()> {
        let identity = Arc::downgrade(&socket);
        let mut connection = Connection::new(socket, Instant::now() + HANDSHAKE_TIME);
        handshake::greet(&mut connection, &self.security, || self.admit(&identity))?;
        session::run(&mut connection, &self.name, screen, input)
    }
}
