//! What a restore needs to know of a VM. The `stent` crate makes its files.

use std::path::{Path, PathBuf};

use stent_backup::Chain;
use stent_block::Format;
use uuid::Uuid;

use super::capture::{tpm_file, uuid_of_place};
use super::without_heading;
use crate::directory::checkpoints::Index;
use crate::directory::{Absence, VmDirectory, absence};
use crate::plan::Layout;
use crate::resources::STORE_NAME;
use crate::spec::{FILE_NAME, SpecFile, unwritten};
use crate::{Config, Error, SEED_DISCS};

type NamedFile = (String, Vec<u8>);

/// The settings of a VM that is restored to `directory`, with a new generation id, and the files that
/// it gets besides its disks. Whatever else the backup lists is left out.
pub fn restored_files(chain: &Chain, directory: &Path) -> Result<(String, Vec<NamedFile>), Error> {
    let mut files = Vec::new();
    for name in [STORE_NAME, &tpm_file()].into_iter().chain(SEED_DISCS) {
        files.extend(chain.read_file(name)?.map(|bytes| (name.to_owned(), bytes)));
    }
    let bytes = chain.read_file(FILE_NAME)?.unwrap_or_default();
    let text = stent_host::text::decode(&bytes).ok();
    let text = text
        .filter(|it| (1..=1 << 20).contains(&it.len()))
        .ok_or_else(|| {
            Error::config(format_args!(
                "the backup's {FILE_NAME} is missing or damaged; restore each disk with `--disk`"
            ))
        })?;
    let mut file = SpecFile::new(&directory.join(FILE_NAME), without_heading(&text))?;
    // A domain controller must learn that it has gone back in time.
    file.spec.generation_id = Some(Uuid::new_v4());
    Ok((file.edited()?, files))
}

/// A disk of a VM that is powered off, and can't start while this lasts.
pub struct DiskToReplace {
    pub path: PathBuf,
    pub format: Option<Format>,
    pub directory: PathBuf,
    settings: PathBuf,
    _lock: VmDirectory,
}

impl DiskToReplace {
    /// `owner` is the VM that the backup names.
    pub fn borrow(vm: &Path, serial: &str, owner: Option<Uuid>) -> Result<Self, Error> {
        let directory = Config::load(vm)?.directory.unwrap_or_default();
        let _lock = VmDirectory::borrow(&directory, "a restore")?;
        // Other work may have changed the settings before the lock was taken.
        let config = Config::load(vm)?;
        let (name, places) = (directory.display(), Layout::of(&config.spec)?.disks);
        let mut disks = config.spec.disks.iter().zip(&places);
        let Some((disk, _)) = disks.find(|it| it.1.serial.as_deref() == Some(serial)) else {
            return Err(Error::config(format_args!(
                "the VM in {name} has no disk with the serial {serial}; restore it to a new file, \
                 and add that to the settings"
            )));
        };
        let shown = disk.path.display();
        let has_checkpoints = (Index::read(&directory)?.now)
            .layer_at(&directory, &disk.path)
            .is_some();
        let of_place = uuid_of_place(&directory.canonicalize().unwrap_or_default());
        let refusal = match absence(&directory) {
            // Serials that people choose repeat between VMs.
            _ if owner
                .is_some_and(|it| ![config.spec.uuid, Some(of_place)].contains(&Some(it))) =>
            {
                format!(
                    "that backup is of another VM than {name}; check its name, or restore the disk \
                     to a new file and put that in the settings"
                )
            }
            _ if super::is_unstarted(&directory) => format!("{name} is a backup; name a VM"),
            Some(Absence::Migrated) => format!(
                "the guest has migrated away from {name}; restore the disk where it last ran"
            ),
            Some(Absence::Saved) => format!(
                "the VM in {name} was saved, and its memory belongs to the disk as it is; start it \
                 and shut it down first"
            ),
            None if disk.shared => format!("{shown} is shared with other VMs; name a new file"),
            None if has_checkpoints => {
                format!("{shown} has checkpoints; delete them first, or name a new file")
            }
            None if disk.path.metadata().is_ok_and(|it| !it.is_file()) => format!(
                "{shown} is a device, which can't be replaced at one stroke; restore the disk to a \
                 new file, and run `stent disk convert FILE {shown} --force`"
            ),
            None => {
                let settings = config.source.clone().unwrap_or_default();
                SpecFile::read(&settings)?.check_writable()?;
                return Ok(Self {
                    path: disk.path.clone(),
                    format: disk.format,
                    directory,
                    settings,
                    _lock,
                });
            }
        };
        Err(Error::config(refusal))
    }

    /// Leaves a disk that root has made to the VM's user.
    pub fn give_to_owner(&self) {
        crate::files::give_away(&self.directory, &self.path);
    }

    /// To be done before the disk is replaced, so that no guest runs on that with the old id.
    pub fn renew_generation(&self) -> Result<(), Error> {
        let mut file = SpecFile::read(&self.settings)?;
        file.spec.generation_id = Some(Uuid::new_v4());
        (file.draft()?.commit()).map_err(|error| unwritten(&self.settings, &error))
    }
}
