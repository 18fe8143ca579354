//! The files that only one VM may have at a time, and how they change hands in a migration.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use stent_block::Image;

use super::Machine;
use super::twins::Identities;
use crate::config::Settings;
use crate::directory::VmDirectory;
use crate::error::Explain;
use crate::firmware::Store;
use crate::vcpu::Halt;
use crate::{Error, ErrorKind, Pause};

pub(super) struct Custody {
    pub store: Option<Store>,
    pub identities: Identities,
    pub directory: Option<VmDirectory>,
    /// Each file as it was when this machine let go of it.
    stamps: Vec<Stamp>,
    /// What an unsettled pause has replaced.
    earlier_pause: Option<Pause>,
}

/// A file's number and size, and when it was last written.
type Stamp = Option<(u64, u64, i64, i64)>;

/// Opening it makes NFS ask its server.
fn stamp(path: &Path) -> Stamp {
    let file = File::open(path).and_then(|file| file.metadata()).ok()?;
    Some((file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

impl Custody {
    /// Locks the directory, unless the guest has yet to arrive.
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let open = |path| VmDirectory::open(path, settings);
        Ok(Self {
            store: None,
            identities: Identities::of(settings),
            directory: settings.directory.as_deref().map(open).transpose()?,
            stamps: Vec::new(),
            earlier_pause: None,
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

    /// A copy of a disk would lack the guest's latest writes. The real one shows the source's lock.
    pub fn check_storage_is_shared(&self) -> Result<(), Error> {
        match (self.written_images()).find(|image| image.has_another_writer() == Some(false)) {
            Some(image) => Err(Error::config(format_args!(
                "the source has no lock on {}, so it has ended, or this is not the disk that the guest \
                 uses; give both sides the same file, on storage whose locks work between hosts",
                image.path().display()
            ))),
            None => Ok(()),
        }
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
        self.try_to_take_files().inspect_err(|_| {
            self.written_images().for_each(|image| _ = image.release());
            self.custody.store.iter().for_each(Store::release);
            self.custody.identities.release();
            (self.custody.directory.iter_mut()).for_each(VmDirectory::release);
        })
    }

    fn try_to_take_files(&mut self) -> Result<(), Error> {
        (self.custody.directory.iter_mut()).try_for_each(VmDirectory::acquire)?;
        (self.images()).try_for_each(|image| image.acquire().map_err(Explain::explain))?;
        self.custody.identities.claim()?;
        self.custody.store.iter().try_for_each(Store::acquire)?;
        (self.custody.directory.iter_mut()).for_each(VmDirectory::take_back);
        Ok(())
    }

    fn stamps(&self) -> impl Iterator<Item = (PathBuf, Stamp)> {
        let disks = self.written_images().filter(|image| !image.is_shared());
        // A disk that came as a descriptor has no path.
        let disks = disks.map(|image| {
            let open = format!("/proc/self/fd/{}", image.descriptor().as_raw_fd());
            (image.path().to_owned(), stamp(open.as_ref()))
        });
        let others = (self.custody.store.iter().map(Store::path)).chain(self.backends.tpm_state());
        disks.chain(others.map(|path| (path.clone(), stamp(&path))))
    }

    /// Fails if another VM has written to a file since this one gave it up.
    pub fn check_untouched(&self) -> Result<(), Error> {
        let mut stamps = self.stamps().zip(&self.custody.stamps);
        match stamps.find(|((_, now), before)| now != *before) {
            Some(((path, _), _)) => Err(Error::config(format_args!(
                "{} has been written since the handover",
                path.display()
            ))),
            None => Ok(()),
        }
    }

    /// The machine must be paused.
    pub fn hold_unsettled(&mut self, earlier: Option<Pause>) {
        self.custody.earlier_pause = earlier;
        self.change_pause(Pause::Unsettled);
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
