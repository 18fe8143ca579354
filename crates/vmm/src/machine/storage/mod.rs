//! A machine's disks and CD drives.

mod hotplug;
mod info;
mod layout;
mod open;
mod saving;

use std::path::PathBuf;

use stent_boot::firmware::BootDevice;
use stent_devices::storage::Unit;
use stent_devices::virtio::scsi;

use super::{Machine, slot};
use crate::config::Settings;
use crate::{Bus, Error};
pub use hotplug::{Locked, Persistence};
pub use info::DriveInfo;
use layout::{Layout, Place};

pub(super) struct Storage {
    /// The disks and then the CDs, as in the settings. Those that were added later follow.
    drives: Vec<Drive>,
    pub targets: scsi::Targets,
    /// Where removed disks were. The guest may still send requests that are meant for them.
    vacated: Vec<Place>,
    /// Only what a later change needs, as the others may hold open files.
    settings: Settings,
}

/// A disk or a CD drive, and where the guest finds it.
pub(crate) struct Drive {
    pub unit: Unit,
    pub bus: Bus,
    /// Its SCSI target or its SATA port.
    pub number: u8,
}

impl Drive {
    fn new(unit: Unit, place: &Place) -> Self {
        Self {
            unit,
            bus: place.bus,
            number: place.number,
        }
    }

    fn path(&self) -> Option<PathBuf> {
        self.unit.image().map(|image| image.path().into())
    }
}

impl Machine {
    /// The disks and CD drives that the machine has now. Each [`Unit`] gives its serial, its image
    /// and its state.
    pub fn drives(&self) -> &[Drive] {
        &self.storage.drives
    }
}

impl Storage {
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let mut this = Self {
            drives: Vec::new(),
            targets: scsi::Targets::default(),
            vacated: Vec::new(),
            settings: settings.without_devices(),
        };
        let layout = Layout::of(settings)?;
        for (disk, place) in settings.disks.iter().zip(&layout.disks) {
            this.push(Drive::new(open::disk(settings, disk, place)?, place))?;
        }
        for (cdrom, place) in settings.cdroms.iter().zip(&layout.cdroms) {
            let disc = cdrom
                .path
                .as_deref()
                .map(|path| open::disc(cdrom.file.take()?, path))
                .transpose()?;
            let serial = place.serial.clone().unwrap_or_default();
            this.push(Drive::new(Unit::cdrom(disc, serial), place))?;
        }
        let entry = |drive: &Drive| (drive.number, drive.unit.clone());
        this.targets = this.on(Bus::Scsi).map(entry).collect();
        Ok(this)
    }

    /// A shared disk's serial is known only once it is open.
    fn push(&mut self, drive: Drive) -> Result<(), Error> {
        self.check_unique(&drive)?;
        self.drives.push(drive);
        Ok(())
    }

    fn check_unique(&self, drive: &Drive) -> Result<(), Error> {
        let serial = drive.unit.serial();
        match self.units().any(|unit| unit.serial() == serial) {
            true => Err(layout::twin_serials(serial)),
            false => Ok(()),
        }
    }

    /// Tells the monitor which disks there are now.
    pub fn list_disks(&self, platform: &stent_devices::Platform) {
        platform.activity.list_disks(self.units());
    }

    /// By port number.
    pub fn sata_units(&self) -> Vec<Unit> {
        self.on(Bus::Sata).map(|drive| drive.unit.clone()).collect()
    }

    /// The disks and then the CDs, so that an installer runs only until a disk can boot.
    pub fn boot_order(&self) -> Vec<BootDevice> {
        let device = |drive: &Drive| match drive.bus {
            Bus::Scsi => BootDevice::Scsi {
                slot: slot::SCSI.slot,
                target: drive.number,
                lun: 0,
            },
            Bus::Sata => BootDevice::Ahci { port: drive.number },
        };
        self.drives.iter().map(device).collect()
    }

    fn on(&self, bus: Bus) -> impl Iterator<Item = &Drive> {
        self.drives.iter().filter(move |drive| drive.bus == bus)
    }

    fn units(&self) -> impl Iterator<Item = &Unit> {
        self.drives.iter().map(|drive| &drive.unit)
    }
}
