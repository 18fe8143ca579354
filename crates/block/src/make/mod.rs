//! Making an image: empty, or as a copy of another.

mod copy;
mod draft;
mod inflate;
mod stream;

use std::fmt::Display;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use thiserror::Error;

use crate::error::{check_whole, invalid};
use crate::host::{Host, data_runs};
use crate::image::file;
use crate::raw::RawFile;
use crate::{
    BackingFile, Format, Image, IoError, OpenError, OpenErrorKind, OpenOptions, SECTOR_SIZE,
    Sectors, format, qcow2, vhd, vhdx,
};
use draft::Draft;
pub use stream::{Converted, Stream};

const LARGE_SECTOR: u32 = 4096;

/// What kind of image to make.
#[derive(Clone, Debug, Default)]
pub struct NewImage {
    /// Without one, the extension decides, and one that names no format means raw.
    pub format: Option<Format>,
    /// For VHDX and VHD: give every block its place at once. The file is still sparse.
    pub fixed: bool,
    /// For qcow2 and VHDX: the unit of allocation.
    pub cluster_size: Option<u64>,
    /// For VHDX: 512 or 4096.
    pub sector_size: Option<u32>,
    /// For VHDX: 512 or 4096. A copy has its source's by default, and others 4096.
    pub physical_sector_size: Option<u32>,
    /// For an empty qcow2 image. Without a format, the backing file's extension decides.
    pub backing: Option<BackingFile>,
    /// Replace whatever has the name, unless it is in use.
    pub replace: bool,
}

/// No image was made. Unless it was to be on a device, everything is as it was.
#[derive(Debug, Error)]
pub enum MakeError {
    #[error("cannot make {}: {reason}", path.display())]
    Refused { path: PathBuf, reason: String },
    #[error("cannot make {}: {cause}; {}", path.display(), remedy(cause))]
    Failed { path: PathBuf, cause: io::Error },
    #[error("it was called off while converting")]
    Cancelled,
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Io(#[from] IoError),
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "free space on the host, or raise the quota"
        }
        io::ErrorKind::FileTooLarge => "use a file system that allows so long a file",
        _ => "check the host's storage and its kernel log",
    }
}

fn refused(path: &Path, reason: impl Display) -> MakeError {
    MakeError::Refused {
        path: path.into(),
        reason: reason.to_string(),
    }
}

fn failed(path: &Path, cause: io::Error) -> MakeError {
    use io::ErrorKind::*;
    match cause.kind() {
        InvalidInput if cause.raw_os_error().is_none() => refused(path, cause),
        AlreadyExists => refused(path, "it exists; choose another name, or add `--force`"),
        NotFound | NotADirectory | PermissionDenied | ReadOnlyFilesystem | InvalidFilename => {
            let remedy = "choose a name in a directory that exists and is writable";
            refused(path, format_args!("{}; {remedy}", cause.kind()))
        }
        _ => MakeError::Failed {
            path: path.into(),
            cause,
        },
    }
}

impl NewImage {
    /// Makes an empty image, and returns its format. Without a size, it takes its backing file's.
    pub fn create(&self, path: &Path, size: Option<u64>) -> Result<Format, MakeError> {
        let format = self.check(path)?;
        let mut new = self.clone();
        let mut base = None;
        if let Some(backing) = &mut new.backing {
            let options = OpenOptions {
                read_only: true,
                backing: true,
                format: backing.format,
                ..OpenOptions::default()
            };
            let image = base.insert(Image::open(backing.path_from(path), &options)?);
            backing.format = Some(image.format());
            if backing.has_protocol() {
                backing.name = Path::new(".").join(&backing.name);
            }
        }
        let size = size.or(base.as_ref().map(Image::size));
        let size = size.ok_or_else(|| refused(path, "it has no size; give one, such as `80G`"))?;
        new.make(path, format, size, base.as_ref(), |_| Ok(()))?;
        Ok(format)
    }

