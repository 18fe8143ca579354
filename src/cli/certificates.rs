//! `stent update-certificates`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use serde_json::json;
use stent::{Certificate, CertificateUpdate, Config};

use crate::failure::{Failure, Status};
use crate::{log, output, sandbox};

const BITLOCKER: &str = "BitLocker must be suspended first, or Windows will ask for its recovery \
    key at the next boot. In the guest, run `Suspend-BitLocker -MountPoint C: -RebootCount 1` and \
    shut down. Whatever else is sealed to the TPM's PCR 7 must be sealed again";

/// Add Microsoft's 2023 Secure Boot certificates to a VM that is powered off
///
/// Those from 2011 have expired, and Windows can't replace them all by itself. Every other UEFI
/// variable stays. Suspend BitLocker in the guest first, or it will ask for its recovery key.
#[derive(clap::Args)]
pub struct Arguments {
    /// The VM's directory
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Don't ask: BitLocker is suspended, or not in use
    #[arg(long)]
    yes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let (config, _) = sandbox::choose(Config::load(&arguments.directory)?)?;
    let mut added = Vec::new();
    if let Some(update) = CertificateUpdate::prepare(&config)? {
        tracing::warn!("{BITLOCKER}");
        if !arguments.yes {
            confirm()?;
        }
        added.extend(update.certificates());
        update.apply()?;
    }
    let text = match added[..] {
        [] => "The VM has no certificate to update.\n".into(),
        _ => format!("Added {}.\n", Certificate::list(&added)),
    };
    let names = Vec::from_iter(added.iter().map(Certificate::to_string));
    output::answer(arguments.json, json!({ "added": names }), &text)
}

fn confirm() -> Result<(), Failure> {
    let mut answer = String::new();
    if io::stdin().is_terminal() {
        log::flush();
        eprint!("Is BitLocker suspended, or not in use? [y/N] ");
        _ = io::stdin().read_line(&mut answer);
    }
    if ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        return Ok(());
    }
    let message = "nothing was changed; once BitLocker is suspended, answer `y` or pass `--yes`";
    Err(Failure::new(Status::Usage, message))
}
