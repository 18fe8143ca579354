//! Reading VMDK, as VMware's Virtual Disk Format 5.0 describes it, in order to convert it.
//!
//! A descriptor lists the disk's parts, which VMware calls extents. It is a file of its own, or
//! lies within the only part.

mod descriptor;
mod sparse;

use std::fmt::Display;
use std::io;
use std::path::{Component, Path};
use std::sync::Arc;

use crate::host::{Host, is_zero};
use crate::image::file;
use crate::mapped::{CACHE_BYTES, Flat, Layout, Mapped};
use crate::memory::Sink;
use crate::{Extent, Format, OpenErrorKind, OpenOptions};
use descriptor::Storage;
use sparse::SparseHeader;

#[derive(Debug)]
pub(crate) struct Vmdk {
    pub layout: Layout,
    /// Each with where it ends on the disk. One that has no file reads as zeros.
    parts: Vec<(u64, Option<Mapped>)>,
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

impl Vmdk {
    pub fn open(
        host: &Arc<Host>,
        path: &Path,
        options: &OpenOptions,
    ) -> Result<Self, OpenErrorKind> {
        match &host.read_value(0)? {
            &sparse::MAGIC => return Self::open_single(host),
            b"COWD" | b"\xbe\xba\xfe\xca" => {
                return Err(unsupported(
                    "ESXi's sparse extents, as a snapshot has",
                    "delete the VM's snapshots in VMware, and copy the disk again",
                ));
            }
            _ => {}
        }
        let text = host.read_list(0, host.length().min(descriptor::MAX_LENGTH))?;
        let listed = descriptor::parse(&text)?;
        let count = listed.len() as u64;
        let (mut parts, mut end, mut variant) = (Vec::new(), 0, "flat");
        for descriptor::ExtentLine { size, storage } in listed {
            end += size;
            let (name, start) = match storage {
                Storage::Sparse(name) => (name, None),
                Storage::Flat(name, start) => (name, Some(start)),
                Storage::Zero => {
                    parts.push((end, None));
                    continue;
                }
            };
            // Like a backing file's, the name could be that of any file of the host.
            let mut steps = name.components().filter(|step| *step != Component::CurDir);
            let is_beside = matches!(
                (steps.next(), steps.next()),
                (Some(Component::Normal(_)), None)
            );
            let part_path = path.with_file_name("").join(&name);
            // What lies beside a guest's device is the host's other devices.
            let is_special = || part_path.symlink_metadata().is_ok_and(|it| !it.is_file());
            if !options.backing && (!is_beside || is_special()) {
                return Err(OpenErrorKind::BackingNotAllowed(name));
            }
            let mut open = || {
                let host = Arc::new(Host::new(file::open(&part_path, options)?));
                let opened = match start {
                    Some(start) => {
                        host.require(start, size)?;
                        (Flat::layout(size), Box::new(Flat(start)) as _)
                    }
                    None => {
                        variant = "sparse";
                        SparseHeader::read(&host)?.open(&host, count)?
                    }
                };
                if opened.0.size < size {
                    return Err(damaged("it is smaller than the descriptor says"));
                }
                Ok(Mapped::new(host, opened, None, CACHE_BYTES / count))
            };
            let part = open().map_err(|kind| kind.within("part", &part_path))?;
            parts.push((end, Some(part)));
        }
        let layout = Layout {
            size: end,
            variant,
            is_fixed: true,
            ..Layout::default()
        };
        Ok(Self { layout, parts })
    }

    fn open_single(host: &Arc<Host>) -> Result<Self, OpenErrorKind> {
        let header = SparseHeader::read(host)?;
        let range = header.descriptor();
        host.require(0, range.end)?;
        let length = (range.end - range.start).min(descriptor::MAX_LENGTH);
        let text = host.read_list(range.start, length)?;
        if is_zero(&text) || descriptor::parse(&text)?.len() != 1 {
            return Err(unsupported(
                "only one part of a split disk",
                "name the disk's descriptor, which is the small file without `-s001`",
            ));
        }
        let part = Mapped::new(Arc::clone(host), header.open(host, 1)?, None, CACHE_BYTES);
        Ok(Self {
            layout: part.layout.clone(),
            parts: vec![(header.size(), Some(part))],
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
