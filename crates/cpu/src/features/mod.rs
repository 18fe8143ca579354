//! The processor's features, under Linux's names.

pub(crate) mod kinds;
mod names;

use std::collections::BTreeSet;

use crate::cpuid::{Feature, Table};
use names::WORDS;

pub const AMX_TILE: Feature = named("amx_tile");
pub const APX: Feature = named("apx");
pub const ARCH_CAPABILITIES: Feature = named("arch_capabilities");
pub const AVX: Feature = named("avx");
pub const AVX512F: Feature = named("avx512f");
pub const CMP_LEGACY: Feature = named("cmp_legacy");
pub const HTT: Feature = named("ht");
pub const HYPERVISOR: Feature = named("hypervisor");
pub const IBT: Feature = named("ibt");
pub const INVARIANT_TSC: Feature = named("nonstop_tsc");
pub const LA57: Feature = named("la57");
pub const MONITOR: Feature = named("monitor");
pub const MPX: Feature = named("mpx");
pub const PDCM: Feature = named("pdcm");
pub const PERFCTR_CORE: Feature = named("perfctr_core");
pub const PKU: Feature = named("pku");
pub const SHSTK: Feature = named("shstk");
pub const SVM: Feature = named("svm");
pub const TOPOEXT: Feature = named("topoext");
pub const TSC_DEADLINE: Feature = named("tsc_deadline_timer");
pub const VMX: Feature = named("vmx");
pub const X2APIC: Feature = named("x2apic");
pub const XFD: Feature = named("xfd");
pub const XSAVE: Feature = named("xsave");
pub const XSAVEC: Feature = named("xsavec");
pub const XSAVES: Feature = named("xsaves");

pub(crate) type Features = BTreeSet<Feature>;

/// For constants, so that a wrong name does not compile.
const fn named(name: &str) -> Feature {
    find(name).expect("a name from the table")
}

pub(crate) const fn find(name: &str) -> Option<Feature> {
    let mut words = WORDS;
    while let [(function, index, register, named_bits), other_words @ ..] = words {
        let mut bits = *named_bits;
        while let [(bit, candidate), other_bits @ ..] = bits {
            if candidate.eq_ignore_ascii_case(name) {
                return Some(Feature::new(*function, *index, *register, *bit));
            }
            bits = other_bits;
        }
        words = other_words;
    }
    None
}

pub(crate) fn all() -> impl Iterator<Item = (Feature, &'static str)> {
    WORDS.iter().flat_map(|&(function, index, register, bits)| {
        let place = move |&(bit, name)| (Feature::new(function, index, register, bit), name);
        bits.iter().map(place)
    })
}

/// Every bit of each register that holds features, whether it has a name or not.
pub(crate) fn every_bit() -> impl Iterator<Item = Feature> {
    WORDS.iter().flat_map(|&(function, index, register, _)| {
        (0..u32::BITS).map(move |bit| Feature::new(function, index, register, bit))
    })
}

/// In the order in which Intel's and AMD's manuals list them.
pub(crate) fn names(features: &Features) -> Vec<&'static str> {
    let present = all().filter(|(feature, _)| features.contains(feature));
    present.map(|(_, name)| name).collect()
}

pub(crate) fn name(feature: Feature) -> &'static str {
    let found = all().find(|&(other, _)| other == feature);
    found.map_or("", |(_, name)| name)
}

pub(crate) fn shown_by(table: &Table) -> Features {
    let features = all().map(|(feature, _)| feature);
    features.filter(|&feature| table.has(feature)).collect()
}

/// A feature that `feature` needs and `present` lacks.
pub(crate) fn unmet_need(feature: Feature, present: &Features) -> Option<Feature> {
    let mut rows = kinds::DEPENDANTS.iter();
    rows.find(|(need, dependants)| dependants.contains(&feature) && !present.contains(need))
        .map(|&(need, _)| need)
}

/// Takes out each feature that lacks one it needs.
pub(crate) fn prune(features: &mut Features) {
    for (need, dependants) in kinds::DEPENDANTS {
        if !features.contains(need) {
            features.retain(|feature| !dependants.contains(feature));
        }
    }
}

/// Like [`prune`], and takes out the leaves that describe absent features too.
pub(crate) fn prune_table(table: &mut Table) {
    for &(need, dependants) in kinds::DEPENDANTS {
        if !table.has(need) {
            table.hide(dependants);
        }
    }
    for &(feature, leaves) in kinds::LEAVES {
        if !table.has(feature) {
            leaves.iter().for_each(|&function| table.remove(function));
        }
    }
}
