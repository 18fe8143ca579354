//! VT-x clears DEBUGCTL on each exit, and `vmx_vcpu_run` writes it back unless the host's is zero.

use super::{boot_with, write_to};
use crate::doctor::facts::{Extension, path};
use crate::doctor::finding::Known;
use crate::doctor::{Facts, Finding};

const COST: &str = "KVM writes DEBUGCTL after every exit.";
const ONLY_VMX: &str = "Only VT-x clears DEBUGCTL on an exit.";

pub(super) fn freeze_on_smi(facts: &Facts) -> Known<Finding> {
    if facts.extension()? != Extension::Vmx {
        return Ok(Finding::not_applicable(ONLY_VMX));
    }
    let mut pmus = facts.names_in(path::PMUS)?.iter();
    let Some(pmu) = pmus.find(|name| path::CORE_PMUS.contains(&name.as_str())) else {
        return Ok(Finding::not_applicable("The host has no PMU to freeze."));
    };
    let file = path::freeze_on_smi(pmu);
    Ok(match facts.file(&file)? {
        "0" => Finding::ok("The host's counters run on during an SMI."),
        _ => Finding::warn(
            "The host freezes its counters during an SMI.",
            COST,
            write_to("0", &file) + " perf then counts the firmware's time too.",
        ),
    })
}

/// `bus_lock_init`.
pub(super) fn bus_lock(facts: &Facts) -> Known<Finding> {
    if facts.extension()? != Extension::Vmx {
        return Ok(Finding::not_applicable(ONLY_VMX));
    }
    let uses_debugctl = facts.has_flag("bus_lock_detect")?
        && match facts.boot_option("split_lock_detect")? {
            Some("off") => false,
            Some(mode) if mode.starts_with("ratelimit:") => true,
            _ => !facts.has_flag("split_lock_detect")?,
        };
    Ok(match uses_debugctl {
        true => Finding::warn(
            "The host detects bus locks through DEBUGCTL.",
            COST,
            boot_with("split_lock_detect=off"),
        )
        .weakening("A program can then slow the whole host with bus locks, unnoticed."),
        false => Finding::ok("The host doesn't detect bus locks through DEBUGCTL."),
    })
}
