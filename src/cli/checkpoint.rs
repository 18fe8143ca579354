//! `stent checkpoint`.

use stent::control::Client;
use stent::control::api::{Checkpoint, Checkpoints, Consistency, NewCheckpoint};
use stent::{Config, checkpoint};
use stent_vmm::{directory_is_borrowed, directory_is_in_use};

use crate::control::Question;
use crate::failure::{Failure, bail};
use crate::freeze::Freeze;
use crate::{jobs, progress, sandbox};

/// Take checkpoints of a running or a stopped VM, go back to them, and delete them
///
/// A checkpoint has the disks, the settings, the UEFI variables and the TPM. It is no backup, as it
/// shares the VM's files.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Take a checkpoint. The guest stands still only while its I/O drains
    Create {
        #[command(flatten)]
        vm: Question,
        /// Up to 64 characters [default: the time]
        name: Option<String>,
        /// Keep the guest's memory too, so that it resumes after a revert. It pauses meanwhile
        #[arg(long)]
        memory: bool,
        /// Whether the guest's agent freezes its file systems
        #[arg(long, value_enum, default_value_t = Freeze::Auto)]
        freeze: Freeze,
        #[command(flatten)]
        wait: Wait,
    },
    /// List a VM's checkpoints, the oldest first
    List {
        #[command(flatten)]
        vm: Question,
    },
    /// Take a stopped VM back to a checkpoint
    ///
    /// What it has done since its last checkpoint is lost, with any edit of vm.toml. Every
    /// checkpoint stays, even those that are later.
    Revert {
        #[command(flatten)]
        vm: Question,
        /// [default: the one that the VM has gone on from]
        name: Option<String>,
    },
    /// Delete a checkpoint, and merge its disks. The VM keeps its present state
    ///
    /// Ctrl-C loses nothing, and the same command goes on with it.
    Delete {
        #[command(flatten)]
        vm: Question,
        /// As `stent checkpoint list` shows it
        name: String,
        #[command(flatten)]
        wait: Wait,
    },
}

#[derive(clap::Args)]
struct Wait {
    /// Print the job's id and return at once. The VM must be running
    #[arg(long)]
    detach: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    match arguments.command {
        Command::Create {
            vm,
            name,
            memory,
            freeze,
            wait,
        } => {
            let (client, mut new) = (vm.target.client()?, NewCheckpoint::default());
            (new.name, new.memory, new.freeze) = (name, memory, freeze.into());
            let taken = match stopped(&client)? {
                _ if wait.detach => {
                    return jobs::print_id(&client.start_checkpoint(&new)?, vm.json);
                }
                Some(config) => checkpoint::create(&config, &new.into())?.into(),
                None => client.create_checkpoint(&new, progress::show())?,
            };
            taken.notes.iter().for_each(|note| tracing::warn!("{note}"));
            vm.answer(&taken, &line(&taken))
        }
        Command::List { vm } => {
            let all = Checkpoints::from(checkpoint::list(&Config::load(
                vm.target.client()?.settings(),
            )?)?);
            vm.answer(&all, &String::from_iter(all.checkpoints.iter().map(line)))
        }
        Command::Revert { vm, name } => revert(&vm, name.as_deref()),
        Command::Delete { vm, name, wait } => {
            let client = vm.target.client()?;
            let deleted = match stopped(&client)? {
                _ if wait.detach => {
                    return jobs::print_id(&client.start_deleting_checkpoint(&name)?, vm.json);
                }
                Some(config) => checkpoint::delete(&config, &name, progress::show())?.into(),
                None => client.delete_checkpoint(&name, progress::show())?,
            };
            tracing::info!("deleted `{}`", deleted.name);
            vm.answer(&deleted, "")
        }
    }
}

fn revert(vm: &Question, name: Option<&str>) -> Result<(), Failure> {
    let client = vm.target.client()?;
    let directory = quoted(&client.directory().to_string_lossy());
    let Some(config) = stopped(&client)? else {
        // Nobody should cut the power for a checkpoint that isn't there.
        let all = checkpoint::list(&Config::load(client.settings())?)?;
        let mut usable = all.iter().filter(|it| !it.is_deleting);
        let Some(it) = usable.find(|it| name.map_or(it.is_current, |name| it.name == name)) else {
            bail!(
                Usage,
                "the VM has no such checkpoint; `stent checkpoint list` shows them"
            );
        };
        let dashes = if it.name.starts_with('-') { "-- " } else { "" };
        bail!(
            Busy,
            "the VM is running; run `stent stop {directory} --force`, then `stent checkpoint revert \
             {directory} {dashes}{}`, and start it again",
            quoted(&it.name)
        );
    };
    let it = Checkpoint::from(checkpoint::revert(&config, name)?);
    let next = if it.memory { "resumes" } else { "boots" };
    tracing::info!(
        "the VM is back at `{}`; `stent run {directory}` {next} it",
        it.name
    );
    vm.answer(&it, "")
}

/// The settings, unless a VM runs with them.
fn stopped(client: &Client) -> Result<Option<Config>, Failure> {
    let directory = client.directory();
    if directory_is_in_use(directory).unwrap_or(false) && !directory_is_borrowed(directory) {
        return Ok(None);
    }
    Ok(Some(sandbox::choose(Config::load(client.settings())?)?.0))
}

/// For a shell.
fn quoted(word: &str) -> String {
    match word
        .chars()
        .all(|it| it.is_alphanumeric() || "+-./:_".contains(it))
    {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

pub fn line(it: &Checkpoint) -> String {
    let kind = match it.consistency {
        _ if it.deleting => "deleting",
        _ if it.memory => "memory",
        Consistency::Frozen => "frozen",
        Consistency::Stopped => "stopped",
        _ => "crash",
    };
    let parent = it.parent.as_ref().map(|name| format!("  (after {name})"));
    let (mark, parent) = (
        if it.current { '*' } else { ' ' },
        parent.unwrap_or_default(),
    );
    format!("{mark} {}  {kind:8}  {}{parent}\n", it.taken_at, it.name)
}
