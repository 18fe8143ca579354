//! `stent cpu show`.

use serde_json::json;

use super::{field, hex};
use crate::failure::Failure;
use crate::output;
use crate::settings::Settings;

/// Explain the processor that `stent run` would give a VM on this host
///
/// It takes the same directory and flags, and fails as `run` would if the host can't give it.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
}

pub(super) fn run(arguments: Arguments, as_json: bool) -> Result<(), Failure> {
    let (plan, notes) = stent_vmm::cpu_plan(&arguments.settings.config()?)?;
    let wishes = plan.wishes();
    let (topology, mismatch) = (wishes.topology, plan.mismatch());
    let host_xcr0 = hex(mismatch.map_or(plan.xcr0(), |mismatch| mismatch.host_xcr0));

    let enlightenments = plan.enlightenments().join(" ");
    let hyperv = match (&*enlightenments, plan.enforces_hyperv()) {
        ("", _) => "none, so the guest sees KVM's own interface".into(),
        (_, true) => enlightenments + "; KVM refuses the guest any other",
        (_, false) => enlightenments,
    };
    let (sockets, cores, threads) = (topology.sockets(), topology.cores(), topology.threads());
    let (vcpus, bits, xcr0) = (
        topology.vcpus(),
        plan.physical_address_bits(),
        hex(plan.xcr0()),
    );
    let layout = format!("sockets={sockets},cores={cores},threads={threads}");
    let mut text = [
        field("CPU", &wishes.cpu),
        field("Name", plan.brand()),
        field("vCPUs", format!("{vcpus} ({layout})")),
        field("Addresses", format!("{bits} bits")),
        field("XCR0", format!("{xcr0} (the host's is {host_xcr0})")),
        field("XSS", hex(plan.xss())),
        field("Nested", if wishes.nested { "on" } else { "off" }),
        field("PMU", wishes.pmu),
        field("Hyper-V", hyperv),
        field("Features", plan.features().join(" ")),
    ]
    .concat();
    text.extend(notes.iter().map(|note| field("Note", note)));

    let msr =
        |&(index, value): &(u32, u64)| json!({ "index": hex(index.into()), "value": hex(value) });
    let json = json!({
        "cpu": wishes.cpu.to_string(),
        "brand": plan.brand(),
        "topology": { "sockets": sockets, "cores": cores, "threads": threads },
        "phys_bits": bits,
        "xcr0": xcr0,
        "host_xcr0": host_xcr0,
        "boot_options": mismatch.and_then(|mismatch| mismatch.boot_options.as_ref()),
        "xss": hex(plan.xss()),
        "nested": wishes.nested,
        "pmu": wishes.pmu.to_string(),
        "enlightenments": plan.enlightenments(),
        "enforces_hyperv": plan.enforces_hyperv(),
        "features": plan.features(),
        "notes": notes,
        "cpuid": plan.cpuid(0),
        "msrs": plan.reset_msrs().iter().map(msr).collect::<Vec<_>>(),
    });
    output::answer(as_json, json, &text)
}
