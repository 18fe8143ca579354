//! What can go wrong with an image, worded for the person who has to fix it.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use thiserror::Error;

use crate::image::MAX_CHAIN;
use crate::{FencingError, Format, Operation, fencing};

/// An image did not open. The file is as it was.
#[derive(Debug, Error)]
#[error("cannot use {} as a disk image: {kind}", path.display())]
pub struct OpenError {
    pub path: PathBuf,
    pub kind: OpenErrorKind,
}

impl OpenError {
    pub(crate) fn new(path: &Path, kind: OpenErrorKind) -> Self {
        let path = path.into();
        Self { path, kind }
    }
}

/// The cause of an [`OpenError`], and its remedy.
#[derive(Debug, Error)]
pub enum OpenErrorKind {
    #[error("it does not exist; check the path, or make an empty disk with `stent disk create`")]
    Missing,
    #[error("it does not exist; copy it there too")]
    MissingPart,
    #[error("it is {0}; name a regular file or a block device")]
    WrongType(&'static str),
    #[error("it is empty; copy it again, or make a new one with `stent disk create --force`")]
    Empty,
    #[error("{0}; give this user read access to it and to its directories")]
    NotReadable(io::Error),
    #[error("{0}; give this user write access to it, or add `readonly=true`")]
    NotWritable(io::Error),
    #[error("the device is read-only; add `readonly=true`")]
    ReadOnlyDevice,
    #[error(
        "the device is mounted or held by another program; unmount it or stop its user \
         (`lsblk` and `fuser` show which)"
    )]
    DeviceBusy,
    #[error("its file system does not support direct I/O; remove `direct=true`, or move the file")]
    NoDirectIo,
    #[error(
        "it is open for writing in another VM or tool, or as another disk of this VM; stop that \
         user (`fuser` shows it), or use a copy"
    )]
    HeldByWriter,
    #[error(
        "another VM or tool, or another disk of this VM, is reading it and allows no writer; stop \
         that user (`fuser` shows it), add `readonly=true`, or use a copy"
    )]
    HeldByReader,
    #[error(
        "it is the base of linked clones, which a write would ruin; work on a full copy from `stent \
         clone`, add `readonly=true`, or delete the clones. It has {count}, such as {example}"
    )]
    HasClones { count: usize, example: String },
    #[error(transparent)]
    Fencing(#[from] FencingError),
    #[error("it can't be locked: {0}; move it to a file system with working locks")]
    NoLocks(io::Error),
    #[error(
        "it seems to be a {0} image, which stent doesn't support; convert it with `qemu-img convert \
         -O qcow2 IMAGE NEW.qcow2`, or add `format=raw` if it is raw"
    )]
    UnsupportedFormat(&'static str),
    #[error(
        "it seems to be a VMDK image, which a VM can't use; convert it with `stent disk convert \
         IMAGE NEW.qcow2`, or add `format=raw` if it is raw"
    )]
    Vmdk,
    #[error(
        "it is only a part of a VMDK image; give `stent disk convert` its descriptor, {0:?}, \
         which must lie beside it{raw}",
        raw = if *.1 { ", or add `format=raw` to use this part as it is" } else { "" }
    )]
    VmdkPart(PathBuf, bool),
    #[error(
        "it is only a part of a VMDK image; name the descriptor, which is the small file without \
         `-s001`, `-delta` or the like"
    )]
    UnnamedVmdkPart,
    #[error(
        "it is a differencing {0} image, as a checkpoint has, which a VM can't use; merge it with \
         its parents by `stent disk convert IMAGE NEW.qcow2`"
    )]
    Differencing(Format),
    #[error(
        "it holds only the changes to its parent {name:?}, {}{}",
        if *is_replaced {
            "and the file of that name beside it is another disk, or has been written since; copy \
             the whole chain again while the VM is off"
        } else {
            "which is not beside it; copy the parent there"
        },
        match refusal.as_deref() {
            None => String::new(),
            Some(Self::BackingNotAllowed(_)) => {
                ", or if you trust the image to name any file of the host, add `backing=true`".into()
            }
            Some(refusal) => format!(" ({refusal})"),
        }
    )]
    MissingParent {
        name: PathBuf,
        is_replaced: bool,
        /// Why it was not sought where the name says.
        refusal: Option<Box<Self>>,
    },
    #[error(
        "it is not the disk that the snapshot was taken of, or it has been written since, so the \
         two would make a corrupt disk; copy the whole chain again while the VM is off"
    )]
    WrongParent,
    #[error(
        "its chain of snapshots is longer than {MAX_CHAIN}; delete some in the hypervisor that \
         took them, and copy it again"
    )]
    TooManySnapshots,
    /// By a [`Lookup`](crate::Lookup).
    #[error("{0}")]
    Refused(io::Error),
    #[error(
        "it takes part of its disk from another file, so it can't be read as a stream; export the \
         VM again, without its snapshots"
    )]
    NotAlone,
    #[error(
        "it holds more than the {0} bytes that its disk may have; copy it again, or export the VM \
         again"
    )]
    TooLarge(u64),
    #[error(
        "it is {0}, not a disk; bring the whole VM over with `stent import`, or add `format=raw` \
         if it is a raw image"
    )]
    PartOfVm(&'static str),
    #[error(
        "it is a {0} archive, not a disk; unpack it first, give an OVA to `stent import`, or add \
         `format=raw` if it is a raw image"
    )]
    Archive(&'static str),
    #[error(
        "its {0} bytes are not whole sectors, so it is no disk, or it was cut short; copy it again, \
         give a VM's definition to `stent import`, or add `format=raw` if it is a raw image"
    )]
    NotWholeSectors(u64),
    #[error(
        "it is a VHD Set, which stent doesn't support; on Hyper-V, make a VHDX of it with \
         `Convert-VHD`"
    )]
    DiskSet,
    #[error(
        "its contents look like a {0} image, but a guest could have written that; add \
         `format={key}` if it is one, or `format=raw` if it is raw",
        key = .0.key()
    )]
    AmbiguousFormat(Format),
    #[error(
        "it is not a {0} image; check that the copy is complete, or name the format that it has"
    )]
    NotOfFormat(Format),
    #[error("it is a {format} image with {feature}, which stent doesn't support; {remedy}")]
    Unsupported {
        format: Format,
        feature: String,
        remedy: &'static str,
    },
    #[error("it is a damaged {format} image: {reason}; copy it again, or restore it from a backup")]
    Damaged { format: Format, reason: String },
    #[error(
        "it is truncated or damaged: its tables need {needed} bytes and the file has {size}; copy \
         it again, or restore it from a backup"
    )]
    Truncated { size: u64, needed: u64 },
    #[error(
        "its qcow2 {0} flag is set, so writing could harm it; repair it with `qemu-img check -r \
         all IMAGE`, copy it with `stent disk convert`, or add `readonly=true`"
    )]
    NeedsRepair(&'static str),
    #[error(
        "it is a {0} image, and several writers would ruin its tables; make a raw one with `stent \
         disk convert IMAGE NEW.raw`, or remove `shared=true`"
    )]
    NotShareable(Format),
    #[error(
        "it takes part of its disk from the file {0:?}, and an image could name any file of the \
         host; if you trust it, add `backing=true`"
    )]
    BackingNotAllowed(PathBuf),
    #[error(
        "it records no format that stent knows for its backing file {0:?}, and guessing is unsafe; \
         record one with `qemu-img rebase -u -b FILE -F FORMAT IMAGE`"
    )]
    UnknownBackingFormat(PathBuf),
    #[error("it is its own backing file, by a loop; mend the chain with `qemu-img rebase -u`")]
    BackingLoop,
    #[error(
        "its backing file {0} has changed since the overlay was written, and the guest would find a \
         corrupt disk; put the old one back with `cp -p`, or if you know that it holds what it held \
         then, start the VM once with `--trust-disks`"
    )]
    BackingChanged(String),
    #[error(
        "the chain of backing files is longer than {MAX_CHAIN}; merge some with `qemu-img commit`"
    )]
    ChainTooLong,
    #[error("its {role} {path:?} can't be used: {kind}")]
    Within {
        role: &'static str,
        path: PathBuf,
        kind: Box<Self>,
    },
    #[error("it has been replaced by another image since it was opened; start again")]
    Replaced,
    #[error(
        "it is compressed with {0}; unpack it first, give an OVA to `stent import`, or add \
         `format=raw` if it is a raw image"
    )]
    Compressed(&'static str),
    #[error(
        "its size, {size} bytes, is not a multiple of {unit}; check that the copy is complete, \
         then pad it with `truncate -s %{unit}` or add `readonly=true`"
    )]
    PartialBlock { size: u64, unit: u64 },
    #[error("it does not exist; check the path")]
    MissingDisc,
    #[error(
        "it has no ISO 9660 or UDF file system, so it is not a CD or DVD image; download it again, \
         unpack it if it is compressed, or attach it as a disk"
    )]
    NotADisc,
    #[error(
        "it is truncated: its file system needs {needed} bytes and the file has {size}; download \
         or copy it again, and compare its checksum with the publisher's"
    )]
    TruncatedDisc { size: u64, needed: u64 },
    #[error("{0}; check the path and the storage behind it")]
    Other(#[from] io::Error),
}

