//! Host facts and wishes in, a CPUID, XSAVE and Hyper-V plan out.
//!
//! Nothing here touches KVM, so a plan can be made and tested for any host on any other.

mod baseline;
mod caches;
mod carried;
mod cpuid;
mod dump;
mod error;
mod facts;
mod features;
mod firmware;
mod hyperv;
mod mismatch;
mod model;
mod paravirt;
mod plan;
mod pmu;
mod topology;
mod topology_leaves;
mod wishes;
mod xsave;

pub use baseline::{BaselineError, baseline};
pub use carried::{CarriedPlan, CarryError};
pub use cpuid::CpuidEntry;
pub use dump::{Dump, DumpError};
pub use error::PlanError;
pub use facts::HostFacts;
pub use hyperv::{Hyperv, HypervError};
pub use mismatch::{Mismatch, Xsave, XsaveError};
pub use model::{Cpu, CpuError, Model};
pub use plan::{Nesting, Plan};
pub use pmu::{Pmu, PmuError};
pub use topology::{Topology, TopologyError};
pub use wishes::Wishes;
