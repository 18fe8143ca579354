//! The files that only one VM may have at a time, and how they change hands in a migration.

use std::path::PathBuf;

use stent_block::{FencingError, Image, OpenError, OpenErrorKind};

use super::Machine;
use super::twins::Identities;
use crate::directory::VmDirectory;
use crate::error::Explain;
use crate::firmware::Store;
use crate::operations::migration::{Proof, Stamp};
use crate::spec::Config;
use crate::vcpu::Halt;
use crate::{Error, ErrorKind, Pause};

pub(super) struct Custody {
    pub store: Option<Store>,
    pub identities: Identities,
    pub directory: Option<VmDirectory>,
    /// Each file as it was when this machine let go of it.
    stamps: Vec<Option<Stamp>>,
    /// What an unsettled pause has replaced.
    earlier_pause: Option<Pause>,
    /// What can settle it.
    proof: Option<Proof>,
}

impl Custody {
    /// Locks the directory, unless the guest has yet to arrive.
    pub fn new(settings: &Config) -> Result<Self, Error> {
        let open = |path| VmDirectory::open(path, settings);
        Ok(Self {
            store: None,
            identities: Identities::of(&settings.spec),
            directory: settings.directory.as_deref().map(open).transpose()?,
            stamps: Vec::new(),
            earlier_pause: None,
            proof: None,
        })
    }
}

impl Machine {
    pub fn directory(&self) -> Option<&VmDirectory> {
        self.custody.directory.as_ref()
    }

    fn images(&self) -> impl Iterator<Item = Image> {
        self.drives().iter().filter_map(|drive| drive.unit.image())
    }

    pub fn written_images(&self) -> impl Iterator<Item = Image> {
        self.images().filter(|image| !image.is_read_only())
    }

    pub fn flush_disks(&self) -> Result<(), Error> {
        self.written_images()
            .try_for_each(|image| image.flush().map_err(unwritten))
    }

    /// The machine must be paused. After an error it may hold some of the files.
    pub fn give_up_files(&mut self) -> Result<(), Error> {
        (self.written_images()).try_for_each(|image| image.release().map_err(unwritten))?;
        self.custody.stamps = self.stamps().map(|(_, stamp)| stamp).collect();
        self.custody.store.iter().for_each(Store::release);
        self.custody.identities.release();
        (self.custody.directory.iter_mut()).for_each(VmDirectory::hand_over);
        Ok(())
    }

    /// Takes whichever files the machine lacks. After an error it has none.
    pub fn take_files(&mut self) -> Result<(), Error> {
        self.take_files_if(|_| Ok(()))
    }

