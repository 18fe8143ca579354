//! Whatever the host, the model and the changes, a plan is consistent and leaks nothing.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use stent_cpu::{CpuidEntry, HostFacts, Plan, PlanError};

use crate::guest::*;
use crate::models::{baseline_of, plan_for};
use crate::{hosts, properties};

/// All that a guest could tell two hosts apart by, but for the hypervisor's own leaves.
fn processor(plan: &Plan) -> (Vec<CpuidEntry>, Option<u64>, Option<u64>) {
    let mut cpuid = plan.cpuid(0);
    cpuid.retain(|entry| entry.function >> 28 != 4);
    (cpuid, msr(plan, 0x10a), msr(plan, 0x8b))
}

/// Features for settings to change: each one's name, its bit, and one that it directly needs.
const CHANGES: [(&str, Bit, Option<Bit>); 14] = [
    ("xsave", XSAVE, None),
    ("avx", AVX, Some(XSAVE)),
    ("avx2", AVX2, Some(AVX)),
    ("avx512f", AVX512F, Some(AVX)),
    ("avx512vl", AVX512VL, Some(AVX512F)),
    ("avx512_vnni", Bit(7, 0, ECX, 11), Some(AVX512VL)),
    ("pku", PKU, Some(XSAVE)),
    ("mpx", Bit(7, 0, EBX, 14), Some(XSAVE)),
    ("xsaves", XSAVES, Some(XSAVE)),
    ("xfd", XFD, Some(XSAVES)),
    ("amx_tile", AMX_TILE, Some(XFD)),
    ("la57", Bit(7, 0, ECX, 16), None),
    ("spec_ctrl", Bit(7, 0, EDX, 26), None),
    ("arch_capabilities", Bit(7, 0, EDX, 29), None),
];

/// A host of some generation that has lost a few features.
fn worn(generations: &[(&str, HostFacts)]) -> impl Strategy<Value = HostFacts> + use<> {
    let hosts: Vec<_> = generations.iter().map(|(_, host)| host.clone()).collect();
    let lost = subsequence(CHANGES.map(|(_, bit, _)| bit).to_vec(), 0..2);
    (select(hosts), lost).prop_map(|(mut host, lost)| {
        lost.into_iter()
            .for_each(|bit| hosts::withhold(&mut host, bit));
        host
    })
}

fn settings() -> impl Strategy<Value = String> {
    let mut bases: Vec<_> = hosts::generations()
        .into_iter()
        .map(|(name, _)| name)
        .collect();
    bases.extend(["host"; 4]);
    let changes = subsequence(CHANGES.map(|(name, ..)| name).to_vec(), 0..4);
    (select(bases), changes, any::<[bool; 4]>()).prop_map(|(base, names, signs)| {
        let change = |(name, plus)| format!(",{}{name}", if plus { '+' } else { '-' });
        base.to_owned() + &names.into_iter().zip(signs).map(change).collect::<String>()
    })
}

proptest! {
    #![proptest_config(stent_testkit::seeded(200))]

    #[test]
    fn any_model_with_any_changes_is_consistent_or_names_a_feature(
        host in worn(&hosts::generations()),
        cpu in settings(),
    ) {
        let says = |sign, name| cpu.split(',').any(|item| item == format!("{sign}{name}"));
        match plan_for(&host, &cpu) {
            Ok(plan) => {
                let (guest, offered) = (Guest(plan.cpuid(0)), Guest(host.cpuid.clone()));
                properties::check_xsave(&host, &plan, &guest);
                for (name, bit, need) in CHANGES {
                    let on = guest.has(bit);
                    prop_assert_eq!(plan.features().contains(&name), on, "{}", name);
                    prop_assert!(!says(if on { '-' } else { '+' }, name), "{}", name);
                    prop_assert!(!on || offered.has(bit) && need.is_none_or(|need| guest.has(need)));
                }
                let linear_bits = guest.cpuid(0x8000_0008, 0)[EAX] >> 8 & 0xff;
                prop_assert_eq!(linear_bits == 57, plan.features().contains(&"la57"));

                // RSBA and RRSBA may be added and never hidden. Every other bit is the reverse.
                let (capabilities, flaws) = (msr(&plan, 0x10a), 0x8_0004);
                prop_assert_eq!(capabilities.is_some(), guest.has(Bit(7, 0, EDX, 29)));
                if let Some(shown) = capabilities {
                    prop_assert_eq!(shown & !flaws & !host.arch_capabilities, 0);
                    prop_assert_eq!(host.arch_capabilities & flaws & !shown, 0);
                    prop_assert!(shown & 2 == 0 || guest.has(Bit(7, 0, EDX, 26)));
                }
            }
            // The remedy that the message gives works.
            Err(PlanError::Features { names, .. }) => {
                let kept = cpu.split(',').filter(|item| !names.contains(&&item[1..]));
                let mended = kept.collect::<Vec<_>>().join(",") + ",-" + &names.join(",-");
                let outcome = plan_for(&host, &mended);
                assert!(matches!(outcome, Ok(_) | Err(PlanError::Dependency { .. })), "{mended}");
            }
            Err(PlanError::Dependency { name, .. }) => prop_assert!(says('+', name)),
            Err(PlanError::Vendor { wanted, found, .. }) => prop_assert_ne!(wanted, found),
            Err(other) => prop_assert!(false, "{}", other),
        }
    }

    #[test]
    fn nothing_new_in_a_host_gets_into_a_model(
        (name, host) in select(hosts::generations()),
        noise in any::<[u32; 4]>(),
    ) {
        let mut newer = host.clone();
        newer.arch_capabilities |= !0x8_0004;
        newer.microcode_revision = Some(noise[0].into());
        for (function, index) in [(2, 0), (7, 2), (7, 3), (0x16, 0), (0x8000_0002, 0), (0x8000_0023, 0)] {
            newer.cpuid.push(CpuidEntry::subleaf(function, index, noise));
        }
        for function in [1, 7, 0x8000_0001] {
            let entry = hosts::entry(&mut newer, function, 0);
            (entry.eax, entry.ecx, entry.edx) = (noise[0], entry.ecx | noise[1], entry.edx | noise[2]);
        }
        newer.xcr0 |= 1 << 20;
        hosts::entry(&mut newer, 0xd, 0).eax |= 1 << 20;
        newer.cpuid.push(CpuidEntry::subleaf(0xd, 20, [64, 11008, 0, 0]));
        let [old, new] = [host, newer].map(|host| processor(&plan_for(&host, name).unwrap()));
        prop_assert_eq!(old, new);
    }

    #[test]
    fn a_baseline_gives_every_host_the_same_processor(
        cluster in prop_oneof![
            prop::collection::vec(worn(&hosts::generations()[..6]), 1..4),
            prop::collection::vec(worn(&hosts::generations()[6..]), 1..4),
        ],
    ) {
        let cpu = baseline_of(&cluster).unwrap().to_string();
        let first = processor(&plan_for(&cluster[0], &cpu).unwrap());
        for host in &cluster[1..] {
            prop_assert_eq!(&processor(&plan_for(host, &cpu).unwrap()), &first);
        }
    }
}
