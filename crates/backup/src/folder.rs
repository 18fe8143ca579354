//! The backups in a folder, and the chains that they form.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use stent_host::text::printable;
use uuid::Uuid;

use crate::checked::{CheckedFile, Links};
use crate::manifest::plain_name;
use crate::{BaseName, Disk, Error, Fault, ListedFile, MAX_CHAIN, Manifest, Meter, Tell};

pub(crate) const CHECKING: &str = "checking the backup";

/// A backup, and where it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    /// Absolute, and without links.
    pub directory: PathBuf,
    pub manifest: Manifest,
}

impl Stored {
    pub fn open(directory: &Path) -> Result<Self, Error> {
        let manifest = Manifest::of(directory)?;
        let found = directory.canonicalize();
        Ok(Self {
            directory: found.map_err(|error| Error::unreadable(directory, &error))?,
            manifest,
        })
    }

    /// Its name in its folder.
    pub fn name(&self) -> String {
        let name = self.directory.file_name().unwrap_or_default();
        name.to_string_lossy().into()
    }

    /// How an increment's manifest names it.
    pub(crate) fn base_name(&self) -> BaseName {
        BaseName {
            id: self.manifest.id,
            directory: self.name(),
        }
    }

    /// How an increment's image names one of its disks.
    pub(crate) fn backing_name(&self, serial: &str) -> Option<String> {
        let file = plain_name(&self.manifest.disk(serial)?.file);
        Some(format!("../{}/{file}", self.name()))
    }

    pub fn folder(&self) -> &Path {
        self.directory.parent().unwrap_or(&self.directory)
    }

    /// Where its base must be.
    pub(crate) fn base_directory(&self) -> Option<PathBuf> {
        Some(self.folder().join(&self.manifest.base.as_ref()?.directory))
    }

    /// Its base, if it has one.
    pub(crate) fn base(&self) -> Result<Option<Self>, Error> {
        let Some(directory) = self.base_directory() else {
            return Ok(None);
        };
        let found = match directory.is_symlink() {
            true => Err("is a link"),
            false if !directory.exists() => Err("is missing"),
            false => Manifest::of_unstarted(&directory)?.ok_or("has been started or emptied"),
        };
        let found = found.map(|manifest| Self {
            directory: directory.clone(),
            manifest,
        });
        let found = found.and_then(|base| self.check_base(&base).map(|()| Some(base)));
        found.map_err(|why| {
            Error::config(format_args!(
                "{} builds on {}, which {why}; put that backup back, or use another",
                self.directory.display(),
                printable(&directory.to_string_lossy())
            ))
        })
    }

