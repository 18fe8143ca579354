//! The `[[disk]]` and `[[cdrom]]` tables.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use stent_block::Format;

use super::field::Device;
use super::section::Section;
use super::value::flag_text;
use super::{CdromSpec, Descriptors, DiskSpec, options};
use crate::Error;

/// A disk: an image file or a block device. It parses from `PATH[,key=value]...`, as `--disk` does.
#[derive(Clone, Debug)]
#[must_use]
pub struct Disk(pub(crate) DiskSpec, pub(crate) Descriptors);

/// How an image file stores its disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiskFormat {
    /// Byte for byte, as a block device does.
    Raw,
    /// QEMU's.
    Qcow2,
    /// Hyper-V's, fixed or dynamic.
    Vhdx,
    /// Hyper-V's older one and Azure's, fixed or dynamic.
    Vhd,
}

impl Disk {
    /// A writable disk. Its format follows from its extension.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(
            DiskSpec {
                path: path.into(),
                ..DiskSpec::default()
            },
            Descriptors::default(),
        )
    }

    /// Takes the file as a raw image, whatever its name and its contents suggest.
    pub fn raw(self) -> Self {
        self.format(DiskFormat::Raw)
    }

    /// Takes the file to have this format, whatever its name.
    pub fn format(mut self, format: DiskFormat) -> Self {
        self.0.format = Some(match format {
            DiskFormat::Raw => Format::Raw,
            DiskFormat::Qcow2 => Format::Qcow2,
            DiskFormat::Vhdx => Format::Vhdx,
            DiskFormat::Vhd => Format::Vhd,
        });
        self
    }

    /// Makes its relative paths start in `directory`.
    pub fn relative_to(mut self, directory: impl AsRef<Path>) -> Self {
        for (_, path) in self.0.paths() {
            *path = directory.as_ref().join(&*path).components().collect();
        }
        self
    }
}

impl FromStr for Disk {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        options::after_path(text).map(|spec| Self(spec, Descriptors::default()))
    }
}

impl Device for DiskSpec {
    fn from_flag(text: &str) -> Result<Self, Error> {
        options::after_path(text)
    }
}

/// The text that the disk parses from. Of a path that is not UTF-8, it has only a likeness.
impl fmt::Display for Disk {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.0.path.display())?;
        let mut keys = self.0.write().into_iter().filter(|(key, _)| key != "path");
        keys.try_for_each(|(key, value)| write!(formatter, ",{key}={}", flag_text(&value)))
    }
}

/// A CD drive, with an ISO image in it or empty. It parses from `PATH[,key=value]...`, as `--cdrom`
/// does, where the path `none` leaves it empty.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cdrom(pub(super) CdromSpec, pub(super) Descriptors);

impl Cdrom {
    /// A drive on SATA, which an installer can read without a driver.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(
            CdromSpec {
                path: Some(path.into()),
                ..CdromSpec::default()
            },
            Descriptors::default(),
        )
    }

    /// Like [`Cdrom::new`], for a drive that gets its disc from [`Vm::change_cd`](crate::Vm::change_cd).
    pub fn empty() -> Self {
        Self(CdromSpec::default(), Descriptors::default())
    }
}

impl FromStr for Cdrom {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        CdromSpec::from_flag(text).map(|spec| Self(spec, Descriptors::default()))
    }
}

impl Device for CdromSpec {
    fn from_flag(text: &str) -> Result<Self, Error> {
        let mut cdrom: Self = options::after_path(text)?;
        cdrom.path.take_if(|path| path.as_os_str() == "none");
        Ok(cdrom)
    }
}
