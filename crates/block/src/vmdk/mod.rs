//! Reading VMDK, as VMware's Virtual Disk Format 5.0 describes it, in order to convert it.
//!
//! A descriptor lists the disk's parts, which VMware calls extents. It is a file of its own, or
//! lies within the only part.

mod descriptor;
mod sesparse;
mod sparse;
mod stream;

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::host::{Host, is_zero};
use crate::image::Opener;
use crate::mapped::{Flat, Layout, Mapped, Opened, Parent};
use crate::memory::Sink;
use crate::{Extent, Format, Image, OpenErrorKind, OpenOptions, SECTOR_SIZE};
use descriptor::{Descriptor, ExtentLine, Storage};
use sparse::{Grains, SparseHeader};
pub(crate) use stream::{GrainStream, is_stream};

const COPY_IT: &str = "copy it to a plain one with `vmkfstools -i` or `vmware-vdiskmanager -r`";

#[derive(Debug)]
pub(crate) struct Vmdk {
    pub layout: Layout,
    pub parent: Option<Image>,
    /// Of the parts, unless the only one holds the descriptor.
    pub paths: Vec<PathBuf>,
    /// Each with where it ends on the disk. One that has no file reads as zeros.
    parts: Vec<(u64, Option<Mapped>)>,
}

fn bytes(sectors: impl Into<u64>) -> u64 {
    sectors.into().saturating_mul(SECTOR_SIZE)
}

fn damaged(reason: impl Display) -> OpenErrorKind {
    OpenErrorKind::Damaged {
        format: Format::Vmdk,
        reason: reason.to_string(),
    }
}

fn unsupported(feature: &str, remedy: &'static str) -> OpenErrorKind {
    OpenErrorKind::Unsupported {
        format: Format::Vmdk,
        feature: feature.into(),
        remedy,
    }
}

/// If VMware names a disk's parts so: the descriptor's name, and whether the part is a raw disk.
pub(crate) fn descriptor_name(part: &Path) -> Option<(PathBuf, bool)> {
    let stem = part.file_stem()?.as_bytes();
    let dash = stem.iter().rposition(|&byte| byte == b'-')?;
    let is_raw = match &stem[dash + 1..].to_ascii_lowercase()[..] {
        b"flat" => true,
        b"delta" | b"sesparse" | b"ctk" | b"rdm" | b"rdmp" => false,
        [b's' | b'f', number @ ..]
            if number.len() >= 3 && number.iter().all(u8::is_ascii_digit) =>
        {
            false
        }
        _ => return None,
    };
    let name = [&stem[..dash], b".", part.extension()?.as_bytes()].concat();
    Some((OsStr::from_bytes(&name).into(), is_raw))
}

/// Whether a file is a descriptor that has this part.
pub(crate) fn lists(host: &Host, part: &Path) -> bool {
    let is_it = |name: &PathBuf| name.file_name() == part.file_name();
    read_descriptor(host).is_ok_and(|(descriptor, within)| {
        within.is_none() && descriptor.parts.iter().any(|it| it.names.iter().any(is_it))
    })
}

/// Also returns the header of the part that it lies within.
fn read_descriptor(host: &Host) -> Result<(Descriptor, Option<SparseHeader>), OpenErrorKind> {
    let header = match host.read_value(0)? {
        sparse::MAGIC => Some(SparseHeader::read(host)?),
        sparse::VMFS_MAGIC | sesparse::MAGIC => return Err(OpenErrorKind::UnnamedVmdkPart),
        _ => None,
    };
    header.map(|it| it.grains()).transpose()?;
    let range = header.map_or(0..host.length(), |it| it.descriptor());
    host.require(0, range.end)?;
    let length = (range.end - range.start).min(descriptor::MAX_LENGTH);
    let text = host.read_list(range.start, length)?;
    if header.is_some() && is_zero(&text) {
        return Err(OpenErrorKind::UnnamedVmdkPart);
    }
    let descriptor = Descriptor::parse(&text)?;
    if header.is_some() && descriptor.parts.len() != 1 {
        return Err(OpenErrorKind::UnnamedVmdkPart);
    }
    Ok((descriptor, header))
}

