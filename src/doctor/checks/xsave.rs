//! What KVM switches for XSAVE on each entry and exit (`kvm_load_guest_xsave_state`).

use stent_cpu::Mismatch;

use super::{boot_with, without_extensions};
use crate::doctor::facts::{Extension, has_word, path};
use crate::doctor::finding::Known;
use crate::doctor::{Facts, Finding};

/// The XCR0 of a guest that is offered no XSAVE.
const X87: u64 = 1;
const PKU: u64 = 1 << 9;
/// The supervisor components that Linux enables where it can (`fpu__init_cpu_xstate`), each with
/// the flag that it takes. Shadow stacks have a flag only if the kernel lets programs use them.
const SUPERVISOR_COMPONENTS: [(u32, &str, Option<&str>); 3] = [
    (10, "PASID", Some("enqcmd")),
    (11, "CET", None),
    (15, "LBR", Some("arch_lbr")),
];

pub(super) fn xcr0(facts: &Facts) -> Known<Finding> {
    let (host, guest) = (&facts.processor()?.facts, facts.guest()?.xcr0);
    if guest == X87 {
        return Ok(match facts.extension()? {
            Extension::Neither => Finding::unknown(format!(
                "The host's XCR0 is {:#x}, and this KVM doesn't let stent choose the guest's.",
                host.xcr0
            )),
            _ => Finding::ok("The guest has no XSAVE, so KVM leaves XCR0 alone."),
        });
    }
    let Some(mismatch) = Mismatch::between(host, guest) else {
        let mut seen = format!("The guest is offered the host's XCR0, {guest:#x}.");
        if guest & PKU != 0 {
            seen += " Windows leaves PKU off, so a host for it also needs `nopku`.";
        }
        return Ok(Finding::ok(seen));
    };
    let seen = format!(
        "The guest's XCR0 is {guest:#x} and the host's {:#x}.",
        host.xcr0
    );
    let cost = "KVM runs XSETBV on every entry and exit.";
    let Some(options) = mismatch.boot_options else {
        return Ok(Finding::note(seen, cost, "No boot option ends that."));
    };
    let remedy = boot_with(&options) + " Its programs and all its VMs then lack those features.";
    let finding = Finding::warn(seen, cost, remedy);
    Ok(match has_word(&options, "nopku") {
        true => finding.weakening("The host's programs lose memory protection keys."),
        false => finding,
    })
}

/// Only root could read the MSR, so this works out what the kernel has put there.
pub(super) fn xss(facts: &Facts) -> Known<Finding> {
    let (possible, guest) = (facts.processor()?.supervisor_components, facts.guest()?);
    let (mut host, mut names) = (0, Vec::new());
    for (bit, name, flag) in SUPERVISOR_COMPONENTS {
        let is_wanted = match flag {
            Some(flag) => facts.has_flag(flag)?,
            None => facts.release_is_at_least(6, 6)? || facts.has_flag("user_shstk")?,
        };
        if is_wanted && possible >> bit & 1 != 0 && facts.has_flag("xsaves")? {
            host |= 1 << bit;
            names.push(name);
        }
    }
    if host == 0 {
        return Ok(Finding::ok("The host keeps no supervisor state in XSS."));
    }
    // AMD-V can't keep XSAVES from a guest that has XSAVE (`svm_vcpu_after_set_cpuid`).
    let is_switched = match facts.extension()? {
        Extension::Vmx => guest.xsaves,
        Extension::Svm => guest.xcr0 != X87,
        Extension::Neither => return Ok(without_extensions()),
    };
    let seen = format!("The host's XSS holds {} ({host:#x})", names.join(" and "));
    if !is_switched {
        return Ok(Finding::ok(format!("{seen}, but the guest has no XSAVES.")));
    }
    if host & !guest.xss == 0 {
        return Ok(Finding::unknown(format!(
            "{seen}. The guest may enable the same, but KVM doesn't tell whether it has."
        )));
    }
    let finding = Finding::warn(
        format!("{seen}, and the guest's at most {:#x}.", guest.xss),
        "KVM writes the MSR on every entry and exit.",
        boot_with("noxsaves") + " The host and its VMs then lack XSAVES and AMX.",
    );
    Ok(match names.contains(&"CET") {
        true => finding.weakening("The host's programs lose shadow stacks."),
        false => finding,
    })
}

/// Commit 1201f226c863 came in Linux 6.13, and stable kernels have it too.
pub(super) fn cpuid_cache(facts: &Facts) -> Known<Finding> {
    let cached = Finding::ok("KVM keeps the sizes in CPUID leaf 0xD, rather than asking again.");
    if facts.release_is_at_least(6, 13)? {
        return Ok(cached);
    }
    // A loaded module has shed its init functions, and shows data only with CONFIG_KALLSYMS_ALL.
    let symbols = facts.file(path::KALLSYMS)?;
    let has = |name| symbols.lines().any(|line| has_word(line, name));
    Ok(if has("kvm_init_xstate_sizes") || has("xstate_sizes") {
        cached
    } else if has("kvm_x86_ops") {
        Finding::warn(
            "This KVM lacks the cache of CPUID leaf 0xD.",
            "It runs CPUID for each state component whenever XCR0 or CR4 changes, as on each \
             transition of a nested guest such as Windows with VBS.",
            "Use Linux 6.13 or later, or a stable release with commit 1201f226c863.",
        )
    } else {
        Finding::unknown("The kernel is older than 6.13, and doesn't list KVM's variables.")
    })
}
