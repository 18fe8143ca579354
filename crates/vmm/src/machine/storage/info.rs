//! Telling what drives a VM has, running or not.

use std::path::PathBuf;

use super::Drive;
use super::layout::{Layout, Place};
use crate::{Bus, Config, Error, Size, Vm};

/// One of a VM's disks or CD drives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DriveInfo {
    /// What the guest knows it by. A [`Config`] does not know that of a shared disk which it gives
    /// none.
    pub serial: Option<String>,
    /// Its image. An empty CD drive has none.
    pub path: Option<PathBuf>,
    /// The size of its image, which only a running VM knows.
    pub size: Option<Size>,
    /// Its controller.
    pub bus: Bus,
    /// Its target on virtio-scsi, or its port on SATA.
    pub number: u8,
    /// Whether it is a CD drive.
    pub is_cdrom: bool,
    /// Whether it refuses the guest's writes.
    pub is_readonly: bool,
    /// Whether other VMs may write to it too.
    pub is_shared: bool,
}

impl Drive {
    pub(super) fn info(&self) -> DriveInfo {
        let image = self.unit.image();
        let image = image.as_ref();
        DriveInfo {
            serial: Some(self.unit.serial().into()),
            path: image.map(|image| image.path().into()),
            size: image.map(|image| Size::from_bytes(image.size())),
            bus: self.bus,
            number: self.number,
            is_cdrom: self.unit.is_cdrom(),
            is_readonly: image.is_none_or(|image| image.is_read_only()),
            is_shared: image.is_some_and(|image| image.is_shared()),
        }
    }
}

impl Vm {
    /// The disks and CD drives that the VM has now.
    pub fn drives(&self) -> Result<Vec<DriveInfo>, Error> {
        self.ask(|machine| Ok(machine.drives().iter().map(Drive::info).collect()))
    }
}

impl Config {
    /// The disks and CD drives that a VM would start with. It opens none of them.
    pub fn drives(&self) -> Result<Vec<DriveInfo>, Error> {
        let cdrom = |path, place: Place| DriveInfo {
            serial: place.serial,
            path,
            size: None,
            bus: place.bus,
            number: place.number,
            is_cdrom: true,
            is_readonly: true,
            is_shared: false,
        };
        let layout = Layout::of(&self.spec)?;
        let disks = self.spec.disks.iter().zip(layout.disks);
        let disks = disks.map(|(disk, place)| DriveInfo {
            is_cdrom: false,
            is_readonly: disk.readonly,
            is_shared: disk.shared,
            ..cdrom(Some(disk.path.clone()), place)
        });
        let cdroms = self.spec.cdroms.iter().zip(layout.cdroms);
        let cdroms = cdroms.map(|(it, place)| cdrom(it.path.clone(), place));
        Ok(disks.chain(cdroms).collect())
    }
}
