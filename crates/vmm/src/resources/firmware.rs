//! UEFI firmware and the file of its variables, and the ROMs of a BIOS and of devices.

use std::path::PathBuf;

use stent_host::{Firmware, FirmwareError, FirmwareRequest, Rom, RomImage};

use super::store::Store;
use crate::error::Explain;
use crate::plan::Plan;
use crate::{Config, Error, ErrorKind};

/// The variable store in a VM's directory.
pub(crate) const STORE_NAME: &str = "uefi-vars.fd";

pub(crate) struct Uefi {
    pub firmware: Firmware,
    /// Without one, the variables last as long as the VM.
    pub store: Option<Store>,
}

impl Uefi {
    /// This may create the store at `path`.
    pub(super) fn claim(
        mut firmware: Firmware,
        path: Option<PathBuf>,
        is_awaited: bool,
    ) -> Result<Self, Error> {
        tracing::debug!("the firmware is {}", firmware.path().display());
        let store = match path {
            Some(path) if is_awaited => Some(Store::awaited(path, firmware.variables())),
            path => {
                let file = firmware.claim_store().map_err(Explain::explain)?;
                path.zip(file).map(|(path, file)| Store::held(path, file))
            }
        };
        Ok(Self { firmware, store })
    }
}

pub(super) fn find(config: &Config) -> Result<Firmware, Error> {
    let (spec, store) = (&config.spec, store_path(config));
    let request = FirmwareRequest {
        file: spec.firmware_file(),
        directories: &stent_host::descriptor_directories(),
        secure_boot: spec.secure_boot,
        store: store.as_deref(),
        template: spec.uefi_vars_template.as_deref(),
    };
    Firmware::find(&request).map_err(Explain::explain)
}

pub(super) fn read_roms(plan: &Plan) -> Result<Vec<RomImage>, Error> {
    let roms = plan.components.iter().filter_map(|it| it.rom());
    (roms.map(Rom::read).collect::<Result<_, _>>()).map_err(Explain::explain)
}

/// Where a VM keeps its variables, if anywhere.
pub(crate) fn store_path(config: &Config) -> Option<PathBuf> {
    let in_directory = || Some(config.directory.as_ref()?.join(STORE_NAME));
    config.spec.uefi_vars.clone().or_else(in_directory)
}

impl Explain for FirmwareError {
    fn explain(self) -> Error {
        let kind = match self {
            Self::StoreInUse { .. } => ErrorKind::Busy,
            Self::NotInstalled { .. } | Self::NoSmm { .. } | Self::NoCertificates { .. } => {
                ErrorKind::Host
            }
            Self::NoRom { .. } | Self::BadRom { .. } => ErrorKind::Host,
            _ => ErrorKind::Config,
        };
        match &self {
            Self::Unreadable { path, .. } => Error::new(kind, &self).about(path),
            _ => Error::new(kind, self),
        }
    }
}
