//! `stent verify`.

use std::path::PathBuf;

use indicatif::HumanBytes;
use serde_json::{Value, json};
use stent::backup::Identities;
use stent::{Backup, Verification};
use stent_host::text::printable;

use crate::failure::{Failure, failure};

use crate::status::row;
use crate::{output, progress, sandbox};

/// Check that a backup is as it was made
///
/// It reads all of the backup's data and that of its bases, and changes nothing. The exit status is
/// 0 only if every file is intact.
#[derive(clap::Args)]
pub struct Arguments {
    /// A directory that `stent backup` made, or a copy of one
    #[arg(value_name = "BACKUP")]
    backup: PathBuf,
    /// Decrypt it too, with the age key in this file
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let (keys, sandbox) = (keys(arguments.identity)?, sandbox::default()?);
    let found = Backup::verify_with_keys(&arguments.backup, keys, sandbox, progress::show())?;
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

/// Those of `--identity`.
pub fn keys(file: Option<PathBuf>) -> Result<Option<Identities>, stent::Error> {
    Ok(file.map(Identities::from_file).transpose()?)
}

fn to_json(found: &Verification) -> Value {
    let files = (found.files.iter())
        .map(|file| json!({ "file": file.name, "bytes": file.bytes, "fault": file.fault }));
    json!({
        "intact": found.is_intact(),
        "checksums": found.has_checksums,
        "taken_at": found.taken_at,
        "encrypted": found.is_encrypted,
        "decrypted": found.is_decrypted,
        "bases": found.bases,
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
    let bases = (!found.bases.is_empty()).then(|| row("Builds on", found.bases.join(", ")));
    let encryption = found.is_encrypted.then(|| match found.is_decrypted {
        true => row("Encrypted", "and opens with this key"),
        false => row("Encrypted", "pass `--identity` to check that it opens"),
    });
    let rows = bases.into_iter().chain(encryption).chain(files);
    row("Taken", printable(&found.taken_at)) + &String::from_iter(rows)
}
