//! Made-up hosts, shaped like what KVM reports.

use stent_cpu::{CpuidEntry, HostFacts};

use crate::guest::Bit;

/// The size and offset of each XSAVE component.
const COMPONENTS: [(u32, u32, u32); 9] = [
    (2, 256, 576),
    (3, 64, 960),
    (4, 64, 1024),
    (5, 64, 1088),
    (6, 512, 1152),
    (7, 1024, 1664),
    (9, 8, 2688),
    (17, 64, 2752),
    (18, 8192, 2816),
];

/// Sapphire Rapids, with AMX and APICv.
pub fn intel() -> HostFacts {
    let (leaf, subleaf) = (CpuidEntry::leaf, CpuidEntry::subleaf);
    let mut cpuid = vec![
        leaf(0, [0x1f, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
        leaf(1, [0x806f8, 0x2a80_0800, 0xf6fa_b227, 0x0fab_fbff]),
        subleaf(4, 0, [0xfc00_4121, 0x02c0_003f, 0x3f, 0]),
        subleaf(4, 1, [0xfc00_4122, 0x01c0_003f, 0x3f, 0]),
        subleaf(4, 2, [0xfc00_4143, 0x03c0_003f, 0x7ff, 0]),
        subleaf(4, 3, [0xfc1f_c163, 0x0380_003f, 0x1_bfff, 4]),
        subleaf(4, 4, [0; 4]),
        subleaf(7, 0, [1, 0xf1bf_07ab, 0x1a41_5f6e, 0xafc1_4410]),
        subleaf(7, 1, [0x1c30, 0, 0, 0]),
        leaf(0xa, [0x0830_0802, 0, 0, 0x8603]),
        subleaf(0xb, 0, [0, 0, 0, 0x2a]),
        subleaf(0x1d, 0, [1, 0, 0, 0]),
        subleaf(0x1d, 1, [0x0400_2000, 0x8_0040, 0x10, 0]),
        subleaf(0x1e, 0, [0, 0x4010, 0, 0]),
        subleaf(0x1f, 0, [0, 0, 0, 0x2a]),
        leaf(0x8000_0000, [0x8000_0008, 0, 0, 0]),
        leaf(0x8000_0001, [0, 0, 0x121, 0x2c10_0800]),
        leaf(0x8000_0007, [0, 0, 0, 0x100]),
        leaf(0x8000_0008, [0x30_3934, 0x0100_d200, 0, 0]),
    ];
    cpuid.extend(common_leaves(0x6_02e7, 0x1f));
    HostFacts {
        cpuid,
        hyperv_cpuid: hyperv_leaves(0x4e2c),
        xcr0: 0x6_02e7,
        apicv: true,
        virtual_ipis: false,
        tsc_deadline: true,
        microcode_revision: Some(0x2b00_0590 << 32),
        tsc_frequency_select: true,
        feature_control: true,
        clearcpuid: String::new(),
        arch_capabilities: 0x4000_0000_0d08_e0eb,
        perf_capabilities: 0x1_34c5,
        enforces_hyperv: true,
        mediated_pmu: false,
        mwait: Some([64, 64, 3, 0x1020]),
    }
}

/// Zen 2, whose errata leave it XSAVEC without XSAVES, with AVIC off.
pub fn amd() -> HostFacts {
    let (leaf, subleaf) = (CpuidEntry::leaf, CpuidEntry::subleaf);
    let mut cpuid = vec![
        leaf(0, [0x10, 0x6874_7541, 0x444d_4163, 0x6974_6e65]),
        leaf(1, [0x83_0f10, 0x1140_0800, 0xf6f8_3203, 0x078b_fbff]),
        subleaf(7, 0, [0, 0x219c_01ab, 0x40_0004, 0xac00_0000]),
        subleaf(0xb, 0, [0, 0, 0, 0x11]),
        leaf(0x8000_0000, [0x8000_0021, 0, 0, 0]),
        leaf(0x8000_0001, [0x83_0f10, 0, 0x80_03f7, 0x2fd3_fbff]),
        leaf(0x8000_0005, [0, 0, 0x2008_0140, 0x2008_0140]),
        leaf(0x8000_0006, [0, 0, 0x0200_6140, 0x0400_9140]),
        leaf(0x8000_0007, [0, 0, 0, 0x100]),
        leaf(0x8000_0008, [0x3030, 0x0300_d205, 0x703f, 0]),
        leaf(0x8000_000a, [1, 8, 0, 0x1001_94bb]),
        subleaf(0x8000_001d, 0, [0x4121, 0x01c0_003f, 0x3f, 0]),
        subleaf(0x8000_001d, 1, [0x4122, 0x01c0_003f, 0x3f, 0]),
        subleaf(0x8000_001d, 2, [0x4143, 0x01c0_003f, 0x3ff, 2]),
        subleaf(0x8000_001d, 3, [0x1_c163, 0x03c0_003f, 0x3fff, 1]),
        subleaf(0x8000_001d, 4, [0; 4]),
        leaf(0x8000_001e, [0; 4]),
    ];
    cpuid.extend(common_leaves(0x7, 0x7));
    HostFacts {
        cpuid,
        hyperv_cpuid: hyperv_leaves(0xe2c),
        xcr0: 0x7,
        apicv: false,
        microcode_revision: Some(0x830_107c),
        feature_control: false,
        ..intel()
    }
}

/// An AMD processor inside another VM: MPX that KVM won't offer, and only the older cache leaves.
pub fn nested_amd() -> HostFacts {
    let mut host = amd();
    host.xcr0 = 0x1f;
    host.cpuid.retain(|entry| entry.function <= 0x8000_000a);
    for entry in &mut host.cpuid {
        if entry.function == 0x8000_0000 {
            entry.eax = 0x8000_000a;
        }
    }
    host
}

pub fn all() -> [HostFacts; 3] {
    [intel(), amd(), nested_amd()]
}

/// A host for each model, under its name and in the models' order.
pub fn generations() -> Vec<(&'static str, HostFacts)> {
    // The signature; leaf 7's EBX, ECX and EDX, and its second EAX; XCR0 and the XSAVE variants;
    // and ARCH_CAPABILITIES or leaf 0x80000021's EAX.
    #[rustfmt::skip]
    let rows = [
        ("skylake-sp",      0x05_0654, [0xd19f_6ffb, 0x0000_000c, 0xbc00_0400, 0],      0x2ff,    0xf,  0x4c),
        ("cascade-lake",    0x05_0657, [0xd19f_6ffb, 0x0000_080c, 0xbc00_0400, 0],      0x2ff,    0xf,  0xa_a0eb),
        ("ice-lake",        0x06_06a6, [0xf1bf_2ffb, 0x0041_5f4e, 0xbc00_0410, 0],      0x2e7,    0xf,  0x2_01eb),
        ("sapphire-rapids", 0x08_06f8, [0xf1bf_2ffb, 0x1a41_5f6e, 0xbfc1_4410, 0x1c30], 0x6_02e7, 0x1f, 0xc08_e1eb),
        ("emerald-rapids",  0x0c_06f2, [0xf1bf_2ffb, 0x1a41_5f6e, 0xbfc1_4410, 0x1c30], 0x6_02e7, 0x1f, 0xc08_e1eb),
        ("granite-rapids",  0x0a_06d1, [0xf1bf_2ffb, 0x1a41_5f6e, 0xbfc1_4410, 0x20_1c30], 0x6_02e7, 0x1f, 0xd08_e1eb),
        ("epyc-rome",       0x83_0f10, [0x219c_01ab, 0x0040_0004, 0xac00_0000, 0],      0x7,      0x7,  0x204),
        ("epyc-milan",      0xa0_0f11, [0x219c_07ab, 0x0040_060c, 0xac00_0010, 0],      0x207,    0xf,  0x245),
        ("epyc-genoa",      0xa1_0f11, [0xf1bf_07ab, 0x0041_5f4e, 0xbc00_0010, 0x20],   0x2e7,    0xf,  0x345),
    ];
    let build = |(name, signature, leaf_7, xcr0, variants, mitigations): (
        &'static str,
        _,
        [u32; 4],
        u32,
        _,
        u32,
    )| {
        let is_amd = name.starts_with("epyc");
        let mut host = if is_amd { amd() } else { intel() };
        host.cpuid
            .retain(|entry| ![7, 0xd].contains(&entry.function) && entry.function >> 28 != 4);
        host.cpuid.extend(common_leaves(xcr0, variants));
        host.cpuid.push(CpuidEntry::subleaf(
            7,
            0,
            [1, leaf_7[0], leaf_7[1], leaf_7[2]],
        ));
        let prefetchiti = u32::from(name == "granite-rapids") << 14;
        host.cpuid
            .push(CpuidEntry::subleaf(7, 1, [leaf_7[3], 0, 0, prefetchiti]));
        host.xcr0 = xcr0.into();
        entry(&mut host, 1, 0).eax = signature;
        if is_amd {
            host.cpuid
                .push(CpuidEntry::leaf(0x8000_0021, [mitigations, 0, 0, 0]));
        } else {
            host.arch_capabilities = mitigations.into();
        }
        if signature >> 20 == 0xa {
            // From Zen 3 on: PCID, and two more speculation controls.
            entry(&mut host, 1, 0).ecx |= 1 << 17;
            entry(&mut host, 0x8000_0008, 0).ebx |= 0x1002_0000;
        } else if signature >> 16 == 5 {
            // Before Ice Lake: 46-bit addresses, and no WBNOINVD.
            let capacity = entry(&mut host, 0x8000_0008, 0);
            (capacity.eax, capacity.ebx) = (0x302e, 0x0100_d000);
        }
        (name, host)
    };
    rows.map(build).to_vec()
}

pub fn named(name: &str) -> HostFacts {
    let mut generations = generations().into_iter();
    generations.find(|(other, _)| *other == name).unwrap().1
}

pub fn entry(host: &mut HostFacts, function: u32, index: u32) -> &mut CpuidEntry {
    let mut entries = host.cpuid.iter_mut();
    entries
        .find(|entry| (entry.function, entry.index) == (function, index))
        .unwrap()
}

/// Leaf 0xD and KVM's own leaves.
fn common_leaves(xcr0: u32, xsave_variants: u32) -> Vec<CpuidEntry> {
    let mut leaves = vec![
        CpuidEntry::subleaf(0xd, 0, [xcr0, 11008, 11008, 0]),
        CpuidEntry::subleaf(0xd, 1, [xsave_variants, 10752, 0, 0]),
        CpuidEntry::leaf(0x4000_0000, [0x4000_0001, 0x4b4d_564b, 0x564b_4d56, 0x4d]),
        CpuidEntry::leaf(0x4000_0001, [0x0100_7efb, 0, 0, 0]),
    ];
    for (component, size, offset) in COMPONENTS {
        if xcr0 >> component & 1 != 0 {
            let flags = if component == 18 { 0b110 } else { 0 };
            leaves.push(CpuidEntry::subleaf(
                0xd,
                component,
                [size, offset, flags, 0],
            ));
        }
    }
    leaves
}

fn hyperv_leaves(hints: u32) -> Vec<CpuidEntry> {
    vec![
        CpuidEntry::leaf(0x4000_0003, [0xaaff, 0x10_0830, 0, 0x8_4d12]),
        CpuidEntry::leaf(0x4000_0004, [hints, 0xfff, 0, 0]),
        CpuidEntry::leaf(0x4000_0005, [1024, 64, 0, 0]),
        CpuidEntry::leaf(0x4000_000a, [0xa_0000, 1, 0, 0]),
    ]
}

/// Takes a bit from what the host's KVM reports.
pub fn withhold(host: &mut HostFacts, Bit(function, index, register, bit): Bit) {
    for entry in host.cpuid.iter_mut().chain(&mut host.hyperv_cpuid) {
        if (entry.function, entry.index) == (function, index) {
            *[
                &mut entry.eax,
                &mut entry.ebx,
                &mut entry.ecx,
                &mut entry.edx,
            ][register] &= !(1 << bit);
        }
    }
}
