//! From a path to an image and the chain of its backing files. Nothing here writes.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Body, Image, OpenImage, file};
use crate::fencing::Fence;
use crate::host::Host;
use crate::mapped::{Access, CACHE_BYTES, Mapped, Opened};
use crate::vmdk::Vmdk;
use crate::{BackingFile, Direct, Format, OpenErrorKind, OpenOptions, SECTOR_SIZE};
use crate::{format, qcow2, raw, vhd, vhdx};

/// The most files in a chain.
pub(crate) const MAX_CHAIN: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Guest,
    /// Also takes VMDK.
    Copy,
    /// Also lets contents choose the format, and leaves backing files alone.
    Describe,
}

pub(super) struct Opener {
    purpose: Purpose,
    /// The device and the inode of each file so far.
    chain: Vec<(u64, u64)>,
    /// Stands for the first path.
    file: Option<File>,
}

impl Opener {
    pub fn new(purpose: Purpose) -> Self {
        Self {
            purpose,
            chain: Vec::new(),
            file: None,
        }
    }

    pub fn with(self, file: Option<File>) -> Self {
        Self { file, ..self }
    }

    pub fn open(&mut self, path: &Path, options: &OpenOptions) -> Result<Image, OpenErrorKind> {
        // Before locking, or a loop would look like another user.
        if let Ok(metadata) = (self.file.as_ref()).map_or_else(|| path.metadata(), File::metadata) {
            let identity = (metadata.dev(), metadata.ino());
            if self.chain.contains(&identity) {
                return Err(OpenErrorKind::BackingLoop);
            }
            self.chain.push(identity);
        }
        let mut host = Host::new(match self.file.take() {
            Some(file) => file::adopt(file, options)?,
            None => file::open(path, options)?,
        });
        let format = self.choose_format(&host, path, options)?;
        if options.direct == Direct::Auto && needs_cache(&host, format, options) {
            host.raw.use_cache()?;
        }
        let host = Arc::new(host);
        if options.shared && format != Format::Raw {
            return Err(OpenErrorKind::NotShareable(format));
        }
        // Before the tables are read, as another host may be changing them.
        let fence = Fence::new(&host, options)?;
        let body = match format {
            Format::Raw => {
                // Writing the last block would grow the file, and hiding it would lose data.
                let (size, unit) = (host.length(), host.raw.block_size());
                if !options.read_only && !size.is_multiple_of(unit) {
                    return Err(OpenErrorKind::PartialBlock { size, unit });
                }
                Body::Raw
            }
            Format::Vmdk if self.purpose == Purpose::Guest => return Err(OpenErrorKind::Vmdk),
            Format::Vmdk => Body::Vmdk(Vmdk::open(&host, path, options)?),
            _ => {
                let access = Access {
                    writable: !options.read_only,
                    locked: !options.dormant,
                    hurried: false,
                };
                let opened = open_tables(format, &host, access)?;
                let backing = match &opened.0.backing {
                    Some(backing) if self.purpose != Purpose::Describe => {
                        Some(self.open_backing(path, backing, options)?)
                    }
                    _ => None,
                };
                let mapped = Mapped::new(Arc::clone(&host), opened, backing, CACHE_BYTES);
                Body::Mapped(Box::new(mapped))
            }
        };
        let host_block_size = if host.raw.is_device() {
            rustix::fs::ioctl_blkpbszget(host.raw.file()).map_err(io::Error::from)?
        } else {
            // The page cache and most file systems work in pages, whatever the disk below.
            raw::PAGE_SIZE as u32
        };
        Ok(Image(Arc::new(OpenImage {
            path: path.into(),
            options: *options,
            format,
            host_block_size,
            host,
            body,
            fence,
            has_conflict: false.into(),
            dormant: options.dormant.into(),
            changing: Mutex::default(),
            watch: Default::default(),
        })))
    }

    fn choose_format(
        &self,
        host: &Host,
        path: &Path,
        options: &OpenOptions,
    ) -> Result<Format, OpenErrorKind> {
        if let Some(format) = options.format {
            return Ok(format);
        }
        let named = format::from_extension(path)?;
        if named == Some(Format::Raw) || self.purpose != Purpose::Describe && named.is_some() {
            return Ok(named.unwrap_or(Format::Raw));
        }
        match format::looks(host)?.format()? {
            Format::Raw => Ok(named.unwrap_or(Format::Raw)),
            format if self.purpose == Purpose::Describe => Ok(format),
            Format::Vmdk if self.purpose == Purpose::Guest => Err(OpenErrorKind::Vmdk),
            format => Err(OpenErrorKind::AmbiguousFormat(format)),
        }
    }

    fn open_backing(
        &mut self,
        overlay: &Path,
        backing: &BackingFile,
        options: &OpenOptions,
    ) -> Result<Image, OpenErrorKind> {
        if !options.backing {
            return Err(OpenErrorKind::BackingNotAllowed(backing.name.clone()));
        }
        if backing.has_protocol() {
            return Err(OpenErrorKind::Unsupported {
                format: Format::Qcow2,
                feature: "a backing file that is reached by a protocol".into(),
                remedy: "merge them with `qemu-img convert -O qcow2 IMAGE NEW.qcow2`",
            });
        }
        if backing.format.is_none() {
            return Err(OpenErrorKind::UnknownBackingFormat(backing.name.clone()));
        }
        if self.chain.len() == MAX_CHAIN {
            return Err(OpenErrorKind::ChainTooLong);
        }
        let options = OpenOptions {
            read_only: true,
            format: backing.format,
            ..*options
        };
        let path = backing.path_from(overlay);
        (self.open(&path, &options)).map_err(|kind| kind.within("backing file", &path))
    }
}

/// Where direct I/O writes blocks that are larger than sectors, some disks can't do with it.
fn needs_cache(host: &Host, format: Format, options: &OpenOptions) -> bool {
    let unit = host.raw.block_size();
    let ends_in_a_block = |size: u64| !size.is_multiple_of(unit);
    match format {
        _ if unit == SECTOR_SIZE => false,
        // Two VMs that each rewrite a part of one block would undo each other's.
        Format::Raw => options.shared || ends_in_a_block(host.length()),
        Format::Vhd => {
            let access = Access {
                writable: false,
                locked: false,
                hurried: true,
            };
            let opened = vhd::open(host, access);
            opened.is_ok_and(|(layout, _)| layout.is_fixed && ends_in_a_block(layout.size))
        }
        _ => false,
    }
}

/// For the formats that have tables and that a guest can use.
pub(super) fn open_tables(
    format: Format,
    host: &Host,
    access: Access,
) -> Result<Opened, OpenErrorKind> {
    match format {
        Format::Qcow2 => qcow2::open(host, access),
        Format::Vhdx => vhdx::open(host, access),
        _ => vhd::open(host, access),
    }
}
