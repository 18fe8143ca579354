//! Why a host can't give a guest what was asked.

use thiserror::Error;

/// The first Linux whose KVM offers a feature, for those of a model that 6.1 lacks.
const FIRST_OFFERED: [(&str, &str); 3] = [
    ("amx_fp16", "6.2"),
    ("prefetchiti", "6.2"),
    ("autoibrs", "6.3"),
];

fn kernels_for(names: &[&str]) -> String {
    let late = FIRST_OFFERED
        .iter()
        .filter(|(name, _)| names.contains(name));
    late.map(|(name, linux)| format!(". KVM offers {name} only from Linux {linux} on"))
        .collect()
}

/// Each message gives the cause and the remedy.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum PlanError {
    #[error(
        "the CPU model {model} is {wanted} and this host is {found}; set cpu to `host`, or to a \
         model that `stent cpu list` says this host can run"
    )]
    Vendor {
        model: String,
        wanted: String,
        found: String,
    },
    #[error(
        "this host can't run the CPU `{cpu}`, as it or its KVM lacks {}; do without (`-{}` in the \
         cpu setting), or pick a model that `stent cpu list` says it can run. If the processor \
         should have these, update its microcode and the kernel, and check the boot options{}",
        names.join(", "),
        names.join(",-"),
        kernels_for(names)
    )]
    Features {
        cpu: String,
        names: Vec<&'static str>,
    },
    #[error(
        "the CPU feature {name} needs {needs}, which this cpu setting leaves out; allow {needs} \
         too (`+{needs}`), or do without {name}"
    )]
    Dependency {
        name: &'static str,
        needs: &'static str,
    },
    #[error(
        "the CPU feature {0} tells the guest of a weakness that this host has, so it can't be \
         dropped; take `-{0}` out of the cpu setting"
    )]
    Flaw(&'static str),
    #[error(
        "the CPU has {wanted}-bit physical addresses and this host can map only {most}; put \
         `phys-bits={most}` in the cpu setting"
    )]
    AddressWidth { wanted: u8, most: u8 },
    #[error("xsave is `match`, but {0}; or set xsave to `auto` to run all the same")]
    Xcr0(String),
    #[error(
        "nested virtualisation is required, but this host's KVM does not offer it; turn nested \
         off, or load kvm_intel or kvm_amd with nested=1"
    )]
    NoNesting,
    #[error(
        "Hyper-V enlightenments are required, but this host's KVM has none; set hyperv to `auto` \
         or `off`, or use Linux 5.11 or later with CONFIG_KVM_HYPERV"
    )]
    NoHyperv,
    #[error(
        "the Hyper-V enlightenment {name} is required, but {obstacle}; drop it from the hyperv \
         setting"
    )]
    Enlightenment {
        name: &'static str,
        obstacle: String,
    },
    #[error(
        "performance counters are required, but this host's KVM has none; set pmu to `off`, or use \
         a host that is not itself a VM, has one kind of core, and has kvm.enable_pmu on"
    )]
    NoPmu,
    #[error(
        "a mediated PMU is required, but this host's KVM emulates counters; set pmu to `emulated`, \
         or boot Linux 7.0 or later with enable_mediated_pmu=1 for kvm_intel or kvm_amd"
    )]
    NoMediatedPmu,
    #[error(
        "an emulated PMU is required, but this host's KVM mediates every VM's; set pmu to \
         `mediated`, or load kvm_intel or kvm_amd without enable_mediated_pmu"
    )]
    OnlyMediatedPmu,
    #[error(
        "MWAIT is required, but this host's KVM can't run it without an exit; leave its exits on"
    )]
    NoMwait,
}
