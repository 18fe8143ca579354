//! `stent restore`.

use std::path::PathBuf;

use indicatif::HumanBytes;
use serde_json::{Value, json};
use stent::backup::{Restore, Restored};

use crate::create::follow;
use crate::failure::Failure;
use crate::status::row;
use crate::{output, sandbox, verify};

/// Make a VM, or one of its disks, from a backup
///
/// It takes what it needs from the backup's bases, and compares every checksum. If it fails, it
/// leaves nothing behind.
#[derive(clap::Args)]
pub struct Arguments {
    /// A directory that `stent backup` made
    #[arg(value_name = "BACKUP")]
    backup: PathBuf,
    /// A new directory. With --disk, a stopped VM whose disk is replaced, or a new image file
    #[arg(value_name = "VM", value_parser = output::destination())]
    vm: PathBuf,
    /// Restore only the disk that has this serial
    #[arg(long, value_name = "SERIAL")]
    disk: Option<String>,
    /// Decrypt with the age key in this file
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let mut restore = Restore::new(arguments.backup);
    (restore.keys, restore.sandbox) = (verify::keys(arguments.identity)?, sandbox::default()?);
    let (target, progress) = (&arguments.vm, follow());
    let is_vm = target.is_dir() || target.extension().is_some_and(|it| it == "toml");
    let restored = match &arguments.disk {
        None => restore.vm(target, progress),
        Some(serial) if is_vm => restore.disk_of_vm(serial, target, progress),
        Some(serial) => restore.disk_to_file(serial, target, progress),
    }?;
    output::answer(arguments.json, to_json(&restored), &describe(&restored))
}

fn to_json(restored: &Restored) -> Value {
    let disks = restored.disks.iter().map(
        |disk| json!({ "serial": disk.serial, "path": disk.path.to_string_lossy(), "bytes": disk.bytes }),
    );
    json!({
        "taken_at": restored.taken_at,
        "disks": Vec::from_iter(disks),
        "notes": restored.notes,
    })
}

fn describe(restored: &Restored) -> String {
    let disks = restored.disks.iter().map(|disk| {
        let (path, size) = (disk.path.display(), HumanBytes(disk.bytes));
        row("Restored", format!("{} as {path}, {size}", disk.serial))
    });
    let notes = restored.notes.iter().map(|note| row("Note", note));
    row("Taken", &restored.taken_at) + &String::from_iter(disks.chain(notes))
}
