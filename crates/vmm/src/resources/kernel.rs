//! The files of a kernel that starts without firmware.

use std::path::{Path, PathBuf};

use stent_boot::acpi;
use stent_boot::linux::{self, Culprit, Entry, LoadError};
use stent_devices::memory::Memory;

use crate::spec::{Descriptors, Spec};
use crate::{Error, files};

pub(crate) struct Kernel {
    image: linux::Kernel,
    path: PathBuf,
    initrd: Option<PathBuf>,
}

impl Kernel {
    /// Gives nothing for a VM that has no kernel.
    pub(super) fn open(spec: &Spec, descriptors: &Descriptors) -> Result<Option<Self>, Error> {
        let Some(path) = spec.kernel.clone() else {
            return Ok(None);
        };
        let open = |role, path: &Path, id| match descriptors.file(id)? {
            Some(file) => Ok(file),
            None => files::open(path).map_err(|error| Error::unreadable(role, path, &error)),
        };
        let (kernel, initrd) = (
            open("kernel", &path, spec.kernel_file)?,
            spec.initrd.clone(),
        );
        let file = initrd
            .as_ref()
            .map(|it| open("initrd", it, spec.initrd_file));
        let cmdline = spec.cmdline.as_deref().unwrap_or("console=ttyS0");
        let image = linux::Kernel::new(kernel, file.transpose()?, cmdline);
        let image = image.map_err(|error| blame(&error, &path, &initrd))?;
        Ok(Some(Self {
            image,
            path,
            initrd,
        }))
    }

    pub fn load(&mut self, memory: &Memory, description: &acpi::Machine) -> Result<Entry, Error> {
        let entry = self.image.load(memory, description);
        entry.map_err(|error| blame(&error, &self.path, &self.initrd))
    }
}

fn blame(error: &LoadError, kernel: &Path, initrd: &Option<PathBuf>) -> Error {
    match (error.culprit(), initrd.as_deref()) {
        (Culprit::Kernel, _) => Error::config(format_args!("{}: {error}", kernel.display())),
        (Culprit::Initrd, Some(path)) => Error::config(format_args!("{}: {error}", path.display())),
        _ => Error::config(error),
    }
}
