//! UEFI firmware and the file of its variables, and the ROMs of a BIOS and of devices.

use std::path::{Path, PathBuf};

use stent_host::{Firmware, FirmwareError, FirmwareRequest, Rom, RomImage};

use super::store::Store;
use crate::error::Explain;
use crate::plan::Plan;
use crate::spec::Spec;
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
        plan: &Plan,
        is_awaited: bool,
    ) -> Result<Self, Error> {
        if let Some(disks) = plan.booted_disks {
            firmware.will_boot(disks, plan.cards_with_roms());
        }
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
        template: template(spec),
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
    let copy = qcow2_store(&config.spec).map(raw_copy);
    (copy.or_else(|| config.spec.uefi_vars.clone())).or_else(in_directory)
}

/// The same, unless the VM boots without UEFI, and so leaves the store alone.
pub(crate) fn used_store_path(config: &Config) -> Option<PathBuf> {
    store_path(config).filter(|_| config.spec.boots_uefi())
}

/// What a new store starts as, unless that is the firmware's own template.
pub(crate) fn template(spec: &Spec) -> Option<&Path> {
    qcow2_store(spec).or(spec.uefi_vars_template.as_deref())
}

/// libvirt's kind of store. It stays as it is, and the VM goes on with a raw copy beside it.
fn qcow2_store(spec: &Spec) -> Option<&Path> {
    let is_qcow2 = |path: &&Path| path.extension().is_some_and(|it| it == "qcow2");
    spec.uefi_vars
        .as_deref()
        .filter(is_qcow2)
        .filter(|path| path.exists() || raw_copy(path).exists())
}

fn raw_copy(qcow2: &Path) -> PathBuf {
    qcow2.with_added_extension("fd")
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
