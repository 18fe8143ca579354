//! Hyper-V enlightenments: the paravirtual interface that Windows uses, and KVM implements.
//!
//! A guest finds it in CPUID leaves 0x40000000 to 0x40000005. Leaf 0x40000003 says what the guest
//! may use and 0x40000004 what it should; synthetic MSRs then set each facility up (Microsoft,
//! Hypervisor Top Level Functional Specification, "Feature and Interface Discovery").
//!
//! KVM turns APICv and AVIC off for a SynIC vector with AutoEOI, which `apicv` advises against. The
//! machine avoids its other inhibits: the interrupt controllers are KVM's, the PIT doesn't make up for
//! lost ticks, and each APIC id is unique and equal to its vCPU's id.

mod choice;
mod enlightenments;
mod interface;
mod wish;

pub(crate) use choice::{adopt, choose};
pub(crate) use enlightenments::{Enlightenment, Set};
pub(crate) use interface::{describe, reset_msrs};
pub use wish::{Hyperv, HypervError};
