//! Waiting for storage, which may be slow or hang.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use super::wire::KEEP_ALIVE;
use crate::Error;

/// Disks may hang, so their `work` is left behind once `meanwhile` fails.
pub(super) fn wait_for_disks<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
    mut meanwhile: impl FnMut() -> Result<(), Error>,
) -> Result<T, Error> {
    let (finish, finished) = mpsc::channel();
    let thread = thread::Builder::new().name("file-work".into());
    let thread = thread.spawn(move || _ = finish.send(work()));
    let thread = thread.map_err(Error::host("start a thread"))?;
    loop {
        match finished.recv_timeout(KEEP_ALIVE) {
            Ok(outcome) => {
                return thread
                    .join()
                    .map(|()| outcome)
                    .map_err(|_| Error::panicked());
            }
            Err(RecvTimeoutError::Timeout) => meanwhile()?,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::panicked()),
        }
    }
}
