//! How a user names a VM's drives, and how they are shown.

use std::path::{Path, PathBuf};

use stent::Size;
use stent::control::api::{Drive, Drives};
use stent_host::text::printable;

use crate::failure::{Failure, bail};

#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum DriveKind {
    #[strum(to_string = "disk")]
    Disk,
    #[strum(to_string = "CD drive")]
    Cdrom,
}

/// The drive that has this serial or place, or else this file, or else a file of this name.
pub fn choose<'a>(
    drives: &'a Drives,
    kind: DriveKind,
    name: Option<&str>,
) -> Result<&'a Drive, Failure> {
    let is_of_kind = |it: &Drive| it.cdrom == (kind == DriveKind::Cdrom);
    let those = |test: &dyn Fn(&Drive) -> bool| {
        let found = Vec::from_iter(drives.drives.iter().filter(|it| is_of_kind(it) && test(it)));
        (!found.is_empty()).then_some(found)
    };
    let path = |drive: &Drive| PathBuf::from(drive.path.clone().unwrap_or_default());
    let found = match name {
        None => those(&|_| true),
        Some(name) => {
            let file = Path::new(name).canonicalize().ok();
            those(&|it| it.serial.as_deref() == Some(name) || place(it) == name)
                .or_else(|| those(&|it| file.is_some() && path(it).canonicalize().ok() == file))
                .or_else(|| those(&|it| !name.is_empty() && path(it).ends_with(name)))
        }
    };

    match (found.as_deref(), name) {
        (Some([drive]), _) => Ok(drive),
        (Some(several), _) => {
            let choices = Vec::from_iter(several.iter().map(|it| describe(it))).join(", or ");
            bail!(Usage, "that could be more than one {kind}; name {choices}")
        }
        (None, Some(name)) => bail!(
            Usage,
            "the VM has no {kind} `{}`; `stent disk list` shows what it has",
            printable(name)
        ),
        (None, None) => bail!(
            Usage,
            "the VM has no {kind}; add one to its vm.toml, and start it again"
        ),
    }
}

pub fn serial(drive: &Drive) -> &str {
    drive.serial.as_deref().unwrap_or("-")
}

fn place(drive: &Drive) -> String {
    format!("{}:{}", drive.bus, drive.number)
}

fn file(drive: &Drive) -> String {
    printable(drive.path.as_deref().unwrap_or("empty"))
}

pub fn describe(drive: &Drive) -> String {
    format!("{} ({})", place(drive), file(drive))
}

pub fn table(drives: &[Drive]) -> String {
    let row = |place: &str, kind: &str, size: &str, serial: &str, file: &str| {
        format!("{place:9} {kind:22} {size:>9}  {serial:20} {file}\n")
    };
    let rows = drives.iter().map(|drive| {
        let kind = match (drive.cdrom, drive.shared, drive.readonly) {
            (true, ..) => "CD",
            (_, true, true) => "shared read-only disk",
            (_, true, false) => "shared disk",
            (_, false, true) => "read-only disk",
            (_, false, false) => "disk",
        };
        let size = drive.size_bytes.map(|it| Size::from_bytes(it).to_string());
        let size = size.as_deref().unwrap_or("-");
        row(&place(drive), kind, size, serial(drive), &file(drive))
    });
    row("PLACE", "KIND", "SIZE", "SERIAL", "FILE") + &String::from_iter(rows)
}
