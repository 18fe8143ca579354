//! Keeping a saved guest from disks that have changed. Its memory caches their contents, so it
//! would write what it remembers over what is there.
//!
//! A file is known by its time of last change. A block device has none, so three things vouch for it:
//! no guest has run in the VM's directory, the kernel has counted no write, and samples of it match.

use std::fs::File;
use std::io;
use std::thread;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use stent_block::{BackingStamp, Image, IoError};

use crate::error::Explain;
use crate::resources::{Drive, Drives};
use crate::{Error, ErrorKind};

/// The longest that a file's time may stand still under writes, with fractions and without.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// Snapshots hold it, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct DiskStamp {
    serial: String,
    /// Since 1970. Nothing for a block device or a CD.
    changed: Option<Duration>,
    #[serde(default)]
    sample: Option<Sample>,
    #[serde(default)]
    writes: Option<Writes>,
    #[serde(default)]
    backing: Option<[u8; 16]>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Sample {
    recent_writes: Vec<u64>,
    checksum: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Writes {
    boot: String,
    device: [u64; 2],
    sectors: u64,
}

/// A shared disk is meant to change, and its guests know it.
fn guarded(drives: &Drives) -> impl Iterator<Item = (&Drive, Image)> {
    drives.images().filter(|(_, image)| !image.is_shared())
}

fn time_of(drive: &Drive, image: &Image) -> Result<Option<Duration>, Error> {
    let read = || {
        let metadata = File::from(image.descriptor().try_clone_to_owned()?).metadata()?;
        let changed = metadata.modified()?.duration_since(SystemTime::UNIX_EPOCH);
        // Each host has its own download of a disc, whose first sectors say which it is.
        let counts = metadata.is_file() && !drive.unit.is_cdrom();
        io::Result::Ok(counts.then(|| changed.unwrap_or_default()))
    };
    read().map_err(|error| Error::unreadable("disk", image.path(), &error))
}

fn writes_to(image: &Image) -> Option<Writes> {
    let count = image.write_count()?;
    Some(Writes {
        boot: stent_host::boot_id().ok()?,
        device: count.device,
        sectors: count.sectors,
    })
}

fn unreadable(error: IoError) -> Error {
    Error::new(ErrorKind::Host, error)
}

fn stamp(drive: &Drive, image: &Image) -> Result<DiskStamp, Error> {
    let (changed, recent_writes) = (time_of(drive, image)?, image.recent_writes());
    let checksum = changed.is_none().then(|| image.sample(&recent_writes));
    let sample = |checksum| Sample {
        recent_writes,
        checksum,
    };
    Ok(DiskStamp {
        serial: drive.unit.serial().into(),
        changed,
        sample: checksum.transpose().map_err(unreadable)?.map(sample),
        writes: writes_to(image),
        backing: (image.backing_stamp().map_err(unreadable)?).map(BackingStamp::to_bytes),
    })
}

impl DiskStamp {
    fn fits(&self, drive: &Drive, image: &Image) -> Result<bool, Error> {
        let was_written = self
            .writes
            .as_ref()
            .zip(writes_to(image))
            .is_some_and(|(then, now)| {
                (&then.boot, then.device) == (&now.boot, now.device) && then.sectors != now.sectors
            });
        let is_alike = |it: &Sample| Ok(image.sample(&it.recent_writes)? == it.checksum);
        Ok(self.changed == time_of(drive, image)?
            && !was_written
            && (self.sample.as_ref().map_or(Ok(true), is_alike)).map_err(unreadable)?)
    }

    fn fits_backing(&self, image: &Image) -> Result<bool, Error> {
        let now = image.backing_stamp().map_err(unreadable)?;
        let stamps = now.zip(self.backing.map(BackingStamp::from_bytes));
        Ok(stamps.is_none_or(|(now, then)| now.is_unchanged_since(&then)))
    }
}

/// Makes a paused machine's disks durable, and stamps them.
pub(super) fn settle(drives: &Drives) -> Result<Vec<DiskStamp>, Error> {
    let flushed = drives.written().try_for_each(|image| image.flush());
    flushed.map_err(|error| {
        let message = format_args!("cannot save the VM: {error}; mend the host's storage");
        Error::new(ErrorKind::Host, message)
    })?;
    let stamps = guarded(drives).map(|(drive, image)| stamp(drive, &image));
    stamps.collect()
}

/// Waits until the next write to any of the disks would give it another time.
pub(super) fn let_age(stamps: &[DiskStamp]) {
    for changed in stamps.iter().filter_map(|stamp| stamp.changed) {
        let is_coarse = changed.subsec_nanos() == 0;
        let tick = if is_coarse { COARSE_TICK } else { FINE_TICK };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        thread::sleep(tick.saturating_sub(now.saturating_sub(changed)));
    }
}

/// A checkpoint's layers change their files in merges, so those say nothing. A revert leaves a note
/// and empty overlays.
fn check_reverted(image: &Image, is_awaited: bool) -> Result<(), Error> {
    if is_awaited && image.has_checkpoints() && !image.holds_data().map_err(Explain::explain)? {
        return Ok(());
    }
    Err(Error::config(format_args!(
        "the snapshot is a checkpoint's, and {} has gone on since; go back with `stent checkpoint \
         revert`, or boot the VM afresh with `--discard-save`",
        image.path().display()
    )))
}

/// The stamps of the drives that a checkpoint doesn't keep.
pub(super) fn stamp_read_only(drives: &Drives) -> Result<Vec<DiskStamp>, Error> {
    let read_only = guarded(drives).filter(|(_, image)| image.is_read_only());
    read_only
        .map(|(drive, image)| stamp(drive, &image))
        .collect()
}

pub(super) fn check(
    drives: &Drives,
    stamps: &[DiskStamp],
    is_awaited: bool,
    is_of_checkpoint: bool,
) -> Result<(), Error> {
    for (drive, image) in guarded(drives) {
        if is_of_checkpoint && !image.is_read_only() {
            check_reverted(&image, is_awaited)?;
            continue;
        }
        let verb = match stamps.iter().find(|it| it.serial == drive.unit.serial()) {
            // A snapshot need not have a stamp for a CD.
            None if drive.unit.is_cdrom() => continue,
            None => "has changed",
            Some(stamp) if !stamp.fits(drive, &image)? => "has changed",
            Some(stamp) if !stamp.fits_backing(&image)? => "has a backing file that has changed",
            Some(DiskStamp { changed: None, .. }) if !is_awaited && !image.is_read_only() => {
                "may have changed"
            }
            Some(_) => continue,
        };
        return Err(Error::config(format_args!(
            "the disk {} {verb} since the snapshot was saved, and the guest would corrupt it; boot \
             the VM afresh with `--discard-save`, or put back a copy from then with `cp -p`, or if \
             you know that it holds what it held then, pass `--trust-disks`",
            image.path().display()
        )));
    }
    Ok(())
}
