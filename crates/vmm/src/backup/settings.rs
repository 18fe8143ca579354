//! A backup's `vm.toml`: the VM's own, turned to the copies.

use std::path::Path;

use stent_devices::storage::Sectors;
use toml::{Table, Value};
use uuid::Uuid;

use super::capture::Disk;
use super::{Capture, Draft};
use crate::config::{FILE_NAME, read_table};
use crate::{Bus, Error, SectorSize};

const HEADING: &str =
    "# A backup. Copy this directory before you run it, as the guest will write to it.\n";
/// The keys that name files which a backup doesn't hold.
const INPUTS: [&str; 7] = [
    "kernel",
    "initrd",
    "firmware",
    "uefi-vars-template",
    "vnc-password-file",
    "vnc-tls-certificate",
    "vnc-tls-key",
];

pub(super) fn write(
    draft: &Draft,
    capture: &Capture,
    notes: &mut Vec<String>,
) -> Result<(), Error> {
    let read = capture
        .settings
        .as_deref()
        .map(|path| (read_table(path), path.parent()));
    let (mut table, home) = match read {
        Some((Ok(table), Some(home))) => (table, home),
        _ => {
            notes.push("Its vm.toml has only the disks, as the VM has none that reads.".into());
            (Table::new(), Path::new("/"))
        }
    };
    // The file may spell its keys either way.
    table = Table::from_iter(
        table
            .into_iter()
            .map(|(key, it)| (key.replace('_', "-"), it)),
    );
    table.remove("uefi-vars");
    // A domain controller must learn that it has gone back in time.
    table.insert("generation-id".into(), Uuid::new_v4().to_string().into());
    for key in INPUTS {
        if let Some(path) = table.get_mut(key).filter(|it| it.as_str() != Some("auto")) {
            anchor(path, home);
        }
    }
    for list in ["disk", "cdrom"] {
        let entries = table
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten();
        let paths = entries.filter_map(|entry| entry.get_mut("path"));
        paths.for_each(|path| anchor(path, home));
    }

    let listed = table.remove("disk").and_then(|it| it.try_into().ok());
    let mut listed: Vec<Table> = listed.unwrap_or_default();
    let entries = capture.disks.iter().map(|disk| {
        let path_of = |entry: &Table| Some(Path::new(entry.get("path")?.as_str()?).to_owned());
        let own = listed
            .iter()
            .position(|it| path_of(it).as_ref() == Some(&disk.source));
        turn(
            own.map(|index| listed.remove(index)).unwrap_or_default(),
            disk,
        )
    });
    table.insert("disk".into(), Vec::from_iter(entries).into());
    draft.write(FILE_NAME, format!("{HEADING}{table}").as_bytes())
}

fn anchor(path: &mut Value, home: &Path) {
    if let Value::String(text) = path {
        *text = home.join(&*text).to_string_lossy().into();
    }
}

/// Spells out all that the guest knows the disk by, as some of it followed from the old file.
fn turn(mut entry: Table, disk: &Disk) -> Table {
    entry.retain(|key, _| !["format", "backing"].contains(&key));
    entry.insert("path".into(), disk.name.as_str().into());
    entry.insert("serial".into(), disk.serial.as_str().into());
    if disk.bus == Bus::Scsi {
        entry.insert("target".into(), disk.number.into());
    }
    entry.insert("bus".into(), disk.bus.to_string().into());
    if disk.sectors == Some(Sectors::NATIVE_4K) && !entry.contains_key("sector_size") {
        entry.insert(
            "sector-size".into(),
            SectorSize::Native4K.to_string().into(),
        );
    }
    entry
}
