//! How long work tells its caller where it is, and is called off.

use std::ops::ControlFlow;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use crate::{Error, ErrorKind};

/// How far long work has come. The callback that gets this can call the work off by returning
/// [`ControlFlow::Break`], and the result is then an [`ErrorKind::Cancelled`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done, in a few words for people.
    pub step: &'static str,
    /// The bytes that are done.
    pub done: u64,
    /// The bytes in all, as far as is known. It may grow.
    pub total: u64,
}

impl Progress {
    pub(crate) fn tell(
        callback: &mut dyn FnMut(Self) -> ControlFlow<()>,
        step: &'static str,
        done: u64,
        total: u64,
    ) -> Result<(), Error> {
        match callback(Self { step, done, total }) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::new(
                ErrorKind::Cancelled,
                format_args!("it was called off while {step}"),
            )),
        }
    }
}

/// Progress, and where the callback's answer goes.
type Report = (Progress, Sender<ControlFlow<()>>);

/// Carries progress from another thread to the callback of [`relay`].
pub(crate) struct Relay(Sender<Report>);

impl Relay {
    /// Like [`Progress::tell`]. It waits for the callback.
    pub fn tell(&self, step: &'static str, done: u64, total: u64) -> Result<(), Error> {
        let mut forward = |progress| {
            let (answer, answered) = mpsc::channel();
            _ = self.0.send((progress, answer));
            answered.recv().unwrap_or(ControlFlow::Break(()))
        };
        Progress::tell(&mut forward, step, done, total)
    }
}

/// Runs `work`, which hands its [`Relay`] to the supervisor and waits, while `callback` stays on
/// the caller's thread.
pub(crate) fn relay<T: Send>(
    callback: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    work: impl FnOnce(Relay) -> Result<T, Error> + Send,
) -> Result<T, Error> {
    let attend = |reports: Receiver<Report>| {
        for (progress, answer) in reports {
            _ = answer.send(callback(progress));
        }
    };
    beside("relay", |sender| work(Relay(sender)), attend)
}

/// Runs `work` on a thread of this `name`, while the caller's thread `attend`s to what it sends.
/// The channel closes when the work drops its end.
pub(crate) fn beside<M: Send, T: Send>(
    name: &str,
    work: impl FnOnce(Sender<M>) -> Result<T, Error> + Send,
    attend: impl FnOnce(Receiver<M>),
) -> Result<T, Error> {
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().name(name.into());
        let thread = thread.spawn_scoped(scope, || work(sender));
        let thread = thread.map_err(Error::host("start a thread"))?;
        attend(receiver);
        thread
            .join()
            .unwrap_or_else(|_| Err(crate::supervisor::panicked()))
    })
}
