//! What VM exits cost: the cases behind `stent bench` and `cargo bench`.
//!
//! A guest times each [`Case`] by itself, in a fresh VM, and KVM's statistics show that it exited.
//! [`Bench`] runs cases under each [`Vmm`], and a [`Report`] holds the results. `docs/performance.md`
//! has the method. Other benchmarks share [`interleave`] and [`Estimate`].

mod bench;
mod case;
mod catalogue;
mod comparison;
mod host;
mod image;
mod interleave;
mod report;
mod session;
mod statistics;
mod table;
mod vmm;

pub use bench::{Bench, MOST_BOOTS, MOST_SAMPLES, Options};
pub use case::{Case, Condition, UnknownCase};
pub use comparison::{Change, Comparison, Difference, Direction, Unmatched};
pub use host::Host;
pub use interleave::{Turns, interleave};
pub use report::{Entry, Figures, Outcome, Percentiles, Ratio, Report, ReportError, Target};
pub use session::{Series, Session, Stop};
pub use statistics::{Estimate, Verdict, median};
pub use table::{Catalogue, number};
pub use vmm::Vmm;
