//! A VM whose checkpoints are being changed, whether it runs or not.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use stent_block::{Fencing, Image};
use stent_sandbox::Rights;

use super::journal::Journal;
use super::owner::as_owner;
use super::settings;
use crate::confined::confined;
use crate::directory::checkpoints::{CheckpointTree, FOLDER, SETTINGS};
use crate::directory::{Absence, VmDirectory, absence};
use crate::error::Explain;
use crate::files::is_same_file;
use crate::instance::Instance;
use crate::operations::backup::is_unstarted;
use crate::plan::{Layout, Place};
use crate::resources::{self, DriveSpec, open};
use crate::spec::{Descriptors, DiskSpec};
use crate::tracking::StoppedChange;
use crate::{Config, Error, ErrorKind, Sandbox, Vm};

pub(super) struct Site<'a> {
    pub journal: Journal,
    pub vm: Option<&'a Vm>,
}

/// The image that has a disk's newest data.
#[derive(Clone)]
pub(super) struct Top {
    pub image: Image,
    /// The drive's serial and settings, if the guest has it now.
    pub drive: Option<(String, DiskSpec)>,
}

impl<'a> Site<'a> {
    /// The caller has the VM's one job.
    pub fn running<T>(
        vm: &'a Vm,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (config, tracking) = vm.ask(|instance| {
            instance.lifecycle.check_settled()?;
            check_not_renamed(instance)?;
            Ok((instance.config(), instance.resources.tracking.clone()))
        })?;
        let (journal, vm) = (Journal::read(&config)?, Some(vm));
        let this = Self { journal, vm };
        let drives = this.attached()?.into_iter().filter_map(|top| top.drive);
        let _own = Vec::from_iter(drives.map(|(serial, _)| tracking.own_change(&serial)));
        this.run(work)
    }

    /// `noun` is as in "a revert". The work can change only the VM's files and their neighbours.
    pub fn stopped<T: Send>(
        config: &Config,
        noun: &str,
        work: impl FnOnce(&mut Self) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        as_owner(config.directory(), || {
            Self::lock_and_confine(config, noun, work)
        })
    }

    fn lock_and_confine<T: Send>(
        config: &Config,
        noun: &str,
        work: impl FnOnce(&mut Self) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let directory = Journal::read(config)?.directory;
        if is_unstarted(&directory) {
            return Err(Error::config(format_args!(
                "{} is a backup, which a checkpoint would change; restore it, and start that once",
                directory.display()
            )));
        }
        let _lock = VmDirectory::borrow(&directory, noun)?;
        if let Some(Absence::Migrated) = absence(&directory) {
            return Err(Error::config(format_args!(
                "the guest has migrated away from {}, so it may be running elsewhere; do this where \
                 it last ran",
                directory.display()
            )));
        }
        let journal = Journal::read(config)?;
        let places = places(&journal)?;
        let rights = Rights {
            writable: &Vec::from_iter(places.iter().map(PathBuf::as_path)),
            fencing: true,
            ..Rights::default()
        };
        let sandbox = config.sandbox().unwrap_or(Sandbox::On);
        confined(sandbox, rights, || Self { journal, vm: None }.run(work))
    }

    fn run<T>(mut self, work: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        self.journal.settle()?;
        self.check_index()?;
        work(&mut self).inspect_err(|_| {
            // Otherwise the directory may be another's by now, and the next start does it.
            if !self.is_ending() {
                _ = self.journal.settle();
            }
        })
    }

    /// An index that is older than `vm.toml` would have a layer removed that a disk still lies on.
    fn check_index(&self) -> Result<(), Error> {
        let (state, directory) = (self.journal.state(), &self.journal.directory);
        if state.layers.is_empty() {
            return Ok(());
        }
        let attached = self.attached()?.into_iter().map(|top| top.image);
        let is_attached = |path: &Path| attached.clone().any(|it| is_same_file(it.path(), path));
        let others = read_disks(&self.journal.settings, is_attached).into_iter();
        for image in others.map(|(_, image)| image).chain(attached.clone()) {
            let is_known = |path: &Path| state.layer_at(directory, path).is_some();
            let is_top = state
                .layer_at(directory, image.path())
                .is_some_and(|it| it.is_top);
            if !is_top && image.files().iter().skip(1).any(|it| is_known(it)) {
                return Err(Error::config(format_args!(
                    "{} lies on a checkpoint's file, and {} doesn't know of it; copy that \
                     directory from where the guest last ran",
                    image.path().display(),
                    directory.join(FOLDER).display()
                )));
            }
        }
        Ok(())
    }

    /// For work that gives a stopped VM's disks other files with the same contents, so that their
    /// next backup can still be an increment.
    pub fn keeping_track<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (settings, directory) = (
            self.journal.settings.clone(),
            self.journal.directory.clone(),
        );
        let begin = |(serial, image): (String, Image)| {
            (StoppedChange::begin(&directory, &serial, &image), serial)
        };
        let mut changes = Vec::from_iter(read_disks(&settings, |_| false).into_iter().map(begin));
        let outcome = work(self);
        for (serial, image) in read_disks(&settings, |_| false) {
            let own = changes.extract_if(.., |it| it.1 == serial);
            own.for_each(|(change, _)| change.finish(&image));
        }
        outcome
    }

    /// As [`Journal::adopt`], after long work. A VM that has ended meanwhile has given up its
    /// directory, and whoever has that next does this.
    pub fn adopt(&mut self, next: CheckpointTree) -> Result<(), Error> {
        match self.is_ending() {
            true => Err(Error::ended()),
            false => self.journal.adopt(next),
        }
    }

    pub fn is_ending(&self) -> bool {
        self.vm.is_some_and(Vm::is_ending)
    }

    /// The disks that the guest can write to.
    pub fn attached(&self) -> Result<Vec<Top>, Error> {
        let list = |instance: &mut Instance| {
            let drives = instance.resources.drives.images();
            let tops = drives.filter_map(|(drive, image)| match &drive.spec {
                DriveSpec::Disk(disk) if !image.is_read_only() => {
                    let drive = Some((drive.unit.serial().into(), disk.clone()));
                    Some(Top { image, drive })
                }
                _ => None,
            });
            Ok(tops.collect())
        };
        self.vm.map_or(Ok(Vec::new()), |vm| vm.ask(list))
    }

    /// The guest's own image, if it has the disk.
    pub fn top(&self, disk: &DiskSpec) -> Result<Top, Error> {
        let mut attached = self.attached()?.into_iter();
        if let Some(top) = attached.find(|it| is_same_file(it.image.path(), &disk.path)) {
            return Ok(top);
        }
        let image = open::image(&Descriptors::default(), disk, false, Fencing::Auto)?;
        image.check_backing().map_err(Explain::explain)?;
        crate::carry::stale::check_image(&image, Some(&self.journal.directory))?;
        Ok(Top { image, drive: None })
    }
}

