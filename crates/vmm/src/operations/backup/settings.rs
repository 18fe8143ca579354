//! A backup's `vm.toml`: the settings that the VM runs with, turned to the copies.

use std::path::{Path, PathBuf};

use stent_devices::storage::Sectors;
use uuid::Uuid;

use super::capture::{Capture, CapturedDisk, Home};
use crate::spec::{DiskSpec, Spec};
use crate::{Error, SectorSize};

/// It goes at the first start. Until then, it gives away a copy that lacks its `backup.json`.
pub(super) const HEADING: &str = "# A backup, which backup.json describes. Copy this directory \
                                  before you run it, as the guest will write to it.\n";

pub(super) fn text(
    capture: &Capture,
    home: Option<&Home>,
    generation_id: Uuid,
) -> Result<String, Error> {
    let moved = home.filter(|it| it.was.canonicalize().ok().as_ref() != Some(&it.is));
    let mut spec: Spec = capture.settings.clone().try_into().map_err(Error::config)?;
    spec.map_paths(|key, path| match key {
        "serial" if path == Path::new("/dev/null") => path,
        // What the VM writes must be the copy's own.
        "serial" => own(&path, home, "serial.log"),
        "vnc" => own(&path, home, "vnc.sock"),
        _ => match moved.and_then(|it| Some(it.is.join(path.strip_prefix(&it.was).ok()?))) {
            Some(moved) => moved,
            None => path,
        },
    });
    spec.uefi_vars = None;
    // A domain controller must learn that it has gone back in time.
    spec.generation_id = Some(generation_id);
    spec.disks.retain_mut(|entry| {
        let mut disks = capture.disks.iter();
        let copied = disks.find(|disk| Some(&disk.serial) == entry.serial.as_ref());
        copied.map(|disk| turn(entry, disk)).is_some()
    });
    Ok(format!("{HEADING}{}", spec.to_table()?))
}

/// A file of the VM's own directory keeps its name.
fn own(path: &Path, home: Option<&Home>, usual: &str) -> PathBuf {
    let is_at_home = home.is_some_and(|it| path.parent() == Some(&it.was));
    let name = path.file_name().filter(|_| is_at_home);
    name.map_or(usual.into(), Into::into)
}

fn turn(entry: &mut DiskSpec, disk: &CapturedDisk) {
    // These describe the original's file and its storage.
    (entry.format, entry.backing, entry.fencing) = (None, false, None);
    entry.path = disk.name.as_str().into();
    // A VHDX image records this, and a raw one doesn't.
    if disk.sectors == Some(Sectors::NATIVE_4K) {
        entry.sector_size = Some(SectorSize::Native4K);
    }
}
