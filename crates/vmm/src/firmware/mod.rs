//! Booting through UEFI firmware. It starts at the reset vector, so a reboot needs nothing from here.

mod smm;
mod store;
mod tables;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvm_ioctls::{Kvm, VmFd};
use stent_boot::acpi;
use stent_boot::firmware::BootDevice;
use stent_boot::layout::Layout;
use stent_devices::Platform;
use stent_devices::chipset::Chipset;
use stent_devices::flash::{Contents, Flash};
use stent_devices::fw_cfg::FwCfg;
use stent_host::{Firmware, FirmwareError, FirmwareRequest};

pub(crate) use store::Store;

use crate::error::Explain;
use crate::spec::Config;
use crate::{Error, ErrorKind, Size};

/// The variable store in a VM's directory.
pub(crate) const STORE_NAME: &str = "uefi-vars.fd";
/// With less, OVMF may hang before it has a console.
const MIN_MEMORY: u64 = 128 << 20;

/// Firmware that has been found and checked, for a machine that is still being built.
pub(crate) struct Uefi {
    firmware: Firmware,
    /// How much of low RAM is TSEG, if the machine has SMM.
    tseg_size: Option<u64>,
    store: Option<PathBuf>,
    is_incoming: bool,
}

impl Uefi {
    /// Returns nothing for a VM that starts a kernel directly.
    pub fn find(settings: &Config) -> Result<Option<Self>, Error> {
        let file = settings.spec.firmware.as_deref();
        let file = file.filter(|&file| file != Path::new("auto"));
        if settings.spec.kernel.is_some() {
            return match file.is_some() || settings.spec.secure_boot {
                true => Err(Error::config(
                    "a `kernel` starts without firmware or Secure Boot; remove it to boot from a \
                     disk, or set `firmware` to `auto` and `secure-boot` off",
                )),
                false => Ok(None),
            };
        }
        if settings.spec.initrd.is_some() || settings.spec.cmdline.is_some() {
            return Err(Error::config(
                "`initrd` and `cmdline` mean nothing to firmware; set `kernel` too, or remove them",
            ));
        }
        let has_media = !settings.spec.disks.is_empty()
            || !settings.spec.cdroms.is_empty()
            || !settings.spec.vhost_user_scsi.is_empty();
        if settings.spec.firmware.is_none() && !settings.spec.secure_boot && !has_media {
            return Err(Error::config(
                "there is nothing to boot; give the VM a `disk` or a `kernel`, or set `firmware` \
                 to `auto` to run the firmware alone",
            ));
        }
        let store = store_path(settings);
        let request = FirmwareRequest {
            file,
            directories: &stent_host::descriptor_directories(),
            secure_boot: settings.spec.secure_boot,
            store: store.as_deref(),
            template: settings.spec.uefi_vars_template.as_deref(),
        };
        let firmware = Firmware::find(&request).map_err(Explain::explain)?;
        let tseg_size = firmware
            .requires_smm()
            .then(|| smm::tseg_size(settings.spec.cpus.apic_ids().count()));
        let needed = Size::from_bytes(MIN_MEMORY + tseg_size.unwrap_or(0));
        if settings.spec.memory().bytes() < needed.bytes() {
            return Err(Error::config(format_args!(
                "{} of memory is too little for the UEFI firmware; give the VM at least {needed}",
                settings.spec.memory()
            )));
        }
        Ok(Some(Self {
            firmware,
            tseg_size,
            store,
            is_incoming: settings.is_incoming(),
        }))
    }

    pub fn check_host(&self, kvm: &Kvm) -> Result<(), Error> {
        self.firmware.check_kvm(kvm).map_err(Explain::explain)
    }

    pub fn path(&self) -> &Path {
        self.firmware.path()
    }

    pub fn has_smm(&self) -> bool {
        self.tseg_size.is_some()
    }

    /// The RAM that devices and ordinary code may reach.
    pub fn ram(&self, layout: &Layout) -> Vec<Range<u64>> {
        let mut ram = layout.ram();
        ram[0].end -= self.tseg_size.unwrap_or(0);
        ram
    }

    pub fn chipset(
        &self,
        platform: &Platform,
        vm: &Arc<VmFd>,
        layout: &Layout,
    ) -> Result<Arc<Chipset>, Error> {
        let tseg = self.ram(layout)[0].end..layout.ram()[0].end;
        if tseg.is_empty() {
            return Ok(Chipset::new(platform));
        }
        Chipset::with_smm(platform, tseg, Arc::new(smm::BroadcastSmi(vm.clone())))
            .map_err(Error::host("map SMRAM"))
    }

    /// Adds the flash and fw_cfg to a machine that has all its other devices. This may create the
    /// variable store.
    pub fn install(
        mut self,
        platform: &Platform,
        chipset: &Arc<Chipset>,
        description: &mut acpi::Machine,
        boot_order: &[BootDevice],
        store: &mut Option<Store>,
    ) -> Result<(Arc<FwCfg>, Arc<Flash>), Error> {
        (description.fw_cfg, description.smm) = (true, self.has_smm());
        let fw_cfg = tables::offer(platform, chipset, description, boot_order);

        *store = match self.store.take() {
            Some(path) if self.is_incoming => Some(Store::awaited(path, self.firmware.variables())),
            path => {
                let file = self.firmware.claim_store().map_err(Explain::explain)?;
                path.zip(file).map(|(path, file)| Store::held(path, file))
            }
        };
        tracing::debug!("the firmware is {}", self.firmware.path().display());
        let contents = Contents {
            code: self.firmware.code(),
            variables: self.firmware.variables(),
            medium: store.clone().map(|store| Box::new(store) as _),
            secure: self.has_smm(),
            mend: stent_host::finish_compaction,
        };
        let flash = Flash::new(platform, contents).map_err(Error::host("map the flash"))?;
        Ok((fw_cfg, flash))
    }
}

/// Where a VM keeps its variables, if anywhere.
pub(crate) fn store_path(settings: &Config) -> Option<PathBuf> {
    let in_directory = || Some(settings.directory.as_ref()?.join(STORE_NAME));
    settings.spec.uefi_vars.clone().or_else(in_directory)
}

impl Explain for FirmwareError {
    fn explain(self) -> Error {
        let kind = match self {
            Self::StoreInUse { .. } => ErrorKind::Busy,
            Self::NotInstalled { .. } | Self::NoSmm { .. } | Self::NoCertificates { .. } => {
                ErrorKind::Host
            }
            _ => ErrorKind::Config,
        };
        Error::new(kind, self)
    }
}
