//! Rebuilding a VM, or one of its disks, from a backup and its bases.

use std::ops::ControlFlow;
use std::path::{self, Path, PathBuf};

use stent_backup::{Chain, Disk, ErrorKind, Meter};
use stent_block::{Image, NewImage};
use stent_host::text::printable;
use stent_sandbox::Rights;
use stent_vmm::{DiskToReplace, confined, relay, restored_files};

use super::Identities;
use crate::image::cannot_make;
use crate::new_vm::Directory;
use crate::{Error, Progress, Sandbox};

const STEP: &str = "restoring";

/// A backup to restore from. Every checksum is compared on the way, holes are kept, and a restore that
/// fails or is called off leaves nothing behind. The backup is never changed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restore {
    /// Its directory. Its bases must be beside it.
    pub backup: PathBuf,
    /// What decrypts it.
    pub keys: Option<Identities>,
    /// What confines the work. It is off by default.
    pub sandbox: Sandbox,
}

/// What a [`Restore`] made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// The instant that the backup shows, in RFC 3339 and UTC.
    pub taken_at: String,
    /// In the backup's order.
    pub disks: Vec<RestoredDisk>,
    /// What the user should know, in sentences.
    pub notes: Vec<String>,
}

/// One disk of a [`Restored`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RestoredDisk {
    /// As the guest sees it.
    pub serial: String,
    /// Its new file.
    pub path: PathBuf,
    /// The disk's size.
    pub bytes: u64,
}

/// A disk, and the image to make of it.
struct Task<'a> {
    disk: &'a Disk,
    path: PathBuf,
    image: NewImage,
    /// Whose disk it replaces.
    vm: Option<&'a DiskToReplace>,
}

impl Restore {
    /// One with no keys and no sandbox.
    pub fn new(backup: impl Into<PathBuf>) -> Self {
        Self {
            backup: backup.into(),
            keys: None,
            sandbox: Sandbox::Off,
        }
    }

