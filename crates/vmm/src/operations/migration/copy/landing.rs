//! Where a copied disk goes. The destination's own settings say that, and whatever is there already
//! decides whether it is copied at all.
//!
//! A file is made under another name, and takes its own at the handover. A device is filled in place.
//! Until the guest has arrived, a [`Note`] keeps any VM from starting on either.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{self, Path, PathBuf};

use stent_block::{Fencing, Format, Image, LinkedClone, NewImage, OpenOptions};

use super::super::disks::has_file_lock;
use super::super::stock::StockedDisk;
use super::is_blank;
use crate::carry::stale::{Identity, Note, StaleContents};
use crate::directory::leftovers::Leftover;
use crate::error::Explain;
use crate::files::sync_directory_of;
use crate::resources::open;
use crate::spec::{Descriptors, DiskSpec};
use crate::{Error, SectorSize};

/// As much as any format holds.
const LARGEST_DISK: u64 = 256 << 40;
const MOST_LINKS: usize = 40;

/// Dropping it before it is [kept](Self::keep) undoes what can be undone.
pub(super) struct Landing {
    note: Note,
    /// A device has none.
    file: Option<NewFile>,
    is_kept: bool,
}

struct NewFile {
    partial: PathBuf,
    path: PathBuf,
    identity: Identity,
    /// The stale copy that it replaces, which this keeps from writers.
    old: Option<Image>,
    old_note: Option<StaleContents>,
    _leftover: Leftover,
}

