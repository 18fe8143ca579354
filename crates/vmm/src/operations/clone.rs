//! What a clone needs of a stopped VM. The `stent` crate makes its files.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use stent_block::{Fencing, Image};

use super::backup;
use crate::directory::{Absence, absence, directory_is_in_use};
use crate::error::Explain;
use crate::resources::{self, TPM_DIRECTORY, open};
use crate::spec::{DiskSpec, SpecFile, read_settings, settings_from};
use crate::{Config, Disk, Error, ErrorKind, Progress, SectorSize};

/// A VM that is powered off, and whose disks are its own.
pub struct Original {
    pub config: Config,
    pub directory: PathBuf,
    /// Its `vm.toml`.
    pub text: String,
}

/// It is open for reading, and so nothing can start to write to it.
pub struct OriginalDisk {
    pub image: Image,
    pub is_readonly: bool,
    /// What a copy in another file must be told.
    pub sector_size: Option<SectorSize>,
}

/// Opens and locks a disk as its VM would.
pub fn open_disk(disk: &Disk) -> Result<Image, Error> {
    disk.0.service()?;
    open::image(&disk.1, &disk.0, false, Fencing::Auto)
}

impl Original {
    /// It changes no file, unless a checkpoint was interrupted. A backup is checked, as at its first start.
    pub fn load(
        path: &Path,
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Self, Error> {
        let config = Config::load(path)?;
        super::checkpoint::finish_interrupted(&config)?;
        let source = config.source.unwrap_or_default();
        let text = read_settings(&source)?;
        let config = settings_from(&text, &source)?;
        let directory = config.directory.clone().unwrap_or_default();
        check(&config, &directory)?;
        backup::check_first_start(&mut config.clone(), progress)?;
        Ok(Self {
            text: backup::without_heading(&text).into(),
            config,
            directory,
        })
    }

    pub fn open_disks(&self) -> Result<Vec<OriginalDisk>, Error> {
        let open = |disk: &DiskSpec| {
            let image = open_disk(&Disk(disk.clone(), Default::default()).readonly(true));
            let image = image.map_err(|error| self.config.locate(error))?;
            image.check_backing().map_err(Explain::explain)?;
            if !disk.readonly {
                crate::carry::stale::check_image(&image, self.config.directory())?;
            }
            let sector_size = open::unusual_sectors(disk, &image);
            Ok(OriginalDisk {
                image,
                is_readonly: disk.readonly,
                sector_size,
            })
        };
        self.config.spec.disks.iter().map(open).collect()
    }

    /// The file of its UEFI variables, if it has one yet.
    pub fn store(&self) -> Option<PathBuf> {
        resources::store_path(&self.config)
            .filter(|it| self.config.spec.boots_uefi() && it.exists())
    }

    pub fn has_used_a_tpm(&self) -> bool {
        self.config.spec.tpm && self.directory.join(TPM_DIRECTORY).exists()
    }

    /// Its text, with only those lines changed that make it say `config` at `path`, and what that
    /// will load as.
    pub fn settings_for(&self, config: &Config, path: &Path) -> Result<(Config, String), Error> {
        let mut file = SpecFile::new(path, &self.text)?;
        file.spec = config.spec.clone();
        let text = file.edited()?;
        Ok((settings_from(&text, path)?, text))
    }
}

fn check(config: &Config, directory: &Path) -> Result<(), Error> {
    let name = directory.display();
    let is_in_use = directory_is_in_use(directory);
    if is_in_use.map_err(|error| Error::unreadable("VM's directory", directory, &error))? {
        let message = format_args!(
            "the VM in {name} is running; stop it, or make a backup with `stent backup` and clone that"
        );
        return Err(Error::new(ErrorKind::Busy, message));
    }
    config.to_toml()?;
    let shared = config.spec.disks.iter().find(|disk| disk.shared);
    Err(Error::config(match (absence(directory), shared) {
        (Some(Absence::Migrated), _) => format!(
            "the guest has migrated away from {name}, so it may be running elsewhere; clone it where \
             it last ran, once it has stopped"
        ),
        (Some(Absence::Saved), _) => format!(
            "the VM in {name} was saved, so its disks lack what is in its memory; start it and shut \
             it down first"
        ),
        (None, Some(disk)) => format!(
            "{} is shared with other VMs, and a clone would write to it too; take that `[[disk]]` out \
             of the settings while you clone {name}",
            disk.path.display()
        ),
        (None, None) if !config.spec.vhost_user_scsi.is_empty() => format!(
            "stent can't copy the disks of a vhost-user backend; take `[[vhost-user-scsi]]` out of the \
             settings while you clone {name}, and give each clone a backend of its own"
        ),
        (None, None) => return Ok(()),
    }))
}
