//! Windows' virtualisation-based security, which runs Hyper-V inside the guest.

use crate::doctor::facts::Extension;
use crate::doctor::finding::Known;
use crate::doctor::{Facts, Finding};

const HVCI_COST: &str = "With memory integrity (HVCI) on, Hyper-V in the guest changes page \
    tables at each switch between user and kernel code, and each change is a nested exit. \
    Credential Guard alone doesn't pay that.";

pub(super) fn vbs(facts: &Facts) -> Known<Finding> {
    let (module, feature) = match facts.extension()? {
        Extension::Vmx => ("kvm_intel", "MBEC"),
        Extension::Svm => ("kvm_amd", "GMET"),
        Extension::Neither => return Ok(super::without_extensions()),
    };
    let finding = if !facts.switch(module, "nested")? {
        Finding::warn(
            "KVM has nesting off.",
            "A VM with `nested = true`, which VBS needs, can't start.",
            super::boot_with(&format!("{module}.nested=1")),
        )
    } else if facts.processor()?.offers_execute_control {
        let seen = format!("KVM offers {feature} to a nested hypervisor, which makes HVCI fast.");
        return Ok(Finding::ok(seen));
    } else if has_execute_control(facts)? {
        Finding::warn(
            format!("The processor has {feature}, but KVM doesn't offer it to guests."),
            HVCI_COST,
            format!(
                "Use a kernel whose KVM has nested {feature}, which Linux 6.12's lacks, and leave \
                 that on in {module}."
            ),
        )
    } else {
        Finding::note(
            format!("The processor has no {feature}."),
            HVCI_COST,
            "Run guests with HVCI on a host that has MBEC or GMET.",
        )
    };
    let is_nesting =
        |vm: &crate::doctor::Observation| vm.later.total("nested_run").unwrap_or(0) > 0;
    let is_used = facts.probes.vms.iter().any(|vm| vm.is_nested) || facts.vm.iter().any(is_nesting);
    Ok(match is_used {
        true => finding,
        false => Finding::not_applicable(format!(
            "No VM has `nested` on, and this host doesn't suit VBS. {}",
            finding.seen
        )),
    })
}

fn has_execute_control(facts: &Facts) -> Known<bool> {
    match facts.extension()? {
        Extension::Vmx => facts.has_vmx_flag("ept_mode_based_exec"),
        _ => Ok(facts.processor()?.has_gmet),
    }
}
