//! From a path to an image and the chain of its backing files. Nothing here writes.

use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::lookup::{Identity, Location};
use super::{Body, Image, Lookup, OpenImage};
use crate::fencing::Fence;
use crate::format::Looks;
use crate::host::Host;
use crate::mapped::{Access, CACHE_BYTES, Mapped, Opened, Parent};
use crate::vmdk::{self, Vmdk};
use crate::{Direct, Format, OpenError, OpenErrorKind, OpenOptions, SECTOR_SIZE};
use crate::{format, qcow2, raw, vhd, vhdx};

/// A copy goes through the disk once, and a long chain's caches would add up.
const COPY_CACHE_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Guest,
    /// Also takes VMDK, and the snapshots of VMware and Hyper-V.
    Copy,
    /// Also lets contents choose the format, and leaves untrusted backing files alone.
    Describe,
}

pub(crate) struct Opener<'a> {
    pub(super) purpose: Purpose,
    /// The images so far.
    pub(super) chain: Vec<Identity>,
    /// With one, no path is opened.
    pub(super) lookup: Option<&'a mut dyn Lookup>,
}

impl Opener<'_> {
    pub(super) fn new(purpose: Purpose) -> Self {
        Self {
            purpose,
            chain: Vec::new(),
            lookup: None,
        }
    }

    pub fn cache_bytes(&self) -> u64 {
        match self.purpose {
            Purpose::Guest => CACHE_BYTES,
            Purpose::Copy | Purpose::Describe => COPY_CACHE_BYTES,
        }
    }

    /// Whether an image may have this host's devices for its parts.
    pub fn reaches_devices(&self, options: &OpenOptions) -> bool {
        options.backing && self.lookup.is_none()
    }

    pub(super) fn open(mut self, top: Location, options: &OpenOptions) -> Result<Image, OpenError> {
        let path = top.path.clone();
        let format = (options.format).or_else(|| format::from_extension(&path).ok()?);
        let opened = match vmdk::descriptor_name(&path).filter(|_| format == Some(Format::Vmdk)) {
            Some((name, is_raw)) => self.open_by_part(top, &name, is_raw, options),
            None => self.open_at(top, options, None),
        };
        opened.map_err(|kind| OpenError { path, kind })
    }

    /// For a file that is named like a part of a VMDK. The descriptor comes first, as a guest could
    /// have written what the part starts with.
    fn open_by_part(
        &mut self,
        part: Location,
        name: &Path,
        is_raw: bool,
        options: &OpenOptions,
    ) -> Result<Image, OpenErrorKind> {
        if self.purpose != Purpose::Guest
            && let Ok((host, path)) = self.open_part(&part.path, &[name.into()], options)
            && vmdk::lists(&host, &part.path)
        {
            let format = Some(Format::Vmdk);
            return self.open_host(host, &path, &OpenOptions { format, ..*options }, None);
        }
        self.open_at(part, options, None)
            .map_err(|kind| match kind {
                OpenErrorKind::NotOfFormat(_)
                | OpenErrorKind::Vmdk
                | OpenErrorKind::UnnamedVmdkPart => OpenErrorKind::VmdkPart(name.into(), is_raw),
                kind => kind,
            })
    }

    /// `expected` is what a snapshot says of this image.
    pub(super) fn open_at(
        &mut self,
        location: Location,
        options: &OpenOptions,
        expected: Option<&Parent>,
    ) -> Result<Image, OpenErrorKind> {
        // Before locking, or a loop would look like another user.
        if let Some(identity) = location.identity() {
            if self.chain.contains(&identity) {
                return Err(OpenErrorKind::BackingLoop);
            }
            self.chain.push(identity);
        }
        let (host, path) = location.open(options)?;
        self.open_host(host, &path, options, expected)
    }

    fn open_host(
        &mut self,
        mut host: Host,
        path: &Path,
        options: &OpenOptions,
        expected: Option<&Parent>,
    ) -> Result<Image, OpenErrorKind> {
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
            Format::Vmdk => Body::Vmdk(Vmdk::open(self, &host, path, options, expected)?.into()),
            _ => {
                let access = Access {
                    writable: !options.read_only,
                    locked: !options.dormant,
                    hurried: false,
                };
                let opened = open_tables(format, &host, access)?;
                opened.0.ids.check(expected)?;
                let backing = match (&opened.0.parent, &opened.0.backing) {
                    (Some(parent), _) => Some(self.open_parent(path, parent, format, options)?),
                    (_, Some(backing)) if self.purpose != Purpose::Describe || options.backing => {
                        Some(self.open_backing(path, backing, options)?)
                    }
                    _ => None,
                };
                let mapped = Mapped::new(Arc::clone(&host), opened, backing, self.cache_bytes());
                Body::Mapped(Box::new(mapped))
            }
        };
        Image::assemble(path, options, format, host, body, fence)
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
        let looks = match format::looks(host)? {
            // Nobody downloads a device, and some appliances keep a bare archive on a disk.
            Looks::Archive(_) | Looks::Definition if host.raw.is_device() => {
                Looks::Like(Format::Raw)
            }
            looks => looks,
        };
        match looks.format()? {
            // Most files that are no disk end within a sector.
            Format::Raw
                if named.is_none()
                    && self.purpose != Purpose::Guest
                    && !host.length().is_multiple_of(SECTOR_SIZE) =>
            {
                Err(OpenErrorKind::NotWholeSectors(host.length()))
            }
            Format::Raw => Ok(named.unwrap_or(Format::Raw)),
            format if self.purpose == Purpose::Describe => Ok(format),
            Format::Vmdk if self.purpose == Purpose::Guest => Err(OpenErrorKind::Vmdk),
            format => Err(OpenErrorKind::AmbiguousFormat(format)),
        }
    }
}

impl Image {
    pub(super) fn assemble(
        path: &Path,
        options: &OpenOptions,
        format: Format,
        host: Arc<Host>,
        body: Body,
        fence: Fence,
    ) -> Result<Self, OpenErrorKind> {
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
            tracker: Default::default(),
        })))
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
