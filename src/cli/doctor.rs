//! `stent doctor`.

use std::path::PathBuf;

use serde_json::json;
use stent::doctor::{Finding, Report};
use stent_host::text::printable;

use crate::failure::{Failure, Status};
use crate::{output, sandbox};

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
    let mut report = match arguments.vm {
        Some(vm) => Report::of_vm(vm, sandbox::default()?)?,
        None => Report::of_host(sandbox::default()?),
    };
    let json = json!(report);
    // What needs attention comes last, where a terminal still shows it.
    (report.findings).sort_by_key(|finding| std::cmp::Reverse(finding.verdict));
    let heading = report.vm.iter().map(|vm| {
        let name = printable(vm.name());
        format!("This host, and the VM {name} (pid {})\n\n", vm.pid)
    });
    let text: String = heading.chain(report.findings.iter().map(show)).collect();
    output::answer(arguments.json, json, &text)?;
    match (report.passes(), report.unwatched) {
        (_, Some(error)) => Err(error.into()),
        (false, None) => Err(Failure::silent(Status::Host)),
        (true, None) => Ok(()),
    }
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