impl OpenErrorKind {
    /// Whether another user is in the way, so that it may work later.
    pub fn is_busy(&self) -> bool {
        match self {
            Self::DeviceBusy | Self::HeldByReader | Self::HeldByWriter => true,
            Self::Fencing(error) => error.is_busy(),
            Self::Within { kind, .. } => kind.is_busy(),
            _ => false,
        }
    }

    /// Blames a file that the image names, unless one further down is to blame.
    pub(crate) fn within(self, role: &'static str, path: &Path) -> Self {
        let kind = match self {
            Self::Within { .. } => return self,
            Self::Missing => Self::MissingPart,
            kind => kind,
        };
        Self::Within {
            role,
            path: path.into(),
            kind: kind.into(),
        }
    }

    /// For damage that shows only once the image is in use.
    pub(crate) fn into_io(self) -> io::Error {
        match self {
            Self::Other(error) => error,
            kind => io::Error::new(io::ErrorKind::InvalidData, kind),
        }
    }
}

/// A request that can't be met. The reason ends with its remedy.
pub(crate) fn invalid(reason: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason.to_string())
}

/// Refuses a disk size that would end within a block.
pub(crate) fn check_whole(size: u64, unit: u64) -> io::Result<()> {
    if size != 0 && size.is_multiple_of(unit) {
        return Ok(());
    }
    Err(invalid(format_args!(
        "{size} bytes are not whole blocks; ask for a multiple of {unit}"
    )))
}

