//! Processor state that makes every exit dearer. It is set on the CPU that is timed.

use runtime::msr;
use runtime::ring0::{self, cpuid, read_msr, write_msr};

use super::Prepared;

const SPEC_CTRL: u32 = 0x48;
const IBRS: u64 = 1 << 0;
const SSBD: u64 = 1 << 2;

const COUNT_IN_ALL_RINGS: u64 = 0x43_0000;
const INTEL_EVENT_SELECT: u32 = 0x186;
const INTEL_COUNTER: u32 = 0xc1;
const INTEL_GLOBAL_CONTROL: u32 = 0x38f;
const INTEL_CYCLES: u64 = 0x3c;
const AMD_EVENT_SELECT: u32 = 0xc001_0200;
const AMD_COUNTER: u32 = 0xc001_0201;
const AMD_GLOBAL_CONTROL: u32 = 0xc000_0301;
const AMD_CYCLES: u64 = 0x76;

#[derive(Default)]
pub struct Conditions {
    xcr0: Option<u64>,
    spec_ctrl: Option<u64>,
    counter: Option<u32>,
}

/// Takes `xcr0=VALUE`, `xcr0-within=MASK`, `spec-ctrl` and `pmu`. XCR0 is otherwise all that is on
/// offer.
pub fn apply<'a>(words: impl Iterator<Item = &'a str>) -> Prepared<Conditions> {
    let mut conditions = Conditions {
        xcr0: has_xsave().then(ring0::offered_xcr0),
        ..Conditions::default()
    };
    for word in words {
        let (name, value) = word.split_once('=').unwrap_or((word, "0"));
        let value: u64 = value.parse().expect("a decimal value");
        match name {
            "xcr0" if value & !conditions.xcr0.unwrap_or(0) != 0 => {
                return Err("KVM offers less than the host's XCR0; see `stent doctor`");
            }
            "xcr0" | "xcr0-within" => conditions.xcr0 = conditions.xcr0.map(|all| all & value),
            "spec-ctrl" => conditions.spec_ctrl = Some(set_spec_ctrl()?),
            "pmu" => conditions.counter = Some(count_cycles()?),
            _ => panic!("unknown condition {word:?}"),
        }
    }
    if let Some(components) = conditions.xcr0 {
        ring0::set_xcr0(components);
    }
    Ok(conditions)
}

impl Conditions {
    pub fn check(&self) {
        if let Some(value) = self.spec_ctrl {
            assert_eq!(read_msr(SPEC_CTRL), value, "SPEC_CTRL did not stay set");
        }
        if let Some(counter) = self.counter {
            assert_ne!(read_msr(counter), 0, "the PMU counted nothing");
        }
    }
}

pub fn has_xsave() -> bool {
    cpuid(1, 0)[2] >> 26 & 1 != 0
}

pub fn is_amd() -> bool {
    [*b"Auth", *b"Hygo"].contains(&cpuid(0, 0)[1].to_le_bytes())
}

/// Sets IBRS once, as a guest with enhanced IBRS does, or else SSBD.
fn set_spec_ctrl() -> Prepared<u64> {
    let (intel, amd) = (cpuid(7, 0)[3], cpuid(0x8000_0008, 0)[1]);
    let offers = |intel_bit: u32, amd_bit: u32| (intel >> intel_bit | amd >> amd_bit) & 1 != 0;
    let choices = [(IBRS, offers(26, 14)), (SSBD, offers(31, 24))];
    let mut offered = choices.into_iter().filter(|&(_, offered)| offered);
    let set = offered.find(|&(bit, _)| msr::write(SPEC_CTRL, bit));
    set.map(|(bit, _)| bit).ok_or("KVM offers no SPEC_CTRL")
}

/// Returns the counter's MSR.
fn count_cycles() -> Prepared<u32> {
    let (select, event, counter, global) = match is_amd() {
        true => (
            AMD_EVENT_SELECT,
            AMD_CYCLES,
            AMD_COUNTER,
            AMD_GLOBAL_CONTROL,
        ),
        false => (
            INTEL_EVENT_SELECT,
            INTEL_CYCLES,
            INTEL_COUNTER,
            INTEL_GLOBAL_CONTROL,
        ),
    };
    if !msr::write(select, COUNT_IN_ALL_RINGS | event) {
        return Err("KVM offers no performance counters");
    }
    // The first versions of both PMUs have no global control.
    if let Some(enabled) = msr::read(global) {
        write_msr(global, enabled | 1);
    }
    Ok(counter)
}
