//! Adding, removing and growing disks, and changing CDs, while the guest runs.
//!
//! Whatever can fail comes before the guest is told, so a refusal changes nothing.

pub(crate) mod saving;

use std::path::{self, Path, PathBuf};
use std::time::Duration;

use stent_block::{Fencing, Image, IoError};
use stent_devices::storage::{Departure, Sectors};
use stent_sandbox::Rights;

use crate::confined::confined;
use crate::directory::VmDirectory;
use crate::plan::{Place, Wish, check_disk};
use crate::resources::{Drive, DriveSpec, Drives, open};
use crate::spec::{CdromSpec, Target};
use crate::tracking::{StoppedChange, Tracking};
use crate::{Bus, Config, Disk, DriveInfo, Error, ErrorKind, Sandbox, Size, Vm};
use saving::{Draft, SettingsFile};

/// A backup, a save and a migration each need the drives to stay as they are.
const CHANGE: &str = "a change of drives";
/// How long the requests in flight on an image that is leaving may take.
const DRAIN_PATIENCE: Duration = Duration::from_secs(60);

/// How long a change to a running VM's drives lasts. Either way it lasts through reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Persistence {
    /// It is also written to the `vm.toml` that the VM started from, if there is one. A disk from
    /// [`Disk::from_file`] never is.
    Saved,
    /// Until the VM ends.
    Temporary,
}

/// What a change of CD does if the guest has locked the tray, as it does while it uses the disc.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Locked {
    /// It asks the guest to eject the disc, and fails with [`ErrorKind::Busy`].
    Ask,
    /// It takes the disc away regardless.
    Force,
}

impl Vm {
    /// Attaches a disk to virtio-scsi. Unless it names a target, it takes the first that no disk has
    /// had since the VM started, so that no late request for a removed one reaches it.
    pub fn add_disk(&self, disk: Disk, persistence: Persistence) -> Result<DriveInfo, Error> {
        let disk = disk.relative_to(absolute(".".as_ref())?);
        let _no_jobs = self.jobs.exclude(CHANGE)?;
        self.change(move |mut it| it.add(disk, persistence))
    }

    /// Detaches a disk from virtio-scsi, whether or not the guest is using it. It returns once the
    /// disk's requests have ended, and its image is flushed and unlocked.
    pub fn remove_disk(&self, serial: &str, persistence: Persistence) -> Result<(), Error> {
        let name = serial.to_owned();
        let _no_jobs = self.jobs.exclude(CHANGE)?;
        let (departure, tracking) =
            self.change(move |mut it| Ok((it.remove(&name, persistence)?, it.tracking)))?;
        let drained = drain(departure);
        tracking.detach(serial, drained.is_ok());
        drained
    }

    /// Makes a disk on virtio-scsi larger, and tells the guest. Without a `size`, it takes that
    /// which a raw file or a device has been given meanwhile. It never shrinks one.
    pub fn grow_disk(&self, serial: &str, size: Option<Size>) -> Result<DriveInfo, Error> {
        let serial = serial.to_owned();
        let _no_jobs = self.jobs.exclude(CHANGE)?;
        self.change(move |it| it.grow(&serial, size))
    }

    /// Puts another ISO image in a CD drive or, without one, empties it.
    pub fn change_cd(
        &self,
        serial: &str,
        disc: Option<&Path>,
        locked: Locked,
        persistence: Persistence,
    ) -> Result<(), Error> {
        let (serial, disc) = (serial.to_owned(), disc.map(absolute).transpose()?);
        let _no_jobs = self.jobs.exclude(CHANGE)?;
        drain(
            self.change(move |mut it| it.change_cd(&serial, disc.as_deref(), locked, persistence))?,
        )
    }

    /// The disks and CD drives that the VM has now.
    pub fn drives(&self) -> Result<Vec<DriveInfo>, Error> {
        self.ask(|instance| Ok(instance.resources.drives.iter().map(Drive::info).collect()))
    }

    /// One that fails may have been made in part.
    fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(Hotplug<'_>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.ask(move |instance| {
            instance.lifecycle.check_settled()?;
            let outcome = change(Hotplug {
                config: instance.config(),
                tracking: instance.resources.tracking.clone(),
                drives: &mut instance.resources.drives,
            });
            instance.note_change();
            outcome
        })
    }
}

impl Disk {
    /// Like [`Vm::grow_disk`], for a disk that no VM has. It returns the disk's size.
    pub fn grow(&self, size: Option<Size>) -> Result<Size, Error> {
        let image = open::image(&self.1, &self.0, false, Fencing::Auto)?;
        grow(&image, open::sectors(&self.0, &image), size)?;
        Ok(Size::from_bytes(image.size()))
    }

    /// Like [`Disk::grow`], on a thread in the `sandbox` that can change no other file.
    pub fn grow_confined(&self, size: Option<Size>, sandbox: Sandbox) -> Result<Size, Error> {
        let files = open::written_files(&self.0, sandbox)?;
        let rights = Rights {
            writable: &Vec::from_iter(files.iter().map(PathBuf::as_path)),
            fencing: true,
            ..Rights::default()
        };
        confined(sandbox, rights, || self.grow(size))
    }
}

