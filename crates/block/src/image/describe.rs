//! What there is to know about an image without reading its disk.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Location, Opener, Purpose};
use crate::{BackingFile, Format, OpenError, OpenOptions, SECTOR_SIZE, Sectors};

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
    /// The physical one, if the format records or implies it.
    pub physical_sector_size: Option<u32>,
    /// Only of a copy that was just made: its source's sectors, if a guest would not see them unless
    /// the disk's `sector-size` says so.
    pub sectors_to_set: Option<Sectors>,
    /// What a qcow2 overlay names.
    pub backing: Option<BackingFile>,
    /// The images below it that were opened and checked, the nearest first.
    pub parents: Vec<PathBuf>,
    /// How many internal ones it has.
    pub snapshots: u32,
    /// Its last writer did not close it.
    pub is_unclean: bool,
    /// Something is writing to it, so its tables were not checked.
    pub is_in_use: bool,
}

impl Description {
    /// Checks and describes an image, even one in use. Without `format`, the contents choose one
    /// unless the name says raw. That is safe, as only parts and parents beside it are opened.
    #[doc(hidden)]
    pub fn of(path: impl AsRef<Path>, format: Option<Format>) -> Result<Self, OpenError> {
        Self::of_chain(path, format, false)
    }

    /// With `backing`, it opens whatever the image names.
    #[doc(hidden)]
    pub fn of_chain(
        path: impl AsRef<Path>,
        format: Option<Format>,
        backing: bool,
    ) -> Result<Self, OpenError> {
        let open = |dormant| {
            let options = OpenOptions {
                read_only: true,
                format,
                backing,
                dormant,
                ..OpenOptions::default()
            };
            Opener::new(Purpose::Describe).open(Location::new(path.as_ref(), None), &options)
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
                .filter(|_| layout.parent.is_none() || image.format() == Format::Vmdk)
                .filter(|&size| size != 0 && !(layout.is_fixed && image.format() == Format::Vhd)),
            sector_size: layout.logical_block_size.unwrap_or(SECTOR_SIZE as u32),
            physical_sector_size: layout.physical_block_size,
            sectors_to_set: None,
            backing: layout.backing,
            parents: image.layers_below().map(|it| it.path().into()).collect(),
            snapshots: layout.snapshots,
            is_unclean: layout.is_unclean,
            is_in_use: image.is_dormant(),
        })
    }
}
