//! What a VM is called, and what it runs with. It answers at once, and after the VM has ended.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use crate::machine::Machine;
use crate::{Config, Error, Vm};

/// A copy of the machine's settings, so that reading them needs no supervisor.
#[derive(Clone, Default)]
pub(crate) struct SettingsCopy {
    latest: Arc<Mutex<Config>>,
    /// The first copy is taken as the guest starts.
    first_taken: OnceLock<(Instant, SystemTime)>,
}

impl SettingsCopy {
    pub fn refresh(&self, machine: &Machine) {
        *self.latest.lock() = machine.running();
        self.start();
    }

    fn start(&self) -> (Instant, SystemTime) {
        *(self.first_taken).get_or_init(|| (Instant::now(), SystemTime::now()))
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
            .latest
            .lock()
            .spec
            .uuid
            .map(|it| it.as_u128())
    }

    /// Each network card's address, in the order of the settings.
    pub fn mac_addresses(&self) -> Vec<[u8; 6]> {
        let settings = self.panel.settings.latest.lock();
        Vec::from_iter(settings.spec.nets.iter().filter_map(|net| Some(net.mac?.0)))
    }

    /// The settings in effect now, whatever has become of `vm.toml`. They have the drives as they
    /// are, and spell out each drive's place and serial and each card's address. Paths are absolute.
    pub fn config(&self) -> Config {
        self.panel.settings.latest.lock().clone()
    }

    /// When the guest began to run in this VM.
    pub fn started(&self) -> SystemTime {
        self.panel.settings.start().1
    }

    /// From then to now or to the end, across reboots and pauses.
    pub fn uptime(&self) -> Duration {
        let end = (self.events.outcome(Duration::ZERO)).and_then(|_| self.events().last());
        let since_end = end.and_then(|end| end.time.elapsed().ok());
        (self.panel.settings.start().0.elapsed()).saturating_sub(since_end.unwrap_or_default())
    }

    /// Like [`Vm::ask`], for a change of settings. One that fails may have been made in part.
    pub(crate) fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Machine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let settings = self.panel.settings.clone();
        self.ask(move |machine| {
            let outcome = change(machine);
            settings.refresh(machine);
            outcome
        })
    }
}
