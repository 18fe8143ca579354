//! Taking hold of a machine's storage and settings at one instant.

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use stent_block::CopyHandle;
use stent_devices::flash::Flash;
use stent_devices::storage::Sectors;
use stent_host::Swtpm;
use toml::Table;

use crate::instance::Instance;
use crate::progress::detached;
use crate::resources::{STORE_NAME, TPM_DIRECTORY, Tpm};
use crate::{Error, Pause};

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
}

/// It holds no image, so a thread that hangs may have it.
pub(super) struct Capture {
    pub time: SystemTime,
    /// As they were added to the copy.
    pub disks: Vec<CapturedDisk>,
    pub notes: Vec<String>,
    pub settings: Table,
    /// Each with its name in a backup.
    pub state_files: Vec<(String, Vec<u8>)>,
}

pub(super) struct CapturedDisk {
    pub name: String,
    pub source: PathBuf,
    pub serial: String,
    pub size: u64,
    pub sectors: Option<Sectors>,
}

impl Capture {
    /// The machine must stand still. This reads no disk, and doesn't touch the destination.
    pub fn take(instance: &mut Instance, copy: CopyHandle) -> Result<Self, Error> {
        let mut this = Self {
            time: SystemTime::now(),
            disks: Vec::new(),
            notes: Vec::new(),
            settings: instance.config().spec.to_table()?,
            state_files: state_files(instance)?,
        };
        if let Some(Pause::Disk { serial, cause }) = instance.lifecycle.pause() {
            this.notes.push(format!(
                "The VM is paused, as the disk {serial} failed ({cause}). The backup lacks the \
                 writes that are waiting for that."
            ));
        }
        for drive in instance
            .resources
            .drives
            .iter()
            .filter(|it| !it.unit.is_cdrom())
        {
            match drive.unit.image() {
                Some(image) if image.is_shared() => this.notes.push(format!(
                    "It leaves out {}, which other VMs write to; back that up from its cluster.",
                    image.path().display()
                )),
                Some(image) => this.disks.push(CapturedDisk {
                    name: format!("disk{}.raw", this.disks.len()),
                    source: image.path().into(),
                    serial: drive.unit.serial().into(),
                    size: copy.add(&image),
                    sectors: drive.unit.sectors(),
                }),
                None => {}
            }
        }
        instance.backup_copy.0 = Some(copy);
        Ok(this)
    }

    pub fn bytes(&self) -> u64 {
        self.disks.iter().map(|disk| disk.size).sum()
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
    let read = move |_: &_| {
        fs::read(directory.join(Swtpm::STATE_FILE))
            .map_err(|error| Error::unreadable("TPM's state", &name, &error))
    };
    let go_on = &mut |_| ControlFlow::Continue(());
    detached(&named, TPM_PATIENCE, go_on, read).map(Some)
}
