//! A backup's `vm.toml`: the settings that the VM runs with, turned to the copies.

use std::path::{Path, PathBuf};

use stent_devices::storage::Sectors;
use toml::Table;
use uuid::Uuid;

use super::capture::{Capture, Disk, Home};
use crate::spec::map_paths;
use crate::{Error, SectorSize};

/// It goes at the first start. Until then, it gives away a copy that lacks its `backup.json`.
pub(super) const HEADING: &str = "# A backup, which backup.json describes. Copy this directory \
                                  before you run it, as the guest will write to it.\n";
/// These describe the original's file and its storage.
const NOT_OF_A_COPY: [&str; 3] = ["format", "backing", "fencing"];

pub(super) fn text(
    capture: &Capture,
    home: Option<&Home>,
    generation_id: Uuid,
) -> Result<String, Error> {
    let moved = home.filter(|it| it.was.canonicalize().ok().as_ref() != Some(&it.is));
    let mut table = map_paths(capture.settings.clone(), |key, path| match key {
        "serial" if path == Path::new("/dev/null") => path,
        // What the VM writes must be the copy's own.
        "serial" => own(&path, home, "serial.log"),
        "vnc" => own(&path, home, "vnc.sock"),
        _ => match moved.and_then(|it| Some(it.is.join(path.strip_prefix(&it.was).ok()?))) {
            Some(moved) => moved,
            None => path,
        },
    })?;
    table.remove("uefi-vars");
    // A domain controller must learn that it has gone back in time.
    table.insert("generation-id".into(), generation_id.to_string().into());

    let listed = table.remove("disk").map(|it| it.try_into::<Vec<Table>>());
    let listed = listed.transpose().map_err(Error::config)?.into_iter();
    let copied = listed.flatten().filter_map(|entry| {
        let serial = entry.get("serial")?.as_str()?;
        let disk = capture.disks.iter().find(|disk| disk.serial == serial)?;
        Some(turn(entry, disk))
    });
    table.insert("disk".into(), Vec::from_iter(copied).into());
    Ok(format!("{HEADING}{table}"))
}

/// A file of the VM's own directory keeps its name.
fn own(path: &Path, home: Option<&Home>, usual: &str) -> PathBuf {
    let is_at_home = home.is_some_and(|it| path.parent() == Some(&it.was));
    let name = path.file_name().filter(|_| is_at_home);
    name.map_or(usual.into(), Into::into)
}

fn turn(mut entry: Table, disk: &Disk) -> Table {
    entry.retain(|key, _| !NOT_OF_A_COPY.contains(&key));
    entry.insert("path".into(), disk.name.as_str().into());
    // A VHDX image records this, and a raw one doesn't.
    if disk.sectors == Some(Sectors::NATIVE_4K) {
        let size = SectorSize::Native4K.to_string();
        entry.insert("sector-size".into(), size.into());
    }
    entry
}
