//! The `[[disk]]` and `[[cdrom]]` tables.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Deserialize;
use stent_block::{Direct, Format};

use super::value::{choice, some_parsed, switch};
use super::{Bus, DescriptorId, Descriptors, SectorSize, Size, options};
use crate::Error;

/// A disk: an image file or a block device. It parses from `PATH[,key=value]...`, as `--disk` does.
#[derive(Clone, Debug)]
#[must_use]
pub struct Disk(pub(crate) DiskSpec, pub(crate) Descriptors);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DiskSpec {
    pub path: PathBuf,
    #[serde(skip)]
    pub file: Option<DescriptorId>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub format: Option<Format>,
    #[serde(default, deserialize_with = "switch")]
    pub backing: bool,
    #[serde(default, deserialize_with = "switch")]
    pub readonly: bool,
    #[serde(default, deserialize_with = "some_parsed")]
    pub direct: Option<Direct>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub serial: Option<String>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub bus: Option<Bus>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub iops: Option<super::service::Iops>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub bandwidth: Option<super::Size>,
    #[serde(default, deserialize_with = "some_parsed")]
    #[serde(rename = "on-error", alias = "on_error")]
    pub on_error: Option<super::OnError>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub target: Option<Target>,
    #[serde(default, deserialize_with = "some_parsed")]
    #[serde(rename = "sector-size", alias = "sector_size")]
    pub sector_size: Option<SectorSize>,
    #[serde(default, deserialize_with = "some_parsed")]
    #[serde(rename = "discard-granularity", alias = "discard_granularity")]
    pub discard_granularity: Option<Size>,
    #[serde(default, deserialize_with = "switch")]
    pub shared: bool,
    pub reservations: Option<PathBuf>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub fencing: Option<Fencing>,
}

/// A drive's number on virtio-scsi.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Target(pub u8);

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = text.trim().parse().map(Self);
        number.map_err(|_| Error::config(format_args!("`{text}` is not a target; use 0 to 254")))
    }
}

impl DiskSpec {
    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.path].into_iter().chain(&mut self.reservations)
    }
}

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

/// What keeps other hosts from writing to a disk. It parses from `auto` and `external`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fencing {
    /// stent does. It reserves a whole LUN, and accepts lvmlockd's exclusive activation and a
    /// file's locks. It refuses any other storage that it can see other hosts reach.
    #[default]
    Auto,
    /// Something else does, such as a cluster manager.
    External,
}

impl FromStr for Fencing {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        choice(text, &[("auto", Self::Auto), ("external", Self::External)])
    }
}

impl fmt::Display for Fencing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Auto => "auto",
            Self::External => "external",
        })
    }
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

    /// Opens the backing files that a qcow2 image names. They could be any files of the host, so
    /// allow it only for an image that you trust.
    pub fn backing(mut self, backing: bool) -> Self {
        self.0.backing = backing;
        self
    }

    /// Refuses the guest's writes. Several VMs can then share the file.
    pub fn readonly(mut self, readonly: bool) -> Self {
        self.0.readonly = readonly;
        self
    }

    /// Whether it bypasses the host's page cache. By default a writable disk does, if its storage can.
    pub fn direct(mut self, direct: bool) -> Self {
        self.0.direct = Some(direct.into());
        self
    }

    /// What the guest knows the disk by: up to 20 ASCII letters, digits and punctuation marks.
    pub fn serial(mut self, serial: impl Into<String>) -> Self {
        self.0.serial = Some(serial.into());
        self
    }

    /// The controller that it is attached to: virtio-scsi by default.
    pub fn bus(mut self, bus: Bus) -> Self {
        self.0.bus = Some(bus);
        self
    }

    /// Its target on virtio-scsi, from 0 to 254. By default it takes the first that is free.
    pub fn target(mut self, target: u8) -> Self {
        self.0.target = Some(Target(target));
        self
    }

    /// The sectors that the guest sees. A disk that has been partitioned must keep its logical ones.
    pub fn sector_size(mut self, size: SectorSize) -> Self {
        self.0.sector_size = Some(size);
        self
    }

    /// The least that the guest is asked to discard at a time: a power of two, 64 KiB by default.
    pub fn discard_granularity(mut self, size: Size) -> Self {
        self.0.discard_granularity = Some(size);
        self
    }

    /// Lets other VMs of this host that say so too write to the disk, and gives it the SCSI
    /// reservations that a cluster needs. The VM must have a UUID.
    pub fn shared(mut self, shared: bool) -> Self {
        self.0.shared = shared;
        self
    }

    /// The file in which a shared disk's VMs keep its reservations. By default it is beside the
    /// image, with `.reservations` added to the name. A block device needs this.
    pub fn reservations(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.reservations = Some(path.into());
        self
    }

    /// What keeps other hosts from writing to it.
    pub fn fencing(mut self, fencing: Fencing) -> Self {
        self.0.fencing = Some(fencing);
        self
    }

    /// Makes its relative paths start in `directory`.
    pub fn relative_to(mut self, directory: impl AsRef<Path>) -> Self {
        for path in self.0.paths_mut() {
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

/// A CD drive, with an ISO image in it or empty. It parses from `PATH[,key=value]...`, as `--cdrom`
/// does, where the path `none` leaves it empty.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cdrom(pub(super) CdromSpec, pub(super) Descriptors);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CdromSpec {
    pub path: Option<PathBuf>,
    #[serde(skip)]
    pub file: Option<DescriptorId>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub target: Option<Target>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub serial: Option<String>,
    #[serde(default, deserialize_with = "some_parsed")]
    pub bus: Option<Bus>,
}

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

    /// Like [`Disk::target`].
    pub fn target(mut self, target: u8) -> Self {
        self.0.target = Some(Target(target));
        self
    }

    /// Like [`Disk::serial`].
    pub fn serial(mut self, serial: impl Into<String>) -> Self {
        self.0.serial = Some(serial.into());
        self
    }

    /// The controller that it is attached to.
    pub fn bus(mut self, bus: Bus) -> Self {
        self.0.bus = Some(bus);
        self
    }
}

impl FromStr for Cdrom {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut cdrom: CdromSpec = options::after_path(text)?;
        cdrom.path.take_if(|path| path.as_os_str() == "none");
        Ok(Self(cdrom, Descriptors::default()))
    }
}
