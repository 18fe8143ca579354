//! A guest's XCR0 against the host's.
//!
//! While the two differ, KVM runs XSETBV on every entry and exit. A guest can't have more bits than
//! its model, so the cure is to boot the host with fewer (Linux, `fpu__init_system_xstate`).

use std::fmt;
use std::str::FromStr;

use thiserror::Error;

use crate::HostFacts;
use crate::features::{self, APX, PKU};
use crate::xsave::{GROUPS, X87, components};

/// What to do if the guest's XCR0 can't equal the host's, which slows every exit. It parses from,
/// and prints as, `auto` or `match`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Xsave {
    /// Run, with a note that names the host boot options that would end the mismatch.
    #[default]
    Auto,
    /// Refuse to start, and name those options.
    Match,
}

/// The text is not an `xsave` setting.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("`{0}` is not an xsave setting; use `auto` or `match`")]
pub struct XsaveError(String);

impl FromStr for Xsave {
    type Err = XsaveError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_named = |mode: &Self| mode.to_string().eq_ignore_ascii_case(text.trim());
        let mode = [Self::Auto, Self::Match].into_iter().find(is_named);
        mode.ok_or_else(|| XsaveError(text.to_owned()))
    }
}

/// A host that has state components enabled that a guest has not. It prints as a sentence without
/// its capital and full stop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mismatch {
    pub guest_xcr0: u64,
    pub host_xcr0: u64,
    /// What to put on the host's kernel command line, if anything there would end the mismatch.
    pub boot_options: Option<String>,
}

impl Mismatch {
    /// `guest_xcr0` may be a plan's, or that of a running guest.
    pub fn between(host: &HostFacts, guest_xcr0: u64) -> Option<Self> {
        let extra = host.xcr0 & !guest_xcr0;
        (extra != 0).then(|| Self {
            guest_xcr0,
            host_xcr0: host.xcr0,
            boot_options: boot_options(extra, &host.clearcpuid),
        })
    }
}

fn boot_options(mut extra: u64, already_cleared: &str) -> Option<String> {
    let mut options = Vec::new();
    // Linux reads only the last `clearcpuid`, so ours must carry on the list that the host has.
    let mut cleared: Vec<_> = already_cleared.split_terminator(',').collect();
    let inherited = cleared.len();
    for group in GROUPS {
        match group.feature {
            _ if extra & group.bits == 0 => continue,
            PKU => options.push("nopku".to_owned()),
            // Linux has no name for it.
            APX => return None,
            feature => cleared.push(features::name(feature)),
        }
        extra &= !group.bits;
    }
    if cleared.len() > inherited {
        options.push(format!("clearcpuid={}", cleared.join(",")));
    }
    (extra == 0).then(|| options.join(" "))
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (guest, host) = (self.guest_xcr0, self.host_xcr0);
        if guest == X87 {
            return write!(
                f,
                "the guest's XCR0 stays {X87:#x} and the host's is {host:#x}, as this KVM does not \
                 offer XSAVE or the cpu setting drops it, so the guest has no AVX"
            );
        }
        let mut extra = host & !guest;
        let mut names = Vec::new();
        for group in GROUPS {
            if extra & group.bits != 0 {
                names.push(format!(
                    "{} ({})",
                    group.name,
                    bit_numbers(extra & group.bits)
                ));
                extra &= !group.bits;
            }
        }
        if extra != 0 {
            names.push(bit_numbers(extra));
        }
        write!(
            f,
            "the guest's XCR0 is {guest:#x} and the host's {host:#x}, as the guest has no {}, so \
             every VM entry and exit pays for an XSETBV; ",
            names.join(" or ")
        )?;
        match &self.boot_options {
            Some(options) => write!(f, "boot the host with `{options}` to end that"),
            None => f.write_str("no host boot option ends that"),
        }
    }
}

fn bit_numbers(bits: u64) -> String {
    let numbers: Vec<_> = components(bits).map(|bit| bit.to_string()).collect();
    let plural = if numbers.len() == 1 { "" } else { "s" };
    format!("bit{plural} {}", numbers.join(", "))
}
