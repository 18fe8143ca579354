//! Named models, the `cpu` setting's changes, and baselines.

use stent_cpu::{
    Cpu, CpuidEntry, Dump, HostFacts, Model, Plan, PlanError, Wishes, Xsave, baseline,
};

use crate::guest::*;
use crate::hosts;

pub fn plan_for(host: &HostFacts, cpu: &str) -> Result<Plan, PlanError> {
    let cpu = cpu.parse().unwrap();
    Plan::new(
        host,
        &Wishes {
            cpu,
            ..Wishes::default()
        },
    )
}

fn refusal(host: &HostFacts, cpu: &str) -> String {
    plan_for(host, cpu).unwrap_err().to_string()
}

pub fn baseline_of(hosts: &[HostFacts]) -> Result<Cpu, stent_cpu::BaselineError> {
    let dump = |(index, facts): (usize, &HostFacts)| Dump {
        host: format!("host{index}"),
        kernel: String::new(),
        facts: facts.clone(),
    };
    baseline(&hosts.iter().enumerate().map(dump).collect::<Vec<_>>())
}

#[test]
fn a_model_runs_on_its_generation_and_later_ones() {
    let generations = hosts::generations();
    let names = generations.iter().map(|(name, _)| format!("{name}-v1"));
    assert!(names.eq(Model::all().into_iter().map(|model| model.name)));
    for (age, (model, own)) in generations.iter().enumerate() {
        for (host_age, (host_name, host)) in generations.iter().enumerate() {
            let same_vendor = host.cpuid[0].ebx == own.cpuid[0].ebx;
            let twins = (*model, *host_name) == ("emerald-rapids", "sapphire-rapids");
            let runs = same_vendor && (host_age >= age || twins);
            let outcome = plan_for(host, model).map(drop);
            assert_eq!(outcome.is_ok(), runs, "{model} on {host_name}: {outcome:?}");
        }
        let guest = Guest(plan_for(own, model).unwrap().cpuid(0));
        assert_eq!(guest.cpuid(1, 0)[EAX], own.cpuid[1].eax, "{model}");
    }
}

#[test]
fn a_model_has_its_name_caches_and_limits() {
    let kib =
        |[_, ebx, ecx, _]: [u32; 4]| ((ebx >> 22) + 1) * ((ebx & 0xfff) + 1) * (ecx + 1) / 1024;
    let plan = plan_for(&hosts::intel(), "ice-lake").unwrap();
    assert_eq!(plan.brand(), "Intel Xeon Processor (Ice Lake)");
    let guest = Guest(plan.cpuid(0));
    assert_eq!(guest.cpuid(0x8000_0002, 0)[EAX].to_le_bytes(), *b"Inte");
    assert!(
        guest
            .caches()
            .into_iter()
            .map(kib)
            .eq([48, 32, 1280, 49152])
    );
    assert_eq!(
        [0, 0x8000_0000].map(|leaf| guest.cpuid(leaf, 0)[EAX]),
        [0xd, 0x8000_0008]
    );
    assert_eq!(guest.cpuid(0x8000_0008, 0)[EAX], 0x302e);
    // RDCL_NO, IBRS_ALL, SKIP_L1DFL, MDS_NO and IF_PSCHANGE_MC_NO, and the host's RRSBA.
    assert_eq!(msr(&plan, 0x10a), Some(0x8_006b));

    let guest = Guest(
        plan_for(&hosts::named("epyc-genoa"), "epyc-milan")
            .unwrap()
            .cpuid(0),
    );
    assert!(guest.caches().into_iter().map(kib).eq([32, 32, 512, 32768]));
    assert_eq!(guest.cpuid(0x8000_0001, 0)[EDX], 0x2fd3_fbff);
    assert_eq!(guest.cpuid(0x8000_0000, 0)[EAX], 0x8000_0021);
}