    /// The same, if `check` passes once no other VM can change the disks.
    pub fn take_files_if(
        &mut self,
        check: impl FnOnce(&Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.try_to_take_files(check).inspect_err(|_| {
            self.written_images().for_each(|image| _ = image.release());
            self.custody.store.iter().for_each(Store::release);
            self.custody.identities.release();
            (self.custody.directory.iter_mut()).for_each(VmDirectory::release);
        })
    }

    fn try_to_take_files(
        &mut self,
        check: impl FnOnce(&Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        (self.custody.directory.iter_mut()).try_for_each(VmDirectory::acquire)?;
        (self.images()).try_for_each(|image| image.acquire().map_err(Explain::explain))?;
        self.check_untouched()?;
        check(self)?;
        self.custody.identities.claim()?;
        self.custody.store.iter().try_for_each(Store::acquire)?;
        (self.custody.directory.iter_mut()).for_each(VmDirectory::take_back);
        self.custody.stamps.clear();
        Ok(())
    }

    fn stamps(&self) -> impl Iterator<Item = (PathBuf, Option<Stamp>)> {
        let disks = self.written_images().filter(|image| !image.is_shared());
        // udev touches a device's node too.
        let disks = disks.map(|image| {
            let stamp = Stamp::of_disk(&image).filter(|stamp| !stamp.is_of_device);
            (image.path().to_owned(), stamp)
        });
        let others = (self.custody.store.iter().map(Store::path)).chain(self.backends.tpm_state());
        disks.chain(others.map(|path| (path.clone(), Stamp::of(&path))))
    }

    /// Fails if another VM has written to a file since this one gave it up.
    pub fn check_untouched(&self) -> Result<(), Error> {
        let mut stamps = self.custody.stamps.iter().zip(self.stamps());
        match stamps.find(|(before, (_, now))| now != *before) {
            Some((_, (path, _))) => Err(Error::config(format_args!(
                "{} has been written since the handover",
                path.display()
            ))),
            None => Ok(()),
        }
    }

    /// The machine must be paused.
    pub fn hold_unsettled(&mut self, earlier: Option<Pause>, proof: Option<Proof>) {
        (self.custody.earlier_pause, self.custody.proof) = (earlier, proof);
        self.change_pause(Pause::Unsettled);
    }

    /// What can settle the unsettled pause.
    pub fn proof(&self) -> Option<Proof> {
        self.custody.proof.clone()
    }

    /// Returns to how it was before the handover. It must have its files again.
    pub fn end_unsettled(&mut self) {
        match self.custody.earlier_pause.take() {
            Some(earlier) => self.change_pause(earlier),
            None => self.resume(),
        }
    }

    /// Fails for a machine that may not run, change or be copied, as its guest may be elsewhere.
    pub fn check_settled(&self) -> Result<(), Error> {
        match self.paused() {
            Some(pause @ Pause::Unsettled) => Err(Error::new(
                ErrorKind::Unsettled,
                format_args!("the VM stays paused, as {pause}"),
            )),
            _ => Ok(()),
        }
    }

    /// Whether the guest may run. A machine that has been fenced ends, and one whose reservation has
    /// lapsed pauses. A guest that is not running meets no error that would tell of either.
    pub fn keep_to_reservations(&mut self) -> bool {
        let failures = self.drives().iter().filter_map(|drive| {
            let error = drive.unit.image()?.check_reservation().err()?;
            Some((drive.unit.serial().to_owned(), error))
        });
        for (serial, error) in Vec::from_iter(failures) {
            if self.end_for(&error) {
                return false;
            }
            if let OpenErrorKind::Fencing(lapse @ FencingError::Lapsed(_)) = error.kind {
                let cause = format!("{}: {lapse}", error.path.display());
                let pause = Pause::Disk { serial, cause };
                tracing::warn!("the VM is paused, as {pause}");
                match self.paused() {
                    Some(_) => self.change_pause(pause),
                    None => _ = self.pause(pause),
                }
                return false;
            }
        }
        true
    }

    /// For a machine that a disk's failure has just paused. If a reservation was the cause, either
    /// another host has it, or a new path lacks it. `earlier` is the pause that this one replaced.
    pub fn resolve_conflicts(&mut self, earlier: Option<Pause>) {
        let mut can_retry = false;
        for image in self.written_images() {
            match image.recover_from_conflict() {
                Ok(has_recovered) => can_retry |= has_recovered,
                Err(error) if self.end_for(&error) => return,
                Err(error) => tracing::warn!("{error}"),
            }
        }
        if can_retry {
            tracing::info!("the reservation is still this VM's, and now covers every path");
            match earlier {
                Some(earlier) => self.change_pause(earlier),
                None => self.resume(),
            }
        }
    }

    fn end_for(&self, error: &OpenError) -> bool {
        let is_fenced = matches!(error.kind, OpenErrorKind::Fencing(FencingError::Fenced));
        if is_fenced {
            let message = format_args!(
                "the VM was fenced: another host has taken over {}, so this copy has ended. The \
                 guest is on that host",
                error.path.display()
            );
            (self.halter()).halt(Halt::Failure(Error::new(ErrorKind::Busy, message)));
        }
        is_fenced
    }

    /// Ends a machine whose guest runs elsewhere.
    pub fn depart(&mut self) {
        self.backends.leave_bridges();
        self.halter().halt(Halt::Migrated);
    }
}

fn unwritten(error: stent_block::IoError) -> Error {
    let message = format_args!("{error}; mend the storage, and migrate again");
    Error::new(ErrorKind::Host, message)
}
