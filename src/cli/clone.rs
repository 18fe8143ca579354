//! `stent clone`.

use std::path::PathBuf;

use serde_json::{Value, json};
use stent::Config;
use stent::clone::{Cloned, Request};
use stent_host::text::printable;

use crate::create::{follow, for_shell};
use crate::failure::Failure;
use crate::{output, sandbox};

/// Copy a stopped VM, once or many times
///
/// Each clone has its own UUID, serials, MAC addresses, ports and TPM. Either all are made or none.
#[derive(clap::Args)]
pub struct Arguments {
    /// The directory of the VM to copy, or of a backup
    #[arg(value_name = "VM")]
    original: PathBuf,
    /// The clone's directory
    #[arg(value_name = "NEW", value_parser = output::destination())]
    directory: PathBuf,
    /// Make overlays on VM's disks, instead of copies. VM then can't run until they are deleted
    #[arg(long)]
    linked: bool,
    /// Make this many: NEW-001 and on, or those after the highest that is there
    #[arg(long, value_name = "N")]
    count: Option<u32>,
    /// User data for cloud-init, which also names each Linux after its directory
    #[arg(long, value_name = "FILE")]
    cloud_init: Option<PathBuf>,
    /// Name each Windows after its directory. Sysprep must have prepared VM
    #[arg(long)]
    sysprepped: bool,
    /// Like --sysprepped, with this answer file
    #[arg(long, value_name = "FILE")]
    unattend: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let mut request = Request::new(arguments.original, arguments.directory);
    (request.linked, request.count) = (arguments.linked, arguments.count);
    (request.sysprepped, request.unattend) = (arguments.sysprepped, arguments.unattend);
    request.cloud_init = arguments.cloud_init;
    request.sandbox = sandbox::of(&Config::load(&request.original)?)?;
    let report = request.make(follow())?;
    for note in &report.notes {
        tracing::info!("note: {note}");
    }
    for warning in &report.warnings {
        tracing::warn!("{warning}");
    }
    let value = json!({
        "linked": request.linked,
        "clones": Vec::from_iter(report.clones.iter().map(describe)),
        "notes": report.notes,
        "warnings": report.warnings,
    });
    let mut text = String::from_iter(report.clones.iter().map(line));
    if let Some(first) = report.clones.first() {
        text += &format!(
            "\nStart one with:\n\n    stent run {}\n",
            for_shell(&first.directory)
        );
    }
    output::answer(arguments.json, value, &text)
}

/// What all the cards have for a key.
fn of_cards(clone: &Cloned, key: &str) -> Vec<String> {
    let cards = 0..clone.config.count("net").unwrap_or(0);
    let values = cards.filter_map(|index| clone.config.get(&format!("net.{index}.{key}")).ok()?);
    let split = |list: String| Vec::from_iter(list.split_terminator(',').map(String::from));
    values.flat_map(split).collect()
}

fn describe(clone: &Cloned) -> Value {
    json!({
        "directory": clone.directory.to_string_lossy(),
        "uuid": clone.config.get("uuid").ok(),
        "guest_name": clone.guest_name,
        "macs": of_cards(clone, "mac"),
        "taps": of_cards(clone, "tap"),
        "forwards": of_cards(clone, "forward"),
    })
}

fn line(clone: &Cloned) -> String {
    let mut line = format!("Made {}", printable(&clone.directory.to_string_lossy()));
    if let Some(name) = &clone.guest_name {
        line += &format!(", named {name}");
    }
    for forward in of_cards(clone, "forward") {
        line += &format!(", forwarding {forward}");
    }
    line + "\n"
}
