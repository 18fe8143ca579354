//! Where a guest finds each drive, and by what serial, as the settings alone decide it.

use std::path::{Path, PathBuf};

use stent_devices::ahci;
use stent_devices::virtio::scsi;

use super::identity;
use crate::spec::{DiskSpec, Spec, Target};
use crate::{Bus, Config, Error, Size};

const SERIAL_LIMIT: usize = 64;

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub bus: Bus,
    /// The SCSI target or the SATA port.
    pub number: u8,
    /// A shared disk that is given none has that of its reservations file.
    pub serial: Option<String>,
}

/// A place for each of the settings' disks and CDs.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub disks: Vec<Place>,
    pub cdroms: Vec<Place>,
}

/// What a drive's settings ask for.
pub(crate) struct Wish<'a> {
    path: &'a Path,
    bus: Bus,
    target: Option<u8>,
    serial: Option<&'a str>,
    is_shared: bool,
}

impl<'a> Wish<'a> {
    pub fn of_disk(spec: &Spec, disk: &'a DiskSpec) -> Self {
        let bus = disk.bus.unwrap_or(Bus::Scsi);
        Self {
            is_shared: disk.shared,
            ..Self::new(spec, &disk.path, bus, disk.target, &disk.serial)
        }
    }

    fn new(
        spec: &Spec,
        path: &'a Path,
        bus: Bus,
        target: Option<Target>,
        serial: &'a Option<String>,
    ) -> Self {
        Self {
            path,
            bus: if spec.compat { Bus::Sata } else { bus },
            target: target.filter(|_| !spec.compat).map(|Target(it)| it),
            serial: serial.as_deref(),
            is_shared: false,
        }
    }

    /// Takes what the wish names, which no place in `taken` may have, and for the rest the first
    /// that is in neither `taken` nor `avoided`.
    pub fn grant(
        &self,
        spec: &Spec,
        namesakes: usize,
        taken: &[Place],
        avoided: &[Place],
    ) -> Result<Place, Error> {
        let is_new = |serial: &String| {
            let mut places = taken.iter().chain(avoided);
            places.all(|place| place.serial.as_ref() != Some(serial))
        };
        let serial = match self.serial {
            Some(serial) => Some(check_serial(serial, self.bus, taken)?),
            None if self.is_shared => None,
            None => (namesakes..)
                .map(|count| identity::drive_serial(spec, self.path, count))
                .find(is_new),
        };
        Ok(Place {
            bus: self.bus,
            number: self.number(taken, avoided)?,
            serial,
        })
    }

    fn number(&self, taken: &[Place], avoided: &[Place]) -> Result<u8, Error> {
        let is_in = |places: &[Place], number| {
            (places.iter()).any(|place| (place.bus, place.number) == (self.bus, number))
        };
        let (name, limit) = match self.bus {
            Bus::Scsi => ("virtio-scsi", scsi::MAX_UNITS),
            Bus::Sata => ("SATA", ahci::MAX_PORTS),
        };
        let drive = match self.path.as_os_str().is_empty() {
            true => "the empty CD drive".into(),
            false => self.path.to_string_lossy(),
        };
        let refusal = match self.target {
            Some(_) if self.bus == Bus::Sata => {
                format!("{drive} is on SATA, which has no targets; remove `target`")
            }
            Some(target) if usize::from(target) >= limit => {
                format!(
                    "there is no target {target} for {drive}; use 0 to {}",
                    limit - 1
                )
            }
            Some(target) if is_in(taken, target) => {
                format!("target {target} is taken; give {drive} another `target`, or none")
            }
            Some(target) => return Ok(target),
            None => match (0..limit as u8).find(|&it| !is_in(taken, it) && !is_in(avoided, it)) {
                Some(number) => return Ok(number),
                None => format!(
                    "there is no room for {drive}, as {name} takes {limit} disks and CDs; remove \
                     one, or give one another `bus` without `compat`"
                ),
            },
        };
        Err(Error::config(refusal))
    }

    /// What the wish names, for others to keep clear of.
    fn claim(&self) -> Place {
        Place {
            bus: self.bus,
            number: self.target.unwrap_or(u8::MAX),
            serial: self.serial.map(Into::into),
        }
    }
}

impl Layout {
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.disks.iter().chain(&self.cdroms)
    }

    pub fn of(spec: &Spec) -> Result<Self, Error> {
        for (index, disk) in spec.disks.iter().enumerate() {
            disk.check_wwn(spec.disks[..index].iter())?;
        }
        let disks = spec.disks.iter().map(|it| Wish::of_disk(spec, it));
        let cdroms = spec.cdroms.iter().map(|cdrom| {
            let path = cdrom.path.as_deref().unwrap_or(Path::new(""));
            let bus = cdrom.bus.unwrap_or(Bus::Sata);
            Wish::new(spec, path, bus, cdrom.target, &cdrom.serial)
        });
        let wishes = Vec::from_iter(disks.chain(cdroms));
        let claims = Vec::from_iter(wishes.iter().map(Wish::claim));
        let mut disks = Vec::new();
        for (index, wish) in wishes.iter().enumerate() {
            let is_namesake = |it: &&Wish<'_>| it.path.file_name() == wish.path.file_name();
            let namesakes = wishes[..index].iter().filter(is_namesake).count();
            disks.push(wish.grant(spec, namesakes, &disks, &claims)?);
        }
        let cdroms = disks.split_off(spec.disks.len());
        Ok(Self { disks, cdroms })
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

/// What can be told of a disk without its image.
pub(crate) fn check_disk(spec: &Spec, disk: &DiskSpec, place: &Place) -> Result<(), Error> {
    disk.service()?;
    let objection = if place.bus == Bus::Sata && disk.shared {
        "is `shared`, and SATA has no reservations; give it `bus=scsi`, without `compat`"
    } else if disk.reservations.is_some() && !disk.shared {
        "has `reservations` and is not shared; add `shared=true`"
    } else if disk.shared && spec.uuid.is_none() {
        "is `shared`, and its VMs know each other by `uuid`; give this VM one from `uuidgen`"
    } else {
        return Ok(());
    };
    let path = disk.path.display();
    Err(Error::config(format_args!("{path} {objection}")))
}

fn check_serial(serial: &str, bus: Bus, taken: &[Place]) -> Result<String, Error> {
    let printable = serial.bytes().all(|byte| byte.is_ascii_graphic());
    if !printable || !(1..=SERIAL_LIMIT).contains(&serial.len()) {
        return Err(Error::config(format_args!(
            "a guest can't be shown the serial {serial:?}; use 1 to {SERIAL_LIMIT} ASCII letters, \
             digits and punctuation marks"
        )));
    }
    if taken.iter().any(|it| it.serial.as_deref() == Some(serial)) {
        return Err(twin_serials(serial));
    }
    let shown = |serial: &str| Vec::from_iter(serial.bytes().take(ahci::SERIAL_LENGTH));
    let beside = taken.iter().filter(|it| [it.bus, bus] == [Bus::Sata; 2]);
    let mut others = beside.filter_map(|it| it.serial.as_deref());
    match others.find(|other| shown(other) == shown(serial)) {
        Some(other) => Err(Error::config(format_args!(
            "SATA shows only {} characters of a serial, so a guest would take `{other}` and \
             `{serial}` for one; change either",
            ahci::SERIAL_LENGTH
        ))),
        None => Ok(serial.into()),
    }
}

pub(crate) fn twin_serials(serial: &str) -> Error {
    Error::config(format_args!(
        "two disks have the serial `{serial}`, so a guest would take them for one; change either"
    ))
}
