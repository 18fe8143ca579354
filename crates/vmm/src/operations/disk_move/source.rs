//! The disk that is to move, and what becomes of its old file.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use stent_block::{Image, LinkedClone, Sectors};

use super::DiskMove;
use crate::Error;
use crate::files::sync_directory_of;
use crate::operations::move_note::NotedFile;
use crate::spec::DiskSpec;

/// It holds no image, so a thread that hangs may have it.
#[derive(Clone)]
pub(super) struct Source {
    pub spec: DiskSpec,
    pub size: u64,
    /// As the guest sees them.
    pub sectors: Sectors,
    pub metadata: Metadata,
    pub is_read_only: bool,
    /// The VM is a backup that has never run.
    pub is_backup: bool,
    has_snapshots: bool,
    backing: Option<PathBuf>,
}

pub(super) fn check_movable(disk: &DiskSpec) -> Result<(), Error> {
    let objection = if disk.shared {
        "is shared, and the other VMs would not follow; stop them all, copy it with `stent disk \
         convert`, and change each one's vm.toml"
    } else if disk.backing && Image::is_checkpoint_overlay(&disk.path) {
        "has checkpoints; delete them first, with `stent checkpoint delete`"
    } else {
        return Ok(());
    };
    let path = disk.path.display();
    Err(Error::config(format_args!("{path} {objection}")))
}

impl Source {
    pub fn new(image: &Image, spec: DiskSpec, sectors: Sectors) -> Result<Self, Error> {
        let file = image.descriptor().try_clone_to_owned().map(File::from);
        let metadata = file.and_then(|file| file.metadata());
        Ok(Self {
            spec,
            size: image.size(),
            sectors,
            metadata: metadata.map_err(|error| Error::unreadable("disk", image.path(), &error))?,
            is_read_only: image.is_read_only(),
            is_backup: false,
            has_snapshots: image.has_snapshots(),
            backing: image.backing().map(|it| it.path().into()),
        })
    }

    /// Its file, if the move is to delete that, or else why not, unless it was asked not to.
    pub fn doomed_file(&self, request: &DiskMove) -> Result<NotedFile, Option<&'static str>> {
        let real = self.spec.path.canonicalize().ok();
        let identity = |it: &Metadata| (it.dev(), it.ino());
        let is_own = |path: &PathBuf| {
            (path.metadata()).is_ok_and(|it| identity(&it) == identity(&self.metadata))
        };
        if !self.metadata.is_file() {
            Err(Some("a device is never wiped"))
        } else if request.keep_source {
            Err(None)
        } else if self.is_read_only {
            Err(Some("others may be reading it"))
        } else if self.is_backup {
            Err(Some("it belongs to a backup"))
        } else if self.has_snapshots {
            Err(Some("the copy lacks its internal snapshots"))
        } else {
            let path = real.filter(is_own).ok_or(Some("it has been renamed"))?;
            Ok(NotedFile::new(path, &self.metadata))
        }
    }

    /// Removes its real file, any link by which the settings knew that, and its record as a clone.
    pub fn delete(&self, real: &Path) -> io::Result<()> {
        let clones = self.backing.as_deref().map(LinkedClone::all);
        let mut clones = clones.and_then(Result::ok).into_iter().flatten();
        let is_clone = clones.any(|it| it.overlay.as_deref() == Some(real));
        fs::remove_file(real)?;
        if self.spec.path.is_symlink() {
            _ = fs::remove_file(&self.spec.path);
        }
        if is_clone {
            // Its base forgets a clone that has no link.
            _ = fs::remove_file(real.with_added_extension("base"));
        }
        sync_directory_of(real)
    }
}
