//! Keeping an overlay from a backing file that has changed beneath it.
//!
//! The overlay holds only differences, so the guest would see a mixture of two file systems. Before
//! its first write, an overlay records a stamp of the whole chain below it.

use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use crc32c::crc32c_append;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::open::open_tables;
use super::{Body, Image};
use crate::mapped::Access;
use crate::{Format, IoError, OpenError, OpenErrorKind, qcow2};

const VERSION: u32 = 1;
/// It has the partition table, and the first file system's superblock.
const DEVICE_HEAD: u64 = 4 << 20;

/// Checksums over a chain of backing files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BackingStamp {
    version: U32,
    /// Of the first, as the overlay spells it.
    name: U32,
    /// Sizes, a file's time in seconds, and a device's sample.
    contents: U32,
    /// The fractions of those times, or 0 if none has any.
    fractions: U32,
}

impl BackingStamp {
    pub fn to_bytes(self) -> [u8; 16] {
        zerocopy::transmute!(self)
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        zerocopy::transmute!(bytes)
    }

    /// Some archives and file systems keep only whole seconds.
    pub fn is_unchanged_since(&self, earlier: &Self) -> bool {
        self.contents == earlier.contents
            && (self.fractions == earlier.fractions || self.fractions == 0)
    }
}

impl Image {
    pub(super) fn layers_below(&self) -> impl Iterator<Item = &Self> {
        self.chain().skip(1)
    }

    fn metadata(&self) -> io::Result<Metadata> {
        self.raw().file().metadata()
    }

    /// Gives `None` for an image without a backing file.
    pub fn backing_stamp(&self) -> Result<Option<BackingStamp>, IoError> {
        let mut stamp = BackingStamp::new_zeroed();
        stamp.version = VERSION.into();
        let add = |sum: &mut U32, bytes: &[u8]| sum.set(crc32c_append(sum.get(), bytes));
        if let Some(named) = self.layout().and_then(|it| it.backing.as_ref()) {
            add(&mut stamp.name, named.name.as_os_str().as_bytes());
        }
        for image in self.layers_below() {
            // It may be extended, for the overlay's sake, so only its start can speak for it.
            if image.is_device() && std::ptr::eq(image, self.checkpoint_base()) {
                let mut head = vec![0; image.size().min(DEVICE_HEAD) as usize];
                image.read_at(0, &mut head)?;
                add(&mut stamp.contents, &head);
                continue;
            }
            add(&mut stamp.contents, &image.size().to_be_bytes());
            let file = image
                .metadata()
                .map_err(|cause| image.failure("examine", cause))?;
            match file.is_file() {
                true => add(&mut stamp.contents, &file.mtime().to_be_bytes()),
                false => add(&mut stamp.contents, &image.sample(&[])?.to_be_bytes()),
            }
            if file.is_file() && file.mtime_nsec() != 0 {
                add(&mut stamp.fractions, &file.mtime_nsec().to_be_bytes());
            }
        }
        Ok(self.backing().map(|_| stamp))
    }

    /// Fails if a backing file has changed since the overlay above it was written.
    pub fn check_backing(&self) -> Result<(), OpenError> {
        let kind = match self.has_stale_backing() {
            Ok(false) => return Ok(()),
            Ok(true) => {
                let paths = self
                    .layers_below()
                    .map(|it| it.path().display().to_string());
                OpenErrorKind::BackingChanged(Vec::from_iter(paths).join(" or "))
            }
            Err(kind) => kind,
        };
        Err(self.refusal(kind))
    }

    fn has_stale_backing(&self) -> Result<bool, OpenErrorKind> {
        // The other formats' snapshots know their parents by an id.
        if self.format() != Format::Qcow2 {
            return Ok(false);
        }
        let stamp = self.backing_stamp().map_err(io::Error::other)?;
        let Some((now, backing)) = stamp.zip(self.backing()) else {
            return Ok(false);
        };
        let recorded = qcow2::stamp::read(self.host())?.map(BackingStamp::from_bytes);
        match recorded.filter(|it| it.version == VERSION) {
            Some(then) if then.name == now.name => Ok(!now.is_unchanged_since(&then)),
            // Someone has rebased it, and so vouches for the new chain.
            Some(_) => Ok(false),
            None => Ok(self.was_undercut()? || backing.has_stale_backing()?),
        }
    }

    /// Without a stamp, times are all there is. A file that was made after the overlay's last write
    /// may be a faithful copy, but one that is older and was written afterwards has changed.
    fn was_undercut(&self) -> Result<bool, OpenErrorKind> {
        let own = self.metadata()?;
        let written = own.modified()?;
        let has_changed = |file: Metadata| {
            let times = file.created().ok().zip(file.modified().ok());
            file.is_file() && times.is_some_and(|(made, last)| made < written && written < last)
        };
        let mut files = self.layers_below().filter_map(|it| it.metadata().ok());
        Ok(own.is_file() && files.any(has_changed) && qcow2::stamp::holds_data(self.host())?)
    }

    /// Takes the backing files as they are now to be the right ones. Unless the image has a stamp
    /// already, nothing may have used it yet.
    pub fn record_backing(&self) -> Result<(), IoError> {
        self.write_stamp(|_| ())
    }

    /// Lets the backing files change until the next [`Self::record_backing`], as they do in a merge.
    pub fn waive_backing(&self) -> Result<(), IoError> {
        self.write_stamp(|stamp| stamp.name.set(!stamp.name.get()))
    }

    fn write_stamp(&self, change: impl FnOnce(&mut BackingStamp)) -> Result<(), IoError> {
        let Body::Mapped(mapped) = &self.0.body else {
            return Ok(());
        };
        if self.is_read_only() || self.is_dormant() {
            return Ok(());
        }
        let Some(mut stamp) = self.backing_stamp()? else {
            return Ok(());
        };
        change(&mut stamp);
        let record = || {
            if qcow2::stamp::write(self.host(), stamp.to_bytes())? {
                let access = Access {
                    writable: true,
                    locked: true,
                    hurried: true,
                };
                // The driver has its own copy of the header.
                mapped.reload(open_tables(self.format(), self.host(), access)?)?;
            }
            Ok(())
        };
        record().map_err(|kind: OpenErrorKind| self.failure("stamp", kind.into_io()))
    }
}