    /// Makes a VM in a new `directory`. It has the original's UUID and MAC addresses, and a new
    /// generation id.
    pub fn vm(
        &self,
        directory: impl AsRef<Path>,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Restored, Error> {
        let (chain, directory) = (self.open()?, Directory::check(directory.as_ref())?);
        let read = || restored_files(&chain, &directory.path);
        let (settings, files) = confined(self.sandbox, Rights::default(), read)?;
        let mut draft = directory.begin()?;
        let manifest = chain.manifest();
        let tasks = Vec::from_iter(manifest.disks.iter().map(|disk| Task {
            disk,
            path: directory.path.join(disk.name()),
            image: NewImage::default(),
            vm: None,
        }));
        for task in &tasks {
            draft.reserve(task.disk.name())?;
        }
        let mut restored = self.make(&chain, &tasks, &[&directory.path], &mut progress)?;
        for (name, bytes) in &files {
            if let Some((parent, _)) = name.split_once('/') {
                draft.subdirectory(parent)?;
            }
            draft.write(name, bytes)?;
        }
        draft.finish(&settings)?;
        if manifest.partial {
            let note =
                "The backup holds only some of its VM's disks, and the new VM has no others.";
            restored.notes.push(note.into());
        }
        Ok(restored)
    }

    /// Puts one disk in the place of that of the same `serial` in a VM that is powered off, in the
    /// format that it has there. The VM gets a new generation id.
    pub fn disk_of_vm(
        &self,
        serial: &str,
        vm: impl AsRef<Path>,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Restored, Error> {
        let chain = self.open()?;
        let disk = self.find(&chain, serial)?;
        let vm = DiskToReplace::borrow(vm.as_ref(), serial, chain.manifest().vm)?;
        let task = Task {
            disk,
            path: vm.path.clone(),
            image: NewImage {
                format: vm.format,
                replace: true,
                ..NewImage::default()
            },
            vm: Some(&vm),
        };
        let places = [&*directory_of(&vm.path), &vm.directory];
        let was_lost = !vm.path.exists();
        let restored = self.make(&chain, &[task], &places, &mut progress)?;
        // A disk that is replaced passes its owner on.
        if was_lost {
            vm.give_to_owner();
        }
        Ok(restored)
    }

    /// Makes a new image of one disk, in the format that the name of `file` says, or else raw.
    pub fn disk_to_file(
        &self,
        serial: &str,
        file: impl AsRef<Path>,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Restored, Error> {
        let (chain, file) = (self.open()?, file.as_ref());
        if file.symlink_metadata().is_ok() {
            return Err(Error::config(format_args!(
                "{} exists; name a new file, or the directory of a stopped VM",
                file.display()
            )));
        }
        let task = Task {
            disk: self.find(&chain, serial)?,
            path: file.into(),
            image: NewImage::default(),
            vm: None,
        };
        self.make(&chain, &[task], &[&directory_of(file)], &mut progress)
    }

    fn open(&self) -> Result<Chain, Error> {
        let open = || Ok(Chain::open(&self.backup, self.keys.clone())?);
        confined(self.sandbox, Rights::default(), open)
    }

    fn find<'a>(&self, chain: &'a Chain, serial: &str) -> Result<&'a Disk, Error> {
        let manifest = chain.manifest();
        manifest.disk(serial).ok_or_else(|| {
            let serials = Vec::from_iter(manifest.disks.iter().map(|it| printable(&it.serial)));
            Error::config(format_args!(
                "{} has no disk with the serial {serial}; name one of its own ({})",
                self.backup.display(),
                serials.join(", ")
            ))
        })
    }

    fn make(
        &self,
        chain: &Chain,
        tasks: &[Task<'_>],
        writable: &[&Path],
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Restored, Error> {
        relay(progress, |relay| {
            let rights = Rights {
                writable,
                ..Rights::default()
            };
            confined(self.sandbox, rights, || {
                let tell = |step, done, total| relay.tell(step, done, total).is_ok();
                let meter = Meter::new(&tell, STEP, tasks.iter().map(|it| it.disk.bytes));
                tasks.iter().try_for_each(|it| it.run(chain, &meter))
            })
        })?;
        let disks = tasks.iter().map(|task| RestoredDisk {
            serial: task.disk.serial.clone(),
            path: task.path.clone(),
            bytes: task.disk.bytes,
        });
        let unchecked = "An earlier stent made the backup, without checksums.";
        Ok(Restored {
            taken_at: chain.manifest().taken_at.clone(),
            disks: disks.collect(),
            notes: Vec::from_iter((!chain.manifest().has_checksums()).then(|| unchecked.into())),
        })
    }
}

impl Task<'_> {
    fn run(&self, chain: &Chain, meter: &Meter<'_>) -> Result<(), Error> {
        // The guest must find the sectors that it had.
        let old = (self.vm).and_then(|vm| Image::open_source(&vm.path, vm.format, false).ok());
        let (sectors, mut failure) = (old.and_then(|it| it.sectors()), None);
        let made = (self.image).fill(&self.path, self.disk.bytes, sectors, |write| {
            let read = chain.read_disk(self.disk, meter, |offset, bytes| {
                let unwritten = || stent_backup::Error::new(ErrorKind::Host, "a write failed");
                write(offset, bytes).continue_value().ok_or_else(unwritten)
            });
            let renew = |()| self.vm.map_or(Ok(()), DiskToReplace::renew_generation);
            failure = read.map_err(Error::from).and_then(renew).err();
            match failure {
                Some(_) => ControlFlow::Break(()),
                None => ControlFlow::Continue(()),
            }
        });
        made.map_err(|error| match (error, failure) {
            (stent_block::MakeError::Cancelled, Some(failure)) => failure,
            (error, _) => cannot_make(error, "--format"),
        })
    }
}

/// Where a file is drafted that is to have this name.
fn directory_of(file: &Path) -> PathBuf {
    let mut path = (file.canonicalize().or_else(|_| path::absolute(file))).unwrap_or_default();
    path.pop();
    path
}
