//! `stent backup`.

use std::path::{self, PathBuf};

use indicatif::HumanBytes;
use stent::control::api::{self, BackedUp, Backup, Consistency};

use crate::control::Target;
use crate::failure::Failure;
use crate::status::row;
use crate::{jobs, output, progress};

/// Back up a running VM's disks, UEFI variables and TPM at one instant
///
/// The guest's agent freezes its file systems for that instant, and the guest runs on during the
/// copy. BACKUP is a VM's directory: copy it somewhere and `stent run` it. Ctrl-C keeps nothing.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// The new directory
    #[arg(value_name = "BACKUP", value_parser = output::destination())]
    backup: PathBuf,
    /// Whether the guest's agent freezes its file systems
    #[arg(long, value_enum, default_value_t = Freeze::Auto)]
    freeze: Freeze,
    /// Print the job's id and return at once. `stent jobs` follows or cancels it
    #[arg(long)]
    detach: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Freeze {
    /// If it can
    Auto,
    /// Or else fail
    Required,
    /// Don't ask the guest
    Off,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let client = arguments.target.client()?;
    let mut backup = Backup::new(path::absolute(&arguments.backup).unwrap_or_default());
    backup.freeze = match arguments.freeze {
        Freeze::Auto => api::Freeze::Auto,
        Freeze::Required => api::Freeze::Required,
        Freeze::Off => api::Freeze::Off,
    };
    if arguments.detach {
        return jobs::print_id(&client.start_backup(&backup)?, arguments.json);
    }
    let got = client.backup(&backup, progress::show())?;
    got.notes.iter().for_each(|note| tracing::warn!("{note}"));
    output::answer(arguments.json, &got, &describe(&got))
}

pub fn describe(got: &BackedUp) -> String {
    let consistency = match got.consistency {
        Consistency::Frozen => format!(
            "frozen ({} of the guest's file systems, for {} ms)",
            got.frozen_file_systems, got.frozen_milliseconds
        ),
        _ => "crash (as after a power cut)".into(),
    };
    let disks = format!("{}, {} in all", got.disks, HumanBytes(got.bytes));
    row("Taken", &got.taken_at) + &row("Consistency", consistency) + &row("Disks", disks)
}
