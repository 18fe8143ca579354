//! The settings that a machine runs with, whatever has become of its file.

use super::Machine;
use crate::Error;
use crate::spec::Config;

impl Machine {
    /// A `vm.toml` for the machine as it is now. Its paths are absolute, and it spells out each
    /// drive's bus, target and serial and each card's address. [`map_paths`](crate::spec::map_paths)
    /// turns it to other files.
    pub fn running_settings(&self) -> Result<toml::Table, Error> {
        self.running().spec.to_table()
    }

    pub fn running(&self) -> Config {
        let mut settings = self.storage.running();
        self.backends.spell_out(&mut settings.spec.nets);
        settings
    }
}
