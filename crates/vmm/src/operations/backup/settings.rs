//! A backup's `vm.toml`: the settings that the VM runs with, turned to the copies.

use std::fs;
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::capture::{Capture, Home};
use crate::spec::{DiskSpec, FILE_NAME, Spec};
use crate::{Error, SEED_DISCS};

/// Larger than any that stent makes.
const LARGEST_SEED: u64 = 20 << 20;

/// It goes at the first start. Until then, it gives away a copy that lacks its `backup.json`.
pub(super) const HEADING: &str = "# A backup, which backup.json describes. Copy this directory \
                                  before you run it, as the guest will write to it.\n";

pub(crate) fn without_heading(text: &str) -> &str {
    text.strip_prefix(HEADING).unwrap_or(text)
}

/// With the files that it names besides the disks, whose copies are called `names`.
pub(super) fn files(
    capture: &Capture,
    names: &[String],
    home: Option<&Home>,
    generation_id: Uuid,
) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let moved = home.filter(|it| it.was.canonicalize().ok().as_ref() != Some(&it.is));
    let mut spec: Spec = capture.settings.clone().try_into().map_err(Error::config)?;
    let mut files = take_seed_discs(&mut spec, home);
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
    let copy_of = |entry: &DiskSpec| {
        let mut disks = capture.disks.iter().zip(names);
        disks.find_map(|(disk, name)| (Some(&disk.serial) == entry.serial.as_ref()).then_some(name))
    };
    let before = spec.disks.clone();
    spec.disks.retain(|entry| copy_of(entry).is_some());
    spec.follow_disks(&before);
    for entry in &mut spec.disks {
        // These describe the original's file and its storage.
        (entry.format, entry.backing, entry.fencing) = (None, false, None);
        entry.path = copy_of(entry).map(Into::into).unwrap_or_default();
    }
    let text = format!("{HEADING}{}", spec.to_table()?);
    files.push((FILE_NAME.into(), text.into()));
    Ok(files)
}

/// cloud-init sets a guest up anew if its disc is gone, as it would be with the VM's directory.
fn take_seed_discs(spec: &mut Spec, home: Option<&Home>) -> Vec<(String, Vec<u8>)> {
    let take = |name: &str| {
        let (was, is) = home.map(|it| (it.was.join(name), it.is.join(name)))?;
        let mut paths = spec.cdroms.iter_mut().filter_map(|it| it.path.as_mut());
        let path = paths.find(|it| **it == was)?;
        is.metadata()
            .ok()
            .filter(|it| it.is_file() && it.len() <= LARGEST_SEED)?;
        let bytes = fs::read(is).ok()?;
        *path = name.into();
        Some((name.into(), bytes))
    };
    SEED_DISCS.into_iter().filter_map(take).collect()
}

/// A file of the VM's own directory keeps its name.
fn own(path: &Path, home: Option<&Home>, usual: &str) -> PathBuf {
    let is_at_home = home.is_some_and(|it| path.parent() == Some(&it.was));
    let name = path.file_name().filter(|_| is_at_home);
    name.map_or(usual.into(), Into::into)
}
