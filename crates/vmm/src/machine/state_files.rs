//! What a machine keeps besides its disks.

use std::path::PathBuf;

use super::Machine;

impl Machine {
    /// As the guest has them now, whatever has become of their file.
    pub fn uefi_variables(&self) -> Option<Vec<u8>> {
        self.devices.flash.as_ref().map(|flash| flash.variables())
    }

    /// Where swtpm was told to keep its state.
    pub fn tpm_directory(&self) -> Option<PathBuf> {
        self.backends.tpm_state()
    }
}
