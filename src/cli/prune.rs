//! `stent prune`.

use std::num::NonZero;
use std::path::PathBuf;

use serde_json::{Value, json};
use stent::backup::{Fate, Prune, Recipients, Verdict};

use crate::failure::Failure;
use crate::status::row;
use crate::{output, progress, sandbox, verify};

/// Keep each VM's last backups in a folder, and remove the others
///
/// What a kept backup needs of older ones is merged into it first. It is safe to stop at any time,
/// and the next run finishes the work.
#[derive(clap::Args)]
pub struct Arguments {
    /// The directory that the backups are in
    #[arg(value_name = "FOLDER")]
    folder: PathBuf,
    /// How many backups of each VM to keep
    #[arg(long, value_name = "N")]
    keep: NonZero<usize>,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Merge encrypted backups with the age key in this file. Without it, those that kept ones
    /// build on stay
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Trust this recipient, or those in this file, if a backup that is merged was encrypted to
    /// them too. It can be repeated
    #[arg(long, value_name = "RECIPIENT|FILE", requires = "identity")]
    encrypt_to: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let mut prune = Prune::new(arguments.folder, arguments.keep);
    let trusted = Some(arguments.encrypt_to).filter(|it| !it.is_empty());
    let trusted = trusted.map(Recipients::from_arguments).transpose();
    (prune.keys, prune.sandbox) = (verify::keys(arguments.identity)?, sandbox::default()?);
    (prune.trusted, prune.dry_run) = (trusted.map_err(stent::Error::from)?, arguments.dry_run);
    let verdicts = prune.run(progress::show())?;
    let backups = Vec::from_iter(verdicts.iter().map(to_json));
    let text = match verdicts.is_empty() {
        true => "There is no backup in that folder.\n".into(),
        false => String::from_iter(verdicts.iter().map(|it| describe(it, prune.dry_run))),
    };
    let value = json!({ "dry_run": prune.dry_run, "backups": backups });
    output::answer(arguments.json, value, &text)
}

fn to_json(verdict: &Verdict) -> Value {
    let (is_kept, reason, heir) = match &verdict.fate {
        Fate::Kept => (true, None, None),
        Fate::Spared(why) => (true, Some(why), None),
        Fate::Merged(heir) => (false, None, Some(heir)),
        Fate::Removed => (false, None, None),
    };
    json!({
        "name": verdict.name,
        "vm": verdict.vm,
        "taken_at": verdict.taken_at,
        "kept": is_kept,
        "kept_because": reason,
        "merged_into": heir,
    })
}

fn describe(Verdict { name, fate, .. }: &Verdict, is_dry_run: bool) -> String {
    let (labels, text) = match fate {
        Fate::Kept => (["Kept", "Would keep"], name.clone()),
        Fate::Spared(why) => (["Kept", "Would keep"], format!("{name}, as {why}")),
        Fate::Merged(heir) => (["Merged", "Would merge"], format!("{name} into {heir}")),
        Fate::Removed => (["Removed", "Would remove"], name.clone()),
    };
    row(labels[usize::from(is_dry_run)], text)
}
