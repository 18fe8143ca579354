//! One request, as its handler sees it.

use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use stent_vmm::{Progress, Vm};

use super::Routes;
use super::long::Reporter;
use crate::api::{Code, Problem, Status};
use crate::http::Request;

pub struct Call<'a> {
    pub routes: &'a Routes,
    pub request: &'a Request,
    pub client: &'a UnixStream,
    reporter: Arc<Reporter>,
}

impl<'a> Call<'a> {
    pub fn new(routes: &'a Routes, request: &'a Request, client: &'a Arc<UnixStream>) -> Self {
        Self {
            routes,
            request,
            client,
            reporter: Arc::new(Reporter::new(client.clone(), request.accepts_lines)),
        }
    }

    pub fn vm(&self) -> &Vm {
        &self.routes.subject.vm
    }

    /// If the VM has ended, it first waits until the directory is free for another.
    pub fn status(&self) -> Status {
        if self.routes.subject.has_ended() {
            self.routes.recorder.wait_for_the_finish();
        }
        self.routes.subject.status()
    }

    /// The callback for a long route's work. It never blocks, and breaks if the client cancels.
    pub fn progress(&self) -> impl FnMut(Progress) -> ControlFlow<()> + Send + 'static {
        let reporter = self.reporter.clone();
        move |progress| reporter.report(progress)
    }

    /// Whether the response's head has gone out.
    pub fn is_streaming(&self) -> bool {
        self.reporter.has_begun()
    }

    /// Checks a path from the body. The VM's working directory is not the client's.
    pub fn absolute<'p>(&self, path: &'p Path) -> Result<&'p Path, Problem> {
        path.is_absolute().then_some(path).ok_or_else(|| {
            let path = path.display();
            Code::Invalid.because(format_args!("`{path}` is relative; send the whole path"))
        })
    }
}

/// A client that has only finished sending has not.
pub fn has_hung_up(client: &UnixStream) -> bool {
    let mut client = [PollFd::new(client, PollFlags::empty())];
    poll(&mut client, Some(&Timespec::default())) == Ok(1)
}
