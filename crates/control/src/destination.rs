//! Serving the socket of a migration's destination, until its guest has arrived.

use std::io;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use stent_sandbox::Policy;
use stent_vmm::{Config, Error, Incoming, Progress, Vm, sandbox_policy};

use crate::api::{self, Code, timestamp};
use crate::http::{Request, Response};
use crate::routes::incoming::{INCOMING, STOP};
use crate::server::Server;
use crate::socket::{self, SocketFile};

struct Destination {
    description: Mutex<api::Incoming>,
    is_stopped: OnceLock<()>,
    has_arrived: OnceLock<bool>,
}

/// Like [`Incoming::receive`], while `stent status`, `stent stop` and [`Client::incoming`] reach the
/// destination through `waiting.sock` in the VM's directory. The calling thread stays unconfined.
/// Give the VM to [`Control::start`] afterwards.
///
/// [`Client::incoming`]: crate::Client::incoming
/// [`Control::start`]: crate::Control::start
pub fn receive(
    incoming: Incoming,
    config: Config,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Vm, Error> {
    let destination = Arc::new(Destination {
        description: Mutex::new(api::Incoming {
            address: incoming.address().map(ToString::to_string),
            destination_pid: std::process::id(),
            started_at: timestamp(SystemTime::now(), 0),
            progress: None,
        }),
        is_stopped: OnceLock::new(),
        has_arrived: OnceLock::new(),
    });
    let policy = config.sandbox().map(sandbox_policy).unwrap_or_default();
    let served = config.directory().and_then(|directory| {
        let served = serve(directory, policy, destination.clone()).inspect_err(|error| {
            tracing::warn!(
                "cannot create {}: {error}; `stent status` and `stent stop` won't see this VM until \
                 its guest has arrived",
                directory.join(socket::WAITING).display()
            );
        });
        served.ok()
    });
    let mut wait = Wait(&destination, served);
    let outcome = incoming.receive(config, |now| {
        destination.description.lock().progress = Some(now.into());
        progress(now)?;
        (destination.is_stopped.get())
            .map_or(ControlFlow::Continue(()), |()| ControlFlow::Break(()))
    });
    wait.end(outcome.is_ok());
    outcome
}

/// Answers those who asked for a stop, even if the caller's callback panics.
struct Wait<'a>(&'a Destination, Option<(SocketFile, Server)>);

impl Wait<'_> {
    fn end(&mut self, has_arrived: bool) {
        // Whoever hears the answer may start the next destination, so the name is free by then.
        let _server = self.1.take().map(|(_file, server)| server);
        _ = self.0.has_arrived.set(has_arrived);
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.end(false);
    }
}

fn serve(
    directory: &Path,
    policy: Policy,
    destination: Arc<Destination>,
) -> io::Result<(SocketFile, Server)> {
    let (listener, file) = socket::listen(directory, socket::WAITING, Duration::ZERO)?;
    let answer = move |request: &Request, _: &_| destination.answer(request);
    Ok((file, Server::start(listener, policy, answer)?))
}

impl Destination {
    fn answer(&self, request: &Request) -> Response {
        if INCOMING.head.is_for(request) {
            return Response::json(&*self.description.lock());
        } else if !STOP.head.is_for(request) {
            let message = "the guest has yet to arrive; until then there are only GET /v1/incoming \
                           and POST /v1/incoming/stop";
            return Code::NotFound.because(message).into();
        }
        _ = self.is_stopped.set(());
        match self.has_arrived.wait() {
            true => (Code::Busy.because("the guest has just arrived; stop its VM instead")).into(),
            false => Response::no_content(),
        }
    }
}