    /// Copies a disk, leaving out its zeros, and returns the copy's format. `progress` is told how
    /// much of the disk is done, and may call the work off. A device can be the target of a raw copy,
    /// with `replace`.
    pub fn convert(
        &self,
        source: &Image,
        path: &Path,
        progress: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<Format, MakeError> {
        let format = self.check_copy(path)?;
        if path
            .metadata()
            .is_ok_and(|it| it.file_type().is_block_device())
        {
            self.convert_to_device(source, path, format, progress)?;
            return Ok(format);
        }
        let mut new = self.keeping(format, source.sectors());
        if format == Format::Vhdx {
            new.sector_size = new.sector_size.or(source.logical_block_size());
        }
        new.make_copy(path, format, source.size(), Some(source), |target| {
            copy::copy(source, target, copy::Gaps::Skip, progress)
        })?;
        Ok(format)
    }

    /// Makes an image of the pieces that `fill` writes, by their offsets, leaving out their zeros.
    /// `fill` calls the work off by breaking, as it must once a write has.
    pub fn fill(
        &self,
        path: &Path,
        size: u64,
        sectors: Option<Sectors>,
        fill: impl FnOnce(&mut dyn FnMut(u64, &[u8]) -> ControlFlow<()>) -> ControlFlow<()>,
    ) -> Result<(), MakeError> {
        let format = self.check_copy(path)?;
        (self.keeping(format, sectors)).make_copy(path, format, size, None, |image| {
            let mut written = Ok(());
            let filled = fill(&mut |offset, bytes| {
                written = (data_runs(bytes).into_iter())
                    .try_for_each(|run| image.write_at(offset + run.start as u64, &bytes[run]));
                match written {
                    Ok(()) => ControlFlow::Continue(()),
                    Err(_) => ControlFlow::Break(()),
                }
            });
            written?;
            match filled {
                ControlFlow::Continue(()) => Ok(image.flush()?),
                ControlFlow::Break(()) => Err(MakeError::Cancelled),
            }
        })
    }

    /// With the source's sectors, if the format records any and no others were asked for.
    fn keeping(&self, format: Format, sectors: Option<Sectors>) -> Self {
        let mut new = self.clone();
        if let Some(sectors) = sectors.filter(|_| format == Format::Vhdx) {
            new.sector_size.get_or_insert(sectors.logical);
            new.physical_sector_size.get_or_insert(sectors.physical);
        }
        new
    }

    fn make_copy(
        &self,
        path: &Path,
        format: Format,
        size: u64,
        source: Option<&Image>,
        fill: impl FnOnce(&Image) -> Result<(), MakeError>,
    ) -> Result<(), MakeError> {
        self.make(path, format, size, source, |draft| {
            let options = OpenOptions {
                format: Some(format),
                ..OpenOptions::default()
            };
            // The draft's name would mean nothing.
            fill(&Image::open(draft, &options)?).map_err(|error| match error {
                MakeError::Io(error) if error.path == draft => failed(path, error.cause),
                other => other,
            })
        })
    }

    fn convert_to_device(
        &self,
        source: &Image,
        path: &Path,
        format: Format,
        progress: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<(), MakeError> {
        if format != Format::Raw {
            return Err(refused(path, "a device takes only a raw copy; name a file"));
        } else if !self.replace {
            return Err(refused(
                path,
                "it is a device; add `--force` to overwrite it",
            ));
        }
        let options = OpenOptions {
            format: Some(format),
            ..OpenOptions::default()
        };
        let target = Image::open(path, &options)?;
        let (size, needed) = (target.size(), source.size());
        if size < needed {
            let reason = format!("it has {size} bytes and the disk has {needed}; extend it");
            return Err(refused(path, reason));
        }
        copy::copy(source, &target, copy::Gaps::Zero, progress)
    }

    fn check_copy(&self, path: &Path) -> Result<Format, MakeError> {
        let format = self.check(path)?;
        if self.backing.is_some() {
            return Err(refused(path, "a copy is whole; give it no backing file"));
        }
        Ok(format)
    }

    /// Returns the format, if it and the other wishes go together.
    fn check(&self, path: &Path) -> Result<Format, MakeError> {
        const USE_OURS: &str = "use raw, qcow2, vhdx or vhd";
        let named = format::from_extension(path);
        let format = match (self.format, named) {
            (Some(format), Ok(Some(named))) if format != named => {
                let key = format.key();
                let reason = format!("its name says {named}, and not {format}; end it in .{key}");
                return Err(refused(path, reason));
            }
            (_, Err(_)) => {
                return Err(refused(
                    path,
                    format_args!("stent can't write that format; {USE_OURS}"),
                ));
            }
            (format, Ok(named)) => format.or(named).unwrap_or(Format::Raw),
        };
        let sector_size = self.sector_size.unwrap_or(SECTOR_SIZE as u32);
        let reason = if format == Format::Vmdk {
            &format!("stent only reads VMDK; {USE_OURS}")
        } else if self.fixed && !matches!(format, Format::Vhdx | Format::Vhd) {
            "only VHDX and VHD have a fixed kind; leave out `--fixed`"
        } else if self.cluster_size.is_some() && !matches!(format, Format::Qcow2 | Format::Vhdx) {
            "only qcow2 and VHDX have a choice of clusters; leave out `--cluster-size`"
        } else if !(self.physical_sector_size.iter().chain([&sector_size]))
            .all(|size| [SECTOR_SIZE as u32, LARGE_SECTOR].contains(size))
        {
            "no disk has such sectors; use 512 or 4096"
        } else if sector_size == LARGE_SECTOR && format != Format::Vhdx {
            "only VHDX records a sector size; leave out `--sector-size`, and give the disk \
             `sector-size=4kn` in the VM's settings"
        } else if self.backing.is_some() && format != Format::Qcow2 {
            "only qcow2 can have a backing file; end the name in .qcow2"
        } else {
            return Ok(format);
        };
        Err(refused(path, reason))
    }

    fn make(
        &self,
        path: &Path,
        format: Format,
        size: u64,
        source: Option<&Image>,
        fill: impl FnOnce(&Path) -> Result<(), MakeError>,
    ) -> Result<(), MakeError> {
        let failed = |cause| failed(path, cause);
        check_whole(size, self.sector_size.map_or(SECTOR_SIZE, u64::from)).map_err(failed)?;
        // It stays locked until it has been replaced.
        let (target, old) = self.claim(path, source)?;
        let draft = Draft::beside(&target).map_err(failed)?;
        let file = draft.file.try_clone().map_err(failed)?;
        self.write_empty(&Host::new(RawFile::new(file, 0, false, None)), format, size)
            .map_err(failed)?;
        fill(&draft.path())?;
        let replaced = old.as_ref().and_then(|_| target.metadata().ok());
        draft.publish(&target, replaced).map_err(failed)
    }

    fn write_empty(&self, host: &Host, format: Format, size: u64) -> io::Result<()> {
        match format {
            Format::Qcow2 => qcow2::create(host, size, self),
            Format::Vhdx => vhdx::create(host, size, self),
            Format::Vhd => vhd::create(host, size, self),
            _ if i64::try_from(size).is_err() => Err(invalid("no file is so long; ask for less")),
            _ => host.set_length(size),
        }
    }

    /// The name to give the image, and whatever has that name now: with its lock, unless it is empty.
    fn claim(
        &self,
        path: &Path,
        source: Option<&Image>,
    ) -> Result<(PathBuf, Option<Option<RawFile>>), MakeError> {
        if path.symlink_metadata().is_err() {
            return Ok((path.into(), None));
        }
        let Some(existing) = path.metadata().ok().filter(|it| it.is_file()) else {
            return Err(refused(
                path,
                "it exists, and is no file; choose another name",
            ));
        };
        let mut chain = std::iter::successors(source, |image| image.backing());
        if chain.any(|image| {
            let metadata = image.raw().file().metadata();
            metadata.is_ok_and(|it| (it.dev(), it.ino()) == (existing.dev(), existing.ino()))
        }) {
            return Err(refused(
                path,
                "it is what the image is made from; choose another name",
            ));
        }
        if !self.replace {
            return Err(failed(path, io::ErrorKind::AlreadyExists.into()));
        }
        let lock = match file::open(path, &OpenOptions::default()) {
            Ok(file) => Some(file),
            Err(OpenErrorKind::Empty) => None,
            Err(kind) => {
                let path = path.into();
                return Err(OpenError { path, kind }.into());
            }
        };
        // A link to an image goes on pointing at it.
        let target = path.canonicalize().map_err(|cause| failed(path, cause))?;
        Ok((target, Some(lock)))
    }
}
