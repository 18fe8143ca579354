//! Taking hold of a machine's storage and settings at one instant.

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use stent_block::CopyHandle;
use stent_devices::storage::Sectors;
use stent_host::Swtpm;
use toml::Table;

use crate::firmware::STORE_NAME;
use crate::machine::Machine;
use crate::progress::detached;
use crate::spec::Config;
use crate::{Error, Pause};

/// The guest stands still while its TPM's state is read.
const TPM_PATIENCE: Duration = Duration::from_secs(5);
const TPM_DIRECTORY: &str = "tpm";

/// What a machine keeps for its backups. Dropping it lets go of the disks that one is copying.
pub(crate) struct Sources {
    /// What the directory was called at the start.
    directory: Option<PathBuf>,
    copy: Option<CopyHandle>,
}

impl Sources {
    pub fn new(settings: &Config) -> Self {
        Self {
            directory: settings.directory.clone(),
            copy: None,
        }
    }
}

impl Drop for Sources {
    fn drop(&mut self) {
        self.copy.iter().for_each(CopyHandle::close);
    }
}

/// The VM's directory, which may have been renamed since the start.
#[derive(Clone)]
pub(super) struct Home {
    pub was: PathBuf,
    pub is: PathBuf,
}

impl Home {
    /// This touches no storage.
    pub fn of(machine: &Machine) -> Option<Self> {
        let was = machine.backups.directory.clone()?;
        let link = PathBuf::from_iter(machine.directory()?.path().components());
        let is = fs::read_link(link).unwrap_or_else(|_| was.clone());
        Some(Self { was, is })
    }
}

/// It holds no image, so a thread that hangs may have it.
pub(super) struct Capture {
    pub time: SystemTime,
    /// As they were added to the copy.
    pub disks: Vec<Disk>,
    pub notes: Vec<String>,
    pub settings: Table,
    /// Each with its name in a backup.
    pub state_files: Vec<(String, Vec<u8>)>,
}

pub(super) struct Disk {
    pub name: String,
    pub source: PathBuf,
    pub serial: String,
    pub size: u64,
    pub sectors: Option<Sectors>,
}

impl Capture {
    /// The machine must stand still. This reads no disk, and doesn't touch the destination.
    pub fn take(machine: &mut Machine, copy: CopyHandle) -> Result<Self, Error> {
        let mut this = Self {
            time: SystemTime::now(),
            disks: Vec::new(),
            notes: Vec::new(),
            settings: machine.running_settings()?,
            state_files: Vec::new(),
        };
        let variables = machine.uefi_variables();
        (this.state_files).extend(variables.map(|bytes| (STORE_NAME.into(), bytes)));
        if let Some(bytes) = read_tpm(machine)? {
            this.state_files.push((tpm_file(), bytes));
        }
        if let Some(Pause::Disk { serial, cause }) = machine.paused() {
            this.notes.push(format!(
                "The VM is paused, as the disk {serial} failed ({cause}). The backup lacks the \
                 writes that are waiting for that."
            ));
        }
        for drive in machine.drives().iter().filter(|it| !it.unit.is_cdrom()) {
            match drive.unit.image() {
                Some(image) if image.is_shared() => this.notes.push(format!(
                    "It leaves out {}, which other VMs write to; back that up from its cluster.",
                    image.path().display()
                )),
                Some(image) => this.disks.push(Disk {
                    name: format!("disk{}.raw", this.disks.len()),
                    source: image.path().into(),
                    serial: drive.unit.serial().into(),
                    size: copy.add(&image),
                    sectors: drive.unit.sectors(),
                }),
                None => {}
            }
        }
        machine.backups.copy = Some(copy);
        Ok(this)
    }

    pub fn bytes(&self) -> u64 {
        self.disks.iter().map(|disk| disk.size).sum()
    }
}

/// Its name in a backup.
pub(super) fn tpm_file() -> String {
    format!("{TPM_DIRECTORY}/{}", Swtpm::STATE_FILE)
}

/// swtpm writes through, and is idle.
fn read_tpm(machine: &Machine) -> Result<Option<Vec<u8>>, Error> {
    let Some(named) = machine.tpm_directory() else {
        return Ok(None);
    };
    let directory = (machine.directory()).map_or(named.clone(), |it| it.path().join(TPM_DIRECTORY));
    let name = named.join(Swtpm::STATE_FILE);
    let read = move |_: &_| {
        fs::read(directory.join(Swtpm::STATE_FILE))
            .map_err(|error| Error::unreadable("TPM's state", &name, &error))
    };
    let go_on = &mut |_| ControlFlow::Continue(());
    detached(&named, TPM_PATIENCE, go_on, read).map(Some)
}
