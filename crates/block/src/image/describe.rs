//! What there is to know about an image without reading its disk.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Image, Opener, Purpose};
use crate::{BackingFile, Format, OpenError, OpenOptions, SECTOR_SIZE};

/// The unit of `st_blocks`.
const STAT_BLOCK: u64 = 512;

/// An image, as its headers have it. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// How the file stores the disk.
    pub format: Format,
    /// Such as `dynamic` or `version 3`.
    pub variant: Option<&'static str>,
    /// Of the disk.
    pub size: u64,
    /// Of the file or the device.
    pub file_length: u64,
    /// What the file takes on the host. A device doesn't tell.
    pub space_used: Option<u64>,
    /// The unit in which the image allocates.
    pub cluster_size: Option<u64>,
    /// The logical one.
    pub sector_size: u32,
    /// What a qcow2 overlay names. It has not been opened.
    pub backing: Option<BackingFile>,
    /// How many internal ones it has.
    pub snapshots: u32,
    /// Its last writer did not close it.
    pub is_unclean: bool,
    /// Something is writing to it, so its tables were not checked.
    pub is_in_use: bool,
}

impl Description {
    /// Checks and describes an image, even one in use. Without `format`, the contents choose one
    /// unless the name says raw. That is safe, as no backing file is opened.
    #[doc(hidden)]
    pub fn of(path: impl AsRef<Path>, format: Option<Format>) -> Result<Self, OpenError> {
        let open = |dormant| {
            let options = OpenOptions {
                read_only: true,
                format,
                dormant,
                ..OpenOptions::default()
            };
            Image::open_by(Opener::new(Purpose::Describe), path.as_ref(), &options)
        };
        let image = match open(false) {
            Err(error) if error.kind.is_busy() => open(true)?,
            opened => opened?,
        };
        let layout = image.layout().cloned().unwrap_or_default();
        let metadata = image.raw().file().metadata().ok();
        let is_split = image.format() == Format::Vmdk && layout.cluster_size == 0;
        let metadata = metadata.filter(|it| it.is_file() && !is_split);
        Ok(Self {
            format: image.format(),
            variant: image.layout().map(|layout| layout.variant),
            size: image.size(),
            file_length: image.raw().length(),
            space_used: metadata.map(|it| it.blocks() * STAT_BLOCK),
            cluster_size: Some(layout.cluster_size)
                .filter(|&size| size != 0 && !(layout.is_fixed && image.format() == Format::Vhd)),
            sector_size: layout.logical_block_size.unwrap_or(SECTOR_SIZE as u32),
            backing: layout.backing,
            snapshots: layout.snapshots,
            is_unclean: layout.is_unclean,
            is_in_use: image.is_dormant(),
        })
    }
}
