//! `stent profile`.

mod flame;
mod perf;
mod stacks;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use stent_host::text::{printable, shorten};
use stent_registry::{Running, Survey};

use crate::failure::{Failure, Status};
use crate::running::{self, PATIENCE};
use crate::svg;
use stacks::Stacks;

const BLIND: &str = "A VM here has a mediated PMU. perf is blind while that guest holds the \
    counters, which includes KVM's code around each entry and exit, so the graph lacks that time.";

/// Draw a flame graph of running VMs with perf, their threads merged by role
#[derive(clap::Args)]
pub struct Arguments {
    /// Each VM's directory, name or pid. Without any, all of them
    #[arg(value_name = "VM")]
    vms: Vec<PathBuf>,
    /// Where the graph goes
    #[arg(
        short,
        long,
        value_name = "FILE.svg",
        default_value = "stent-profile.svg"
    )]
    output: PathBuf,
    /// How long to record. Ctrl-C ends it early, and keeps what there is
    #[arg(long, value_name = "N", default_value = "10", value_parser = running::seconds)]
    seconds: Duration,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let output = &arguments.output;
    svg::check_output(output)?;
    let survey = Survey::of_host(PATIENCE);
    let vms = choose(&survey, &arguments.vms)?;
    let pids = BTreeSet::from_iter(vms.iter().map(|vm| vm.snapshot.pid));
    let subject = match vms[..] {
        [only] => shorten(&printable(&only.snapshot.description.name), 60),
        _ => format!("{} VMs", vms.len()),
    };
    let mut notes = Vec::new();
    if vms
        .iter()
        .any(|vm| vm.snapshot.description.pmu == "mediated")
    {
        tracing::warn!("{BLIND}");
        notes.push(BLIND);
    }

    let recording = perf::record(&pids, arguments.seconds, &subject)?;
    let stacks = recording.read(|script| Stacks::parse(script, &pids))?;
    if let Some(gap) = stacks.gap() {
        tracing::warn!("{gap}");
        notes.push(gap);
    }
    let title = format!(
        "{subject}: {} samples of {} in {:.1} s",
        stacks.samples,
        stacks.event,
        recording.duration.as_secs_f64()
    );
    svg::write(output, &flame::draw(&stacks.root, &title, &notes))?;
    tracing::info!("wrote {} ({title})", output.display());
    Ok(())
}

fn choose<'a>(survey: &'a Survey, wanted: &[PathBuf]) -> Result<Vec<&'a Running>, Failure> {
    let mut vms = Vec::new();
    for wanted in wanted {
        let found = survey.find(wanted);
        vms.extend(found.map_err(|why| Failure::new(Status::NotRunning, why))?);
    }
    if wanted.is_empty() {
        survey.warn_of_silent();
        vms.extend(&survey.running);
    }
    vms.sort_by_key(|vm| &vm.entry);
    vms.dedup_by_key(|vm| &vm.entry);
    // Those have no pid in this namespace.
    vms.retain(|vm| vm.snapshot.pid != 0);
    if vms.is_empty() {
        let message = "no VM is running that this user can profile; start one, or run this as root";
        return Err(Failure::new(Status::NotRunning, message));
    }
    Ok(vms)
}
