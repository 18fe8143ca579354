//! `stent backup`.

mod export;

use std::path::{self, Path, PathBuf};
use std::time::Duration;

use indicatif::HumanBytes;
use stent::control::Client;
use stent::control::api::{self, BackedUp, BackedUpDisk, Backup, Consistency};
use stent::{Config, Sandbox, Size};
use stent_host::text::printable;

use crate::control::Target;
use crate::create::follow;
use crate::failure::{Failure, bail};
use crate::freeze::Freeze;
use crate::status::row;
use crate::{jobs, output, progress, sandbox};

/// Back up a VM's disks, UEFI variables and TPM at one instant, while it runs or is stopped
///
/// The guest's agent freezes its file systems for that instant, and the guest runs on during the
/// copy. `stent restore` makes a VM of BACKUP again. Ctrl-C keeps nothing.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// The new directory
    #[arg(value_name = "BACKUP", value_parser = output::destination())]
    #[arg(required_unless_present = "nbd")]
    backup: Option<PathBuf>,
    /// Copy only what has changed since this backup, or since the VM's newest in this folder. With
    /// --nbd it can also be the id of an earlier export
    #[arg(long, value_name = "EARLIER")]
    base: Option<PathBuf>,
    /// Take only the disk that has this serial. It can be repeated
    #[arg(long = "disk", value_name = "SERIAL")]
    disks: Vec<String>,
    /// Read no more than this in a second, such as 200M
    #[arg(long, value_name = "SIZE")]
    bandwidth: Option<Size>,
    /// Encrypt to this age recipient, or to those in this file. It can be repeated
    #[arg(long, value_name = "RECIPIENT|FILE")]
    encrypt_to: Vec<PathBuf>,
    /// Make every Nth backup a full one [default: 30]
    #[arg(long, value_name = "N")]
    max_chain: Option<u32>,
    /// How a full, unencrypted copy of a disk is stored [default: raw]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Write no backup, and serve the instant on this new Unix socket until Ctrl-C
    #[arg(long, value_name = "SOCKET")]
    #[arg(conflicts_with_all = ["backup", "bandwidth", "encrypt_to", "max_chain", "format"])]
    nbd: Option<PathBuf>,
    /// With --nbd, fail once no client has asked for anything for this long [default: 60m]
    #[arg(long, value_name = "TIME", conflicts_with = "backup", value_parser = idle_time)]
    idle_timeout: Option<Duration>,
    /// Whether the guest's agent freezes its file systems
    #[arg(long, value_enum, default_value_t = Freeze::Auto)]
    freeze: Freeze,
    /// Print the job's id and return, while the VM goes on with it. `stent jobs` follows or
    /// cancels it
    #[arg(long)]
    detach: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A sparse file that is as long as the disk
    Raw,
    /// A file about as long as the data, for tools such as restic that would read the holes
    Qcow2,
}

fn idle_time(text: &str) -> Result<Duration, &'static str> {
    let time = stent_vmm::parse_duration(text, "s").filter(|it| it.as_secs() > 0);
    time.ok_or("give a time of a second or more, such as 90s or 30m")
}

impl Arguments {
    /// The sandbox for a VM that this process has to back up itself, as it doesn't run.
    fn stopped(&self, client: &Client) -> Result<Option<Sandbox>, Failure> {
        let directory = client.directory();
        // Other work on a stopped VM has no socket, and the library's refusal names that work.
        if !matches!(stent_vmm::directory_is_in_use(directory), Ok(false))
            && !stent_vmm::directory_is_borrowed(directory)
        {
            return Ok(None);
        }
        if self.detach {
            let directory = directory.display();
            bail!(
                NotRunning,
                "the VM in {directory} is not running, so it can't go on with a job; leave out \
                 --detach"
            );
        }
        Ok(Some(sandbox::of(&Config::load(client.settings())?)?))
    }
}

fn absolute(path: &Path) -> PathBuf {
    path::absolute(path).unwrap_or_default()
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let client = arguments.target.client()?;
    match (&arguments.nbd, &arguments.backup) {
        (Some(socket), _) => export::run(&arguments, &client, socket),
        (None, backup) => back_up(&arguments, &client, &backup.clone().unwrap_or_default()),
    }
}

fn back_up(arguments: &Arguments, client: &Client, directory: &Path) -> Result<(), Failure> {
    let mut backup = Backup::new(absolute(directory));
    (backup.freeze, backup.disks) = (arguments.freeze.into(), arguments.disks.clone());
    backup.base = arguments.base.as_deref().map(absolute);
    backup.bandwidth = arguments.bandwidth.map(Size::bytes);
    if !arguments.encrypt_to.is_empty() {
        let recipients = stent_backup::Recipients::from_arguments(&arguments.encrypt_to);
        backup.encrypt_to = recipients.map_err(stent::Error::from)?.keys();
    }
    backup.max_chain = arguments.max_chain;
    backup.format = arguments.format.map(|format| match format {
        Format::Raw => api::BackupFormat::Raw,
        Format::Qcow2 => api::BackupFormat::Qcow2,
    });
    let got: BackedUp = match arguments.stopped(client)? {
        Some(sandbox) => {
            let (vm, options) = (client.settings(), (&backup).into());
            stent::Backup::of_stopped(vm, &backup.directory, &options, sandbox, follow())?.into()
        }
        None if arguments.detach => {
            return jobs::print_id(&client.start_backup(&backup)?, arguments.json);
        }
        None => client.backup(&backup, progress::show())?,
    };
    got.notes.iter().for_each(|note| tracing::warn!("{note}"));
    output::answer(arguments.json, &got, &describe(&got))
}

pub fn describe(got: &BackedUp) -> String {
    let consistency = match got.consistency {
        Consistency::Frozen => format!(
            "frozen ({} of the guest's file systems, for {} ms)",
            got.frozen_file_systems, got.frozen_milliseconds
        ),
        other => describe_consistency(other).into(),
    };
    let mut text = String::from_iter(got.id.iter().map(|id| row("Id", id)));
    text.extend(got.base.iter().map(|id| row("Base", id)));
    text += &(row("Taken", &got.taken_at) + &row("Consistency", consistency));
    text += &row(
        "Disks",
        format!("{}, {} in all", got.disks, HumanBytes(got.bytes)),
    );
    text + &String::from_iter(got.per_disk.iter().map(describe_disk))
}

fn describe_consistency(consistency: Consistency) -> &'static str {
    match consistency {
        Consistency::Frozen => "frozen",
        Consistency::Stopped => "stopped (the guest had shut down)",
        _ => "crash (as after a power cut)",
    }
}

fn describe_disk(disk: &BackedUpDisk) -> String {
    let kind = match (&disk.full_because, disk.incremental) {
        (Some(why), _) => format!("in full, as {why}"),
        (None, true) => "as an increment".into(),
        (None, false) => "in full".into(),
    };
    let (serial, copied) = (&disk.serial, HumanBytes(disk.copied_bytes));
    row(
        "Disk",
        printable(&format!("{serial}: {copied} copied, {kind}")),
    )
}