#[test]
fn a_refusal_names_the_kernel_that_offers_a_feature() {
    let mut host = hosts::named("epyc-genoa");
    hosts::entry(&mut host, 0x8000_0021, 0).eax &= !(1 << 8);
    let message = refusal(&host, "epyc-genoa");
    assert!(message.contains("`-autoibrs`"), "{message}");
    assert!(message.ends_with("KVM offers autoibrs only from Linux 6.3 on"));
    plan_for(&host, "epyc-genoa,-autoibrs").unwrap();
}

#[test]
fn only_a_plan_with_amx_asks_for_it() {
    let host = hosts::intel();
    for (cpu, amx) in [
        ("host", true),
        ("sapphire-rapids", true),
        ("ice-lake", false),
        ("host,-amx_tile", false),
    ] {
        let plan = plan_for(&host, cpu).unwrap();
        assert_eq!(plan.needs_amx(), amx, "{cpu}");
        assert_eq!(Guest(plan.cpuid(0)).cpuid(0x1d, 1) != [0; 4], amx, "{cpu}");
    }
    assert!(!plan_for(&host.without_amx(), "host").unwrap().needs_amx());
    assert!(refusal(&host.without_amx(), "sapphire-rapids").contains("amx_tile"));
}

#[test]
fn supervisor_state_comes_only_with_its_features() {
    let mut host = hosts::intel();
    // Processor trace, both halves of CET, and branch records.
    hosts::entry(&mut host, 0xd, 1).ecx = 0x9900;
    for (component, size) in [(8, 128), (11, 16), (12, 24), (15, 808)] {
        host.cpuid
            .push(CpuidEntry::subleaf(0xd, component, [size, 0, 1, 0]));
    }
    hosts::entry(&mut host, 7, 0).ecx |= 1 << 7;
    for (cpu, hyperv, xss) in [
        ("host", "off", 0x1800),
        ("host,-shstk", "off", 0),
        // Windows doesn't boot with it.
        ("host", "auto", 0),
        ("host", "minimal", 0),
        ("host,+shstk", "auto", 0x1800),
        ("ice-lake", "off", 0),
        ("ice-lake,+shstk", "auto", 0x1800),
    ] {
        let wishes = Wishes {
            cpu: cpu.parse().unwrap(),
            hyperv: hyperv.parse().unwrap(),
            ..Wishes::default()
        };
        let plan = Plan::new(&host, &wishes).unwrap();
        assert_eq!(plan.features().contains(&"shstk"), xss != 0);
        let guest = Guest(plan.cpuid(0));
        assert_eq!(
            (plan.xss(), guest.cpuid(0xd, 1)[ECX]),
            (xss.into(), xss),
            "{cpu}"
        );
        for component in [8, 11, 12, 15] {
            assert_eq!(
                guest.cpuid(0xd, component)[EAX] != 0,
                xss >> component & 1 != 0
            );
        }
    }
}

#[test]
fn a_refusal_names_the_features_and_the_remedy() {
    let skylake = hosts::named("skylake-sp");
    for (cpu, expected) in [
        (
            "cascade-lake",
            "lacks avx512_vnni, rdcl_no, ibrs_all, mds_no; do without (`-avx512_vnni,-rdcl_no,-ibrs_all,-mds_no`",
        ),
        ("host,+gfni", "lacks gfni"),
        ("epyc-rome", "is AuthenticAMD and this host is GenuineIntel"),
        ("host,-avx,+avx512vl", "avx512vl needs avx512f"),
        ("host,-rsba", "weakness that this host has"),
        ("host,phys-bits=52", "`phys-bits=46`"),
    ] {
        let message = refusal(&skylake, cpu);
        assert!(message.contains(expected), "{cpu}: {message}");
    }
}

