//! The text that says what a VMDK is made of. Its keywords may be in either case.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use encoding_rs::Encoding;
use uuid::Uuid;

use super::{COPY_IT, damaged, unsupported};
use crate::mapped::{Ids, Layout, MAX_SIZE, Parent};
use crate::{Format, OpenErrorKind, SECTOR_SIZE};

pub(super) const MAX_LENGTH: u64 = 1 << 20;
/// Enough for 8 TiB in parts of 2 GiB.
const MAX_PARTS: usize = 4096;
const NO_PARENT: u32 = u32::MAX;

pub(super) struct Descriptor {
    pub parts: Vec<ExtentLine>,
    /// Its parts are a disk of the host that it came from.
    pub is_device: bool,
    pub parent: Option<Parent>,
    pub ids: Ids,
    logical_sector: Option<u32>,
    physical_sector: Option<u32>,
}

pub(super) struct ExtentLine {
    pub size: u64,
    pub storage: Storage,
    pub names: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
pub(super) enum Storage {
    Sparse,
    /// From this offset.
    Flat(u64),
    Zero,
}

/// The `key = value` lines, by their keys in lower case.
struct Settings<'a>(HashMap<Vec<u8>, &'a [u8]>);

impl Descriptor {
    pub fn parse(bytes: &[u8]) -> Result<Self, OpenErrorKind> {
        let decoded = Encoding::for_bom(bytes).map(|(encoding, _)| encoding.decode(bytes).0);
        let text = decoded.as_deref().map_or(bytes, str::as_bytes);
        let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
        let (mut settings, mut extents) = (Settings(HashMap::new()), Vec::new());
        for line in text.split(|byte| b"\r\n".contains(byte)) {
            let (access, rest) = word(line);
            if let b"RW" | b"RDONLY" | b"NOACCESS" = &access.to_ascii_uppercase()[..] {
                extents.push(rest);
            } else if let Some(at) = line.iter().position(|&byte| byte == b'=') {
                let key = line[..at].trim_ascii().to_ascii_lowercase();
                settings.0.insert(key, field(&line[at + 1..]).0);
            }
        }
        if settings.0.keys().any(|key| key.starts_with(b"encryption."))
            || settings.text("ddb.iofilters").contains("vmwarevmcrypt")
        {
            return Err(unsupported(
                "encryption",
                "decrypt the VM in VMware, and copy it again",
            ));
        } else if extents.is_empty() {
            return Err(OpenErrorKind::NotOfFormat(Format::Vmdk));
        }
        let too_large = || damaged("it claims too many parts, or too large a disk");
        if extents.len() > MAX_PARTS {
            return Err(too_large());
        }
        let parts = extents.iter().map(|line| settings.extent(line));
        let parts: Vec<_> = parts.collect::<Result<_, _>>()?;
        if parts.iter().map(|part| part.size).sum::<u64>() > MAX_SIZE {
            return Err(too_large());
        }
        let id = settings.text("ddb.uuid").replace([' ', '-'], "");
        Ok(Self {
            parts,
            is_device: settings.text("createtype").ends_with("device"),
            parent: settings.parent()?,
            ids: Ids {
                disk: Uuid::try_parse(&id).ok().map(Uuid::into_bytes),
                link: settings.content_id("cid").map(Into::into),
            },
            logical_sector: settings.sector_size("logicalsectorsize")?,
            physical_sector: settings.sector_size("physicalsectorsize")?,
        })
    }

    /// Adds what it says to a layout. A snapshot's leaves out what its parent's has.
    pub fn complete(&self, layout: Layout, parent: Option<&Layout>) -> Layout {
        let logical = (self.logical_sector).or(parent.and_then(|it| it.logical_block_size));
        let physical = (self.physical_sector).or(parent.and_then(|it| it.physical_block_size));
        let logical = logical.or(Some(SECTOR_SIZE as u32));
        Layout {
            logical_block_size: logical,
            physical_block_size: physical.max(logical),
            parent: self.parent.clone(),
            ids: Ids {
                disk: self.ids.disk.or(parent.and_then(|it| it.ids.disk)),
                ..self.ids
            },
            ..layout
        }
    }
}