    pub(crate) fn check_base(&self, base: &Self) -> Result<(), &'static str> {
        let (own, base) = (&self.manifest, &base.manifest);
        let fits = |disk: &Disk| (base.disk(&disk.serial)).is_some_and(|it| it.bytes <= disk.bytes);
        let is_base = own.base.as_ref().is_some_and(|it| it.id == base.id)
            && (own.vm, &own.recipients) == (base.vm, &base.recipients)
            && own.disks.iter().filter(|it| it.increment).all(fits);
        is_base.then_some(()).ok_or("is another backup now")
    }

    /// Itself and those that it builds on, as far as they are found, and why there are no more.
    /// `before` is called with each base's directory before that is read.
    pub(crate) fn chain(
        self,
        mut before: impl FnMut(&Path) -> Result<(), Error>,
    ) -> (Vec<Self>, Result<(), Error>) {
        let mut chain = vec![self];
        loop {
            let last = &chain[chain.len() - 1];
            let told = last.base_directory().map_or(Ok(()), |it| before(&it));
            match told.and_then(|()| last.base()) {
                Ok(Some(_)) if chain.len() == MAX_CHAIN => {
                    let error = Error::config(format_args!(
                        "the chain of {} has a loop, or more than {MAX_CHAIN} backups; use another",
                        chain[0].directory.display()
                    ));
                    return (chain, Err(error));
                }
                Ok(Some(base)) => chain.push(base),
                end => return (chain, end.map(drop)),
            }
        }
    }

    /// What a prune calls a new file until the manifest lists it, and for a moment afterwards.
    pub(crate) fn staged_path(&self, file: &ListedFile) -> PathBuf {
        let mark = file.checksum.as_deref().and_then(|it| it.get(..16));
        let name = format!(".{}.{}{STAGED}", file.file, mark.unwrap_or_default());
        self.directory.join(name)
    }

    pub(crate) fn path(&self, file: &ListedFile) -> PathBuf {
        let staged = Some(self.staged_path(file)).filter(|it| it.exists());
        staged.unwrap_or_else(|| self.directory.join(&file.file))
    }

    /// Compares the files with their sizes and checksums alone, and gives each one's fault, if any.
    /// They may be links.
    pub fn check(&self, files: &[ListedFile], tell: Tell<'_>) -> Result<Vec<Option<Fault>>, Error> {
        let meter = Meter::new(tell, CHECKING, files.iter().map(|it| it.bytes));
        let check = |listed: &ListedFile| {
            let path = self.path(listed);
            let file = CheckedFile::open(&path, listed, Links::Follow);
            let fault = file.and_then(|it| it.finish(|at| meter.reach(at))).err();
            meter.end_part(listed.bytes)?;
            fault.map(|it| it.sort(&path)).transpose()
        };
        files.iter().map(check).collect()
    }

    /// The backups beside it that build on it.
    pub fn dependents(&self) -> Vec<Self> {
        let mut others = backups_in(self.folder()).unwrap_or_default();
        others.retain(|it| {
            it.base_directory().as_ref() == Some(&self.directory) && it.check_base(self).is_ok()
        });
        others
    }
}

/// How the name of each file that a prune is making ends.
pub(crate) const STAGED: &str = ".stent-merging";
/// And that of a directory that it is removing.
pub(crate) const DROPPED: &str = ".stent-pruned";

/// Each directory of the folder that is or may be a backup, in no order. Links are not followed.
pub(crate) fn scan(folder: &Path) -> Result<Vec<Result<Stored, Error>>, Error> {
    let scan = || {
        let mut found = Vec::new();
        for entry in fs::read_dir(folder.canonicalize()?)? {
            let entry = entry?;
            let (name, directory) = (entry.file_name(), entry.path());
            let name = name.to_string_lossy();
            let is_passing =
                name.starts_with('.') && (name.contains(".partial-") || name.ends_with(DROPPED));
            if !is_passing && entry.file_type()?.is_dir() {
                let manifest =
                    check_open(&directory).and_then(|()| Manifest::of_unstarted(&directory));
                let manifest = manifest.transpose();
                found.extend(manifest.map(|manifest| {
                    manifest.map(|manifest| Stored {
                        directory,
                        manifest,
                    })
                }));
            }
        }
        io::Result::Ok(found)
    };
    scan().map_err(|error| Error::unreadable(folder, &error))
}

/// A directory that is closed to this user is somebody else's business, unless root made it: only
/// root can have built on this user's backups.
fn check_open(directory: &Path) -> Result<(), Error> {
    let is_closed = (directory.join(crate::MANIFEST).metadata())
        .is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied);
    let is_roots = || directory.metadata().is_ok_and(|it| it.uid() == 0);
    match is_closed && is_roots() && !directory.ends_with("lost+found") {
        true => Err(Error::config(format_args!(
            "{} belongs to root, and may be a backup that builds on others; give it to this user \
             with `chown -R`",
            directory.display()
        ))),
        false => Ok(()),
    }
}

pub(crate) fn oldest_first(mut backups: Vec<Stored>) -> Vec<Stored> {
    backups.sort_by_cached_key(|it| (it.manifest.order(), it.name()));
    backups
}

/// Oldest first. It leaves out any whose manifest is damaged.
pub fn backups_in(folder: &Path) -> Result<Vec<Stored>, Error> {
    Ok(oldest_first(scan(folder)?.into_iter().flatten().collect()))
}

/// The VM's last backup in the folder.
pub fn newest(folder: &Path, vm: Uuid) -> Result<Option<Stored>, Error> {
    let mut backups = backups_in(folder)?.into_iter();
    Ok(backups.rfind(|it| it.manifest.vm == Some(vm)))
}
