//! What a format tells [`Mapped`](super::Mapped), and what it does for it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::{Allocation, Compression, Entry, Ids, Parent};
use crate::host::Host;
use crate::{Format, OpenErrorKind, Sectors};

/// No real disk is larger, and below it no sum of offsets overflows.
pub(crate) const MAX_SIZE: u64 = 256 << 40;
/// How much of its second-level tables opening an image checks. The rest is checked on first use.
pub(crate) const CHECKED_TABLE_BYTES: u64 = 8 << 20;

/// What an image is being opened for.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub writable: bool,
    /// Nobody is writing to it, so its tables must add up.
    pub locked: bool,
    /// A paused guest is waiting, so whatever can be checked on first use is left until then.
    pub hurried: bool,
}

/// What an image's headers say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Layout {
    pub size: u64,
    pub cluster_size: u64,
    /// How many entries to [load](Driver::load) at a time.
    pub slice_length: u64,
    /// Whether an entry can be [`Entry::ZERO`].
    pub has_zero_entries: bool,
    /// Whether every cluster is to have its space from the start.
    pub is_fixed: bool,
    pub compression: Option<Compression>,
    pub logical_block_size: Option<u32>,
    pub physical_block_size: Option<u32>,
    pub backing: Option<BackingFile>,
    pub parent: Option<Parent>,
    pub ids: Ids,
    pub variant: &'static str,
    pub snapshots: u32,
    /// Its last writer did not close it.
    pub is_unclean: bool,
}

impl Layout {
    pub fn sectors(&self) -> Option<Sectors> {
        let (logical, physical) = self.logical_block_size.zip(self.physical_block_size)?;
        Some(Sectors { logical, physical })
    }
}

/// The file that holds whatever an image doesn't.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackingFile {
    /// Absolute, or relative to the image's directory.
    pub name: PathBuf,
    /// None if the image doesn't record one that stent knows.
    pub format: Option<Format>,
}

impl BackingFile {
    #[doc(hidden)]
    pub fn new(name: impl Into<PathBuf>, format: Option<Format>) -> Self {
        let name = name.into();
        Self { name, format }
    }

    /// Whether QEMU would take the name's start for a protocol, as in `nbd:`.
    pub(crate) fn has_protocol(&self) -> bool {
        let mut name = self.name.as_os_str().as_encoded_bytes().iter();
        name.find(|byte| b":/".contains(byte)) == Some(&b':')
    }

    /// Where it is, for the image at this path.
    pub fn path_from(&self, image: &Path) -> PathBuf {
        image.with_file_name("").join(&self.name)
    }
}

pub(crate) type Opened = (Layout, Box<dyn Driver>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Change {
    /// As last committed.
    pub old: Entry,
    pub new: Entry,
}

/// By cluster of the disk.
pub(crate) type Changes = BTreeMap<u64, Change>;

/// A format's tables. One thread at a time calls it. Any call may be cut short by a crash, which
/// must leave a sound image, or by an error, after which it may be repeated.
pub(crate) trait Driver: Debug + Send {
    /// Reads and checks the committed entries of the slice from cluster `first`. They come absent.
    fn load(&self, host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind>;

    /// A cluster before which all of `clusters` are committed as absent. Its cost follows the tables
    /// that the file holds, and is bounded, so it may stop short of the first that is present.
    fn skip_absent(&self, _host: &Host, clusters: Range<u64>) -> io::Result<u64> {
        Ok(clusters.start)
    }

    /// Does what must come before the first write.
    fn prepare(&mut self, _host: &Host) -> io::Result<()> {
        Ok(())
    }

    /// Finds space, which has never been in use, for one cluster or up to `length` bytes of them.
    fn allocate(&mut self, _host: &Host, _length: u64) -> io::Result<Allocation> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes the unowned cluster at `offset` in the file owned, if that needs no copy.
    fn own(&mut self, _host: &Host, _offset: u64) -> io::Result<bool> {
        Ok(false)
    }

    /// Makes all that has been written durable, and then `changes`.
    fn commit(&mut self, _host: &Host, _changes: &Changes) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Lets the tables hold a disk of `size` bytes, without showing it yet. Returns an offset of the
    /// disk from which the image itself holds nothing.
    fn make_room(&mut self, _host: &Host, _size: u64) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Records, durably, a size for which there is room.
    fn set_size(&mut self, _host: &Host, _size: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Finishes whatever an error left for later.
    fn close(&mut self, _host: &Host) -> io::Result<()> {
        Ok(())
    }
}

/// The disk as it is, from this offset of the file.
#[derive(Debug)]
pub(crate) struct Flat(pub u64);

impl Flat {
    const CLUSTER_SIZE: u64 = 1 << 30;

    pub fn layout(size: u64) -> Layout {
        Layout {
            size,
            cluster_size: Self::CLUSTER_SIZE,
            slice_length: 64,
            is_fixed: true,
            ..Layout::default()
        }
    }
}

impl Driver for Flat {
    fn load(&self, _host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind> {
        for (cluster, entry) in (first..).zip(entries) {
            *entry = Entry::owned(self.0 + cluster * Self::CLUSTER_SIZE);
        }
        Ok(())
    }
}

/// How many of the entries that lie in these `bytes` of the file have only `empty` bytes, from the
/// first on. It may count short.
pub(crate) fn count_empty(
    host: &Host,
    bytes: Range<u64>,
    entry_size: u64,
    empty: u8,
) -> io::Result<u64> {
    const STEP: u64 = 64 << 10;
    const PIECE: usize = 512;
    let length = bytes.end - bytes.start;
    if empty == 0 && length > STEP {
        let extent = host.extent(bytes.start, length)?;
        if !extent.allocated {
            return Ok(extent.length / entry_size);
        }
    }
    let found: Vec<u8> = host.read_list(bytes.start, length.min(STEP))?;
    let pieces = found.chunks(PIECE).take_while(|it| *it == [empty; PIECE]);
    let whole = pieces.count() * PIECE;
    let rest = found[whole..].iter().take_while(|&&byte| byte == empty);
    Ok((whole + rest.count()) as u64 / entry_size)
}

/// Refuses a size above a format's limit.
pub(crate) fn check_size(size: u64, limit: u64, remedy: &str) -> io::Result<()> {
    if size <= limit {
        return Ok(());
    }
    Err(crate::error::invalid(format_args!(
        "it can hold no more than {} GiB; {remedy}",
        limit >> 30
    )))
}
