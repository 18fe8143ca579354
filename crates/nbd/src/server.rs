//! Accepting clients, bounded in number, and ending their connections.

use std::io::{self, BufReader, BufWriter};
use std::net::Shutdown;
use std::ops::ControlFlow;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Export, converse};

/// One more is disconnected at once.
pub const MAX_CLIENTS: usize = 32;
/// For the whole handshake. After that a client may idle.
const PATIENCE: Duration = Duration::from_secs(30);
const TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// Dropping it ends the connection.
struct Client<'scope> {
    connection: Arc<Connection>,
    since: Instant,
    thread: ScopedJoinHandle<'scope, ()>,
}

struct Connection {
    stream: UnixStream,
    is_ready: AtomicBool,
}

/// Serves `exports` until `tick` breaks, which is called at least ten times a second. Then it
/// disconnects the clients, and waits only for the exports' own reads.
pub fn serve<T>(
    listener: &UnixListener,
    exports: &[&dyn Export],
    mut tick: impl FnMut() -> ControlFlow<T>,
) -> io::Result<T> {
    thread::scope(|scope| {
        let mut clients = Vec::<Client<'_>>::new();
        loop {
            if let ControlFlow::Break(value) = tick() {
                return Ok(value);
            }
            let has_caller =
                poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&TICK)) == Ok(1);
            clients.retain(|client| !client.thread.is_finished());
            clients
                .iter()
                .filter(|it| it.is_late())
                .for_each(|it| it.connection.close());
            match has_caller.then(|| listener.accept()) {
                Some(Ok(_)) if clients.len() == MAX_CLIENTS => {}
                Some(Ok((stream, _))) => clients.push(Client::start(scope, stream, exports)?),
                Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        }
    })
}

impl<'scope> Client<'scope> {
    fn start(
        scope: &'scope Scope<'scope, '_>,
        stream: UnixStream,
        exports: &'scope [&dyn Export],
    ) -> io::Result<Self> {
        let is_ready = AtomicBool::new(false);
        let connection = Arc::new(Connection { stream, is_ready });
        let served = connection.clone();
        let thread = thread::Builder::new().name("nbd-client".into());
        Ok(Self {
            thread: thread.spawn_scoped(scope, move || served.serve(exports))?,
            connection,
            since: Instant::now(),
        })
    }

    fn is_late(&self) -> bool {
        !self.connection.is_ready.load(Ordering::Relaxed) && self.since.elapsed() > PATIENCE
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        self.connection.close();
    }
}

impl Connection {
    fn serve(&self, exports: &[&dyn Export]) {
        let (from, to) = (BufReader::new(&self.stream), BufWriter::new(&self.stream));
        let on_ready = || self.is_ready.store(true, Ordering::Relaxed);
        if let Err(error) = converse(from, to, exports, on_ready) {
            tracing::debug!("an NBD connection has ended: {error}");
        }
        self.close();
    }

    fn close(&self) {
        _ = self.stream.shutdown(Shutdown::Both);
    }
}
