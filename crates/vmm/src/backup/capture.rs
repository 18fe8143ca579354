//! Taking hold of a machine's storage at one instant, and copying it afterwards.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;
use stent_block::{Image, InstantCopy};
use stent_devices::storage::Sectors;

use super::files::{Draft, create_private, unwritable};
use crate::config::Settings;
use crate::firmware::{self, STORE_NAME};
use crate::machine::{Drive, Machine};
use crate::{Bus, Error, ErrorKind, Progress};

/// Dirty pages are written out at this interval, so that the progress is true and the end is quick.
const SYNC_INTERVAL: u64 = 256 << 20;

type Copies = Mutex<Vec<InstantCopy>>;

/// What a machine keeps for its backups. Dropping it lets go of the disks that one is copying.
pub(crate) struct Sources {
    settings: Option<PathBuf>,
    /// Each with its name in a backup.
    state_files: Vec<(PathBuf, PathBuf)>,
    copies: Weak<Copies>,
}

impl Sources {
    pub fn new(settings: &Settings) -> Self {
        let store = firmware::store_path(settings).filter(|_| settings.kernel.is_none());
        let tpm_state = Path::new("tpm").join(stent_host::Swtpm::STATE_FILE);
        let directory = settings.directory.as_ref().filter(|_| settings.tpm);
        let tpm = directory.map(|directory| (directory.join(&tpm_state), tpm_state));
        Self {
            settings: settings.source.clone(),
            state_files: store
                .map(|path| (path, STORE_NAME.into()))
                .into_iter()
                .chain(tpm)
                .collect(),
            copies: Weak::new(),
        }
    }
}

impl Drop for Sources {
    fn drop(&mut self) {
        if let Some(copies) = self.copies.upgrade() {
            copies.lock().clear();
        }
    }
}

pub(super) struct Capture {
    pub time: SystemTime,
    pub disks: Vec<Disk>,
    pub notes: Vec<String>,
    /// The path of the VM's `vm.toml`.
    pub settings: Option<PathBuf>,
    state_files: Vec<(PathBuf, Vec<u8>)>,
    /// One for each disk, until the VM ends.
    copies: Arc<Copies>,
}

pub(super) struct Disk {
    pub name: String,
    pub source: PathBuf,
    pub serial: String,
    pub bus: Bus,
    pub number: u8,
    pub size: u64,
    pub sectors: Option<Sectors>,
    file: File,
}

impl Capture {
    /// The machine must stand still. This copies no disk's data.
    pub fn take(machine: &mut Machine, draft: &Path) -> Result<Self, Error> {
        let mut this = Self {
            time: SystemTime::now(),
            disks: Vec::new(),
            notes: Vec::new(),
            settings: machine.backups.settings.clone(),
            state_files: Vec::new(),
            copies: Arc::default(),
        };
        for drive in machine.drives().iter().filter(|it| !it.unit.is_cdrom()) {
            match drive.unit.image() {
                Some(image) if image.is_shared() => this.notes.push(format!(
                    "It leaves out {}, which other VMs write to; back that up from its cluster.",
                    image.path().display()
                )),
                Some(image) => this.add(drive, &image, draft)?,
                None => {}
            }
        }
        // The flash and swtpm write through, and both are idle.
        for (path, name) in &machine.backups.state_files {
            let bytes =
                fs::read(path).map_err(|error| Error::unreadable("VM's state", path, &error));
            this.state_files.push((name.clone(), bytes?));
        }
        machine.backups.copies = Arc::downgrade(&this.copies);
        Ok(this)
    }

    fn add(&mut self, drive: &Drive, image: &Image, draft: &Path) -> Result<(), Error> {
        let name = format!("disk{}.raw", self.disks.len());
        let started = create_private(&draft.join(&name))
            .and_then(|file| Ok((image.copy_instant(file.try_clone()?)?, file)));
        let (copy, file) = started.map_err(|error| unwritable(draft, &error))?;
        self.disks.push(Disk {
            name,
            source: image.path().into(),
            serial: drive.unit.serial().into(),
            bus: drive.bus,
            number: drive.number,
            size: copy.size(),
            sectors: drive.unit.sectors(),
            file,
        });
        self.copies.lock().push(copy);
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.disks.iter().map(|disk| disk.size).sum()
    }

    /// Writes all that was captured, durably.
    pub fn copy(
        &self,
        draft: &Draft,
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut before = 0;
        for (index, disk) in self.disks.iter().enumerate() {
            let (mut done, mut synced) = (0, 0);
            while done < disk.size {
                Progress::tell(progress, "copying", before + done, self.bytes())?;
                done = self.step(index, draft)?;
                if done - synced >= SYNC_INTERVAL || done == disk.size {
                    disk.file
                        .sync_data()
                        .map_err(|error| draft.explain(&error))?;
                    synced = done;
                }
            }
            before += disk.size;
        }
        self.copies.lock().clear();
        let mut files = self.state_files.iter();
        files.try_for_each(|(name, bytes)| draft.write(name, bytes))
    }

    fn step(&self, disk: usize, draft: &Draft) -> Result<u64, Error> {
        let mut copies = self.copies.lock();
        let copy = copies.get_mut(disk).ok_or_else(|| {
            let message =
                "the VM ended during the backup, so none was made; copy its files instead";
            Error::new(ErrorKind::Ended, message)
        })?;
        copy.step().map_err(|error| draft.explain(&error))?;
        Ok(copy.done())
    }
}