/// An operation on an open image failed.
#[derive(Debug, Error)]
#[error("cannot {operation} {}{}: {cause}{}", path.display(), at(*offset), self.remedy())]
pub struct IoError {
    pub path: PathBuf,
    /// A verb: `read`, `write`, `flush`...
    pub operation: &'static str,
    /// Where the operation began, unless it concerns the whole image.
    pub offset: Option<u64>,
    pub cause: io::Error,
}

impl IoError {
    pub fn is_read(&self) -> bool {
        self.operation == Operation::Read { offset: 0 }.verb()
    }

    /// Whether the host ran out of space or quota.
    pub fn is_out_of_space(&self) -> bool {
        matches!(
            self.cause.kind(),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
        )
    }

    /// Whether a reservation, or the loss of its lock, keeps this host from writing.
    pub fn is_fenced(&self) -> bool {
        fencing::is_conflict(&self.cause)
    }

    /// Causes that are not the kernel's say all there is to say.
    fn remedy(&self) -> &'static str {
        if self.is_out_of_space() {
            "; free space on the host, or raise the quota"
        } else if self.is_fenced() {
            "; this host has been fenced off, so see whether another runs the VM"
        } else if self.cause.raw_os_error().is_some() {
            "; check the host's storage and its kernel log"
        } else {
            ""
        }
    }
}

fn at(offset: Option<u64>) -> String {
    offset.map_or_else(String::new, |offset| format!(" at offset {offset}"))
}
