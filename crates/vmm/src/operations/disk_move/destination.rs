//! The disk's new file or device, which can't be taken for the disk until it is whole.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use stent_block::{Fencing, Format, Image, MakeError, NewImage, OpenOptions};
use tempfile::TempPath;
use uuid::Uuid;

use super::source::Source;
use super::{DiskMove, device};
use crate::carry::stale;
use crate::directory::leftovers::{self, Leftover};
use crate::files::sync_directory_of;
use crate::operations::move_note::{DiskLocation, NotedFile};
use crate::resources::{Drive, open};
use crate::spec::DiskSpec;
use crate::{Error, ErrorKind, Explain};

/// Dropping it removes the file, unless it has been [kept](Self::keep).
pub(super) struct Destination {
    /// It goes by its final name from the start.
    pub image: Image,
    pub spec: DiskSpec,
    /// It and the source are files of one file system.
    pub is_beside_source: bool,
    /// A device has none.
    file: Option<NotedFile>,
    home: Option<PathBuf>,
    stage: DestinationStage,
    _leftover: Option<Leftover>,
}

enum DestinationStage {
    PartialFile(TempPath),
    PartialDevice,
    Published,
    Kept,
}

pub(super) fn is_device(path: &Path) -> bool {
    (path.metadata()).is_ok_and(|it| it.file_type().is_block_device())
}

impl Destination {
    /// `home` is the VM's directory.
    pub fn create(request: &DiskMove, source: &Source, home: Option<&Path>) -> Result<Self, Error> {
        let mut spec = DiskSpec {
            path: request.path.clone(),
            file: None,
            format: Some(Format::Raw),
            backing: false,
            fencing: request.fencing,
            ..source.spec.clone()
        };
        let mut this = if is_device(&request.path) {
            if request.format.is_some_and(|it| it != Format::Raw) {
                let reason = "a device takes only a raw disk; leave out `--format`";
                return Err(refused(&spec.path, reason));
            }
            let image = open(None, &spec, false)?;
            device::check(&image, source.size, request.overwrite_device)?;
            device::erase_head(&image).map_err(|error| Error::new(ErrorKind::Host, error))?;
            Self {
                image,
                spec,
                is_beside_source: false,
                file: None,
                home: home.map(Into::into),
                stage: DestinationStage::PartialDevice,
                _leftover: None,
            }
        } else {
            let partial = partial_name(&spec.path)?;
            home.into_iter().for_each(leftovers::clear);
            let leftover = Leftover::record(home, &partial);
            let partial = TempPath::try_from_path(partial);
            let partial = partial.map_err(|error| failed(&spec.path, &error))?;
            let format = make(&partial, request, source)?;
            // Any other name would leave the format to what the guest has written.
            let is_named = spec.path.extension() == Some(format.key().as_ref());
            spec.format = Some(format).filter(|_| !is_named);
            let file = open_like(&partial, source, home).map_err(|it| failed(&spec.path, &it))?;
            let metadata = file.metadata().map_err(|it| failed(&spec.path, &it))?;
            Self {
                image: open(Some(file), &spec, false)?,
                is_beside_source: source.metadata.is_file()
                    && source.metadata.dev() == metadata.dev(),
                file: Some(NotedFile::new(spec.path.clone(), &metadata)),
                spec,
                home: home.map(Into::into),
                stage: DestinationStage::PartialFile(partial),
                _leftover: Some(leftover),
            }
        };
        Drive::pin_sectors(&mut this.spec, &this.image, source.sectors);
        match this.image.size() == source.size {
            true => Ok(this),
            false => Err(refused(
                &this.spec.path,
                "that format would change the disk's size; choose another",
            )),
        }
    }

    pub fn place(&self) -> DiskLocation {
        DiskLocation {
            path: self.spec.path.clone(),
            file: self.file.clone(),
        }
    }

    /// Gives a file its name, or a device its `head`, durably. The rest must be whole.
    pub fn publish(&mut self, head: &[u8]) -> Result<(), Error> {
        self.reveal(head)?;
        // A migration may have left it, for the copy that was here before.
        let note = stale::Note::of(&self.image, self.home.as_deref());
        let Some(note) = note.as_ref().map(stale::Note::path) else {
            return Ok(());
        };
        match fs::remove_file(note) {
            Err(_) if note.symlink_metadata().is_err() => Ok(()),
            removed => (removed.and_then(|()| sync_directory_of(note)))
                .map_err(|error| failed(&self.spec.path, &error)),
        }
    }

