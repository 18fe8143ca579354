//! A machine's disks and CD drives.

mod hotplug;
mod info;
mod layout;
mod open;
mod saving;

use std::mem::take;
use std::path::PathBuf;

use stent_boot::firmware::BootDevice;
use stent_devices::storage::Unit;
use stent_devices::virtio::scsi;

use super::{Machine, slot};
use crate::spec::{CdromSpec, Config, DiskSpec, Target};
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
    /// Those that the VM started with, but for the drives, which have their own.
    settings: Config,
}

/// A disk or a CD drive, and where the guest finds it.
pub(crate) struct Drive {
    pub unit: Unit,
    pub bus: Bus,
    /// Its SCSI target or its SATA port.
    pub number: u8,
    settings: DriveSettings,
}

enum DriveSettings {
    Disk(DiskSpec),
    Cdrom(CdromSpec),
}

impl Drive {
    fn new(unit: Unit, place: &Place, settings: DriveSettings) -> Self {
        Self {
            unit,
            bus: place.bus,
            number: place.number,
            settings,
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
    pub fn open(settings: &Config) -> Result<Self, Error> {
        let mut lasting = settings.lasting();
        let (disks, cdroms) = (
            take(&mut lasting.spec.disks),
            take(&mut lasting.spec.cdroms),
        );
        let mut this = Self {
            drives: Vec::new(),
            targets: scsi::Targets::default(),
            vacated: Vec::new(),
            settings: lasting,
        };
        let layout = Layout::of(&settings.spec)?;
        for ((disk, place), kept) in settings.spec.disks.iter().zip(&layout.disks).zip(disks) {
            let unit = open::disk(settings, &settings.descriptors, disk, place)?;
            this.push(Drive::new(unit, place, DriveSettings::Disk(kept)))?;
        }
        for ((cdrom, place), kept) in settings.spec.cdroms.iter().zip(&layout.cdroms).zip(cdroms) {
            let disc = cdrom
                .path
                .as_deref()
                .map(|path| open::disc(settings.descriptors.file(cdrom.file)?, path))
                .transpose()?;
            let serial = place.serial.clone().unwrap_or_default();
            let unit = Unit::cdrom(disc, serial);
            this.push(Drive::new(unit, place, DriveSettings::Cdrom(kept)))?;
        }
        let entry = |drive: &Drive| (drive.number, drive.unit.clone());
        this.targets = this.on(Bus::Scsi).map(entry).collect();
        Ok(this)
    }

    /// The VM's settings with the drives that it has now, each with its place spelled out.
    pub fn running(&self) -> Config {
        let mut settings = self.settings.clone();
        for drive in &self.drives {
            let (bus, serial) = (Some(drive.bus), Some(drive.unit.serial().into()));
            // Ports follow from the order, which no change of drives disturbs.
            let target = (drive.bus == Bus::Scsi).then_some(Target(drive.number));
            match &drive.settings {
                DriveSettings::Disk(disk) => settings.spec.disks.push(DiskSpec {
                    bus,
                    target,
                    serial,
                    ..disk.clone()
                }),
                DriveSettings::Cdrom(cdrom) => settings.spec.cdroms.push(CdromSpec {
                    bus,
                    target,
                    serial,
                    ..cdrom.clone()
                }),
            }
        }
        settings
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
