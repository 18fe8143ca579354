//! Prometheus metrics for all the VMs on a host, from their entries in the registry.

mod exposition;
mod families;
mod server;

use std::time::Duration;

pub use families::render;
pub use server::serve;

/// For a VM's answer. It is well within Prometheus' default timeout of ten seconds.
const PATIENCE: Duration = Duration::from_secs(5);

/// Asks each VM that this user can see.
pub fn gather() -> String {
    render(&stent_registry::Survey::of_host(PATIENCE))
}
