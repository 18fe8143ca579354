//! The performance monitoring unit, as CPUID shows it.
//!
//! Intel describes its counters in leaf 0xA (SDM volume 3B, "Architectural Performance Monitoring").
//! AMD has four without any feature bit, six with PerfCtrExtCore, and as many as leaf 0x80000022
//! says with PerfMonV2 (APM volume 2, "Performance Monitoring Counters").

use std::str::FromStr;

use thiserror::Error;

use crate::cpuid::{Table, leaf};
use crate::features::{PDCM, PERFCTR_CORE};
use crate::{HostFacts, PlanError};

/// Whether the guest has performance counters. It parses from, and prints as, `off`, `emulated` or
/// `mediated`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Pmu {
    /// No counters, so that they add nothing to an exit.
    #[default]
    Off,
    /// KVM backs each counter with a perf event of the host, and each access exits.
    Emulated,
    /// The guest has the hardware's counters, which KVM switches on each entry and exit.
    Mediated,
}

/// The text is not a `pmu` setting.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("`{0}` is not a pmu setting; use `off`, `emulated` or `mediated`")]
pub struct PmuError(String);

impl FromStr for Pmu {
    type Err = PmuError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut modes = [Self::Off, Self::Emulated, Self::Mediated].into_iter();
        let mode = modes.find(|mode| mode.to_string().eq_ignore_ascii_case(text.trim()));
        mode.ok_or_else(|| PmuError(text.to_owned()))
    }
}

/// Gives `table`, which has no counters, those that KVM has `offered`.
pub(crate) fn describe(
    table: &mut Table,
    offered: &Table,
    host: &HostFacts,
    wish: Pmu,
) -> Result<(), PlanError> {
    let has_counters = if offered.is_amd() {
        offered.has(PERFCTR_CORE)
    } else {
        let [version, ..] = offered.read(leaf::INTEL_PMU, 0).eax.to_le_bytes();
        version != 0
    };
    // The kind is the host's choice, for all its VMs.
    match (wish, host.mediated_pmu) {
        (Pmu::Off, _) => return Ok(()),
        _ if !has_counters => return Err(PlanError::NoPmu),
        (Pmu::Mediated, false) => return Err(PlanError::NoMediatedPmu),
        (Pmu::Emulated, true) => return Err(PlanError::OnlyMediatedPmu),
        _ => {}
    }
    for feature in [PDCM, PERFCTR_CORE] {
        table.set(feature, offered.has(feature));
    }
    for function in [leaf::INTEL_PMU, leaf::AMD_PMU] {
        if let Some(entry) = offered.get(function, 0) {
            table.insert(entry);
        }
    }
    Ok(())
}
