//! Waiting for a signal or for a waker, on one thread.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Wake, Waker};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{SendFlags, send};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

pub struct Signals {
    delivery: SignalDelivery<UnixStream, SignalOnly>,
    waker: Waker,
}

/// The end of the socket that the handlers write to.
struct Wakeup(UnixStream);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        _ = send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}

impl Signals {
    /// Handles these signals from now on.
    pub fn new(signals: impl Iterator<Item = i32>) -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        Ok(Self {
            waker: Arc::new(Wakeup(write.try_clone()?)).into(),
            delivery: SignalDelivery::with_pipe(read, write, SignalOnly, signals)?,
        })
    }

    /// One of the signals that have come, if any has.
    pub fn take(&mut self) -> Option<i32> {
        self.delivery.pending().next()
    }

    /// It ends a [`Self::wait`].
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Waits for a signal or a wake since the last [`Self::take`], which must have given none.
    pub fn wait(&self) {
        _ = poll(
            &mut [PollFd::new(self.delivery.get_read(), PollFlags::IN)],
            None,
        );
    }
}
