//! What a move is asked to do.

use std::num::NonZeroU64;
use std::path::{self, PathBuf};

use stent_block::Format;

use crate::{Disk, DiskFormat, Error, Fencing, Size};

/// Which disk is to move, and where. See [`Vm::move_disk`](crate::Vm::move_disk).
#[derive(Clone, Debug)]
#[must_use]
pub struct DiskMove {
    pub(super) serial: String,
    pub(super) path: PathBuf,
    pub(super) format: Option<Format>,
    pub(super) bandwidth: Option<NonZeroU64>,
    pub(super) keep_source: bool,
    pub(super) overwrite_device: bool,
    pub(super) fencing: Option<Fencing>,
}

impl DiskMove {
    /// Moves the disk that has this serial to a new file, or to a block device of the disk's size.
    pub fn new(serial: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self {
            serial: serial.into(),
            path: path.into(),
            format: None,
            bandwidth: None,
            keep_source: false,
            overwrite_device: false,
            fencing: None,
        }
    }

    /// By default the extension decides, and one that names no format means raw.
    pub fn format(mut self, format: DiskFormat) -> Self {
        self.format = Disk::new(&self.path).format(format).0.format;
        self
    }

    /// Copies at most so many bytes a second, unless the guest writes faster. Zero means no limit.
    pub fn bandwidth(mut self, bandwidth: Size) -> Self {
        self.bandwidth = NonZeroU64::new(bandwidth.bytes());
        self
    }

    /// Leaves the old file, which is otherwise deleted. It gets none of the guest's later writes.
    pub fn keep_source(mut self, keep: bool) -> Self {
        self.keep_source = keep;
        self
    }

    /// Accepts a block device that holds data, and destroys that.
    pub fn overwrite_device(mut self, overwrite: bool) -> Self {
        self.overwrite_device = overwrite;
        self
    }

    /// What keeps other hosts from writing to the new place. The old place's setting doesn't carry
    /// over, so it is [`Fencing::Auto`] by default.
    pub fn fencing(mut self, fencing: Fencing) -> Self {
        self.fencing = Some(fencing).filter(|it| *it != Fencing::Auto);
        self
    }

    /// The process may change its directory meanwhile.
    pub(super) fn anchored(&self) -> Result<Self, Error> {
        let path = path::absolute(&self.path);
        let path = path.map_err(|error| Error::unreadable("disk", &self.path, &error))?;
        Ok(Self {
            path,
            ..self.clone()
        })
    }
}
