//! Serving a VM's control socket: one thread accepts, and each client gets another.

use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use stent_vmm::Vm;

use crate::http::Clients;
use crate::record::Recorder;
use crate::routes::Routes;
use crate::socket;
use crate::subject::Subject;

/// After running out of descriptors, say.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A VM's control socket and its record. Dropping it cuts the power, if the VM still runs.
pub struct Control {
    vm: Arc<Vm>,
    recorder: Arc<Recorder>,
    /// The accepting thread ends when this closes.
    open: Option<PipeWriter>,
    threads: Vec<JoinHandle<()>>,
}

impl Control {
    /// Serves a VM that has just started, if it has a directory. `arguments` go into the record, to
    /// say how it was started. A directory that can't hold the socket costs only a warning.
    pub fn start(vm: &Arc<Vm>, arguments: Vec<String>) -> io::Result<Option<Self>> {
        let Some(directory) = vm.directory() else {
            return Ok(None);
        };
        let subject = Arc::new(Subject::new(vm.clone()));
        let listening = socket::listen(directory).inspect_err(|error| {
            tracing::warn!(
                "cannot create {}: {error}; the VM runs without it, so stop it with SIGTERM. For \
                 `stent stop` and the like, make the directory writable and leave that name free",
                directory.join(socket::NAME).display()
            );
        });
        let (listener, file) = listening.ok().unzip();
        let recorder = Recorder::new(subject.clone(), directory.into(), arguments, file);
        let recorder = Arc::new(recorder);
        let mut control = Self {
            vm: vm.clone(),
            recorder: recorder.clone(),
            open: None,
            threads: Vec::new(),
        };
        if let Some(listener) = listener {
            let (closed, open) = io::pipe()?;
            control.open = Some(open);
            let routes = Routes::new(subject, recorder.clone());
            control.spawn("control", move || accept(&listener, &closed, routes))?;
        }
        control.spawn("recorder", move || recorder.follow())?;
        Ok(Some(control))
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let thread = thread::Builder::new().name(name.into()).spawn(work)?;
        self.threads.push(thread);
        Ok(())
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        _ = self.vm.stop();
        self.recorder.finish();
        self.open = None;
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

fn accept(listener: &UnixListener, closed: &PipeReader, routes: Routes) {
    let mut clients = Clients::new("control-client", move |request, client| {
        routes.answer(request, client)
    });
    loop {
        let mut sources = [
            PollFd::new(closed, PollFlags::IN),
            PollFd::new(listener, PollFlags::IN),
        ];
        _ = poll(&mut sources, None);
        if !sources[0].revents().is_empty() {
            return;
        }
        match listener.accept() {
            Ok((stream, _)) if is_ours(&stream) => clients.admit(stream),
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => thread::sleep(ACCEPT_RETRY),
        }
    }
}

/// The file's mode says the same, until someone runs `chmod -R` on the directory.
fn is_ours(client: &UnixStream) -> bool {
    socket_peercred(client).is_ok_and(|peer| peer.uid == geteuid() || peer.uid.is_root())
}
