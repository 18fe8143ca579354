//! Moving a disk of a VM that is stopped.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use stent_block::Fencing;
use stent_sandbox::Rights;

use super::DiskMove;
use super::destination::is_device;
use super::mover::{Commitment, Mover};
use super::source::{Source, check_movable};
use crate::carry::stale;
use crate::directory::{Absence, VmDirectory, absence};
use crate::operations::{backup, checkpoint};
use crate::plan::Layout;
use crate::resources::{Drive, open};
use crate::spec::DiskSpec;
use crate::tracking::StoppedChange;
use crate::{Config, Error, ErrorKind, Explain, MovedDisk, Progress, Relay, confined, relay};

impl Config {
    /// Like [`Vm::move_disk`](crate::Vm::move_disk), for the stopped VM whose `vm.toml` these
    /// settings were loaded from. The VM can't start meanwhile. Load the settings again afterwards.
    pub fn move_disk(
        &self,
        request: &DiskMove,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<MovedDisk, Error> {
        let request = request.anchored()?;
        let Some((home, settings)) = self.directory().zip(self.source.as_deref()) else {
            return Err(Error::config(
                "these settings have no vm.toml that could name the new place; load them from one",
            ));
        };
        checkpoint::finish_interrupted(self)?;
        let _lock = borrow(home)?;
        let disk = self.disk_with_serial(&request.serial)?;
        check_movable(&disk)?;
        let places = [settings, &disk.path, &request.path].map(writable_for);
        let writable = Vec::from_iter(places.iter().map(PathBuf::as_path).chain([home]));
        let rights = Rights {
            writable: &writable,
            fencing: true,
            ..Rights::default()
        };
        let sandbox = self.sandbox().unwrap_or(crate::Sandbox::Off);
        relay(&mut progress, |relay| {
            confined(sandbox, rights, || {
                self.run_disk_move(request, disk, &relay)
            })
        })
    }

    fn disk_with_serial(&self, serial: &str) -> Result<DiskSpec, Error> {
        let mut disks = self.spec.disks.iter().zip(Layout::of(&self.spec)?.disks);
        let found = disks.find(|(_, place)| place.serial.as_deref().unwrap_or("-") == serial);
        found
            .map(|it| it.0.clone())
            .ok_or_else(|| Drive::unknown_disk(serial))
    }

    fn run_disk_move(
        &self,
        request: DiskMove,
        disk: DiskSpec,
        relay: &Relay,
    ) -> Result<MovedDisk, Error> {
        // Other backups may need this one, and damage must not outlive its checksum.
        backup::check_first_start(&mut self.clone(), &mut |it| relay.forward(it))?;
        let image = open::image(&self.descriptors, &disk, false, Fencing::Auto)?;
        image.check_backing().map_err(Explain::explain)?;
        stale::check_image(&image, self.directory())?;
        let sectors = Drive::sectors_of(&disk, &image);
        let mut source = Source::new(&image, disk, sectors)?;
        source.is_backup = self.directory().is_some_and(backup::is_unstarted);
        let (home, settings) = (self.directory.clone(), self.source.clone());
        let change = (self.directory()).map(|it| StoppedChange::begin(it, &request.serial, &image));
        let mut mover =
            Mover::prepare(request, source, home, settings, &mut |it| relay.forward(it))?;
        mover.copy(&image, |step, done, total| relay.tell(step, done, total))?;
        if let Commitment::Unsynced(problem) = mover.commit(&image)? {
            return Err(Error::new(ErrorKind::Host, problem));
        }
        let kept_source = mover.retire_source();
        if let Some(change) = change {
            change.finish(&mover.destination().image);
        }
        Ok(mover.outcome(kept_source, Duration::ZERO))
    }
}

fn borrow(home: &Path) -> Result<VmDirectory, Error> {
    let absence = absence(home);
    let lock = VmDirectory::borrow(home, "a disk's move")?;
    let objection = match absence {
        None => return Ok(lock),
        Some(Absence::Saved) => {
            "is saved, and its snapshot needs the disks as they are; resume it, then move the disk"
        }
        Some(Absence::Migrated) => "has migrated away; move the disk where the guest runs now",
    };
    let home = home.display();
    Err(Error::config(format_args!("the VM in {home} {objection}")))
}

/// A device, or the directory in which a file really is.
fn writable_for(path: &Path) -> PathBuf {
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    match real.parent().filter(|_| !is_device(&real)) {
        Some(directory) => directory.into(),
        None => real,
    }
}