impl Top {
    /// Fails if [`Self::switch`] would.
    pub fn check_switch(&self, instance: &Instance, image: &Image) -> Result<(), Error> {
        let mut drives = self.drive.iter();
        drives.try_for_each(|(serial, _)| {
            instance
                .resources
                .drives
                .check_switch(serial, image)
                .map(drop)
        })
    }

    /// Gives the held guest another image with the same contents, which [`Self::drive`] names by now.
    pub fn switch(&self, instance: &mut Instance, image: &Image) -> Result<(), Error> {
        let Some((serial, disk)) = &self.drive else {
            return Ok(());
        };
        instance.switch_disk(serial, image, disk.clone())
    }
}

pub(super) fn unlisted(disk: &Image) -> Error {
    Error::config(format_args!(
        "the guest writes to {}, and its vm.toml doesn't say so; add that disk there, or stop the VM",
        disk.path().display()
    ))
}

/// Those of the settings' writable disks that open, by their serials.
fn read_disks(settings: &Path, is_left_out: impl Fn(&Path) -> bool) -> Vec<(String, Image)> {
    let spec = Config::load(settings).unwrap_or_default().spec;
    let places = Layout::of(&spec).unwrap_or_default().disks;
    let read = |(disk, place): (DiskSpec, Place)| {
        let disk = DiskSpec {
            readonly: true,
            ..disk
        };
        let image = open::image(&Descriptors::default(), &disk, false, Fencing::Auto);
        place.serial.zip(image.ok())
    };
    let written = spec
        .disks
        .into_iter()
        .zip(places)
        .filter(|(it, _)| !it.readonly && !it.shared && !is_left_out(&it.path));
    written.filter_map(read).collect()
}

/// The VM knows its files by the paths that they had at its start.
fn check_not_renamed(instance: &Instance) -> Result<(), Error> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let (held, named) = (&instance.resources.directory, &instance.overview.directory);
    match held.as_ref().zip(named.as_ref()) {
        Some((held, named)) if identity(&held.path()) != identity(named) => {
            let message = format_args!(
                "the VM's directory has been renamed since it started; move it back to {}, or \
                 restart the VM",
                named.display()
            );
            Err(Error::new(ErrorKind::Config, message))
        }
        _ => Ok(()),
    }
}

/// The devices that a change may write to, and the directories of the files.
fn places(journal: &Journal) -> Result<Vec<PathBuf>, Error> {
    let (config, directory) = (Config::load(&journal.settings)?, &journal.directory);
    let disks = config.spec.disks.iter().filter(|it| !it.readonly);
    let mut files = Vec::from_iter(disks.map(|it| it.path.clone()));
    files.extend(journal.index.garbage.iter().map(|it| directory.join(it)));
    let next = journal.index.step.iter().map(|step| &step.next);
    for state in next.chain([journal.state()]) {
        files.extend(state.layers.iter().map(|it| directory.join(&it.path)));
        let saved = state
            .points
            .iter()
            .map(|it| directory.join(it.file(SETTINGS)));
        let saved = saved.filter_map(|it| settings::read_saved(&it, &journal.settings).ok());
        files.extend(saved.filter_map(|(config, _)| resources::store_path(&config)));
    }
    files.push(journal.settings.clone());
    files.extend(Vec::from_iter(
        files.iter().filter_map(|it| it.canonicalize().ok()),
    ));
    let place = |path: PathBuf| match path.metadata() {
        Ok(found) if !found.is_file() => path,
        _ => path.with_file_name(""),
    };
    Ok(files
        .into_iter()
        .map(place)
        .chain([directory.join(resources::TPM_DIRECTORY)])
        .collect())
}
