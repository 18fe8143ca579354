//! A fixed IPI by each route, timed on the sender.
//!
//! The target spins with its interrupts off, so no sample includes waking it. The samples go round
//! 128 vectors. Afterwards the target must find pending exactly those that were sent.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use runtime::apic::{self, ICR_LOW, LOGICAL};
use runtime::ring0::{Routine, cpuid};
use runtime::{hyperv, interrupts};

use super::partner::{self, APIC_ID, LOGICAL_ID};
use super::{Case, Prepared};

const FIRST_VECTOR: usize = 0x40;
const VECTORS: usize = 128;
const APIC_MSRS: u32 = 4;
const USE_IPI_HYPERCALL: u32 = 10;

/// The number of the sample, which picks its vector.
static SAMPLE: AtomicU64 = AtomicU64::new(0);
static SENDING: AtomicBool = AtomicBool::new(false);
static RECEIVED: [AtomicBool; 256] = [const { AtomicBool::new(false) }; 256];

/// Like `timed!`, with the sample's vector in RBX.
macro_rules! send {
    ($before:literal, $timed:literal $(, $($operands:tt)*)?) => {
        timed!(
            [
                "mov rbx, [{sample}]; add qword ptr [{sample}], 1",
                "and ebx, {vectors} - 1; add ebx, {first}",
                $before,
            ],
            [$timed],
            [],
            sample = sym SAMPLE,
            vectors = const VECTORS,
            first = const FIRST_VECTOR,
            $($($operands)*)?
        )
    };
}

fn case(routine: Routine, arguments: [u64; 2], set_up_target: fn()) -> Case {
    partner::start(set_up_target, || {
        #[expect(clippy::missing_spin_loop, reason = "PAUSE may exit")]
        while SENDING.load(SeqCst) {}
        interrupts::take_pending(|vector| RECEIVED[usize::from(vector)].store(true, SeqCst));
    });
    let check = |samples: usize, _| {
        SENDING.store(false, SeqCst);
        partner::await_end();
        let sent = FIRST_VECTOR..FIRST_VECTOR + samples.min(VECTORS);
        let is_wrong =
            |vector: &usize| RECEIVED[*vector].swap(false, SeqCst) != sent.contains(vector);
        let wrong: Vec<_> = (0..RECEIVED.len()).filter(is_wrong).collect();
        assert!(wrong.is_empty(), "IPIs were lost or invented: {wrong:x?}");
    };
    Case::new(routine, arguments, check).after(|| {
        SAMPLE.store(0, SeqCst);
        SENDING.store(true, SeqCst);
        partner::begin();
    })
}

fn by_memory(destination: u32, mode: u32) -> Prepared {
    let routine = send!("lea r10, [r15 + rbx]", "mov [r14], eax");
    apic::set_logical_id(0);
    let set_up = || apic::set_logical_id(APIC_ID);
    Ok(case(routine, [ICR_LOW, mode.into()], set_up).towards(destination))
}

fn by_msr(index: u32, high: u32, mode: u32) -> Prepared {
    let routine = send!(
        "mov ecx, r14d; lea r10d, [r15 + rbx]; mov r11, r15; shr r11, 32",
        "wrmsr"
    );
    let value = u64::from(high) << 32 | u64::from(mode);
    Ok(case(routine, [index.into(), value], || ()))
}

fn by_x2apic(destination: u32, mode: u32) -> Prepared {
    if cpuid(1, 0)[2] >> 21 & 1 == 0 {
        return Err("KVM offers no x2APIC");
    }
    apic::use_x2apic();
    by_msr(apic::msr(ICR_LOW), destination, mode)
}

pub fn xapic() -> Prepared {
    by_memory(APIC_ID, 0)
}

pub fn xapic_logical() -> Prepared {
    by_memory(LOGICAL_ID, LOGICAL)
}

pub fn x2apic() -> Prepared {
    by_x2apic(APIC_ID, 0)
}

pub fn x2apic_logical() -> Prepared {
    by_x2apic(LOGICAL_ID, LOGICAL)
}

/// In xAPIC mode, as Windows has it.
pub fn hyperv_msr() -> Prepared {
    if !hyperv::offers(hyperv::FEATURES, APIC_MSRS) {
        return Err("KVM offers no Hyper-V APIC MSRs");
    }
    by_msr(hyperv::ICR, APIC_ID << 24, 0)
}

pub fn hyperv_call() -> Prepared {
    if !hyperv::offers(hyperv::HINTS, USE_IPI_HYPERCALL) {
        return Err("KVM offers no Hyper-V IPI hypercall");
    }
    let routine = send!(
        "mov ecx, {control}; mov r11, rbx; mov r8, r15",
        "call r14",
        control = const hyperv::SEND_IPI | hyperv::IN_REGISTERS,
    );
    let arguments = [hyperv::enable_hypercalls(), 1 << APIC_ID];
    Ok(case(routine, arguments, || ()))
}
