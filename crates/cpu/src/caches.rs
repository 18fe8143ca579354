//! How CPUID describes caches.
//!
//! Intel's leaf 4 and AMD's 0x8000001D have the same form, with a subleaf for each cache. AMD's older
//! leaves 0x80000005 and 0x80000006 have a register for each (APM volume 3, appendix E).

use crate::cpuid::{Field, Table, leaf};

pub const LINE_BYTES: u32 = 64;

// Leaves 4 and 0x8000001D, EAX and EBX. Counts are stored less one.
pub const CACHE_TYPE: Field = Field(0, 5);
pub const CACHE_LEVEL: Field = Field(5, 3);
const CACHE_SELF_INITIALIZING: u32 = 1 << 8;
const CACHE_LINE_BYTES: Field = Field(0, 12);
const CACHE_WAYS: Field = Field(22, 10);
pub const NO_CACHE: u32 = 0;
const DATA_CACHE: u32 = 1;
const INSTRUCTION_CACHE: u32 = 2;
const UNIFIED_CACHE: u32 = 3;
const KINDS_AND_LEVELS: [(u32, u32); 4] = [
    (DATA_CACHE, 1),
    (INSTRUCTION_CACHE, 1),
    (UNIFIED_CACHE, 2),
    (UNIFIED_CACHE, 3),
];

// Leaves 0x80000005 and 0x80000006, ECX and EDX.
const LEGACY_LINE_BYTES: Field = Field(0, 8);
const ONE_LINE_PER_TAG: u32 = 1 << 8;
const L1_WAYS: Field = Field(16, 8);
const L1_KIB: Field = Field(24, 8);
const L2_L3_WAYS_CODE: Field = Field(12, 4);
const L2_KIB: Field = Field(16, 16);
const L3_HALF_MIB: Field = Field(18, 14);
#[rustfmt::skip]
const CODES_AND_WAYS: [(u32, u32); 12] = [
    (1, 1), (2, 2), (3, 3), (4, 4), (5, 6), (6, 8), (8, 16), (0xa, 32), (0xb, 48), (0xc, 64),
    (0xd, 96), (0xe, 128),
];

/// Fills leaf 4 or 0x8000001D from the KiB, ways and line size of L1 data, L1 code, L2 and L3.
pub fn list(table: &mut Table, function: u32, sizes: [(u32, u32, u32); 4]) {
    let describe = |((kind, level), (kib, ways, line_bytes)): ((u32, u32), (u32, u32, u32))| {
        let sets = kib.checked_mul(1024)?.checked_div(ways * line_bytes)?;
        let eax = CACHE_SELF_INITIALIZING | CACHE_LEVEL.of(level) | CACHE_TYPE.of(kind);
        let ebx = CACHE_WAYS.of(ways - 1) | CACHE_LINE_BYTES.of(line_bytes - 1);
        Some([eax, ebx, sets.checked_sub(1)?, 0])
    };
    let caches = KINDS_AND_LEVELS.into_iter().zip(sizes).filter_map(describe);
    table.remove(function);
    for (index, registers) in (0..).zip(caches.chain([[0; 4]])) {
        table.set_subleaf(function, index, registers);
    }
}

/// Fills leaf 0x8000001D, which TOPOEXT promises, from the older cache leaves. A model, or a host
/// that is itself a guest, may have only those.
pub fn derive_amd_list(table: &mut Table) {
    let (l1, outer) = (table.read(leaf::AMD_L1, 0), table.read(leaf::AMD_L2_L3, 0));
    let line = |register| LEGACY_LINE_BYTES.get(register);
    let inner = |register| (L1_KIB.get(register), L1_WAYS.get(register), line(register));
    let coded = |kib, register| (kib, decode_ways(register), line(register));
    let l2 = coded(L2_KIB.get(outer.ecx), outer.ecx);
    let l3 = coded(L3_HALF_MIB.get(outer.edx) * 512, outer.edx);
    let sizes = [inner(l1.ecx), inner(l1.edx), l2, l3];
    list(table, leaf::AMD_CACHES, sizes);
}

pub fn legacy_l1(kib: u32, ways: u32) -> u32 {
    L1_KIB.of(kib) | L1_WAYS.of(ways) | ONE_LINE_PER_TAG | LINE_BYTES
}

pub fn legacy_l2(kib: u32, ways: u32) -> u32 {
    L2_KIB.of(kib) | encode_ways(ways) | LINE_BYTES
}

pub fn legacy_l3(kib: u32, ways: u32) -> u32 {
    L3_HALF_MIB.of(kib / 512) | encode_ways(ways) | LINE_BYTES
}

fn encode_ways(ways: u32) -> u32 {
    let nearest = CODES_AND_WAYS.iter().rfind(|&&(_, least)| least <= ways);
    L2_L3_WAYS_CODE.of(nearest.map_or(0, |&(code, _)| code))
}

fn decode_ways(register: u32) -> u32 {
    let mut known = CODES_AND_WAYS.iter();
    let found = known.find(|&&(code, _)| code == L2_L3_WAYS_CODE.get(register));
    // The other codes give no number, and the size is right with any.
    found.map_or(16, |&(_, ways)| ways)
}
