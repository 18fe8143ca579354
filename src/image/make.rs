//! Making an image: empty, over a backing file, or as a copy.

use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::FileTypeExt;
use std::path::{self, PathBuf};

use stent_block::{Image, MakeError};
use stent_sandbox::Rights;
use stent_vmm::{confined, relay};

use super::{BackingFile, Description, Format, Sectors, cannot_open, describe};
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
    /// Trust it, and read the backing files, parents or VMDK parts that it names, wherever they are.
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

    /// Like [`describe`], but if the image is trusted, it checks all the files that it names.
    pub fn describe(&self, sandbox: Sandbox) -> Result<Description, Error> {
        confined(sandbox, Rights::default(), || {
            Description::of_chain(&self.path, self.format, self.backing)
                .map_err(|error| cannot_open(error, "--format"))
        })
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

    /// Makes it a copy of `source`, leaving out the zeros. A snapshot is merged with its parents.
    /// `progress` runs on the calling thread. A copy that is called off leaves nothing behind, unless it
    /// was to a device. See [`Description::sectors_to_set`] before a VM uses the copy.
    pub fn convert(
        &self,
        source: &Source,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Description, Error> {
        let mut sectors = None;
        let mut made = relay(&mut progress, |relay| {
            self.make(|| {
                let image = Image::open_source(&source.path, source.format, source.backing)
                    .and_then(|image| image.check_backing().map(|()| image))
                    .map_err(|error| cannot_open(error, "--from"))?;
                let tell = |done| match relay.tell("converting", done, image.size()) {
                    Ok(()) => ControlFlow::Continue(()),
                    Err(_) => ControlFlow::Break(()),
                };
                let made = self.options(None).convert(&image, &self.path, tell);
                sectors = image.sectors();
                made.map_err(|error| cannot_make(error, "--format"))
            })
        })?;
        made.sectors_to_set = sectors.and_then(|sectors| sectors_to_set(sectors, &made));
        if let Some(sectors) = made.sectors_to_set {
            tracing::warn!(
                "the copy doesn't record the source's sectors; give the disk `sector-size={}` in \
                 the VM's settings",
                sectors.key()
            );
        }
        Ok(made)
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
            physical_sector_size: None,
            backing,
            replace: self.force,
        }
    }
}

/// The source's sectors, unless a guest will see them on the copy anyway.
fn sectors_to_set(source: Sectors, copy: &Description) -> Option<Sectors> {
    let seen = match copy.physical_sector_size {
        Some(physical) => Some((copy.sector_size, physical)),
        // A device has its own.
        None => (copy.space_used).map(|_| {
            (
                Sectors::EMULATED_512.logical,
                Sectors::EMULATED_512.physical,
            )
        }),
    };
    (seen != Some((source.logical, source.physical))).then_some(source)
}

pub(crate) fn cannot_make(error: MakeError, format_flag: &str) -> Error {
    let kind = match error {
        MakeError::Open(error) => return cannot_open(error, format_flag),
        MakeError::Refused { .. } => ErrorKind::Config,
        MakeError::Io(ref it) if it.cause.kind() == io::ErrorKind::InvalidData => ErrorKind::Config,
        MakeError::Failed { .. } | MakeError::Io(_) => ErrorKind::Host,
        MakeError::Cancelled => ErrorKind::Cancelled,
    };
    Error::new(kind, error)
}
