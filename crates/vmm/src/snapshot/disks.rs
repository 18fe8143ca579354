//! Keeping a saved guest from disks that have changed. Its memory caches their contents, so it
//! would write what it remembers over what is there.
//!
//! A file is known by its time of last change. A block device has no such time, so the save leaves
//! a seal in the VM's directory, which the next start of any kind breaks.

use std::fs::File;
use std::io;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use stent_block::Image;

use crate::directory::SavedGuest;
use crate::machine::Machine;
use crate::{Error, ErrorKind};

/// The longest that a file's time may stand still under writes, with fractions and without.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    serial: String,
    /// Since 1970. Nothing for a block device.
    changed: Option<Duration>,
}

/// A shared disk is meant to change, and its guests know it.
fn guarded(machine: &Machine) -> impl Iterator<Item = (&str, Image)> {
    let disks = machine.drives().iter().filter(|it| !it.unit.is_cdrom());
    let disks = disks.filter_map(|it| Some((it.unit.serial(), it.unit.image()?)));
    disks.filter(|(_, image)| !image.is_shared())
}

fn stamp(serial: &str, image: &Image) -> Result<Stamp, Error> {
    let read = || {
        let metadata = File::from(image.descriptor().try_clone_to_owned()?).metadata()?;
        let changed = metadata.modified()?.duration_since(SystemTime::UNIX_EPOCH);
        io::Result::Ok(metadata.is_file().then(|| changed.unwrap_or_default()))
    };
    Ok(Stamp {
        serial: serial.into(),
        changed: read().map_err(|error| Error::unreadable("disk", image.path(), &error))?,
    })
}

/// Makes a paused machine's disks durable, and stamps them.
pub(super) fn settle(machine: &Machine) -> Result<Vec<Stamp>, Error> {
    let flushed = machine.written_images().try_for_each(|image| image.flush());
    flushed.map_err(|error| {
        let message = format_args!("cannot save the VM: {error}; mend the host's storage");
        Error::new(ErrorKind::Host, message)
    })?;
    let stamps = guarded(machine).map(|(serial, image)| stamp(serial, &image));
    stamps.collect()
}

/// Waits until the next write to any of the disks would give it another time.
pub(super) fn let_age(stamps: &[Stamp]) {
    for changed in stamps.iter().filter_map(|stamp| stamp.changed) {
        let is_coarse = changed.subsec_nanos() == 0;
        let tick = if is_coarse { COARSE_TICK } else { FINE_TICK };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        thread::sleep(tick.saturating_sub(now.saturating_sub(changed)));
    }
}

pub(super) fn check(
    machine: &Machine,
    directory: Option<&Path>,
    stamps: &[Stamp],
    id: [u8; 16],
) -> Result<(), Error> {
    let is_sealed = directory.is_some_and(|it| SavedGuest::is_awaited(it, id));
    for (serial, image) in guarded(machine) {
        let stamp = stamp(serial, &image)?;
        let verb = match (stamps.contains(&stamp), stamp.changed) {
            (true, None) if !is_sealed && !image.is_read_only() => "may have changed",
            (true, _) => continue,
            (false, _) => "has changed",
        };
        return Err(Error::config(format_args!(
            "the disk {} {verb} since the snapshot was saved, and the guest would corrupt it; start \
             the VM afresh, or put back a copy from then with `cp -p`, or if you know that it holds \
             what it held then, pass `--trust-disks`",
            image.path().display()
        )));
    }
    Ok(())
}
