//! An atomic instruction across two cache lines, which Intel's newer processors can trap.

use super::boot_with;
use crate::doctor::facts::{Extension, path};
use crate::doctor::finding::Known;
use crate::doctor::{Facts, Finding};

const WEAKENS: &str = "A guest or a program can then slow the whole host with split locks.";

/// `handle_guest_split_lock` and `split_lock_warn`.
pub(super) fn split_lock(facts: &Facts) -> Known<Finding> {
    if facts.extension()? != Extension::Vmx {
        let seen = "Only VT-x traps a guest's split locks.";
        return Ok(Finding::not_applicable(seen));
    }
    let untrapped = Finding::ok("The host doesn't trap a guest's split locks.");
    if !facts.has_flag("split_lock_detect")? {
        return Ok(untrapped);
    }
    // A rate limit turns the trap off, and binds only the host's own programs. Linux takes an
    // option that it can't parse for `warn`.
    let is_rate_limit = |mode: &str| {
        let rate = mode.strip_prefix("ratelimit:").map(str::parse);
        matches!(rate, Some(Ok(1..=1000)))
    };
    let turn_off = boot_with("split_lock_detect=off");
    let remedy = match facts.boot_option("split_lock_detect")? {
        Some(mode) if mode == "off" || is_rate_limit(mode) => return Ok(untrapped),
        Some("fatal") => {
            let seen = "The host sends SIGBUS for a split lock.";
            let cost = "One split lock in any of a guest's programs ends its VM.";
            return Ok(Finding::warn(seen, cost, turn_off).weakening(WEAKENS));
        }
        // The sleep came in 5.19, and its switch only later.
        _ => match facts.file(path::SPLIT_LOCK_MITIGATE) {
            Ok("0") => return Ok(Finding::ok("The host only logs a guest's split locks.")),
            Ok(_) => "Run `sudo sysctl kernel.split_lock_mitigate=0`, and put that setting in \
                      /etc/sysctl.d."
                .into(),
            Err(_) if facts.release_is_at_least(5, 19)? => turn_off,
            Err(_) => return Ok(Finding::ok("This kernel only logs a guest's split locks.")),
        },
    };
    let finding = Finding::warn(
        "The host puts a vCPU to sleep for each split lock.",
        "The vCPU stops for 10 ms or more each time, and waits its turn with every other that \
         has made one. The host's log then has `split lock detection: #AC`.",
        remedy,
    );
    Ok(finding.weakening(WEAKENS))
}
