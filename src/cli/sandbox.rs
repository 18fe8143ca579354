//! Choosing a command's sandbox. That of `stent run` covers the command's own threads too.

use std::env;

use stent::{Config, Sandbox};
use stent_sandbox::{Policy, Role};
use stent_vmm::{sandbox_policy, unconfined};

use crate::failure::{Failure, failure};

const VARIABLE: &str = "STENT_SANDBOX";

/// For a command that has no VM's settings to go by: the environment's choice, or else on.
pub fn default() -> Result<Sandbox, Failure> {
    let Some(text) = env::var_os(VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(Sandbox::On);
    };
    (text.to_string_lossy().parse()).map_err(|error| failure!(Usage, "{VARIABLE}: {error}"))
}

/// The settings come first.
pub fn of(config: &Config) -> Result<Sandbox, Failure> {
    config.sandbox().map_or_else(default, Ok)
}

pub fn choose(config: Config) -> Result<(Config, Policy), Failure> {
    let sandbox = of(&config)?;
    Ok((
        config.into_builder().sandbox(sandbox).build(),
        sandbox_policy(sandbox),
    ))
}

/// Confines the main thread, and so those that it starts. The VM must have started, or its
/// launcher would inherit this.
pub fn enter(policy: Policy) -> Result<(), Failure> {
    let confined = policy.confine(Role::Supervisor);
    Ok(confined.map(drop).map_err(unconfined)?)
}
