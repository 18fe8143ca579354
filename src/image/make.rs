//! Making an image: empty, over a backing file, or as a copy.

use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::FileTypeExt;
use std::path::{self, PathBuf};

use stent_block::{Image, MakeError, SECTOR_SIZE};
use stent_sandbox::Rights;
use stent_vmm::{confined, relay};

use super::{BackingFile, Description, Format, cannot_open, describe};
use crate::{Error, ErrorKind, Progress, Sandbox, Size};

/// An image to make. It is sparse, only its owner can read it, and it appears whole or not at all.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewImage {
    /// Its name.
    pub path: PathBuf,
    /// Without one, the extension decides, and one that names no format means raw.
    pub format: Option<Format>,
    /// For VHDX and VHD: the fixed kind, not the dynamic one.
    pub fixed: bool,
    /// The unit of allocation: by default 64K for qcow2, and 32M for VHDX.
    pub cluster_size: Option<Size>,
    /// For VHDX: 512 or 4096. A copy has its source's by default.
    pub sector_size: Option<u32>,
    /// Replace a file of that name unless it is in use, or let a raw copy overwrite a block device.
    pub force: bool,
    /// What confines the work. It is off by default.
    pub sandbox: Sandbox,
}

/// An image or a block device to make another from. It is never changed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// Its name.
    pub path: PathBuf,
    /// Without one, the extension decides. Contents never do.
    pub format: Option<Format>,
    /// Trust it, and read the backing files or VMDK parts that it names, wherever they are.
    pub backing: bool,
}

impl Source {
    /// One that is not trusted, in the format that its name says.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            format: None,
            backing: false,
        }
    }
}

impl NewImage {
    /// One with the defaults of the format that its name says.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            format: None,
            fixed: false,
            cluster_size: None,
            sector_size: None,
            force: false,
            sandbox: Sandbox::Off,
        }
    }

    /// Makes it empty.
    pub fn create(&self, size: Size) -> Result<Description, Error> {
        self.create_over(None, Some(size))
    }

    /// Makes it a qcow2 overlay, by default as large as its backing file. A relative name for that
    /// starts at the overlay's directory. A VM needs [`Disk::backing`](crate::Disk::backing) for it.
    pub fn overlay(
        &self,
        backing: impl Into<PathBuf>,
        backing_format: Option<Format>,
        size: Option<Size>,
    ) -> Result<Description, Error> {
        self.create_over(Some(BackingFile::new(backing, backing_format)), size)
    }

    /// Makes it a copy of `source`, leaving out the zeros. `progress` runs on the calling thread. A
    /// copy that is called off leaves nothing behind, unless it was to a device.
    pub fn convert(
        &self,
        source: &Source,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Description, Error> {
        relay(&mut progress, |relay| {
            self.make(|| {
                let image = Image::open_source(&source.path, source.format, source.backing)
                    .and_then(|image| image.check_backing().map(|()| image))
                    .map_err(|error| cannot_open(error, "--from"))?;
                let tell = |done| match relay.tell("converting", done, image.size()) {
                    Ok(()) => ControlFlow::Continue(()),
                    Err(_) => ControlFlow::Break(()),
                };
                let made = self.options(None).convert(&image, &self.path, tell);
                let format = made.map_err(|error| cannot_make(error, "--format"))?;
                self.warn_of_lost_sectors(&image, format);
                Ok(format)
            })
        })
    }

    fn create_over(
        &self,
        backing: Option<BackingFile>,
        size: Option<Size>,
    ) -> Result<Description, Error> {
        self.make(|| {
            let made = (self.options(backing)).create(&self.path, size.map(Size::bytes));
            made.map_err(|error| cannot_make(error, "--backing-format"))
        })
    }

    fn make(
        &self,
        work: impl FnOnce() -> Result<Format, Error> + Send,
    ) -> Result<Description, Error> {
        let rights = Rights {
            writable: &[&self.destination()],
            ..Rights::default()
        };
        let format = confined(self.sandbox, rights, work)?;
        describe(&self.path, Some(format), self.sandbox)
    }

    /// A device is written in place. A file is drafted beside the one that it replaces.
    fn destination(&self) -> PathBuf {
        let path = (self.path.canonicalize()).or_else(|_| path::absolute(&self.path));
        let mut path = path.unwrap_or_default();
        if !(path.metadata()).is_ok_and(|it| it.file_type().is_block_device()) {
            path.pop();
        }
        path
    }

    fn options(&self, backing: Option<BackingFile>) -> stent_block::NewImage {
        stent_block::NewImage {
            format: self.format,
            fixed: self.fixed,
            cluster_size: self.cluster_size.map(Size::bytes),
            sector_size: self.sector_size,
            backing,
            replace: self.force,
        }
    }

    fn warn_of_lost_sectors(&self, source: &Image, format: Format) {
        if let Some(sector) = source.logical_block_size()
            && u64::from(sector) > SECTOR_SIZE
            && (format != Format::Vhdx || self.sector_size.is_some_and(|it| it != sector))
        {
            tracing::warn!(
                "the source has {sector}-byte sectors, which the copy doesn't record; give the disk \
                 `sector-size=4kn` in the VM's settings"
            );
        }
    }
}

fn cannot_make(error: MakeError, format_flag: &str) -> Error {
    let kind = match error {
        MakeError::Open(error) => return cannot_open(error, format_flag),
        MakeError::Refused { .. } => ErrorKind::Config,
        MakeError::Io(ref it) if it.cause.kind() == io::ErrorKind::InvalidData => ErrorKind::Config,
        MakeError::Failed { .. } | MakeError::Io(_) => ErrorKind::Host,
        MakeError::Cancelled => ErrorKind::Cancelled,
    };
    Error::new(kind, error)
}
