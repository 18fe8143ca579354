//! A CPU's own APIC, in xAPIC mode.

use runtime::apic::{self, EOI, ICR_LOW, TASK_PRIORITY, TIMER_LVT};
use runtime::ring0::{Routine, cpuid, read_msr, write_msr};
use runtime::{interrupts, time};

use super::{Case, Prepared};

const VECTOR: u8 = 0x50;
const TSC_DEADLINE: u32 = 0x6e0;
const DEADLINE_MODE: u32 = 2 << 17;

/// Moves between priority classes 1 and 0, which mask no interrupt.
pub fn cr8() -> Prepared {
    priority_changes(timed!(["xor r15, 1; mov r10, r15"], ["mov cr8, rax"], []))
}

pub fn tpr() -> Prepared {
    priority_changes(timed!(
        ["xor r15, 0x10; mov r10, r15"],
        ["mov [r14], eax"],
        []
    ))
}

fn priority_changes(routine: Routine) -> Prepared {
    let check = |samples: usize, _| {
        assert_eq!(apic::get(TASK_PRIORITY) as usize, (samples % 2) << 4);
        apic::set(TASK_PRIORITY, 0);
    };
    Ok(Case::new(routine, [TASK_PRIORITY, 0], check))
}

/// Each sample ends an interrupt that the CPU has sent itself, and without which none would follow.
pub fn eoi() -> Prepared {
    let routine = timed!(
        [
            "mov dword ptr [r15], {command}",
            "call spin_for_interrupt",
            "mov rbx, rax; xor r10d, r10d",
        ],
        ["mov [r14], eax"],
        ["mov r9, rbx"],
        command = const apic::TO_SELF | VECTOR as u32,
    );
    let check = |_, vector| assert_eq!(vector, u64::from(VECTOR));
    Ok(Case::new(routine, [EOI, ICR_LOW], check))
}

/// Moves the deadline, which stays 2^30 cycles ahead.
pub fn tsc_deadline() -> Prepared {
    if cpuid(1, 0)[2] >> 24 & 1 == 0 {
        return Err("KVM offers no TSC deadline timer");
    }
    let routine = timed!(
        [
            "rdtsc; add eax, 1 << 30; adc edx, 0",
            "mov r10d, eax; mov r11d, edx; mov ecx, r14d",
        ],
        ["wrmsr"],
        []
    );
    apic::set(TIMER_LVT, DEADLINE_MODE | u32::from(VECTOR));
    let check = |_, low_half: u64| {
        // The timer has fired already if the host was slow to ask.
        let deadline = read_msr(TSC_DEADLINE);
        assert!(deadline == 0 || deadline as u32 == low_half as u32);
        write_msr(TSC_DEADLINE, time::cycles());
        while interrupts::wait() != VECTOR {
            apic::end_of_interrupt();
        }
        apic::end_of_interrupt();
    };
    Ok(Case::new(routine, [TSC_DEADLINE.into(), 0], check))
}
