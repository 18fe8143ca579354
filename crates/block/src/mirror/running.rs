//! A mirror on a thread of its own, which may hang on the target without holding up its owner.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::state::State;
use super::{Mirror, MirrorHandle, MirrorStep, MirrorTarget};

/// A step that takes this long has hung.
const STALL: Duration = Duration::from_secs(120);
/// How long a mirror that is dropped waits for its thread to let go of the target.
const FAREWELL: Duration = Duration::from_secs(5);

/// Dropping it cancels the mirror.
pub struct RunningMirror {
    handle: MirrorHandle,
    /// Sent once the target has been dropped.
    outcome: Option<Receiver<io::Result<()>>>,
}

impl Mirror {
    /// Steps the mirror on a new thread, until it is finished or fails.
    pub fn spawn(
        mut self,
        mut target: impl MirrorTarget + Send + 'static,
    ) -> io::Result<RunningMirror> {
        let (handle, (sender, outcome)) = (self.handle(), mpsc::channel());
        let serve = move || {
            let outcome = self.serve(&mut target);
            drop((self, target));
            _ = sender.send(outcome);
        };
        thread::Builder::new().name("mirror".into()).spawn(serve)?;
        let outcome = Some(outcome);
        Ok(RunningMirror { handle, outcome })
    }

    fn serve(&mut self, target: &mut dyn MirrorTarget) -> io::Result<()> {
        while !self.shared.state.lock().is_finishing {
            if self.step(target)? == MirrorStep::Idle {
                let is_idle =
                    |it: &mut State| it.backlog() == 0 && !it.is_finishing && !it.has_ended();
                let state = &mut self.shared.state.lock();
                // Requests wait only for a mirror that shows signs of life.
                (self.shared.changed).wait_while_for(state, is_idle, Duration::from_secs(1));
            }
        }
        self.finish(target)
    }
}

impl RunningMirror {
    pub fn handle(&self) -> MirrorHandle {
        self.handle.clone()
    }

    /// Returns whether the mirror has caught up, after which it keeps pace. It fails if the mirror
    /// has, or has not moved for two minutes.
    pub fn wait_until_ready(&self, timeout: Duration) -> io::Result<bool> {
        let shared = &self.handle.0;
        let mut state = shared.state.lock();
        let is_busy = |it: &mut State| !it.has_been_ready && !it.has_ended();
        shared.changed.wait_while_for(&mut state, is_busy, timeout);
        state.source()?;
        if state.last_step.elapsed() < STALL {
            return Ok(state.has_been_ready);
        }
        drop(state);
        Err(self.give_up(STALL))
    }

    /// As [`Mirror::finish`], but ends the mirror, and fails if that takes longer than `patience`.
    pub fn finish(mut self, patience: Duration) -> io::Result<()> {
        self.handle.0.state.lock().is_finishing = true;
        self.handle.0.changed.notify_all();
        let outcome = self.outcome.take().expect("only this and `drop` take it");
        match outcome.recv_timeout(patience) {
            Ok(outcome) => outcome,
            Err(RecvTimeoutError::Timeout) => Err(self.give_up(patience)),
            Err(RecvTimeoutError::Disconnected) => Err(io::Error::other("the copy has crashed")),
        }
    }

    fn give_up(&self, waited: Duration) -> io::Error {
        let reason = format!("the copy was stuck for {waited:?}; check the storage at both ends");
        let error = io::Error::new(io::ErrorKind::TimedOut, reason);
        self.handle.0.end(&error);
        error
    }
}

impl Drop for RunningMirror {
    fn drop(&mut self) {
        self.handle.cancel();
        if let Some(outcome) = &self.outcome {
            _ = outcome.recv_timeout(FAREWELL);
        }
    }
}
