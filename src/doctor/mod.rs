//! What about a host, or a VM on it, makes exits frequent or dear, as `stent doctor` tells it.
//!
//! Nothing here changes the host, though one check runs a guest of a few instructions.
//!
//! ```no_run
//! use stent::Sandbox;
//! use stent::doctor::{Report, Verdict};
//!
//! let report = Report::of_host(Sandbox::On);
//! for finding in report.findings.iter().filter(|it| it.verdict <= Verdict::Warn) {
//!     println!("{}: {} {:?}", finding.check, finding.seen, finding.remedy);
//! }
//! assert!(report.passes());
//! ```

// The facts are gathered first, and the checks are pure functions of them.
mod checks;
mod facts;
mod finding;
mod open_vswitch;
mod probes;
mod report;
#[cfg(test)]
mod tests;

use checks::examine;
use facts::{Facts, Observation};
pub use finding::{Finding, Verdict};
use probes::{Guest, Probes, Processor, VmFiles};
pub use report::{Report, WatchedVm};
