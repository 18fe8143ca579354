//! Which register state the guest gets: XCR0, XSS, and leaf 0xD that describes them.
//!
//! Each bit of XCR0 enables one state component (Intel SDM volume 1, chapter 13). Subleaf 0 of leaf
//! 0xD lists the bits that may be set, subleaf 1 the XSAVE variants and supervisor components, and
//! subleaf `n` the size and offset of component `n`.

use crate::cpuid::{Feature, Table, leaf};
use crate::features::{self, *};

/// XCR0 at power-on, and for good without XSAVE.
pub(crate) const X87: u64 = 0b1;
const X87_AND_SSE: u64 = 0b11;
pub(crate) const TILES: u64 = 0b11 << 17;
/// In XSS: shadow stacks and branch tracking, the only supervisor state that a guest gets.
const CET: u64 = 0b11 << 11;

/// The x87 and SSE area and the XSAVE header, which is all that is saved at power-on.
const LEGACY_AREA_BYTES: u32 = 512 + 64;
const FIRST_EXTENDED_COMPONENT: u32 = 2;
/// In a component's subleaf, ECX: XFD can trap its first use.
const COMPONENT_HAS_XFD: u32 = 1 << 2;

/// Components that XSETBV takes only together, and the feature that comes and goes with them.
pub(crate) struct Group {
    pub name: &'static str,
    pub bits: u64,
    pub feature: Feature,
}

const fn group(name: &'static str, bits: u64, feature: Feature) -> Group {
    Group {
        name,
        bits,
        feature,
    }
}

pub(crate) const GROUPS: &[Group] = &[
    group("AVX", 1 << 2, AVX),
    group("MPX", 0b11 << 3, MPX),
    group("AVX-512", 0b111 << 5, AVX512F),
    group("PKU", 1 << 9, PKU),
    group("AMX", TILES, AMX_TILE),
    group("APX", 1 << 19, APX),
];

/// The XCR0 of a guest that enables all that `table` offers.
pub(crate) fn xcr0(table: &Table) -> u64 {
    let offered = table.read(leaf::XSAVE, 0);
    join(offered.edx, offered.eax) | X87
}

pub(crate) fn xss(table: &Table) -> u64 {
    let offered = table.read(leaf::XSAVE, 1);
    join(offered.edx, offered.ecx)
}

/// Gives a model the host's components that have a feature here, and no XSAVE variant yet.
pub(crate) fn copy_known_components(table: &mut Table, host: &Table) {
    let known = GROUPS
        .iter()
        .fold(X87_AND_SSE, |bits, group| bits | group.bits);
    let (user, supervisor) = (xcr0(host) & known, xss(host) & CET);
    table.set_subleaf(leaf::XSAVE, 0, [user as u32, 0, 0, 0]);
    table.set_subleaf(leaf::XSAVE, 1, [0, 0, supervisor as u32, 0]);
    for component in components(user | supervisor) {
        let registers = host.read(leaf::XSAVE, component).registers();
        table.set_subleaf(leaf::XSAVE, component, registers);
    }
}

/// Cuts `table` down until it has no feature without its state or another that it needs, no state
/// without its feature, and none that the host has not enabled.
pub(crate) fn settle(table: &mut Table, host_xcr0: u64) {
    // A KVM that emulates ring 0 may list components but withhold the instructions.
    table.set(
        XSAVE,
        table.has(XSAVE) && table.get(leaf::XSAVE, 0).is_some(),
    );
    let described = |bits| {
        let sized = components(bits).filter(|&index| table.read(leaf::XSAVE, index).eax != 0);
        sized.fold(0, |bits, component| bits | 1 << component)
    };
    let mut user = X87_AND_SSE | described(host_xcr0 & xcr0(table));
    let supervisor = described(xss(table) & CET);

    for group in GROUPS
        .iter()
        .filter(|group| user & group.bits != group.bits)
    {
        table.hide(&[group.feature]);
    }
    if supervisor != CET {
        table.hide(&[SHSTK, IBT]);
    }
    features::prune_table(table);
    for group in GROUPS.iter().filter(|group| !table.has(group.feature)) {
        user &= !group.bits;
    }
    let uses_cet = table.has(SHSTK) || table.has(IBT);
    describe(table, user, if uses_cet { CET } else { 0 });
}

fn describe(table: &mut Table, xcr0: u64, xss: u64) {
    table.retain(|entry| {
        entry.function != leaf::XSAVE || (xcr0 | xss).checked_shr(entry.index).unwrap_or(0) & 1 != 0
    });
    let largest_area = components(xcr0)
        .map(|component| table.read(leaf::XSAVE, component))
        .map(|component| component.ebx.saturating_add(component.eax))
        .fold(LEGACY_AREA_BYTES, u32::max);
    let compacts = table.has(XSAVEC) || table.has(XSAVES);
    let has_xfd = table.has(XFD);

    // KVM keeps the two sizes in EBX up to date as the guest enables components.
    for entry in table.subleaves_mut(leaf::XSAVE) {
        match entry.index {
            0 => {
                entry.ebx = LEGACY_AREA_BYTES;
                entry.ecx = largest_area;
                (entry.eax, entry.edx) = (xcr0 as u32, (xcr0 >> 32) as u32);
            }
            1 => {
                entry.ebx = if compacts { LEGACY_AREA_BYTES } else { 0 };
                (entry.ecx, entry.edx) = (xss as u32, (xss >> 32) as u32);
            }
            _ if !has_xfd => entry.ecx &= !COMPONENT_HAS_XFD,
            _ => {}
        }
    }
}

/// The numbers of the components in `bits` that have a subleaf.
pub(crate) fn components(bits: u64) -> impl Iterator<Item = u32> {
    (FIRST_EXTENDED_COMPONENT..u64::BITS).filter(move |component| bits >> component & 1 != 0)
}

pub(crate) fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}
