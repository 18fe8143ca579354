//! Which format an image has.
//!
//! A guest can write any header to its raw disk, so contents never choose a format. They only
//! make us ask, when the name says nothing.

use std::io;
use std::path::Path;
use std::str::FromStr;

use thiserror::Error;

use crate::host::Host;
use crate::{OpenErrorKind, SECTOR_SIZE, vhd};

/// How an image file stores the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Format {
    /// Byte N of the disk is byte N of the file.
    #[strum(to_string = "raw")]
    Raw,
    /// QEMU's.
    #[strum(to_string = "qcow2")]
    Qcow2,
    /// Hyper-V's.
    Vhdx,
    /// Hyper-V's older one, and Azure's.
    Vhd,
    /// VMware's. It can only be converted to another.
    Vmdk,
}

impl Format {
    /// What the `format` key calls it, and its usual extension.
    pub fn key(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
            Self::Vhdx => "vhdx",
            Self::Vhd => "vhd",
            Self::Vmdk => "vmdk",
        }
    }
}

/// A name that is no [`Format`].
#[derive(Debug, Error)]
#[error(
    "the disk format `{0}` is not supported; use `raw`, `qcow2`, `vhdx` or `vhd`, converting the \
     image first if need be"
)]
pub struct UnknownFormat(String);

impl FromStr for Format {
    type Err = UnknownFormat;

    fn from_str(name: &str) -> Result<Self, UnknownFormat> {
        match name.trim().to_ascii_lowercase().as_str() {
            "raw" => Ok(Self::Raw),
            "qcow2" => Ok(Self::Qcow2),
            "vhdx" => Ok(Self::Vhdx),
            "vhd" | "vpc" => Ok(Self::Vhd),
            "vmdk" => Ok(Self::Vmdk),
            _ => Err(UnknownFormat(name.into())),
        }
    }
}

/// The format that the extension names, if it names one.
pub(crate) fn from_extension(path: &Path) -> Result<Option<Format>, OpenErrorKind> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let unsupported = match extension.to_str().unwrap_or_default() {
        "iso" => return Ok(Some(Format::Raw)),
        "avhdx" => return Ok(Some(Format::Vhdx)),
        "avhd" => return Ok(Some(Format::Vhd)),
        "vhds" => return Err(OpenErrorKind::DiskSet),
        "ova" => return Err(OpenErrorKind::PartOfVm("an OVA archive")),
        "ovf" | "vmx" | "vmtx" | "vmcx" | "vbox" | "xml" | "conf" | "json" => {
            return Err(OpenErrorKind::PartOfVm("a VM's definition"));
        }
        "mf" | "nvram" | "vmsd" | "vmsn" | "vmss" | "vmem" | "vswp" | "vmgs" | "vmrs" => {
            return Err(OpenErrorKind::PartOfVm("one of a VM's other files"));
        }
        "qcow" => "qcow",
        "qed" => "QED",
        "vdi" => "VDI",
        "hds" => "Parallels",
        "dmg" => "DMG",
        other => return Ok(other.parse().ok()),
    };
    Err(OpenErrorKind::UnsupportedFormat(unsupported))
}

/// What a file's contents suggest that it is.
#[derive(Clone, Copy)]
pub(crate) enum Looks {
    Like(Format),
    Foreign(&'static str),
    Compressed(&'static str),
    Archive(&'static str),
    Definition,
}

/// Each with its offset in the first sector.
const SIGNATURES: &[(usize, &[u8], Looks)] = &[
    (0, b"QFI\xfb\0\0\0\x01", Looks::Foreign("qcow")),
    (0, b"QFI\xfb", Looks::Like(Format::Qcow2)),
    (0, b"QED\0", Looks::Foreign("QED")),
    (0, b"vhdxfile", Looks::Like(Format::Vhdx)),
    (0, &vhd::COOKIE, Looks::Like(Format::Vhd)),
    (0, b"KDMV", Looks::Like(Format::Vmdk)),
    (0, b"COWD", Looks::Like(Format::Vmdk)),
    (0, b"\xbe\xba\xfe\xca\0\0\0\0", Looks::Like(Format::Vmdk)),
    (0, b"# Disk DescriptorFile", Looks::Like(Format::Vmdk)),
    (0x40, b"\x7f\x10\xda\xbe", Looks::Foreign("VDI")),
    (0, b"WithoutFreeSpace", Looks::Foreign("Parallels")),
    (0, b"WithouFreSpacExt", Looks::Foreign("Parallels")),
    (0, b"\x1f\x8b\x08", Looks::Compressed("gzip")),
    (0, b"\xfd7zXZ\0", Looks::Compressed("xz")),
    (0, b"\x28\xb5\x2f\xfd", Looks::Compressed("zstd")),
    (0, b"PK\x03\x04", Looks::Compressed("zip")),
    (4, b"1AY&SY", Looks::Compressed("bzip2")),
    (0, b"\x04\x22\x4d\x18", Looks::Compressed("LZ4")),
    (0, b"\x89LZO\0", Looks::Compressed("lzop")),
    (0, b"LZIP\x01", Looks::Compressed("lzip")),
    (257, b"ustar", Looks::Archive("tar")),
    (0, b"7z\xbc\xaf\x27\x1c", Looks::Archive("7z")),
    (0, b"Rar!\x1a\x07", Looks::Archive("RAR")),
    (0, b"MSCF\0\0\0\0", Looks::Archive("cabinet")),
    (0, b"MSWIM\0\0\0", Looks::Archive("WIM")),
    (0, b"VMA\0\0\0\0\x01", Looks::Archive("Proxmox VMA")),
    (0, b"07070", Looks::Archive("cpio")),
    (0, b"<?xml ", Looks::Definition),
];

/// Goes by the first and the last sector.
pub(crate) fn looks(host: &Host) -> io::Result<Looks> {
    let first: [u8; SECTOR_SIZE as usize] = host.read_value(0)?;
    for &(offset, signature, looks) in SIGNATURES {
        if first[offset..].starts_with(signature) {
            return Ok(looks);
        }
    }
    if is_old_tar_header(&first) {
        return Ok(Looks::Archive("tar"));
    }
    // A fixed VHD is a raw disk followed by a footer.
    Ok(
        match host.read_value(host.length().saturating_sub(SECTOR_SIZE))? {
            vhd::COOKIE => Looks::Like(Format::Vhd),
            _ => Looks::Like(Format::Raw),
        },
    )
}

/// It has no signature, only the sum of its bytes in octal.
fn is_old_tar_header(sector: &[u8]) -> bool {
    let sum = |bytes: &[u8]| bytes.iter().map(|&byte| u32::from(byte)).sum::<u32>();
    let field = &sector[148..156];
    let expected = sum(sector) - sum(field) + sum(&[b' '; 8]);
    field.starts_with(format!("{expected:06o}\0").as_bytes())
}

impl Looks {
    pub fn format(self) -> Result<Format, OpenErrorKind> {
        match self {
            Self::Like(format) => Ok(format),
            Self::Foreign(name) => Err(OpenErrorKind::UnsupportedFormat(name)),
            Self::Compressed(name) => Err(OpenErrorKind::Compressed(name)),
            Self::Archive(name) => Err(OpenErrorKind::Archive(name)),
            Self::Definition => Err(OpenErrorKind::PartOfVm("XML, such as a VM's definition")),
        }
    }
}
