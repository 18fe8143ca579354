//! When a file was last written, by which one side of a migration sees what the other has done.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{AtFlags, FileType, StatxFlags, Timespec, Timestamps, UTIME_NOW};
use serde::{Deserialize, Serialize};
use stent_block::Image;

use super::drives::Drives;

/// A source goes on by itself no sooner than this after `Go`. Until then, a destination that has
/// the locks needn't look at the witness, whose time two hosts might disagree on.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// Longer than a tick of the kernel's clock, by which files' times move.
const LONGEST_TICK_MS: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    inode: u64,
    size: u64,
    time: (i64, i64),
    pub is_of_device: bool,
}

impl Stamp {
    /// Opening it makes NFS ask its server.
    pub fn of(path: &Path) -> Option<Self> {
        let file = File::open(path).and_then(|file| file.metadata()).ok()?;
        Some(Self {
            inode: file.ino(),
            size: file.len(),
            time: (file.mtime(), file.mtime_nsec()),
            is_of_device: file.file_type().is_block_device(),
        })
    }

    /// This asks NFS's server too. It opens nothing, which tracking would take for another program.
    pub fn of_disk(image: &Image) -> Option<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        let file =
            rustix::fs::statx(image.lock_file()?, "", flags, StatxFlags::BASIC_STATS).ok()?;
        Some(Self {
            inode: file.stx_ino,
            size: file.stx_size,
            time: (file.stx_mtime.tv_sec, file.stx_mtime.tv_nsec.into()),
            is_of_device: FileType::from_raw_mode(file.stx_mode.into()) == FileType::BlockDevice,
        })
    }

    /// Whether its file system keeps times finely enough for [`Self::touch`] to be sure of.
    pub fn is_fine(&self) -> bool {
        self.time.1 != 0
    }

    /// For the stamps of two hosts, which may number a file differently.
    pub fn has_time_of(&self, other: &Self) -> bool {
        self.time == other.time
    }

    /// Changes a disk's stamp, and none of its data.
    pub fn touch(image: &Image) -> io::Result<()> {
        let file = image.lock_file().ok_or(io::ErrorKind::Unsupported)?;
        let before = Self::of_disk(image);
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        };
        let now = Timestamps {
            last_access: now,
            last_modification: now,
        };
        for _ in 0..LONGEST_TICK_MS {
            // Only its owner may choose a time, and others must wait for the next tick.
            (file.set_modified(SystemTime::now())).or_else(|_| rustix::fs::futimens(file, &now))?;
            if Self::of_disk(image) != before {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(1));
        }
        Err(io::Error::other("its time does not change"))
    }
}

/// Why a source that gets its files back knows that the destination has not run the guest, and can't.
#[derive(Clone)]
pub(crate) enum Proof {
    Ticket,
    Witness {
        serial: String,
        stamp: Stamp,
        since: Instant,
    },
}

impl Proof {
    /// The VM must have its disks' locks and reservations again.
    pub fn holds(&self, drives: &Drives) -> bool {
        let Self::Witness {
            serial,
            stamp,
            since,
        } = self
        else {
            return true;
        };
        let image = drives
            .find_written(serial)
            .filter(|it| Stamp::of_disk(it) == Some(*stamp));
        // The lock keeps out a prompt destination, and the new time a late one.
        image.is_some_and(|image| {
            thread::sleep(GRACE.saturating_sub(since.elapsed()));
            Stamp::touch(&image).is_ok()
        })
    }
}
