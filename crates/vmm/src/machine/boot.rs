//! Starting a kernel without firmware.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use stent_boot::acpi;
use stent_boot::linux::{Culprit, Kernel, LoadError};
use stent_devices::Platform;
use stent_devices::chipset::Chipset;

use crate::Error;
use crate::spec::Config;
use crate::vcpu::Vcpu;

/// A kernel that starts without firmware.
pub(super) struct Boot {
    kernel: Kernel,
    paths: Paths,
    pub generation_id_address: Option<u64>,
}

struct Paths {
    kernel: PathBuf,
    initrd: Option<PathBuf>,
}

impl Boot {
    /// Returns nothing for a VM that has no kernel.
    pub fn open(settings: &Config) -> Result<Option<Self>, Error> {
        let Some(kernel) = settings.spec.kernel.clone() else {
            return Ok(None);
        };
        let paths = Paths {
            kernel,
            initrd: settings.spec.initrd.clone(),
        };
        let kernel = open(
            "kernel",
            &paths.kernel,
            settings.descriptors.file(settings.spec.kernel_file)?,
        )?;
        let initrd = paths.initrd.as_deref().map(|path| {
            open(
                "initrd",
                path,
                settings.descriptors.file(settings.spec.initrd_file)?,
            )
        });
        let cmdline = settings.spec.cmdline.as_deref().unwrap_or("console=ttyS0");
        let kernel = Kernel::new(kernel, initrd.transpose()?, cmdline);
        Ok(Some(Self {
            kernel: kernel.map_err(|error| paths.blame(&error))?,
            paths,
            generation_id_address: None,
        }))
    }

    /// Takes a machine from its power-on state to the guest's first instruction.
    pub fn prepare(
        &mut self,
        platform: &Platform,
        chipset: &Chipset,
        description: &acpi::Machine,
        vcpus: &[Vcpu],
    ) -> Result<(), Error> {
        let layout = &description.layout;
        chipset.configure(description.ecam_base, description.pm_base);
        platform
            .pci
            .assign_resources(layout.pci_window_32(), layout.pci_window_64());
        let entry = self.kernel.load(&platform.memory, description);
        let entry = entry.map_err(|error| self.paths.blame(&error))?;
        self.generation_id_address = entry.generation_id_address;
        for (index, vcpu) in vcpus.iter().enumerate() {
            vcpu.skip_firmware((index == 0).then_some(&entry))
                .map_err(Error::host("set a vCPU's registers"))?;
        }
        Ok(())
    }
}

impl Paths {
    fn blame(&self, error: &LoadError) -> Error {
        match (error.culprit(), &self.initrd) {
            (Culprit::Kernel, _) => {
                Error::config(format_args!("{}: {error}", self.kernel.display()))
            }
            (Culprit::Initrd, Some(path)) => {
                Error::config(format_args!("{}: {error}", path.display()))
            }
            _ => Error::config(error),
        }
    }
}

fn open(role: &str, path: &Path, handed: Option<File>) -> Result<File, Error> {
    if let Some(file) = handed {
        return Ok(file);
    }
    File::options()
        .read(true)
        // A pipe must be refused, not waited for.
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .map_err(|error| Error::unreadable(role, path, &error))
}