/// Opens one of a disk's `count` parts, and returns its size.
fn open_part(
    host: &Host,
    line: &ExtentLine,
    sector_size: u64,
    count: u64,
) -> Result<(Opened, u64), OpenErrorKind> {
    // The specification knows only sectors of 512 bytes. With larger ones, the part tells which count.
    let scaled = line.size * (sector_size / SECTOR_SIZE);
    let size = |held| {
        if held == scaled && count == 1 {
            scaled
        } else {
            line.size
        }
    };
    if let Storage::Flat(start) = line.storage {
        let size = size(host.length());
        host.require(start, size)?;
        let layout = Layout {
            variant: "flat",
            ..Flat::layout(size)
        };
        return Ok(((layout, Box::new(Flat(start))), size));
    }
    let opened = match host.read_value(0)? {
        sparse::VMFS_MAGIC => Grains::read_vmfs(host)?.open(host, count)?,
        sesparse::MAGIC => sesparse::open(host)?,
        _ => SparseHeader::read(host)?.grains()?.open(host, count)?,
    };
    let size = size(opened.0.size);
    if opened.0.size < size {
        return Err(damaged("it is smaller than the descriptor says"));
    }
    Ok((opened, size))
}

impl Vmdk {
    /// `expected` is what a snapshot says of this disk.
    pub fn open(
        opener: &mut Opener<'_>,
        host: &Arc<Host>,
        path: &Path,
        options: &OpenOptions,
        expected: Option<&Parent>,
    ) -> Result<Self, OpenErrorKind> {
        let (descriptor, within) = read_descriptor(host)?;
        descriptor.ids.check(expected)?;
        if descriptor.is_device && !opener.reaches_devices(options) {
            return Err(descriptor::mapped_device());
        }
        let parent = (descriptor.parent.as_ref())
            .map(|parent| opener.open_parent(path, parent, Format::Vmdk, options))
            .transpose()?;
        let below = parent.as_ref().and_then(Image::layout);
        let (count, cache_bytes) = (descriptor.parts.len() as u64, opener.cache_bytes());
        let map = |host, opened, start| {
            let mut part = Mapped::new(host, opened, parent.clone(), cache_bytes / count);
            part.backing_start = start;
            Some(part)
        };
        let (mut parts, mut paths) = (Vec::new(), Vec::new());
        let mut layout = Layout {
            variant: "flat",
            is_fixed: true,
            ..descriptor.complete(Layout::default(), below)
        };
        if let Some(header) = within {
            let opened = header.grains()?.open(host, 1)?;
            layout = descriptor.complete(opened.0.clone(), below);
            parts.push((layout.size, map(Arc::clone(host), opened, 0)));
        }
        let sector_size = layout.logical_block_size.map_or(SECTOR_SIZE, u64::from);
        for line in descriptor.parts.iter().filter(|_| within.is_none()) {
            let (size, part) = match line.storage {
                Storage::Zero => (line.size, None),
                _ => {
                    let (host, path) = opener.open_part(path, &line.names, options)?;
                    let (opened, size) = open_part(&host, line, sector_size, count)
                        .map_err(|kind| kind.within("part", &path))?;
                    if !opened.0.is_fixed {
                        layout.variant = opened.0.variant;
                    }
                    paths.push(path);
                    (size, map(Arc::new(host), opened, layout.size))
                }
            };
            layout.size += size;
            parts.push((layout.size, part));
        }
        Ok(Self {
            layout,
            parent,
            paths,
            parts,
        })
    }

    /// The part that has this byte of the disk, where in it that is, and how much of it follows.
    fn find(&self, offset: u64) -> (Option<&Mapped>, u64, u64) {
        let index = self.parts.partition_point(|&(end, _)| end <= offset);
        let start = index.checked_sub(1).map_or(0, |index| self.parts[index].0);
        let (end, part) = &self.parts[index];
        (part.as_ref(), offset - start, end - offset)
    }

    pub fn read(&self, mut offset: u64, mut sink: Sink<'_>) -> io::Result<()> {
        let end = offset + sink.length();
        while offset < end {
            let (part, within, rest) = self.find(offset);
            match part {
                Some(part) => part.read(within, sink.take(rest))?,
                None => sink.take(rest).zero(),
            }
            offset += rest;
        }
        Ok(())
    }

    pub fn extent(&self, offset: u64) -> io::Result<Extent> {
        let (part, within, rest) = self.find(offset);
        let extent = part.map(|part| part.extent(within)).transpose()?;
        Ok(Extent {
            length: extent.map_or(rest, |extent| extent.length.min(rest)),
            allocated: extent.is_some_and(|extent| extent.allocated),
        })
    }
}
