//! `stent verify`.

use std::path::PathBuf;

use indicatif::HumanBytes;
use serde_json::{Value, json};
use stent::{Backup, Verification};
use stent_host::text::printable;

use crate::failure::{Failure, failure};

use crate::status::row;
use crate::{output, progress, sandbox};

/// Check that a backup is as it was made
///
/// It reads all of the backup's data, and changes nothing. The exit status is 0 only if every file
/// is intact.
#[derive(clap::Args)]
pub struct Arguments {
    /// A directory that `stent backup` made, or a copy of one
    #[arg(value_name = "BACKUP")]
    backup: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let found = Backup::verify_confined(&arguments.backup, sandbox::default()?, progress::show())?;
    if !found.has_checksums {
        tracing::warn!("an earlier stent made it, without checksums, so only sizes were checked");
    }
    output::answer(arguments.json, to_json(&found), &describe(&found))?;
    if found.is_intact() {
        return Ok(());
    }
    let backup = arguments.backup.display();
    Err(failure!(
        Usage,
        "{backup} is not as it was made; copy it again, or make a new backup"
    ))
}

fn to_json(found: &Verification) -> Value {
    let files = (found.files.iter())
        .map(|file| json!({ "file": file.name, "bytes": file.bytes, "fault": file.fault }));
    json!({
        "intact": found.is_intact(),
        "checksums": found.has_checksums,
        "taken_at": found.taken_at,
        "files": Vec::from_iter(files),
    })
}

fn describe(found: &Verification) -> String {
    let files = found.files.iter().map(|file| {
        let (name, size) = (printable(&file.name), HumanBytes(file.bytes));
        match (&file.fault, found.has_checksums) {
            (Some(fault), _) => row("Damaged", format!("{name} {fault}")),
            (None, true) => row("Intact", format!("{name}, {size}")),
            (None, false) => row("Right size", format!("{name}, {size}")),
        }
    });
    row("Taken", printable(&found.taken_at)) + &String::from_iter(files)
}
