//! Waking a halted CPU: from the IPI until the sender sees its first store.

use core::arch::naked_asm;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use runtime::apic::{self, EOI, ICR_LOW};
use runtime::ring0;

use super::{Case, Prepared, partner};

const VECTOR: u8 = 0x50;
/// Long enough for the target's halt to reach the host's scheduler, and well within a poll.
const IDLE_CYCLES: u32 = 100_000;

/// The target sets it just before it halts, and clears it as it wakes.
static HALTING: AtomicU64 = AtomicU64::new(0);
static WAKE_UPS: AtomicU64 = AtomicU64::new(0);

pub fn hlt() -> Prepared {
    let routine = timed!(
        [
            "2: cmp qword ptr [{halting}], 0; je 2b",
            "rdtsc; mov ebx, eax",
            "3: rdtsc; sub eax, ebx; cmp eax, {idle}; jb 3b",
            "mov rbx, [{wake_ups}]; mov r10d, {vector}",
        ],
        ["mov [r14], eax", "4: cmp rbx, [{wake_ups}]; je 4b"],
        [],
        halting = sym HALTING,
        wake_ups = sym WAKE_UPS,
        idle = const IDLE_CYCLES,
        vector = const VECTOR,
    );
    partner::start(
        || (),
        || {
            // SAFETY: the routine writes only its two words and the APIC.
            unsafe { ring0::call(answer, EOI, 0) };
            apic::end_of_interrupt();
        },
    );
    let check = |samples, _| {
        partner::interrupt();
        partner::await_end();
        assert_eq!(WAKE_UPS.swap(0, SeqCst), samples as u64, "wake-ups");
    };
    let case = Case::new(routine, [ICR_LOW, 0], check);
    Ok(case.after(partner::begin).towards(partner::APIC_ID))
}

/// Counts wake-ups until another interrupt comes.
#[unsafe(naked)]
unsafe extern "C" fn answer(eoi: u64, _: u64) -> u64 {
    naked_asm!(
        "2: mov qword ptr [{halting}], 1",
        "call halt_for_interrupt",
        "mov qword ptr [{halting}], 0",
        "cmp eax, {vector}; jne 3f",
        "add qword ptr [{wake_ups}], 1",
        "mov dword ptr [rdi], 0",
        "jmp 2b",
        "3: ret",
        halting = sym HALTING,
        wake_ups = sym WAKE_UPS,
        vector = const VECTOR,
    )
}
