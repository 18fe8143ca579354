//! KVM's own paravirtual interface (Linux, `Documentation/virt/kvm/x86/{cpuid,msr}.rst`).
//!
//! Leaf 0x40000000 holds the signature and 0x40000001 the features. Several features give KVM a
//! guest address through an MSR, and KVM writes there until the MSR is cleared.

use crate::cpuid::{Table, leaf, signature};

const FEATURES_LEAF: u32 = leaf::HYPERVISOR + 1;

const CLOCKSOURCE: u32 = 1 << 0;
const NOP_IO_DELAY: u32 = 1 << 1;
const CLOCKSOURCE2: u32 = 1 << 3;
const ASYNC_PF: u32 = 1 << 4;
const STEAL_TIME: u32 = 1 << 5;
const PV_EOI: u32 = 1 << 6;
const PV_UNHALT: u32 = 1 << 7;
const PV_TLB_FLUSH: u32 = 1 << 9;
const ASYNC_PF_VMEXIT: u32 = 1 << 10;
const PV_SEND_IPI: u32 = 1 << 11;
const POLL_CONTROL: u32 = 1 << 12;
const PV_SCHED_YIELD: u32 = 1 << 13;
const ASYNC_PF_INT: u32 = 1 << 14;
const CLOCKSOURCE_STABLE: u32 = 1 << 24;

/// In EDX: Linux's `KVM_HINTS_REALTIME`.
const NEVER_PREEMPTED: u32 = 1 << 0;

/// A feature that a newer KVM adds stays hidden, as it may have state that a reboot must clear.
const KNOWN: u32 = CLOCKSOURCE
    | NOP_IO_DELAY
    | CLOCKSOURCE2
    | ASYNC_PF
    | STEAL_TIME
    | PV_EOI
    | PV_UNHALT
    | PV_TLB_FLUSH
    | ASYNC_PF_VMEXIT
    | PV_SEND_IPI
    | POLL_CONTROL
    | PV_SCHED_YIELD
    | ASYNC_PF_INT
    | CLOCKSOURCE_STABLE;

const MSR_WALL_CLOCK_NEW: u32 = 0x4b56_4d00;
const MSR_SYSTEM_TIME_NEW: u32 = 0x4b56_4d01;
const MSR_ASYNC_PF_EN: u32 = 0x4b56_4d02;
const MSR_STEAL_TIME: u32 = 0x4b56_4d03;
const MSR_PV_EOI_EN: u32 = 0x4b56_4d04;
const MSR_POLL_CONTROL: u32 = 0x4b56_4d05;
const MSR_ASYNC_PF_INT: u32 = 0x4b56_4d06;
const HOST_MAY_POLL: u64 = 1;

/// The paravirtual features that this KVM has.
#[derive(Clone, Copy)]
pub(crate) struct Paravirt(u32);

impl Paravirt {
    pub fn supported(table: &Table) -> Self {
        Self(table.read(FEATURES_LEAF, 0).eax & KNOWN)
    }

    /// The features that `table` shows, and this KVM has not.
    pub fn lacks(self, table: &Table) -> u32 {
        table.read(FEATURES_LEAF, 0).eax & !self.0
    }

    pub fn describe(self, table: &mut Table, dedicated_cores: bool) {
        let [ebx, ecx, edx] = signature(b"KVMKVMKVM\0\0\0");
        table.set_leaf(leaf::HYPERVISOR, [FEATURES_LEAF, ebx, ecx, edx]);
        let hints = if dedicated_cores { NEVER_PREEMPTED } else { 0 };
        table.set_leaf(FEATURES_LEAF, [self.0, 0, 0, hints]);
    }

    pub fn reset_msrs(self) -> impl Iterator<Item = (u32, u64)> {
        [
            // The older clock MSRs are other names for the same state.
            (CLOCKSOURCE2, MSR_WALL_CLOCK_NEW, 0),
            (CLOCKSOURCE2, MSR_SYSTEM_TIME_NEW, 0),
            (ASYNC_PF, MSR_ASYNC_PF_EN, 0),
            (ASYNC_PF_INT, MSR_ASYNC_PF_INT, 0),
            (STEAL_TIME, MSR_STEAL_TIME, 0),
            (PV_EOI, MSR_PV_EOI_EN, 0),
            (POLL_CONTROL, MSR_POLL_CONTROL, HOST_MAY_POLL),
        ]
        .into_iter()
        .filter(move |(feature, ..)| self.0 & feature != 0)
        .map(|(_, msr, value)| (msr, value))
    }
}