#[test]
fn a_mismatch_names_the_boot_options_and_match_refuses_it() {
    let options = |host: &HostFacts, cpu| {
        let plan = plan_for(host, cpu).unwrap();
        plan.mismatch()
            .map(|mismatch| mismatch.boot_options.clone().unwrap())
    };
    let (mut skylake, sapphire) = (hosts::named("skylake-sp"), hosts::intel());
    assert_eq!(options(&skylake, "host"), None);
    assert_eq!(
        options(&skylake, "skylake-sp").unwrap(),
        "nopku clearcpuid=mpx"
    );
    assert_eq!(
        options(&sapphire, "ice-lake,+pku").unwrap(),
        "clearcpuid=amx_tile"
    );
    assert_eq!(
        options(&sapphire, "host,-avx512f,-amx_tile").unwrap(),
        "clearcpuid=avx512f,amx_tile"
    );

    let cpu = "skylake-sp".parse().unwrap();
    let wishes = Wishes {
        cpu,
        xsave: Xsave::Match,
        ..Wishes::default()
    };
    let message = Plan::new(&skylake, &wishes).unwrap_err().to_string();
    assert!(
        message.contains("is 0xe7 and the host's 0x2ff"),
        "{message}"
    );
    assert!(message.contains("`nopku clearcpuid=mpx`"), "{message}");

    skylake.clearcpuid = "rdrand".into();
    assert_eq!(
        options(&skylake, "host,-mpx").unwrap(),
        "clearcpuid=rdrand,mpx"
    );
    skylake.xcr0 = 0xe7;
    assert_eq!(Plan::new(&skylake, &wishes).unwrap().xcr0(), 0xe7);
}

#[test]
fn a_baseline_is_the_oldest_hosts_model() {
    let alone = baseline_of(&[hosts::named("emerald-rapids")]).unwrap();
    assert!(alone.to_string().starts_with("emerald-rapids"));
    let generations = hosts::generations();
    for family in [&generations[..6], &generations[6..]] {
        for oldest in 0..family.len() {
            let cluster: Vec<_> = family[oldest..]
                .iter()
                .map(|(_, host)| host.clone())
                .collect();
            let cpu = baseline_of(&cluster).unwrap().to_string();
            // Its twin has the same features, and is the older.
            let model = family[oldest].0.replace("emerald", "sapphire");
            assert!(cpu.starts_with(&model) && !cpu.contains(",-"), "{cpu}");
        }
    }
}

#[test]
fn a_baseline_drops_what_one_host_lacks_and_admits_any_hosts_flaw() {
    let mut lacking = hosts::named("ice-lake");
    hosts::withhold(&mut lacking, Bit(7, 0, ECX, 8));
    let cpu = baseline_of(&[lacking, hosts::intel()]).unwrap().to_string();
    assert_eq!(cpu, "ice-lake-v1,-gfni,+rrsba");

    let mixed = baseline_of(&[hosts::intel(), hosts::amd()])
        .unwrap_err()
        .to_string();
    assert!(
        mixed.starts_with("host0 is GenuineIntel and host1 is AuthenticAMD"),
        "{mixed}"
    );
}

#[test]
fn the_cpu_setting_prints_in_one_spelling_or_names_its_fault() {
    for (text, printed) in [
        (" Host ", "host"),
        ("Icelake, +PKU,-sse4.2,", "ice-lake-v1,-sse4_2,+pku"),
        (
            "EPYC_Rome-v1,phys-bits=40,-vmx",
            "epyc-rome-v1,-vmx,phys-bits=40",
        ),
    ] {
        assert_eq!(text.parse::<Cpu>().unwrap().to_string(), printed);
    }
    for (text, expected) in [
        ("", "start with `host` or one of skylake-sp-v1"),
        ("+avx", "`+avx` is not a CPU model"),
        ("ice-lake-v2", "is not a CPU model"),
        ("host,pku", "write `+pku`"),
        ("host,+avx51f", "did you mean `avx512f`?"),
        ("host,+pku,-pku", "both required and dropped"),
        ("host,+vmx", "follows the nested setting"),
        ("host,-sse2", "no 64-bit system starts without it"),
        ("host,phys-bits=64", "from 36 to 52"),
    ] {
        let message = text.parse::<Cpu>().unwrap_err().to_string();
        assert!(message.contains(expected), "{text}: {message}");
    }
}
