//! What defences against speculation add to an exit (`arch/x86/kernel/cpu/bugs.c`).

use super::{boot_with, without_extensions};
use crate::doctor::facts::{Extension, path};
use crate::doctor::finding::{Known, Unreadable};
use crate::doctor::{Facts, Finding, Observation};

const TWO_WRITES: &str = "Unless the guest sets the same bits, KVM writes SPEC_CTRL on every \
    entry and exit.";
const ONLY_ON_REQUEST: &str = "spec_store_bypass_disable=prctl spectre_v2_user=prctl";
const UNASKED_PROGRAMS: &str = "Programs that don't ask for SSBD and STIBP lose their defence \
    against speculative store bypass, and against Spectre v2 from a sibling thread.";

/// How the kernel defends itself: the first item of the file, whose separator changed in 6.9.
fn kernel_defence(facts: &Facts) -> Known<&str> {
    let mut items = facts.file(path::SPECTRE_V2)?.split([';', ',']);
    Ok(items.next().unwrap_or_default())
}

/// `vmx_spec_ctrl_is_quiet`, in stent's patches.
fn keeps_intercepting(facts: &Facts) -> Known<bool> {
    let budget = facts.parameter("kvm_intel", "stent_spec_ctrl_writes");
    Ok(budget.is_ok_and(|writes| writes != "0") && facts.has_flag("ibrs_enhanced")?)
}

/// `vmx_spec_ctrl_restore_host` and `svm_vcpu_run`.
pub(super) fn spec_ctrl(facts: &Facts) -> Known<Finding> {
    let extension = facts.extension()?;
    if extension == Extension::Neither {
        return Ok(without_extensions());
    }
    if !facts.has_flag("ibrs")? {
        return Ok(Finding::not_applicable("The processor has no IBRS."));
    }
    if extension == Extension::Svm && facts.has_flag("v_spec_ctrl")? {
        return Ok(Finding::ok("The processor switches SPEC_CTRL itself."));
    }
    Ok(if kernel_defence(facts)? == "Mitigation: IBRS" {
        Finding::warn(
            "The host uses the original IBRS.",
            "KVM writes SPEC_CTRL on every exit, and all of the host's kernel runs slower.",
            boot_with("spectre_v2=retpoline retbleed=stuff"),
        )
        .weakening("Retpolines with call depth tracking stop Retbleed less surely than IBRS.")
    } else if facts.file(path::SPECTRE_V2)?.contains("BHI: BHI_DIS_S") {
        let seen = "The host sets BHI_DIS_S in SPEC_CTRL.";
        Finding::warn(seen, TWO_WRITES, boot_with("spectre_bhi=off"))
            .weakening("Guests and programs can then attack the host by branch history injection.")
    } else if keeps_intercepting(facts)? {
        Finding::ok("KVM reads SPEC_CTRL on exits only for a guest that writes it often.")
    } else {
        Finding::note(
            "KVM switches SPEC_CTRL in software.",
            "Once a guest has set any bit there, KVM reads the MSR on every exit.",
            "None in a stock KVM. With VT-x and enhanced IBRS, see docs/tuning.md.",
        )
    })
}

/// `arch_seccomp_spec_mitigate`. Its `seccomp` modes were the defaults before Linux 5.16.
pub(super) fn forced_on_the_host(facts: &Facts) -> Known<Finding> {
    let (bypass, branches) = (
        facts.file(path::STORE_BYPASS)?,
        facts.file(path::SPECTRE_V2)?,
    );
    // The file says `conditional` in both the prctl and the seccomp mode.
    let stibp_by_seccomp = branches.contains("STIBP: conditional")
        && match facts.boot_option("spectre_v2_user")? {
            None | Some("auto") => !facts.release_is_at_least(5, 16)?,
            Some(mode) => mode.starts_with("seccomp"),
        };
    let forced = [
        (bypass.ends_with("Bypass disabled"), "SSBD on every thread"),
        (bypass.ends_with("seccomp"), "SSBD under seccomp"),
        (branches.contains("STIBP: forced"), "STIBP on every thread"),
        (stibp_by_seccomp, "STIBP under seccomp"),
    ];
    let forced = Vec::from_iter(forced.iter().filter(|it| it.0).map(|it| it.1));
    if forced.is_empty() {
        return Ok(Finding::ok("Neither SSBD nor STIBP is forced on threads."));
    }
    let seen = format!("The host forces {}.", forced.join(" and "));
    let cost = format!("{TWO_WRITES} Containers and many services run under seccomp.");
    Ok(Finding::warn(seen, cost, boot_with(ONLY_ON_REQUEST)).weakening(UNASKED_PROGRAMS))
}

/// `task_seccomp` in `fs/proc/array.c`.
pub(super) fn forced_on_a_vm(facts: &Facts, vm: &Observation) -> Known<Finding> {
    let (mut ssbd, mut stibp, mut threads) = (false, false, 0);
    for thread in vm.later.vcpu_threads() {
        let status = path::status(vm.later.pid, thread.id);
        ssbd |= facts
            .field(&status, "Speculation_Store_Bypass")?
            .ends_with("mitigated");
        let branches = facts.field(&status, "SpeculationIndirectBranch")?;
        stibp |= branches.starts_with("conditional") && branches.ends_with("disabled");
        threads += 1;
    }
    // Without SMT the same switch gives only a barrier between tasks, which exits don't pay for.
    stibp = stibp && facts.file(path::SPECTRE_V2)?.contains("STIBP: conditional");
    let names = match (ssbd, stibp) {
        _ if threads == 0 => return Err(Unreadable("The VM names no vCPU thread.".into())),
        (false, false) => return Ok(Finding::ok("No vCPU thread has SSBD or STIBP turned on.")),
        (true, false) => "SSBD",
        (false, true) => "STIBP",
        (true, true) => "SSBD and STIBP",
    };
    let remedy = boot_with(ONLY_ON_REQUEST) + " If it has those, whatever started stent asked.";
    let seen = format!("The vCPU threads run with {names}.");
    Ok(Finding::warn(seen, TWO_WRITES, remedy).weakening(UNASKED_PROGRAMS))
}

pub(super) fn retpolines(facts: &Facts) -> Known<Finding> {
    let defence = kernel_defence(facts)?;
    let seen = format!("Spectre v2: {defence}.");
    if !defence.to_lowercase().contains("retpoline") {
        return Ok(Finding::ok(format!("The kernel uses none. {seen}")));
    }
    let cost = "Each indirect call on the exit path is a misprediction. KVM calls only a few of \
        its exit handlers directly.";
    Ok(match facts.has_flag("ibrs_enhanced")? {
        true => Finding::warn(seen, cost, boot_with("spectre_v2=eibrs"))
            .weakening("Enhanced IBRS alone lets one of the kernel's branches train another."),
        false => Finding::note(
            seen,
            cost,
            "Keep them: this processor has no enhanced IBRS to take their place.",
        ),
    })
}
