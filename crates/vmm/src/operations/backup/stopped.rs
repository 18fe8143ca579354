//! The instant of a VM that doesn't run, which is kept from starting meanwhile.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use stent_block::CopyHandle;
use stent_devices::storage::Unit;
use stent_host::Swtpm;
use uuid::Uuid;

use super::capture::{BackupRequest, Capture, DiskChoice, Home, tpm_file};
use super::freeze::Frozen;
use super::{Freeze, check_first_start, is_unstarted};
use crate::directory::{Absence, VmDirectory, absence, has_shut_down};
use crate::plan::Layout;
use crate::progress::Relay;
use crate::resources::{self, Drive, DriveSpec, Drives, STORE_NAME, TPM_DIRECTORY, open};
use crate::tracking::Tracking;
use crate::{Config, Consistency, Error, ErrorKind, files};

/// Larger than any firmware's variables, and any TPM's state.
const LARGEST_STATE: u64 = 64 << 20;

pub(super) struct StoppedVm {
    /// With absolute paths.
    config: Config,
    directory: PathBuf,
    choice: DiskChoice,
    pub serials: Vec<String>,
    /// Why its disks are like those of a power cut, if they are.
    unclean: Option<&'static str>,
    _lock: VmDirectory,
}

impl StoppedVm {
    pub fn borrow(path: &Path, request: &BackupRequest<'_>) -> Result<Self, Error> {
        let config = Config::load(path)?;
        let directory = config.directory.clone().unwrap_or_default();
        let _lock = VmDirectory::borrow(&directory, request.noun)?;
        // Other work may have changed the settings before the lock was taken.
        let config = Config::load(path)?.lasting();
        let serials = request.choice.among(&config.drives()?)?;
        let name = directory.display();
        if !config.spec.vhost_user_scsi.is_empty() {
            return Err(Error::config(format_args!(
                "the VM in {name} can't be backed up, as a vhost-user-scsi backend has its disks; \
                 copy them with the backend's tools"
            )));
        }
        let unclean = match absence(&directory) {
            Some(Absence::Migrated) => {
                return Err(Error::config(format_args!(
                    "the guest has migrated away from {name}, so what is here may be stale; back \
                     it up where it last ran"
                )));
            }
            Some(Absence::Saved) => Some("was saved, and what it had in memory is left out"),
            None if is_unstarted(&directory) => Some("has not run since it was restored"),
            None => (!has_shut_down(&directory)).then_some("did not shut down when it last ran"),
        };
        if let Some(why) = unclean.filter(|_| request.freeze == Freeze::Required) {
            let message = format_args!(
                "no backup was made without a freeze: the guest {why}; start it first"
            );
            return Err(Error::new(ErrorKind::Guest, message));
        }
        Ok(Self {
            choice: request.choice.clone(),
            serials,
            config,
            directory,
            unclean,
            _lock,
        })
    }

    pub fn home(&self) -> Home {
        let was = self.directory.clone();
        let is = was.canonicalize().unwrap_or_else(|_| was.clone());
        Home { was, is }
    }

    pub fn uuid(&self) -> Option<Uuid> {
        self.config.spec.uuid
    }

    pub fn capture(&self, copy: &CopyHandle, relay: &Relay) -> Result<Capture, Error> {
        // Damage in a restored copy must not get a new checksum.
        check_first_start(&mut self.config.clone(), &mut |now| relay.forward(now))?;
        let (mut spec, drives) = (self.config.spec.clone(), self.open_drives()?);
        drives.spell_out(&mut spec);
        let mut capture = Capture::new(spec.to_table()?, self.state_files()?);
        let disks = self.config.drives()?.into_iter().filter(|it| !it.is_cdrom);
        for disk in disks.filter(|it| !self.choice.takes(it)) {
            capture.leave_out(&disk);
        }
        let tracking = Tracking::of_stopped(&self.directory);
        for (drive, image) in drives.images() {
            capture.add(drive.unit.serial(), &image, &tracking, copy);
        }
        match self.unclean {
            Some(why) => capture.notes.push(format!("The guest {why}.")),
            None => capture.frozen = Frozen::not(Consistency::Stopped),
        }
        Ok(capture)
    }

    /// The chosen disks as the guest would see them, and CD drives without their discs.
    fn open_drives(&self) -> Result<Drives, Error> {
        let (config, mut drives) = (&self.config, Drives::default());
        let (spec, layout) = (&config.spec, Layout::of(&config.spec)?);
        for ((disk, place), info) in spec.disks.iter().zip(&layout.disks).zip(config.drives()?) {
            if !self.choice.takes(&info) {
                continue;
            }
            let mut reading = disk.clone();
            reading.readonly = true;
            let unit = open::disk(config, &config.descriptors, &reading, place, false);
            let unit = unit.map_err(|error| config.locate(error))?;
            if let Some(image) = unit.image().filter(|_| !disk.readonly) {
                crate::carry::stale::check_image(&image, config.directory())?;
            }
            (drives.list).push(Drive::new(unit, place, DriveSpec::Disk(disk.clone())));
        }
        for (cdrom, place) in spec.cdroms.iter().zip(&layout.cdroms) {
            let unit = Unit::cdrom(None, place.serial.clone().unwrap_or_default());
            (drives.list).push(Drive::new(unit, place, DriveSpec::Cdrom(cdrom.clone())));
        }
        Ok(drives)
    }

    /// A VM that has never run has none yet.
    fn state_files(&self) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let spec = &self.config.spec;
        let store = resources::store_path(&self.config).filter(|it| it.exists());
        // Until its first start, an imported VM has its variables only in another hypervisor's file.
        let store = store
            .or(spec.uefi_vars.clone())
            .filter(|_| spec.boots_uefi());
        // A migration's destination that was killed may have left it under the second name.
        let places =
            [TPM_DIRECTORY, resources::REPLACED_TPM_DIRECTORY].map(|it| self.directory.join(it));
        let tpm = places.into_iter().find(|it| spec.tpm && it.exists());
        let tpm = tpm.map(|it| it.join(Swtpm::STATE_FILE));
        let mut found = Vec::new();
        for (role, name, path) in [
            ("UEFI variables", STORE_NAME.into(), store),
            ("TPM's state", tpm_file(), tpm),
        ] {
            let Some(path) = path else { continue };
            match read_state(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                read => found.push((
                    name,
                    read.map_err(|it| Error::unreadable(role, &path, &it))?,
                )),
            }
        }
        Ok(found)
    }
}

fn read_state(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = (files::open(path)?.take(LARGEST_STATE + 1)).read_to_end(&mut bytes)?;
    match length as u64 > LARGEST_STATE {
        true => Err(io::ErrorKind::FileTooLarge.into()),
        false => Ok(bytes),
    }
}
