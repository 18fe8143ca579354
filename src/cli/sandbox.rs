//! The sandbox of `stent run`, which covers the command's own threads too.

use std::env;

use stent::{Config, Sandbox};
use stent_sandbox::{Policy, Role};
use stent_vmm::{sandbox_policy, unconfined};

use crate::failure::{Failure, Status};

const VARIABLE: &str = "STENT_SANDBOX";

/// The settings come first, then the environment. Otherwise it is on.
pub fn choose(config: Config) -> Result<(Config, Policy), Failure> {
    let default = env::var_os(VARIABLE).filter(|text| !text.is_empty());
    let sandbox = match (config.sandbox(), default) {
        (Some(sandbox), _) => sandbox,
        (_, Some(text)) => (text.to_string_lossy().parse())
            .map_err(|error| Failure::new(Status::Usage, format_args!("{VARIABLE}: {error}")))?,
        _ => Sandbox::On,
    };
    Ok((
        config.into_builder().sandbox(sandbox).build(),
        sandbox_policy(sandbox),
    ))
}

/// Confines the main thread, and so those that it starts. The VM must have started, or swtpm and
/// passt would inherit this.
pub fn enter(policy: Policy) -> Result<(), Failure> {
    let confined = policy.confine(Role::Supervisor);
    Ok(confined.map(drop).map_err(unconfined)?)
}