impl Landing {
    /// Gives nothing for a disk that both hosts reach. A new file comes with its descriptor.
    pub fn prepare(
        disk: &DiskSpec,
        theirs: &StockedDisk,
        directory: Option<&Path>,
    ) -> Result<Option<(Self, Option<File>)>, Error> {
        if disk.file.is_some() {
            return Err(refusal(
                disk,
                "it came as a descriptor; name it by its path",
            ));
        } else if theirs.size > LARGEST_DISK {
            let why = "it has more than 256 TiB; put it on storage that both hosts reach";
            return Err(refusal(disk, why));
        }
        let found = match disk.path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other.map_err(|error| Error::unreadable("disk", &disk.path, &error))?),
        };
        let old = match found {
            Some(found) if !found.is_file() => {
                let here = open::image(&Descriptors::default(), disk, true, Fencing::Auto)?;
                let identity = (theirs.device.as_ref()).and_then(|it| it.identity.as_deref());
                if is_in_use(&here) || identity.is_some() && here.identity() == identity {
                    return Ok(None);
                }
                return Self::on_device(disk, &here, theirs, directory).map(|it| Some((it, None)));
            }
            Some(found) if found.len() != 0 => match is_in_use(&look_at(disk, true)?) {
                true => return Ok(None),
                false => Some(hold_stale_copy(disk)?),
            },
            _ => None,
        };
        let (this, file) = Self::in_file(disk, theirs.size, old, directory)?;
        Ok(Some((this, Some(file))))
    }

    fn on_device(
        disk: &DiskSpec,
        here: &Image,
        theirs: &StockedDisk,
        directory: Option<&Path>,
    ) -> Result<Self, Error> {
        let (size, needed) = (here.size(), theirs.size);
        let Some(note) = Note::of(here, directory) else {
            let why = "only a VM with a directory can have a device filled; give it one";
            return Err(refusal(disk, why));
        };
        if here.format() != Format::Raw {
            let why = "a device takes only a raw copy; remove its `format`";
            return Err(refusal(disk, why));
        } else if size != needed {
            let why = format_args!("it has {size} bytes; give it the disk's {needed}");
            return Err(refusal(disk, why));
        }
        let is_blank = is_blank(here).map_err(|error| refusal(disk, error))?;
        let is_another = theirs.device.as_ref().is_none_or(|theirs| {
            theirs.has_file_lock && has_file_lock(here)
                || theirs.identity.is_some() && here.identity().is_some()
                || is_blank && !theirs.is_blank
        });
        if !is_another {
            let why = "nothing tells it from the source's own device. If it is that one, migrate \
                       without `--copy-disks`; if not, erase it with `blkdiscard -z`";
            return Err(refusal(disk, why));
        } else if !is_blank && !note.describes(here) {
            let why = "it holds data; if you don't need that, erase it with `blkdiscard -z`";
            return Err(refusal(disk, why));
        }
        Ok(Self {
            note,
            file: None,
            is_kept: false,
        })
    }

    fn in_file(
        disk: &DiskSpec,
        size: u64,
        old: Option<Image>,
        directory: Option<&Path>,
    ) -> Result<(Self, File), Error> {
        let failed = |error| unwritable(&disk.path, &error);
        let path = resolve(&disk.path).map_err(failed)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let partial = path.with_file_name(format!(".{name}.partial"));
        let format = format_of(disk);
        let is_4kn = format == Format::Vhdx && disk.sector_size == Some(SectorSize::Native4K);
        let is_512n = format == Format::Vhdx && disk.sector_size == Some(SectorSize::Native512);
        let new = NewImage {
            format: Some(format),
            sector_size: is_4kn.then_some(4096),
            physical_sector_size: is_512n.then_some(512),
            // An attempt that was killed has left one, which a link is not.
            replace: !partial.is_symlink(),
            ..NewImage::default()
        };
        let leftover = Leftover::record(directory, &partial);
        new.create(&partial, Some(size)).map_err(Error::config)?;
        let file = File::options().read(true).write(true).open(&partial);
        let file = file.map_err(failed)?;
        let identity = Identity::of_file(&file.metadata().map_err(failed)?);
        if let Ok(replaced) = path.metadata() {
            // Only root can give a file away.
            _ = fchown(&file, Some(replaced.uid()), Some(replaced.gid()));
            _ = file.set_permissions(replaced.permissions());
        }
        let note = Note::beside(&path);
        let new = NewFile {
            old_note: note.read().filter(|_| old.is_some()),
            partial,
            path,
            identity,
            old,
            _leftover: leftover,
        };
        let this = Self {
            note,
            file: Some(new),
            is_kept: false,
        };
        Ok((this, file))
    }

    pub fn is_device(&self) -> bool {
        self.file.is_none()
    }

    /// Comes before the first write, once the copy is locked.
    pub fn begin(&mut self) -> Result<(), Error> {
        let noted = match &mut self.file {
            None => self.note.expect(Identity::Device, false),
            Some(file) => {
                // The note is about to stop describing a copy that never had the guest.
                let old = file.old_note.as_ref().zip(file.old.as_ref());
                if old.is_some_and(|(note, old)| note.is_filling(old)) {
                    fs::remove_file(&file.path).map_err(|it| unwritable(&file.path, &it))?;
                    (file.old, file.old_note) = (None, None);
                }
                self.note.expect(file.identity, file.old.is_some())
            }
        };
        noted.map_err(|error| unwritable(self.note.path(), &error))
    }

    /// Gives a whole and durable copy its name.
    pub fn install(&self) -> Result<(), Error> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let is_free = match (&file.old, file.path.symlink_metadata()) {
            (_, Err(_)) => true,
            (Some(old), Ok(found)) => Identity::of(old) == Some(Identity::of_file(&found)),
            (None, Ok(found)) => found.is_file() && found.len() == 0,
        };
        if !is_free || !file.has_name(&file.partial) {
            return Err(Error::config(format_args!(
                "something has replaced {} or its copy during the migration; start that again",
                file.path.display()
            )));
        }
        let renamed = fs::rename(&file.partial, &file.path);
        renamed.map_err(|error| unwritable(&file.path, &error))
    }

    pub fn sync_name(&self) -> Result<(), Error> {
        self.file.as_ref().map_or(Ok(()), |NewFile { path, .. }| {
            sync_directory_of(path).map_err(|error| unwritable(path, &error))
        })
    }

    /// The guest has the disk. Dropping this is then the slow rest.
    pub fn keep(&mut self) {
        self.is_kept = true;
        if let Err(error) = fs::remove_file(self.note.path()) {
            let note = self.note.path().display();
            tracing::warn!("cannot remove {note}: {error}; do that before the next start");
        }
    }
}

