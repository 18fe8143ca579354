//! A model's CPUID leaves. They start empty, so that nothing new in a host or its KVM gets in.

use super::{Cache, Model};
use crate::caches;
use crate::cpuid::{CpuidEntry, Table, leaf};
use crate::xsave;

/// Leaf 1, EBX: CLFLUSH's line size, in units of 8 bytes.
const FLUSHED_LINE: u32 = (caches::LINE_BYTES / 8) << 8;
/// Leaf 2: one round, "see leaf 4" and "64-byte prefetching".
const INTEL_DESCRIPTORS: [u32; 4] = [0xff01, 0xf0, 0, 0];
/// Leaves 0x80000005 and 0x80000006, EAX and EBX: Zen 3's, for large pages and for small ones.
const AMD_L1_TLBS: [u32; 2] = [0xff40_ff40; 2];
const AMD_L2_TLBS: [u32; 2] = [0x4800_2200, 0x6800_4200];
/// The bits of leaf 1's EDX that AMD repeats in leaf 0x80000001.
const AMD_MIRRORED: u32 = 0x0183_f3ff;
const LAST_FEATURE_SUBLEAF: u32 = 2;
/// Families from this one on need the extended field.
const EXTENDED_FAMILY: u32 = 0xf;

impl Model {
    /// Leaf 1, EAX.
    pub(crate) fn signature(&self) -> u32 {
        let family = self.family.min(EXTENDED_FAMILY);
        let (model_high, model_low) = (self.model >> 4, self.model & 0xf);
        (self.family - family) << 20
            | model_high << 16
            | family << 8
            | model_low << 4
            | self.stepping
    }
}

/// The model with room for every feature, and none set.
pub(super) fn blank(model: &Model, host: &Table) -> Table {
    let vendor = host.read(leaf::VENDOR, 0);
    let mut table = Table::new(&[
        vendor,
        CpuidEntry::leaf(leaf::FEATURES, [model.signature(), FLUSHED_LINE, 0, 0]),
    ]);
    for index in 0..=LAST_FEATURE_SUBLEAF {
        table.set_subleaf(leaf::MORE_FEATURES, index, [0; 4]);
    }
    table.set_leaf(leaf::EXTENDED, [0; 4]);
    table.set_leaf(leaf::EXTENDED_FEATURES, [0; 4]);
    table.set_leaf(leaf::EXTENDED_POWER, [0; 4]);
    table.set_leaf(leaf::CAPACITY, [0; 4]);
    table.set_leaf(leaf::ARCH_CAPABILITIES, [0; 4]);
    table.set_brand(&model.brand);
    if table.is_amd() {
        describe_amd(&mut table, model, vendor);
    } else {
        describe_intel(&mut table, model);
    }

    // The hardware lays out these registers and their save area, whatever CPUID says.
    xsave::copy_known_components(&mut table, host);
    let palettes = host.read(leaf::AMX_TILES, 0).eax.min(1);
    let multiplier = host.read(leaf::AMX_MULTIPLIER, 0).ebx;
    table.set_subleaf(leaf::AMX_TILES, 0, [palettes, 0, 0, 0]);
    table.set_subleaf(leaf::AMX_MULTIPLIER, 0, [0, multiplier, 0, 0]);
    let copied = [host.get(leaf::AMX_TILES, 1), host.get(leaf::AVX10, 0)];
    for entry in copied.into_iter().flatten() {
        table.insert(entry);
    }
    table
}

fn describe_intel(table: &mut Table, model: &Model) {
    table.set_leaf(leaf::INTEL_DESCRIPTORS, INTEL_DESCRIPTORS);
    let all = &model.caches;
    let sizes = [all.l1_data, all.l1_code, all.l2, all.l3];
    let sizes = sizes.map(|Cache { kib, ways }| (kib, ways, caches::LINE_BYTES));
    caches::list(table, leaf::INTEL_CACHES, sizes);
    let l2 = caches::legacy_l2(all.l2.kib, all.l2.ways);
    table.set_leaf(leaf::AMD_L2_L3, [0, 0, l2, 0]);
}

/// The newer cache leaf is derived from these with the topology.
fn describe_amd(table: &mut Table, model: &Model, vendor: CpuidEntry) {
    let all = &model.caches;
    let [data, code] = [all.l1_data, all.l1_code].map(|l1| caches::legacy_l1(l1.kib, l1.ways));
    let l2 = caches::legacy_l2(all.l2.kib, all.l2.ways);
    let l3 = caches::legacy_l3(all.l3.kib, all.l3.ways);
    table.set_leaf(leaf::EXTENDED, [0, vendor.ebx, vendor.ecx, vendor.edx]);
    table.set_leaf(leaf::EXTENDED_FEATURES, [model.signature(), 0, 0, 0]);
    table.set_leaf(leaf::AMD_L1, [AMD_L1_TLBS[0], AMD_L1_TLBS[1], data, code]);
    table.set_leaf(leaf::AMD_L2_L3, [AMD_L2_TLBS[0], AMD_L2_TLBS[1], l2, l3]);
    table.set_leaf(leaf::AMD_MORE_FEATURES, [0; 4]);
}

pub(super) fn mirror_amd_features(table: &mut Table) {
    let mirrored = table.read(leaf::FEATURES, 0).edx & AMD_MIRRORED;
    if table.is_amd()
        && let Some(extended) = table.get_mut(leaf::EXTENDED_FEATURES, 0)
    {
        extended.edx |= mirrored;
    }
}

/// Makes each range of a finished model's leaves end with the last one that says something.
pub(crate) fn fit_limits(table: &mut Table) {
    let last = |table: &Table, which: &dyn Fn(&CpuidEntry) -> Option<u32>| {
        let entries = table.entries().filter(|entry| entry.registers() != [0; 4]);
        entries.filter_map(which).max().unwrap_or(0)
    };
    let within = |range: std::ops::Range<u32>| {
        move |entry: &CpuidEntry| range.contains(&entry.function).then_some(entry.function)
    };
    let subleaf =
        |entry: &CpuidEntry| (entry.function == leaf::MORE_FEATURES).then_some(entry.index);
    // The topology's leaves come later, and need the room.
    let basic = last(table, &within(0..leaf::HYPERVISOR)).max(leaf::XSAVE);
    let extended = last(table, &within(leaf::EXTENDED..leaf::ARCH_CAPABILITIES));
    for (function, limit) in [
        (leaf::VENDOR, basic),
        (leaf::MORE_FEATURES, last(table, &subleaf)),
        (leaf::EXTENDED, extended),
    ] {
        if let Some(entry) = table.get_mut(function, 0) {
            entry.eax = limit;
        }
    }
}
