//! A long check in steps, each of which runs even after another has failed.

use std::time::Instant;

use anyhow::{Result, ensure};

pub struct Outcome {
    name: String,
    failure: Option<String>,
    seconds: u64,
}

/// Runs a step under its heading, and shows any failure at once.
pub fn run(name: &str, step: impl FnOnce() -> Result<()>) -> Outcome {
    eprintln!("xtask: ==== {name} ====");
    let start = Instant::now();
    let result = step().inspect_err(|error| eprintln!("xtask: {name}: {error:#}"));
    Outcome {
        name: name.into(),
        failure: result.err().map(|error| format!("{error:#}")),
        seconds: start.elapsed().as_secs(),
    }
}

/// Lists the outcomes, and fails if any step did. The causes come again first, as the end of a long
/// log may be all that is kept.
pub fn conclude(outcomes: &[Outcome]) -> Result<()> {
    let mut failed = Vec::new();
    for Outcome { name, failure, .. } in outcomes {
        if let Some(cause) = failure {
            eprintln!("xtask: ==== why {name} failed ====\n{cause}");
            failed.push(name.as_str());
        }
    }
    for outcome in outcomes {
        let verdict = outcome.failure.as_ref().map_or("ok", |_| "FAILED");
        let Outcome { name, seconds, .. } = outcome;
        eprintln!("xtask: {name:<14} {verdict:<6} {seconds:>4} s");
    }
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}
