//! The command line of a benchmark that has parts: their names, switches, and flags for stent.

use std::env;
use std::process::ExitCode;

pub struct Arguments(Vec<String>);

impl Arguments {
    /// Gives the status to end with, if there is nothing to measure or no way to.
    pub fn read(parts: &[&str]) -> Result<Self, ExitCode> {
        let this = Self(env::args().skip(1).collect());
        // `cargo test --benches` and `--list` want no measurement.
        if !this.has("--bench") || this.has("--test") || this.has("--list") {
            return Err(ExitCode::SUCCESS);
        }
        if let Some(unknown) = this.names().find(|name| !parts.contains(name)) {
            eprintln!(
                "Nothing here is called `{unknown}`. Choose from: {}",
                parts.join(", ")
            );
            return Err(ExitCode::FAILURE);
        }
        stent_testkit::require_kvm()
            .then_some(this)
            .ok_or(ExitCode::FAILURE)
    }

    pub fn has(&self, switch: &str) -> bool {
        self.0.iter().any(|word| word == switch)
    }

    /// With no names, every part is wanted.
    pub fn wants(&self, part: &str) -> bool {
        self.names().next().is_none() || self.names().any(|name| name == part)
    }

    pub fn flags_for_stent(&self) -> Vec<String> {
        self.0
            .iter()
            .filter(|word| word.contains('='))
            .cloned()
            .collect()
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .map(String::as_str)
            .filter(|word| !word.starts_with('-'))
    }
}