    fn reveal(&mut self, head: &[u8]) -> Result<(), Error> {
        let path = &self.spec.path;
        match std::mem::replace(&mut self.stage, DestinationStage::Published) {
            DestinationStage::PartialFile(partial) => {
                if let Err(refusal) = partial.persist_noclobber(path) {
                    self.stage = DestinationStage::PartialFile(refusal.path);
                    return Err(failed(path, &refusal.error));
                }
                sync_directory_of(path).map_err(|error| failed(path, &error))
            }
            _ => device::write_head(&self.image, head)
                .map_err(|error| Error::new(ErrorKind::Host, error)),
        }
    }

    /// For a disk that the guest may only read, once it is published.
    pub fn make_read_only(&mut self) -> Result<(), Error> {
        (self.image.release()).map_err(|error| Error::new(ErrorKind::Host, error))?;
        open(None, &self.spec, true).map(|image| self.image = image)
    }

    pub fn keep(&mut self) {
        self.stage = DestinationStage::Kept;
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        match self.stage {
            DestinationStage::Published if self.image.is_device() => {
                _ = device::erase_head(&self.image)
            }
            DestinationStage::Published => _ = fs::remove_file(&self.spec.path),
            DestinationStage::PartialFile(_)
            | DestinationStage::PartialDevice
            | DestinationStage::Kept => {}
        }
    }
}

/// It has the same extension, which may name the format.
fn partial_name(path: &Path) -> Result<PathBuf, Error> {
    if path.symlink_metadata().is_ok() {
        return Err(failed(path, &io::ErrorKind::AlreadyExists.into()));
    } else if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
        return Err(refused(path, "there is no such device; check its name"));
    } else if Image::is_checkpoint_overlay(path) {
        return Err(refused(path, "checkpoints have such names; choose another"));
    }
    let stem = path
        .file_stem()
        .filter(|_| !path.as_os_str().as_encoded_bytes().ends_with(b"/"));
    let stem = stem.ok_or_else(|| refused(path, "that is no file's name; add one"))?;
    let (stem, unique) = (stem.to_string_lossy(), Uuid::new_v4().as_u64_pair().1);
    let stem = &stem[..stem.floor_char_boundary(100)];
    let partial = path.with_file_name(format!(".{stem}.partial-{unique:016x}"));
    Ok(partial.with_added_extension(path.extension().unwrap_or_default()))
}

fn make(partial: &Path, request: &DiskMove, source: &Source) -> Result<Format, Error> {
    let named = request.path.extension().and_then(|it| it.to_str());
    let format = request.format.or(named.and_then(|it| it.parse().ok()));
    let sectors = Some(source.sectors).filter(|_| format == Some(Format::Vhdx));
    let new = NewImage {
        format,
        sector_size: sectors.map(|it| it.logical),
        physical_sector_size: sectors.map(|it| if it.physical > 512 { 4096 } else { 512 }),
        ..NewImage::default()
    };
    let made = new.create(partial, Some(source.size));
    made.map_err(|error| match error {
        MakeError::Refused { reason, .. } => refused(&request.path, &reason),
        MakeError::Failed { cause, .. } => failed(&request.path, &cause),
        other => Error::new(ErrorKind::Host, other),
    })
}

/// Root may move the disk of a VM that its owner starts next.
fn open_like(partial: &Path, source: &Source, home: Option<&Path>) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(partial)?;
    let old = Some(source.metadata.clone()).filter(|it| it.is_file() && !source.is_read_only);
    let owner: Option<Metadata> = old.clone().or_else(|| home?.metadata().ok());
    if let Some(owner) = owner {
        let has_its_group = fchown(&file, None, Some(owner.gid())).is_ok();
        _ = fchown(&file, Some(owner.uid()), None);
        if let Some(old) = old.filter(|_| has_its_group) {
            file.set_permissions(old.permissions())?;
        }
    }
    Ok(file)
}

fn open(file: Option<File>, spec: &DiskSpec, read_only: bool) -> Result<Image, Error> {
    let options = OpenOptions {
        read_only,
        backing: false,
        shared: false,
        ..open::options(spec, false, Fencing::Auto)
    };
    Image::open_with(file, &spec.path, &options).map_err(Explain::explain)
}

fn refused(path: &Path, reason: &str) -> Error {
    let path = path.display();
    Error::config(format_args!("cannot move the disk to {path}: {reason}"))
}

fn failed(path: &Path, error: &io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::AlreadyExists => {
            return refused(
                path,
                "it exists, and a move replaces nothing; name a new file",
            );
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free space there",
        _ => "check that storage, and try again",
    };
    let path = path.display();
    let message = format_args!("cannot move the disk to {path}: {error}; {remedy}");
    Error::new(ErrorKind::Host, message)
}
