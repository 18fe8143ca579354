//! Mitigations that a thread can ask for (Linux, `Documentation/userspace-api/spec_ctrl.rst`).

use std::io;

use rustix::process::{
    SpeculationFeature, SpeculationFeatureControl, SpeculationFeatureState,
    control_speculative_feature, speculative_feature_state,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mitigation {
    /// Against speculative store bypass.
    Ssbd,
    /// Against a sibling thread steering indirect branches.
    Stibp,
}

impl Mitigation {
    /// Turns it on for good, for the calling thread and all that it starts. That succeeds too where
    /// the host has it on throughout, or the processor has no need of it.
    pub fn force(self) -> io::Result<()> {
        let feature = match self {
            Self::Ssbd => SpeculationFeature::SpeculativeStoreBypass,
            Self::Stibp => SpeculationFeature::IndirectBranchSpeculation,
        };
        let state = speculative_feature_state(feature)?.unwrap_or(SpeculationFeatureState::all());
        let is_ours_to_set = state.contains(SpeculationFeatureState::PRCTL);
        if !is_ours_to_set && !state.contains(SpeculationFeatureState::ENABLE) {
            return Ok(());
        }
        let forced = SpeculationFeatureControl::FORCE_DISABLE;
        Ok(control_speculative_feature(feature, forced)?)
    }
}
