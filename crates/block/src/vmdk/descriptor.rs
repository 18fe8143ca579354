//! The text that says what a VMDK is made of.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{damaged, unsupported};
use crate::mapped::MAX_SIZE;
use crate::{Format, OpenErrorKind, SECTOR_SIZE};

pub(super) const MAX_LENGTH: u64 = 1 << 20;
/// Enough for 8 TiB in parts of 2 GiB.
const MAX_PARTS: usize = 4096;
const NO_PARENT: &[u8] = b"ffffffff";
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const FLATTEN: &str = "copy it to a plain one with `vmkfstools -i` or `vmware-vdiskmanager -r`";

pub(super) struct ExtentLine {
    pub size: u64,
    pub storage: Storage,
}

pub(super) enum Storage {
    Sparse(PathBuf),
    /// From this offset.
    Flat(PathBuf, u64),
    Zero,
}

pub(super) fn parse(text: &[u8]) -> Result<Vec<ExtentLine>, OpenErrorKind> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
    let (mut parts, mut total) = (Vec::new(), 0);
    for line in text
        .split(|byte| b"\r\n".contains(byte))
        .map(<[u8]>::trim_ascii)
    {
        if let Some(parent) = line.strip_prefix(b"parentCID") {
            if !parent.to_ascii_lowercase().ends_with(NO_PARENT) {
                return Err(unsupported(
                    "a parent, as a snapshot or a linked clone has",
                    "delete the VM's snapshots in VMware, or make a full clone, and copy that",
                ));
            }
        } else if line.starts_with(b"encryption.") {
            return Err(unsupported(
                "encryption",
                "decrypt the VM in VMware, and copy it again",
            ));
        } else if let Some(rest) = [&b"RW "[..], b"RDONLY ", b"NOACCESS "]
            .iter()
            .find_map(|access| line.strip_prefix(*access))
        {
            let part = parse_part(rest)?;
            total += part.size;
            parts.push(part);
            if parts.len() > MAX_PARTS || total > MAX_SIZE {
                return Err(damaged("it claims too many parts, or too large a disk"));
            }
        }
    }
    if parts.is_empty() {
        return Err(OpenErrorKind::NotOfFormat(Format::Vmdk));
    }
    Ok(parts)
}

/// `SECTORS TYPE "FILE" OFFSET`, of which the last two may be missing.
fn parse_part(line: &[u8]) -> Result<ExtentLine, OpenErrorKind> {
    let shown = || String::from_utf8_lossy(&line[..line.len().min(100)]);
    let invalid = || damaged(format_args!("it has the invalid extent {:?}", shown()));
    let bytes = |sectors: &str| {
        let bytes = sectors.parse::<u64>().ok()?.checked_mul(SECTOR_SIZE)?;
        (bytes <= MAX_SIZE).then_some(bytes)
    };
    let mut fields = line.split(|&byte| byte == b'"');
    let start = str::from_utf8(fields.next().unwrap_or_default()).map_err(|_| invalid())?;
    let name = fields.next().filter(|name| !name.is_empty());
    let name =
        || Ok::<_, OpenErrorKind>(PathBuf::from(OsStr::from_bytes(name.ok_or_else(invalid)?)));
    let offset = match fields.next().unwrap_or_default().trim_ascii() {
        b"" => Some(0),
        offset => str::from_utf8(offset).ok().and_then(bytes),
    };

    let mut words = start.split_ascii_whitespace();
    let size = words.next().and_then(bytes).filter(|&size| size != 0);
    let storage = match words.next().ok_or_else(invalid)? {
        "SPARSE" => Storage::Sparse(name()?),
        "FLAT" | "VMFS" => Storage::Flat(name()?, offset.ok_or_else(invalid)?),
        "ZERO" => Storage::Zero,
        kind => {
            return Err(unsupported(
                &format!("extents of type {kind:.20?}"),
                FLATTEN,
            ));
        }
    };
    Ok(ExtentLine {
        size: size.ok_or_else(invalid)?,
        storage,
    })
}
