//! `stent doctor`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use serde_json::json;
use stent::Config;
use stent::doctor::{Facts, Finding, Observation, Probes, Verdict, VmFiles};
use stent_host::text::printable;

use crate::failure::{Failure, Status};
use crate::output;
use crate::running::{self, PATIENCE};

const WATCH: Duration = Duration::from_secs(1);
/// Where the package keeps its VMs.
const HOME: &str = "/var/lib/stent";
const WIDTH: usize = 100;
const VERDICT_WIDTH: usize = 9;
const CHECK_WIDTH: usize = 15;

/// Check this host, or a VM, for what slows guests or will keep them from booting
///
/// Each finding gives what was seen, its cost and its remedy. Nothing is changed. The exit status
/// is 3 if the host can't run stock guests.
#[derive(clap::Args)]
pub struct Arguments {
    /// Check this VM alone, and watch it for a second if it runs: its directory, name or pid
    #[arg(value_name = "DIR")]
    vm: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let wanted = arguments.vm.as_deref();
    let (vm, directories, absence) = match wanted.map(|it| (it, watch(it))) {
        None => (None, all_directories(), None),
        Some((_, Ok(vm))) => {
            let directory = vm.later.description.directory.clone().map(PathBuf::from);
            (Some(vm), directory.into_iter().collect(), None)
        }
        // A VM that is stopped still has files to check.
        Some((path, Err(failure))) if is_a_vms(path) => (None, [path.into()].into(), Some(failure)),
        Some((_, Err(failure))) => return Err(failure),
    };
    let probes = Probes::of_this_host(directories.iter().map(|it| read_files(it)).collect());
    let subject = vm.as_ref().map(|vm| vm.later.clone());
    let facts = Facts::gather(Path::new("/"), probes, vm);
    let mut findings = stent::doctor::examine(&facts);
    let text = if arguments.json {
        let vm = subject.map(|vm| json!({ "pid": vm.pid, "description": vm.description }));
        format!("{:#}\n", json!({ "vm": vm, "findings": findings }))
    } else {
        // What needs attention comes last, where a terminal still shows it.
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.verdict));
        let heading = subject.map(|vm| {
            let name = printable(&vm.description.name);
            format!("This host, and the VM {name} (pid {})\n\n", vm.pid)
        });
        heading
            .into_iter()
            .chain(findings.iter().map(show))
            .collect()
    };
    output::print(text.as_bytes())?;
    absence.map_or(Ok(()), Err)?;
    match findings.iter().any(|it| it.verdict == Verdict::Fail) {
        true => Err(Failure::silent(Status::Host)),
        false => Ok(()),
    }
}

fn is_a_vms(directory: &Path) -> bool {
    directory.join("vm.toml").exists()
}

/// Those of the running VMs, and the package's.
fn all_directories() -> BTreeSet<PathBuf> {
    let running = running::survey(PATIENCE).running.into_iter();
    let running = running.filter_map(|vm| vm.snapshot.description.directory.map(PathBuf::from));
    let installed = fs::read_dir(HOME).into_iter().flatten().flatten();
    let installed = installed.filter_map(|entry| entry.path().canonicalize().ok());
    running.chain(installed.filter(|it| is_a_vms(it))).collect()
}

fn read_files(directory: &Path) -> VmFiles {
    let config = Config::load(directory);
    VmFiles {
        directory: directory.to_string_lossy().into(),
        is_nested: config.as_ref().is_ok_and(Config::is_nested),
        lacking_certificates: (config.and_then(|it| it.lacking_certificates()))
            .map_err(|error| error.to_string()),
    }
}

fn watch(wanted: &Path) -> Result<Observation, Failure> {
    let survey = running::survey(PATIENCE);
    let earlier = match running::find(&survey, wanted)?[..] {
        [only] => only,
        ref several => {
            let pids = Vec::from_iter(several.iter().map(|vm| vm.snapshot.pid.to_string()));
            let message = format_args!(
                "several VMs go by that, in the processes {}; give one's directory or pid",
                pids.join(", ")
            );
            return Err(Failure::new(Status::Usage, message));
        }
    };
    thread::sleep(WATCH);
    let mut later = running::survey(PATIENCE).running.into_iter();
    let later = later.find(|vm| vm.entry == earlier.entry).ok_or_else(|| {
        let message = "the VM ended while it was watched; leave it out to check the host alone";
        Failure::new(Status::NotRunning, message)
    })?;
    Ok(Observation {
        earlier: earlier.snapshot.clone(),
        later: later.snapshot,
    })
}

fn show(finding: &Finding) -> String {
    let Finding { verdict, check, .. } = finding;
    let gap = if finding.cost.is_some() { "\n" } else { "" };
    let mut text = format!(
        "{gap}{verdict:VERDICT_WIDTH$}{check:CHECK_WIDTH$}{}",
        wrap(&finding.seen)
    );
    for (label, part) in [
        ("cost:", finding.cost.as_deref()),
        ("remedy:", finding.remedy.as_deref()),
        ("WEAKENS:", finding.weakens),
    ] {
        if let Some(part) = part {
            let margin = VERDICT_WIDTH + CHECK_WIDTH - 1;
            text += &format!("{label:>margin$} {}", wrap(part));
        }
    }
    text
}

/// Lines for the last column. What is in backquotes stays on one, so that it can be copied.
fn wrap(text: &str) -> String {
    let margin = VERDICT_WIDTH + CHECK_WIDTH;
    let (mut lines, mut is_quoted) = (Vec::<String>::new(), false);
    let is_break = |letter| {
        is_quoted ^= letter == '`';
        letter == ' ' && !is_quoted
    };
    for word in printable(text).split(is_break) {
        match lines.last_mut() {
            Some(line) if margin + line.len() + word.len() < WIDTH => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines.join(&format!("\n{:margin$}", "")) + "\n"
}
