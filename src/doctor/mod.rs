//! What about a host, or a VM on it, makes exits frequent or dear.
//!
//! [`Facts`] are gathered first, and [`examine`] is a pure function of them. Nothing here changes
//! the host.

mod checks;
mod facts;
mod finding;
mod open_vswitch;
mod probes;
#[cfg(test)]
mod tests;

pub use checks::examine;
pub use facts::{Facts, Observation};
pub use finding::{Finding, Verdict};
pub use open_vswitch::Datapath;
pub use probes::{Guest, Probes, Processor, VmFiles};