impl Config {
    /// Like [`Disk::grow_confined`], for a disk of this VM, which is stopped. The disk's next backup
    /// can still be an increment.
    pub fn grow_disk(
        &self,
        serial: &str,
        size: Option<Size>,
        sandbox: Sandbox,
    ) -> Result<Size, Error> {
        let mut disks = self.drives()?.into_iter().zip(self.disks());
        let found = disks.find(|(it, _)| it.serial.as_deref() == Some(serial));
        let (_, disk) = found.ok_or_else(|| no_such_drive(serial))?;
        let Some(directory) = self.directory() else {
            return disk.grow_confined(size, sandbox);
        };
        if super::backup::is_unstarted(directory) {
            return Err(Error::config(format_args!(
                "{} is a backup, which growing its disk would damage; make a VM of it with `stent \
                 restore`, and grow that",
                directory.display()
            )));
        }
        let files = open::written_files(&disk.0, sandbox)?;
        let rights = Rights {
            writable: &Vec::from_iter(files.iter().map(PathBuf::as_path).chain([directory])),
            fencing: true,
            ..Rights::default()
        };
        confined(sandbox, rights, || {
            let image = open::image(&disk.1, &disk.0, false, Fencing::Auto)?;
            let _lock = VmDirectory::borrow(directory, CHANGE)?;
            let change = StoppedChange::begin(directory, serial, &image);
            grow(&image, open::sectors(&disk.0, &image), size)?;
            change.finish(&image);
            Ok(Size::from_bytes(image.size()))
        })
    }
}

struct Hotplug<'a> {
    config: Config,
    tracking: Tracking,
    drives: &'a mut Drives,
}

impl Hotplug<'_> {
    fn add(
        &mut self,
        Disk(mut disk, descriptors): Disk,
        keep: Persistence,
    ) -> Result<DriveInfo, Error> {
        if self.config.spec.compat || disk.bus == Some(Bus::Sata) {
            return Err(not_on_sata("added"));
        }
        // No later start could open it.
        let file = self.file(keep)?.filter(|_| disk.file.is_none());
        // The next start must find room for the disks of the file, even those that are not here now.
        let (earlier, avoided) = match &file {
            Some(file) => file.places(&disk.path),
            None => Default::default(),
        };
        let taken = Vec::from_iter(self.drives.iter().map(Drive::place));
        if let Some(earlier) = earlier.filter(|place| place.bus == Bus::Scsi) {
            let is_free = |it: &Place| (it.bus, it.number) != (earlier.bus, earlier.number);
            let target = taken.iter().all(is_free).then_some(Target(earlier.number));
            disk.target = disk.target.or(target);
            let is_free = |it: &Place| it.serial != earlier.serial;
            disk.serial = disk
                .serial
                .or(earlier.serial.clone().filter(|_| taken.iter().all(is_free)));
        }
        let wish = Wish::of_disk(&self.config.spec, &disk);
        let grant = |avoided: &[Place]| wish.grant(&self.config.spec, 0, &taken, avoided);
        let place =
            grant(&[&avoided[..], &self.drives.vacated].concat()).or_else(|_| grant(&avoided))?;
        check_disk(&self.config.spec, &disk, &place)?;
        let unit = open::disk(&self.config, &descriptors, &disk, &place, false)?;
        if let Some(image) = unit.image().filter(|_| !disk.readonly) {
            crate::carry::stale::check_image(&image, self.config.directory())?;
        }
        let drive = Drive::new(unit, &place, DriveSpec::Disk(disk.clone()));
        self.drives.check_unique(&drive)?;
        (disk.target, disk.serial) = (Some(Target(place.number)), place.serial);
        let (serial, image) = (drive.unit.serial(), drive.unit.image());
        if let Some(image) = image.as_ref().filter(|it| !it.is_shared()) {
            self.tracking.attach(serial, image)?;
        }
        let record = || {
            (image.iter().try_for_each(Image::record_backing)).map_err(explain)?;
            file.map_or(Ok(()), |file| file.with_disk(&disk)?.commit())
        };
        record().inspect_err(|_| self.tracking.detach(serial, true))?;
        self.drives.targets.insert(drive.number, drive.unit.clone());
        let info = drive.info();
        self.drives.list.push(drive);
        Ok(info)
    }

    fn remove(&mut self, serial: &str, keep: Persistence) -> Result<Option<Departure>, Error> {
        let index = self.find_scsi_disk(serial, "removed")?;
        if let Some(image) = (self.drives.find_written(serial)).filter(Image::has_checkpoints) {
            return Err(Error::config(format_args!(
                "{} has checkpoints; delete them first, with `stent checkpoint delete`",
                image.checkpoint_base().path().display()
            )));
        }
        if let (Some(file), Some(path)) = (self.file(keep)?, self.drives.list[index].path()) {
            file.without_disk(&path)?.map(Draft::commit).transpose()?;
        }
        let drive = self.drives.list.remove(index);
        self.drives.targets.remove(drive.number);
        self.drives
            .vacated
            .retain(|place| place.number != drive.number);
        self.drives.vacated.push(Place {
            serial: None,
            ..drive.place()
        });
        Ok(drive.unit.detach())
    }

    fn grow(&self, serial: &str, size: Option<Size>) -> Result<DriveInfo, Error> {
        let drive = &self.drives.list[self.find_scsi_disk(serial, "grown")?];
        if let Some(image) = drive.unit.image() {
            grow(&image, drive.unit.sectors(), size)?;
        }
        if drive.unit.adopt_size() {
            self.drives.targets.announce_growth(drive.number);
        }
        Ok(drive.info())
    }

    fn change_cd(
        &mut self,
        serial: &str,
        disc: Option<&Path>,
        locked: Locked,
        keep: Persistence,
    ) -> Result<Option<Departure>, Error> {
        let index = self.find(serial)?;
        let drive = &self.drives.list[index];
        if !drive.unit.is_cdrom() {
            return Err(Error::config(format_args!(
                "`{serial}` is a disk; name a CD drive"
            )));
        }
        let image = disc.map(|path| open::disc(None, path)).transpose()?;
        let draft = match self.file(keep)? {
            Some(file) => file.with_disc(serial, drive.path().as_deref(), disc)?,
            None => None,
        };
        let departure = drive.unit.change_disc(image, locked == Locked::Force);
        let departure = departure.map_err(|_| {
            let message = "the guest has locked the tray, and has been asked to eject the disc; \
                           try again once it has, or force the change";
            Error::new(ErrorKind::Busy, message)
        })?;
        self.drives.list[index].spec = DriveSpec::Cdrom(CdromSpec {
            path: disc.map(Into::into),
            ..CdromSpec::default()
        });
        draft.map(Draft::commit).transpose().map_err(|error| {
            let message = format!("the disc has changed, but only until the VM ends: {error}");
            Error::new(error.kind(), message)
        })?;
        Ok(departure)
    }

    fn file(&self, persistence: Persistence) -> Result<Option<SettingsFile>, Error> {
        let path = self.config.source.as_deref();
        let path = path.filter(|_| persistence == Persistence::Saved);
        path.map(SettingsFile::read).transpose()
    }

    fn find(&self, serial: &str) -> Result<usize, Error> {
        let index = self.drives.iter().position(|it| it.unit.serial() == serial);
        index.ok_or_else(|| no_such_drive(serial))
    }

    fn find_scsi_disk(&self, serial: &str, change: &str) -> Result<usize, Error> {
        let index = self.find(serial)?;
        match &self.drives.list[index] {
            drive if drive.unit.is_cdrom() => Err(Error::config(format_args!(
                "`{serial}` is a CD drive, which can't be {change}; change or eject its disc"
            ))),
            drive if drive.bus == Bus::Sata => Err(not_on_sata(change)),
            _ => Ok(index),
        }
    }
}

