//! `stent save`, and `stent run --restore`.

use std::path::{self, PathBuf};

use indicatif::HumanBytes;
use stent::control::api::Save;
use stent::{Config, Snapshot};
use stent_backup::{Identities, Recipients};

use crate::control::Target;
use crate::failure::{Failure, failure};
use crate::{jobs, output, progress, sandbox};

/// Save a running guest to a file, and end its VM
///
/// The snapshot has the guest's memory, devices, UEFI variables and TPM, but not its disks, which
/// must stay as they are until `stent run DIR` resumes it. Ctrl-C calls it off, and the guest
/// runs on.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// Where to save it. Only an earlier snapshot is replaced
    #[arg(value_parser = output::destination())]
    file: PathBuf,
    /// Let the VM run on. Once it writes to a disk, the snapshot needs a copy of that from before
    #[arg(long)]
    keep_running: bool,
    /// Encrypt it to an age public key, or to those in a file. `stent run --identity` resumes it
    #[arg(long, value_name = "RECIPIENT|FILE")]
    encrypt_to: Vec<PathBuf>,
    /// Print the job's id and return at once. `stent jobs` follows or cancels it
    #[arg(long)]
    detach: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let (client, file) = (arguments.target.client()?, &arguments.file);
    let path = path::absolute(file)
        .map_err(|error| failure!(Usage, "cannot save to {file:?}: {error}; check the path"))?;
    let mut save = Save::to(path);
    save.keep_running = arguments.keep_running;
    if !arguments.encrypt_to.is_empty() {
        let recipients = Recipients::from_arguments(&arguments.encrypt_to);
        save.encrypt_to = recipients
            .map_err(|error| failure!(Usage, "{error}"))?
            .keys();
    }
    if arguments.detach {
        return jobs::print_id(&client.start_save(&save)?, arguments.json);
    }
    let saved = client.save(&save, progress::show())?;
    if arguments.json {
        return output::print(&output::json(saved));
    }
    let (size, file) = (HumanBytes(saved.file_bytes), file.display());
    let directory = client.directory().display();
    let key = if save.encrypt_to.is_empty() {
        ""
    } else {
        " --identity FILE"
    };
    match save.keep_running {
        true => tracing::info!("saved {size}; the snapshot needs the disks as they were just now"),
        false => {
            tracing::info!(
                "saved {size}; the next `stent run {directory}{key}` resumes from {file}"
            )
        }
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Restore {
    /// Go on with the guest that `stent save` put in this file, instead of booting
    #[arg(long, value_name = "SNAPSHOT")]
    restore: Option<PathBuf>,
    /// The file with the age secret key of an encrypted snapshot
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
}

impl Restore {
    /// Gives the settings the keys too, for the snapshot that their VM may be waiting in.
    pub fn open(&self, mut config: Config) -> Result<(Config, Option<Snapshot>), Failure> {
        let keys = self
            .identity
            .as_ref()
            .map(Identities::from_file)
            .transpose();
        let keys = keys.map_err(|error| failure!(Usage, "{error}"))?;
        let open = |path| match &keys {
            Some(keys) => Snapshot::open_encrypted(path, keys),
            None => Snapshot::open(path),
        };
        let sandbox = sandbox::of(&config)?;
        let open = |path| stent_vmm::confined(sandbox, Default::default(), || open(path));
        let snapshot = self.restore.as_ref().map(open).transpose()?;
        if let Some(keys) = keys {
            config = config.into_builder().identities(keys).build();
        }
        Ok((config, snapshot))
    }
}
