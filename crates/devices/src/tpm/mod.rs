//! A TPM 2.0 with a command response buffer (TCG PC Client Platform TPM Profile 1.05, section 6.5.3).
//!
//! One page holds the registers of locality 0 and a buffer. A driver writes a command to the buffer,
//! sets `START`, and polls until that clears and the response has taken the command's place.
//!
//! Commands and resets go to the [`Backend`] on the thread `tpm`, so no vCPU waits for it.

mod backend;
mod crb;
mod frame;
mod mailbox;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use stent_sandbox::{Role, Thread};

use crate::bus::{Access, BusDevice};
use crate::state::{Outline, Saved, StateError, require};
use crate::{Device, Platform};
pub use backend::Backend;
use backend::Blobs;
use crb::{BUFFER_SIZE, Crb, CrbRequest};
pub use mailbox::Mailbox;

pub const BASE: u64 = 0xFED4_0000;
pub const SIZE: u64 = 0x1000;

/// A command never touches guest memory, so a pause need not wait for a TPM that hangs.
const QUIESCE_PATIENCE: Duration = Duration::from_secs(2);
/// A save must, and making a key can take many seconds.
const SAVE_PATIENCE: Duration = Duration::from_secs(60);

pub struct Tpm {
    shared: Arc<SharedTpm>,
    thread: Option<Thread>,
}

struct SharedTpm {
    backend: Backend,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    crb: Crb,
    /// What the thread has yet to take.
    command: Option<Vec<u8>>,
    /// The backend has been initialised since the machine's last reset, or is being so now.
    is_powered: bool,
    /// The thread is using the backend.
    is_busy: bool,
    has_failed: bool,
    is_closing: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedTpm<C> {
    crb: C,
    blobs: Blobs,
}

impl Tpm {
    pub fn new(platform: &Platform, backend: Backend) -> io::Result<Arc<Self>> {
        let shared = Arc::new(SharedTpm {
            backend,
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let served = shared.clone();
        let thread = Some(stent_sandbox::spawn_soon("tpm", Role::Stream, move || {
            served.serve()
        })?);
        let tpm = Arc::new(Self { shared, thread });
        platform.mmio.map(BASE, SIZE, tpm.clone());
        Ok(tpm)
    }
}

impl SharedTpm {
    fn serve(&self) {
        let mut state = self.state.lock();
        let failure = self.forward(&mut state);
        if let Err(error) = failure
            && !state.is_closing
        {
            tracing::warn!(
                "the TPM will fail every command, as swtpm has stopped working ({error}); \
                 stop the VM and run it again"
            );
        }
        state.has_failed = true;
        self.changed.notify_all();
        // Half a message may be left on the sockets, so the backend gets no second chance.
        while !state.is_closing {
            state.command = None;
            if state.crb.is_executing() {
                self.respond(&mut state, &frame::error(frame::FAILURE));
            }
            self.changed.wait(&mut state);
        }
    }

    /// Runs until the device is dropped or the backend fails.
    fn forward(&self, state: &mut MutexGuard<'_, State>) -> io::Result<()> {
        while !state.is_closing {
            if !std::mem::replace(&mut state.is_powered, true) {
                self.call(state, Backend::power_cycle)?;
            } else if let Some(command) = state.command.take() {
                let response = self.call(state, |backend| backend.execute(&command))?;
                // After a reset, nobody waits for it.
                if state.is_powered {
                    self.respond(state, &response);
                }
            } else {
                self.changed.wait(state);
            }
        }
        Ok(())
    }

    fn call<T>(&self, state: &mut MutexGuard<'_, State>, call: impl FnOnce(&Backend) -> T) -> T {
        state.is_busy = true;
        let result = MutexGuard::unlocked(state, || call(&self.backend));
        state.is_busy = false;
        self.changed.notify_all();
        result
    }

    /// Lets another thread use the backend, once ours has nothing left to do.
    fn borrow<T>(
        &self,
        state: &mut MutexGuard<'_, State>,
        call: impl FnOnce(&Backend) -> io::Result<T>,
    ) -> Result<T, StateError> {
        let has_work = |state: &mut State| {
            !state.has_failed && (state.is_busy || !state.is_powered || state.crb.is_executing())
        };
        self.changed.wait_while_for(state, has_work, SAVE_PATIENCE);
        if state.has_failed || has_work(state) {
            return Err(StateError::new("swtpm has stopped working"));
        }
        let backend = &self.backend;
        let result = backend
            .set_patience(Some(SAVE_PATIENCE))
            .and_then(|()| call(backend));
        _ = backend.set_patience(None);
        result.map_err(|error| {
            backend.abandon_answer();
            StateError::new(format_args!("swtpm failed, as {error}"))
        })
    }

    fn respond(&self, state: &mut State, response: &[u8]) {
        state.crb.respond(response);
        self.changed.notify_all();
    }
}

impl BusDevice for Tpm {
    fn read(&self, access: Access, data: &mut [u8]) {
        self.shared.state.lock().crb.read(access.offset, data);
    }

    fn write(&self, access: Access, data: &[u8]) {
        let state = &mut *self.shared.state.lock();
        match state.crb.write(access.offset, data) {
            Some(CrbRequest::Start) => match frame::command(state.crb.buffer()) {
                Ok(command) => {
                    state.command = Some(command.to_vec());
                    self.shared.changed.notify_all();
                }
                Err(code) => state.crb.respond(&frame::error(code)),
            },
            // swtpm can't be interrupted, and a TPM may finish a command that it has begun.
            Some(CrbRequest::Cancel) if state.command.take().is_some() => {
                self.shared.respond(state, &frame::error(frame::CANCELED));
            }
            _ => {}
        }
    }
}

impl Device for Tpm {
    fn quiesce(&self) {
        let SharedTpm { state, changed, .. } = &*self.shared;
        let is_executing = |state: &mut State| state.crb.is_executing();
        changed.wait_while_for(&mut state.lock(), is_executing, QUIESCE_PATIENCE);
    }

    fn reset(&self) {
        let state = &mut *self.shared.state.lock();
        (state.crb, state.command, state.is_powered) = (Crb::default(), None, false);
        self.shared.changed.notify_all();
    }

    fn outline(&self) -> Option<Outline> {
        Some(Outline::new("TPM"))
    }

    fn save(&self) -> Result<Saved, StateError> {
        let state = &mut self.shared.state.lock();
        let blobs = self.shared.borrow(state, Backend::blobs)?;
        Saved::of(&SavedTpm {
            crb: &state.crb,
            blobs,
        })
    }

    fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let SavedTpm::<Crb> { crb, blobs } = saved.read()?;
        require(
            crb.buffer().len() == BUFFER_SIZE && !crb.is_executing(),
            "buffer",
        )?;
        let state = &mut self.shared.state.lock();
        self.shared
            .borrow(state, |backend| backend.set_blobs(&blobs))?;
        state.crb = crb;
        Ok(())
    }
}

impl Drop for Tpm {
    fn drop(&mut self) {
        self.shared.state.lock().is_closing = true;
        self.shared.changed.notify_all();
        self.shared.backend.disconnect();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}