impl NewFile {
    fn has_name(&self, name: &Path) -> bool {
        (name.symlink_metadata()).is_ok_and(|it| Identity::of_file(&it) == self.identity)
    }
}

impl Drop for Landing {
    fn drop(&mut self) {
        if self.is_kept {
            _ = sync_directory_of(self.note.path());
            return;
        }
        // A device that is half filled keeps its note.
        let Some(file) = &self.file else { return };
        let mut names = [&file.partial, &file.path].into_iter();
        let name = names.find(|it| file.has_name(it));
        if name.is_none_or(|it| fs::remove_file(it).is_err()) {
            return;
        }
        match &file.old_note {
            Some(contents) if file.path.exists() => _ = self.note.write(contents),
            _ if file.old.is_none() || !file.path.exists() => _ = fs::remove_file(self.note.path()),
            _ => {}
        }
    }
}

fn format_of(disk: &DiskSpec) -> Format {
    let named = || disk.path.extension()?.to_str()?.parse().ok();
    disk.format.or_else(named).unwrap_or(Format::Raw)
}

/// Refuses a copy whose next cold start, by the host's `own` settings, would show other sectors.
pub(super) fn check_sectors(disk: &DiskSpec, own: &[DiskSpec]) -> Result<(), Error> {
    let is_4kn = |it: &DiskSpec| it.sector_size == Some(SectorSize::Native4K);
    let forgets = own.iter().any(|it| it.path == disk.path && !is_4kn(it));
    match is_4kn(disk) && forgets && format_of(disk) != Format::Vhdx {
        true => Err(refusal(
            disk,
            "the guest has 4Kn sectors, which only VHDX records; add `sector-size = \"4kn\"` to it",
        )),
        false => Ok(()),
    }
}

/// If that is not by the source, the handover fails to take the lock.
fn is_in_use(image: &Image) -> bool {
    image.has_another_writer() == Some(true)
}

/// Opens a file for reading, whatever it holds. Unless it is `dormant`, that keeps writers out.
fn look_at(disk: &DiskSpec, dormant: bool) -> Result<Image, Error> {
    let options = OpenOptions {
        read_only: true,
        format: Some(Format::Raw),
        dormant,
        ..OpenOptions::default()
    };
    Image::open(&disk.path, &options).map_err(Explain::explain)
}

/// Refuses any other file.
fn hold_stale_copy(disk: &DiskSpec) -> Result<Image, Error> {
    let old = look_at(disk, false)?;
    if LinkedClone::all(&disk.path).is_ok_and(|clones| !clones.is_empty()) {
        return Err(refusal(disk, "linked clones read it; name another file"));
    }
    match Note::of(&old, None).is_some_and(|note| note.describes(&old)) {
        true => Ok(old),
        false => Err(refusal(
            disk,
            "it exists, and is not known to be a stale copy. If it is the source's own file, use \
             storage whose locks work between hosts; if not, move it away",
        )),
    }
}

/// The file that `path` would lead to, which need not exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut path = path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let place = path.parent().zip(path.file_name());
        let (parent, name) = place.ok_or(io::ErrorKind::InvalidFilename)?;
        match fs::read_link(&path) {
            Ok(target) => path = parent.join(target),
            Err(_) => return Ok(parent.canonicalize()?.join(name)),
        }
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}

fn refusal(disk: &DiskSpec, why: impl Display) -> Error {
    let path = disk.path.display();
    Error::config(format_args!("cannot copy a disk to {path}, as {why}"))
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::config(format_args!(
        "cannot make {}: {error}; check that its directory exists, has room and is writable",
        path.display()
    ))
}
