//! Taking hold of a machine's storage and settings at one instant.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use stent_block::{CopyHandle, Image};
use stent_devices::flash::Flash;
use stent_host::Swtpm;
use toml::Table;
use uuid::Uuid;

use super::freeze::{Freeze, Frozen};
use crate::instance::Instance;
use crate::progress::within;
use crate::resources::{Resources, STORE_NAME, TPM_DIRECTORY, Tpm};
use crate::tracking::{Interval, Tracking};
use crate::{BackedUpDisk, Backup, Consistency, DriveInfo, Error, Pause};

/// The guest stands still while its TPM's state is read.
const TPM_PATIENCE: Duration = Duration::from_secs(5);

/// The VM's directory, which may have been renamed since the start.
#[derive(Clone)]
pub(super) struct Home {
    pub was: PathBuf,
    pub is: PathBuf,
}

impl Home {
    /// This touches no storage.
    pub fn of(instance: &Instance) -> Option<Self> {
        let was = instance.overview.directory.clone()?;
        let link = PathBuf::from_iter(instance.resources.directory.as_ref()?.path().components());
        let is = fs::read_link(link).unwrap_or_else(|_| was.clone());
        Some(Self { was, is })
    }

    pub fn stand_in_uuid(&self) -> Uuid {
        uuid_of_place(&self.is)
    }
}

/// For a VM that has no UUID. Its `directory` is canonical.
pub(super) fn uuid_of_place(directory: &Path) -> Uuid {
    Uuid::new_v5(&Uuid::NAMESPACE_URL, directory.as_os_str().as_bytes())
}

/// It holds no image, so a thread that hangs may have it.
pub(super) struct Capture {
    /// Its point in the tracking of changes.
    pub id: Uuid,
    pub time: SystemTime,
    pub frozen: Frozen,
    /// As they were added to the copy.
    pub disks: Vec<CapturedDisk>,
    /// A disk was not chosen.
    pub is_partial: bool,
    pub notes: Vec<String>,
    /// With each drive's place spelled out.
    pub settings: Table,
    /// Each with its name in a backup.
    pub state_files: Vec<(String, Vec<u8>)>,
}

pub(super) struct CapturedDisk {
    pub source: PathBuf,
    pub serial: String,
    pub size: u64,
    pub interval: Interval,
}

/// What is asked of the VM.
pub(super) struct BackupRequest<'a> {
    /// As in "a backup".
    pub noun: &'static str,
    /// What the work writes to, for the error if that hangs.
    pub place: &'a Path,
    pub freeze: Freeze,
    pub choice: DiskChoice,
}

/// The serials of the disks that are wanted. With none, all are.
#[derive(Clone)]
pub(super) struct DiskChoice(pub Vec<String>);

impl DiskChoice {
    /// The serials of those that it takes.
    pub fn among(&self, drives: &[DriveInfo]) -> Result<Vec<String>, Error> {
        let disks = drives.iter().filter(|it| !it.is_cdrom && !it.is_shared);
        let serials = Vec::from_iter(disks.clone().filter_map(|it| it.serial.as_deref()));
        let Some(unknown) = self.0.iter().find(|it| !serials.contains(&it.as_str())) else {
            return Ok(disks
                .filter(|it| self.takes(it))
                .flat_map(|it| it.serial.clone())
                .collect());
        };
        let remedy = match serials.join(", ") {
            all if all.is_empty() => "it has none that can be backed up".into(),
            all => format!("choose among {all}"),
        };
        Err(Error::config(format_args!(
            "the VM has no disk of its own with the serial {unknown:?}; {remedy}"
        )))
    }

    pub fn takes(&self, disk: &DriveInfo) -> bool {
        !disk.is_shared && (self.0.is_empty() || disk.serial.iter().any(|it| self.0.contains(it)))
    }
}

impl Capture {
    /// One of no disk yet.
    pub fn new(settings: Table, state_files: Vec<(String, Vec<u8>)>) -> Self {
        Self {
            id: Uuid::new_v4(),
            time: SystemTime::now(),
            frozen: Frozen::not(Consistency::Crash),
            disks: Vec::new(),
            is_partial: false,
            notes: Vec::new(),
            settings,
            state_files,
        }
    }