fn no_such_drive(serial: &str) -> Error {
    Error::config(format_args!(
        "the VM has no drive with the serial {serial:?}; `stent disk list` shows them"
    ))
}

fn not_on_sata(change: &str) -> Error {
    Error::config(format_args!(
        "a disk on SATA can't be {change} while the VM runs; stop the VM first, or use `bus=scsi` \
         without `compat`"
    ))
}

fn absolute(path: &Path) -> Result<PathBuf, Error> {
    path::absolute(path).map_err(|error| Error::unreadable("file", path, &error))
}

fn grow(image: &Image, sectors: Option<Sectors>, size: Option<Size>) -> Result<(), Error> {
    let sector = sectors.unwrap_or(Sectors::EMULATED_512).logical;
    if let Some(size) = size.filter(|size| !size.bytes().is_multiple_of(sector.into())) {
        return Err(Error::config(format_args!(
            "{size} is not a whole number of sectors; ask for a multiple of {sector} bytes"
        )));
    }
    let size = size.map_or(image.size(), Size::bytes);
    if image.is_read_only() && size > image.size() {
        return Err(Error::config(format_args!(
            "{} is read-only here; remove `readonly` to grow it",
            image.path().display()
        )));
    }
    image.grow(size).map(drop).map_err(explain)
}

/// Waits on the caller's thread, so that the supervisor stays free.
fn drain(departure: Option<Departure>) -> Result<(), Error> {
    let Some(departure) = departure else {
        return Ok(());
    };
    if !departure.wait(DRAIN_PATIENCE) {
        return Err(Error::new(
            ErrorKind::Busy,
            format_args!(
                "{} has left the VM, but stays locked until the host ends its requests; check the \
                 host's storage",
                departure.image().path().display()
            ),
        ));
    }
    departure.image().flush().map_err(explain)
}

fn explain(error: IoError) -> Error {
    match error.cause.kind() {
        std::io::ErrorKind::InvalidInput => Error::config(error),
        _ => Error::new(ErrorKind::Host, error),
    }
}
