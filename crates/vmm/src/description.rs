//! What a VM is called, and what it runs with. It answers at once, and after the VM has ended.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::machine::Machine;
use crate::{Config, Error, Vm};

/// A copy of the machine's settings, so that reading them needs no supervisor.
#[derive(Default)]
pub(crate) struct SettingsCopy(Arc<Mutex<Config>>);

impl SettingsCopy {
    pub fn refresh(&self, machine: &Machine) {
        *self.0.lock() = machine.running();
    }
}

/// A throwaway VM goes by what it runs from.
pub(crate) fn name(settings: &Config) -> String {
    let directory = settings.directory.as_deref();
    let directory = directory.and_then(|directory| directory.canonicalize().ok());
    let namesake = (directory.as_ref())
        .or(settings.spec.disks.first().map(|disk| &disk.path))
        .or(settings.spec.kernel.as_ref())
        .or(settings
            .spec
            .cdroms
            .iter()
            .find_map(|cdrom| cdrom.path.as_ref()));
    let name = namesake.and_then(|path| path.file_name());
    name.map_or("vm".into(), |name| name.to_string_lossy().into())
}

impl Vm {
    /// The name of its directory. A throwaway VM has that of its first disk, or of its kernel.
    pub fn name(&self) -> &str {
        &self.panel.name
    }

    /// The `uuid` setting, which the guest knows its machine by.
    pub fn uuid(&self) -> Option<u128> {
        self.panel
            .settings
            .0
            .lock()
            .spec
            .uuid
            .map(|it| it.as_u128())
    }

    /// Each network card's address, in the order of the settings.
    pub fn mac_addresses(&self) -> Vec<[u8; 6]> {
        let settings = self.panel.settings.0.lock();
        Vec::from_iter(settings.spec.nets.iter().filter_map(|net| Some(net.mac?.0)))
    }

    /// The settings in effect now, whatever has become of `vm.toml`. They have the drives as they
    /// are, and spell out each drive's place and serial and each card's address. Paths are absolute.
    pub fn config(&self) -> Config {
        self.panel.settings.0.lock().clone()
    }

    /// Like [`Vm::ask`], for a change of settings. One that fails may have been made in part.
    pub(crate) fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Machine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let settings = SettingsCopy(self.panel.settings.0.clone());
        self.ask(move |machine| {
            let outcome = change(machine);
            settings.refresh(machine);
            outcome
        })
    }
}