impl Settings<'_> {
    fn bytes(&self, key: &str) -> &[u8] {
        self.0.get(key.as_bytes()).copied().unwrap_or_default()
    }

    /// In lower case, and empty if it is missing.
    fn text(&self, key: &str) -> String {
        String::from_utf8_lossy(self.bytes(key).trim_ascii()).to_ascii_lowercase()
    }

    fn content_id(&self, key: &str) -> Option<u32> {
        u32::from_str_radix(&self.text(key), 16).ok()
    }

    fn sector_size(&self, key: &str) -> Result<Option<u32>, OpenErrorKind> {
        let stated = [format!("ddb.{key}"), key.into()].map(|key| self.text(&key));
        match stated.iter().find(|it| !it.is_empty()).map(|it| it.parse()) {
            None => Ok(None),
            Some(Ok(size @ (512 | 4096))) => Ok(Some(size)),
            Some(_) => Err(damaged("it claims sectors that no disk has")),
        }
    }

    /// A copy has its name in UTF-8 or in the bytes that it had, by the tool that made it.
    fn names(&self, written: &[u8]) -> Vec<PathBuf> {
        let encoding = Encoding::for_label(self.bytes("encoding")).map(Encoding::output_encoding);
        let decoded = (encoding.unwrap_or(encoding_rs::WINDOWS_1252))
            .decode_without_bom_handling(written)
            .0;
        let mut names = vec![PathBuf::from(&*decoded), OsStr::from_bytes(written).into()];
        if encoding.is_none() && str::from_utf8(written).is_ok() {
            names.remove(0);
        }
        names.retain(|_| !written.is_empty());
        names
    }

    fn parent(&self) -> Result<Option<Parent>, OpenErrorKind> {
        let names = self.names(self.bytes("parentfilenamehint"));
        let link = match self.bytes("parentcid") {
            b"" => NO_PARENT,
            _ => {
                (self.content_id("parentcid")).ok_or_else(|| damaged("its parentCID is invalid"))?
            }
        };
        let links = vec![link.into()];
        Ok((link != NO_PARENT || !names.is_empty()).then_some(Parent { names, links }))
    }

    /// `SECTORS TYPE "FILE" OFFSET`, of which the last two may be missing.
    fn extent(&self, line: &[u8]) -> Result<ExtentLine, OpenErrorKind> {
        let shown = || String::from_utf8_lossy(&line[..line.len().min(100)]);
        let invalid = || damaged(format_args!("it has the invalid extent {:?}", shown()));
        let bytes = |sectors: &[u8]| {
            let sectors: u64 = str::from_utf8(sectors).ok()?.parse().ok()?;
            (sectors.checked_mul(SECTOR_SIZE)).filter(|&bytes| bytes <= MAX_SIZE)
        };
        let (size, rest) = word(line);
        let (kind, rest) = word(rest);
        let (name, rest) = field(rest);
        let size = bytes(size).filter(|&it| it != 0).ok_or_else(invalid)?;
        let storage = match &*String::from_utf8_lossy(kind).to_ascii_uppercase() {
            "ZERO" => Storage::Zero,
            _ if name.is_empty() => return Err(invalid()),
            _ if name.starts_with(b"vsan://") || name.starts_with(b"vvol://") => {
                return Err(unsupported(
                    "its data in an object of vSAN or vVols",
                    COPY_IT,
                ));
            }
            "SPARSE" | "VMFSSPARSE" | "SESPARSE" => Storage::Sparse,
            "FLAT" | "VMFS" => Storage::Flat(match word(rest).0 {
                [] | [b'#', ..] => 0,
                offset => bytes(offset).ok_or_else(invalid)?,
            }),
            "VMFSRDM" | "VMFSRAW" => return Err(mapped_device()),
            kind => {
                let kind = String::from_iter(kind.chars().take(20));
                return Err(unsupported(&format!("extents of type {kind:?}"), COPY_IT));
            }
        };
        Ok(ExtentLine {
            size,
            storage,
            names: self.names(name),
        })
    }
}

pub(super) fn mapped_device() -> OpenErrorKind {
    unsupported(
        "a raw device mapping in place of its data",
        "give this host that LUN and use it as the disk, or copy it to a plain VMDK with \
         `vmkfstools -i`",
    )
}

/// The first word, and what follows it.
fn word(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_start();
    let ends = |byte: &u8| byte.is_ascii_whitespace() || *byte == b'"';
    let (word, rest) = text.split_at(text.iter().position(ends).unwrap_or(text.len()));
    (word, rest.trim_ascii())
}

/// What is in quotes or else the first word, and what follows it.
fn field(text: &[u8]) -> (&[u8], &[u8]) {
    let Some(inside) = text.trim_ascii_start().strip_prefix(b"\"") else {
        return word(text);
    };
    let mut pieces = inside.splitn(2, |&byte| byte == b'"');
    let mut next = || pieces.next().unwrap_or_default();
    (next(), next())
}
