//! How much of the APIC the processor runs without an exit.

use std::borrow::Cow;

use super::{boot_with, without_extensions};
use crate::doctor::facts::Extension;
use crate::doctor::finding::Known;
use crate::doctor::{Facts, Finding, Observation};

const WITHOUT_APICV: &str = "Delivering an interrupt to a running vCPU takes an exit, and so do \
    most accesses to its APIC.";
const AVOID_AUTO_EOI: &str = "Restart the VM with `hyperv = \"auto\"`, or add `apicv` to its list.";
/// Interrupts from the legacy PIC are always injected, at 18 a second under a BIOS-like timer.
const STRAY_INJECTIONS_PER_SECOND: f64 = 20.0;

/// `None` if there is no such thing. KVM clears both parameters where the processor can't.
fn is_enabled(facts: &Facts) -> Known<Option<(&'static str, bool)>> {
    Ok(match facts.extension()? {
        Extension::Vmx => Some(("APICv", facts.switch("kvm_intel", "enable_apicv")?)),
        Extension::Svm => Some(("AVIC", facts.switch("kvm_amd", "avic")?)),
        Extension::Neither => None,
    })
}

pub(super) fn apicv(facts: &Facts) -> Known<Finding> {
    let Some((name, enabled)) = is_enabled(facts)? else {
        return Ok(without_extensions());
    };
    let is_intel = facts.extension()? == Extension::Vmx;
    if enabled {
        let (extra, has_it) = match is_intel {
            true => (
                "IPI virtualisation",
                facts.is_on("kvm_intel", "enable_ipiv")?,
            ),
            false => ("x2AVIC", facts.has_flag("x2avic")?),
        };
        let with = if has_it { "with" } else { "without" };
        return Ok(Finding::ok(format!("{name} is on, {with} {extra}.")));
    }
    let (is_possible, option) = match is_intel {
        true => (facts.has_vmx_flag("apicv")?, "kvm_intel.enable_apicv=1"),
        false => (facts.has_flag("avic")?, "kvm_amd.avic=1"),
    };
    Ok(match is_possible {
        true => Finding::warn(
            format!("The processor has {name}, but KVM has it off."),
            WITHOUT_APICV,
            boot_with(option),
        ),
        false => Finding::note(
            format!("The processor offers no {name}."),
            WITHOUT_APICV,
            "None on this host, unless its firmware or an outer hypervisor hides the feature.",
        ),
    })
}

pub(super) fn tpr_shadow(facts: &Facts) -> Known<Finding> {
    match facts.extension()? {
        Extension::Neither => return Ok(without_extensions()),
        Extension::Svm => return Ok(Finding::ok("AMD-V always keeps a virtual TPR.")),
        Extension::Vmx => {}
    }
    // `cpu_need_tpr_shadow` asks only for the feature and an in-kernel APIC, which stent uses.
    Ok(if !facts.has_vmx_flag("vtpr")? {
        Finding::note(
            "The processor offers no TPR shadow.",
            "Each access to CR8 exits, and Windows makes one whenever its IRQL changes.",
            "None on this host, unless an outer hypervisor hides the feature.",
        )
    } else if !facts.switch("kvm_intel", "flexpriority")? && facts.has_vmx_flag("flexpriority")? {
        Finding::warn(
            "kvm_intel.flexpriority is off.",
            "CR8 is shadowed, but each access to the TPR in the APIC's page exits.",
            boot_with("kvm_intel.flexpriority=1"),
        )
    } else {
        Finding::ok("The processor shadows the TPR.")
    })
}

/// What a KVM with stent's patches says of its own inhibits.
fn published(name: &str, reasons: &[Cow<str>]) -> Finding {
    let seen = format!("KVM inhibits {name}: {}.", reasons.join(", "));
    let has = |reason: &str| reasons.iter().any(|it| it == reason);
    if has("auto-eoi") {
        Finding::warn(seen, WITHOUT_APICV, AVOID_AUTO_EOI)
    } else if has("irq-window") && reasons.len() == 1 {
        let remedy = "None. It ends when the guest takes its interrupt from the legacy PIC.";
        Finding::note(seen, WITHOUT_APICV, remedy)
    } else {
        let remedy = "If the guest has finished booting, see that reason in docs/tuning.md.";
        Finding::warn(seen, WITHOUT_APICV, remedy)
    }
}

/// A stock KVM doesn't publish a VM's inhibits. But while APICv is active it injects no interrupt
/// from the APIC (`kvm_cpu_has_injectable_intr`), so its count of injections gives an inhibit away.
pub(super) fn inhibits(facts: &Facts, vm: &Observation) -> Known<Finding> {
    let Some((name, true)) = is_enabled(facts)? else {
        return Ok(Finding::not_applicable("The host has no APICv or AVIC on."));
    };
    let reasons = vm.later.apicv_inhibits();
    if let Some(reasons @ [_, ..]) = reasons.as_deref() {
        return Ok(published(name, reasons));
    }
    let injections = vm.growth("irq_injections")?;
    let rate = injections as f64 / vm.seconds();
    let offers = |name: &str| {
        vm.later
            .description
            .enlightenments
            .iter()
            .any(|it| it == name)
    };
    let invites_auto_eoi = offers("synic") && !offers("apicv");
    if rate > STRAY_INJECTIONS_PER_SECOND {
        let seen = format!("KVM injects {rate:.0} interrupts a second, so {name} is not in use.");
        if vm.growth("nested_run").is_ok_and(|runs| runs > 0) {
            let remedy = "None while the guest runs a hypervisor of its own, as for VBS.";
            return Ok(Finding::note(seen, WITHOUT_APICV, remedy));
        }
        if reasons.is_some() {
            let seen =
                format!("KVM reports no inhibit, yet injects {rate:.0} interrupts a second.");
            let remedy = "None while the guest uses the legacy PIC, or has its APIC off.";
            return Ok(Finding::note(seen, WITHOUT_APICV, remedy));
        }
        let remedy = match invites_auto_eoi {
            true => AVOID_AUTO_EOI,
            false => {
                "If the guest has finished booting, restart it under `sudo perf record -a -e \
                 kvm:kvm_apicv_inhibit_changed`; `perf script` then names the reason."
            }
        };
        return Ok(Finding::warn(seen, WITHOUT_APICV, remedy));
    }
    Ok(if invites_auto_eoi {
        Finding::warn(
            "The guest has SynIC, and isn't told to avoid AutoEOI.",
            format!("Once it uses AutoEOI, as Windows does, KVM turns {name} off for the VM."),
            AVOID_AUTO_EOI,
        )
    } else if reasons.is_some() {
        Finding::ok(format!("KVM reports that nothing inhibits {name}."))
    } else if vm.growth("halt_wakeup")? / 2 > injections {
        Finding::ok("The guest wakes without injected interrupts, so nothing inhibits it.")
    } else {
        Finding::unknown("The guest woke too seldom to tell; ask again while it works.")
    })
}
