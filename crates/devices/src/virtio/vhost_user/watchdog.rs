//! Gives up on a backend that keeps the guest or the VM's owner waiting.
//!
//! The vhost crate tries again after a socket's timeout, so only a shutdown ends its wait.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

/// How long a backend may hold up a start, a pause or a reset.
pub(super) const PATIENCE: Duration = Duration::from_secs(8);
const TICK: Duration = Duration::from_millis(100);

/// Whether anyone waits for the backend. Otherwise it may take its time, as pinning much RAM does.
pub(super) type Awaited<'a> = &'a (dyn Fn() -> bool + Sync);

/// Runs `talk`, and gives nothing if that took too long. The socket then receives no more, and
/// `talk`'s flag is set.
pub(super) fn watch<T>(
    socket: &UnixStream,
    awaited: Awaited<'_>,
    talk: impl FnOnce(&AtomicBool) -> T,
) -> io::Result<Option<T>> {
    let expired = &AtomicBool::new(false);
    let (talking, finished) = mpsc::channel::<()>();
    let watchdog = move || {
        let mut waited = Duration::ZERO;
        while finished.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            waited += TICK * u32::from(awaited());
            if waited >= PATIENCE {
                expired.store(true, Ordering::Release);
                _ = socket.shutdown(Shutdown::Read);
                return;
            }
        }
    };
    let result = thread::scope(|scope| {
        let _talking = talking;
        let thread = thread::Builder::new().name("vhost-watchdog".into());
        thread.spawn_scoped(scope, watchdog).map(|_| talk(expired))
    })?;
    Ok((!expired.load(Ordering::Acquire)).then_some(result))
}