    /// The machine must stand still. This reads no disk, and doesn't touch the destination.
    pub fn take(
        instance: &mut Instance,
        choice: &DiskChoice,
        copy: CopyHandle,
    ) -> Result<Self, Error> {
        let mut this = Self::new(instance.config().spec.to_table()?, state_files(instance)?);
        if let Some(Pause::Disk { serial, cause }) = instance.lifecycle.pause() {
            this.notes.push(format!(
                "The VM is paused, as the disk {serial} failed ({cause}). The backup lacks the \
                 writes that are waiting for that."
            ));
        }
        let Resources {
            drives, tracking, ..
        } = &instance.resources;
        for (drive, image) in drives.images().filter(|(it, _)| !it.unit.is_cdrom()) {
            match choice.takes(&drive.info()) {
                true => this.add(drive.unit.serial(), &image, tracking, &copy),
                false => this.leave_out(&drive.info()),
            }
        }
        instance.backup_copy.0 = Some(copy);
        Ok(this)
    }

    pub fn add(&mut self, serial: &str, image: &Image, tracking: &Tracking, copy: &CopyHandle) {
        self.disks.push(CapturedDisk {
            source: image.path().into(),
            serial: serial.into(),
            size: copy.add(image),
            interval: tracking.begin(self.id, serial, image),
        });
    }

    pub fn leave_out(&mut self, disk: &DriveInfo) {
        let why = match disk.is_shared {
            true => "other VMs write to; back that up from its cluster",
            false => "was not chosen",
        };
        let path = disk.path.clone().unwrap_or_default();
        (self.notes).push(format!("It leaves out {}, which {why}.", path.display()));
        self.is_partial |= !disk.is_shared;
    }

    /// `base` counts only if a disk builds on it.
    pub fn outcome(&self, base: Option<Uuid>, per_disk: Vec<BackedUpDisk>) -> Backup {
        let base = base.filter(|_| per_disk.iter().any(|it| it.is_incremental));
        Backup {
            id: self.id.to_string(),
            base: base.map(String::from),
            time: self.time,
            consistency: self.frozen.consistency,
            frozen_file_systems: self.frozen.file_systems,
            frozen_for: self.frozen.duration,
            disks: self.disks.len(),
            bytes: self.disks.iter().map(|disk| disk.size).sum(),
            per_disk,
            notes: [&self.notes[..], &self.frozen.notes].concat(),
        }
    }
}

/// The UEFI variables and the TPM's state of a machine that stands still, each with its name in a
/// VM's directory.
pub(crate) fn state_files(instance: &Instance) -> Result<Vec<(String, Vec<u8>)>, Error> {
    // As the guest has them now, whatever has become of their file.
    let flash = instance.machine.devices.find::<Flash>();
    let variables = flash.map(|it| (STORE_NAME.into(), it.variables()));
    let tpm = read_tpm(instance)?.map(|bytes| (tpm_file(), bytes));
    Ok(variables.into_iter().chain(tpm).collect())
}

/// Its name in a backup.
pub(super) fn tpm_file() -> String {
    format!("{TPM_DIRECTORY}/{}", Swtpm::STATE_FILE)
}

/// swtpm writes through, and is idle.
fn read_tpm(instance: &Instance) -> Result<Option<Vec<u8>>, Error> {
    let Some(named) = instance.resources.tpm.as_ref().map(Tpm::state) else {
        return Ok(None);
    };
    let directory = (instance.resources.directory.as_ref())
        .map_or(named.clone(), |it| it.path().join(TPM_DIRECTORY));
    let name = named.join(Swtpm::STATE_FILE);
    let read = move || {
        fs::read(directory.join(Swtpm::STATE_FILE))
            .map_err(|error| Error::unreadable("TPM's state", &name, &error))
    };
    within(&named, TPM_PATIENCE, read).map(Some)
}
