//! The variables' file, which the flash writes and which changes hands in a migration.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use stent_devices::flash::Medium;
use stent_host::VariableStore;

use crate::Error;
use crate::error::Explain;

#[derive(Clone)]
pub(crate) struct Store {
    path: PathBuf,
    state: Arc<Mutex<StoreState>>,
}

enum StoreState {
    Held(VariableStore),
    Released,
    /// What the file must hold once it is this machine's.
    Awaited(Vec<u8>),
}

impl Store {
    pub(super) fn held(path: PathBuf, file: VariableStore) -> Self {
        let state = Arc::new(Mutex::new(StoreState::Held(file)));
        Self { path, state }
    }

    pub(super) fn awaited(path: PathBuf, variables: &[u8]) -> Self {
        let state = Arc::new(Mutex::new(StoreState::Awaited(variables.into())));
        Self { path, state }
    }

    pub fn path(&self) -> PathBuf {
        self.path.clone()
    }

    pub fn release(&self) {
        let state = &mut *self.state.lock();
        if let StoreState::Held(file) = state {
            file.keep();
            *state = StoreState::Released;
        }
    }

    pub fn acquire(&self) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        let file = match state {
            StoreState::Held(_) => return Ok(()),
            StoreState::Released => VariableStore::open(&self.path),
            StoreState::Awaited(variables) => VariableStore::take_over(&self.path, variables),
        };
        *state = StoreState::Held(file.map_err(Explain::explain)?);
        Ok(())
    }
}

impl Medium for Store {
    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        match &mut *self.state.lock() {
            StoreState::Held(file) => file.write(offset, bytes),
            StoreState::Released => Err(io::Error::other("the file has been handed over")),
            StoreState::Awaited(variables) => {
                let place = variables.get_mut(offset..offset + bytes.len());
                place
                    .ok_or(io::ErrorKind::InvalidInput)?
                    .copy_from_slice(bytes);
                Ok(())
            }
        }
    }

    fn sync(&mut self) -> io::Result<()> {
        match &*self.state.lock() {
            StoreState::Held(file) => file.sync(),
            _ => Ok(()),
        }
    }
}
