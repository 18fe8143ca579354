//! Hyper-V's timer, and a mix of what Windows does most.

use core::arch::naked_asm;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use runtime::apic::{self, EOI, ICR_HIGH, ICR_LOW, LOGICAL};
use runtime::hyperv::{self, REFERENCE_COUNTER, Synic, TIMER_CONFIG, TIMER_COUNT, TO_SINT2};
use runtime::interrupts;
use runtime::ring0::{self, read_msr, write_msr};

use super::{Case, Prepared, partner};

const TIMER_MSRS: u32 = 3;
/// A write of the count starts the timer.
const AUTO_ENABLE: u64 = 1 << 3;
const DAY: u64 = 24 * 3600 * 10_000_000;
/// Windows' own vectors, whose priority classes are its IRQLs.
const CLOCK_VECTOR: u8 = 0xd1;
const IPI_VECTOR: u8 = 0xe1;
const DISPATCH_LEVEL: u8 = 2;
const SPIN_LOCKS: u8 = 4;

static ANSWERS: AtomicU64 = AtomicU64::new(0);

fn synic() -> Prepared<Synic> {
    if !hyperv::offers(hyperv::FEATURES, TIMER_MSRS) {
        return Err("KVM offers no Hyper-V synthetic timer");
    }
    hyperv::enable_hypercalls();
    Ok(Synic::enable_as_windows_does(0, CLOCK_VECTOR))
}

fn stop_timer() {
    write_msr(TIMER_COUNT, 0);
    write_msr(TIMER_CONFIG, TO_SINT2 | AUTO_ENABLE);
}

/// Moves the expiry, which stays far ahead.
pub fn stimer() -> Prepared {
    let routine = timed!(
        ["add r15, 1; mov r10d, r15d; mov r11, r15; shr r11, 32; mov ecx, r14d"],
        ["wrmsr"],
        []
    );
    let (synic, expiry) = (synic()?, read_msr(REFERENCE_COUNTER) + DAY);
    let check = move |samples, _| {
        assert_eq!(read_msr(TIMER_COUNT), expiry + samples as u64);
        assert_ne!(read_msr(TIMER_CONFIG) & hyperv::ENABLE, 0, "it is off");
        stop_timer();
        interrupts::take_pending(drop);
        write_msr(TIMER_CONFIG, 0);
        synic.tick();
    };
    Ok(Case::new(routine, [TIMER_COUNT.into(), expiry], check).after(stop_timer))
}

/// An operation takes and drops some spin locks, handles a clock tick, and interrupts the other CPU
/// and waits for its interrupt in return. A wrong interrupt ends in #UD.
pub fn mix() -> Prepared {
    let routine = timed!(
        ["mov esi, {apic}"],
        [
            ".rept {locks}",
            "mov eax, {dispatch}; mov cr8, rax; xor eax, eax; mov cr8, rax",
            ".endr",
            // An expiry in the past.
            "mov ecx, {count}; mov eax, 1; xor edx, edx; wrmsr",
            "call spin_for_interrupt",
            "cmp eax, {clock}; jne 3f",
            "shr eax, 4; mov cr8, rax",
            "mov dword ptr [r14], 0",
            "test r15, r15; jnz 2f; mov dword ptr [rsi + {eoi}], 0; 2:",
            "xor eax, eax; mov cr8, rax",
            "mov dword ptr [rsi + {high}], {partner} << 24",
            "mov dword ptr [rsi + {low}], {logical} | {ipi}",
            "call halt_for_interrupt",
            "cmp eax, {ipi}; je 4f; 3: ud2; 4:",
            "mov dword ptr [rsi + {eoi}], 0",
        ],
        [],
        apic = const apic::LOCAL_BASE,
        eoi = const EOI - apic::LOCAL_BASE,
        high = const ICR_HIGH - apic::LOCAL_BASE,
        low = const ICR_LOW - apic::LOCAL_BASE,
        locks = const SPIN_LOCKS,
        dispatch = const DISPATCH_LEVEL,
        count = const TIMER_COUNT,
        clock = const CLOCK_VECTOR,
        ipi = const IPI_VECTOR,
        logical = const LOGICAL,
        partner = const partner::LOGICAL_ID,
    );
    let synic = synic()?;
    stop_timer();
    partner::start(
        || _ = Synic::enable_as_windows_does(partner::APIC_ID, CLOCK_VECTOR),
        || {
            // SAFETY: the routine writes only its count and the APIC.
            unsafe { ring0::call(answer, 0, apic::LOCAL_BASE) };
            apic::end_of_interrupt();
        },
    );
    let check = |samples, _| {
        partner::interrupt();
        partner::await_end();
        assert_eq!(ANSWERS.swap(0, SeqCst), samples as u64, "IPIs");
    };
    let arguments = [synic.message, synic.auto_eoi.into()];
    Ok(Case::new(routine, arguments, check).after(partner::begin))
}

/// Answers each IPI with one to the first CPU, until another interrupt comes.
#[unsafe(naked)]
unsafe extern "C" fn answer(_: u64, apic: u64) -> u64 {
    naked_asm!(
        "2: call halt_for_interrupt",
        "cmp eax, {ipi}; jne 3f",
        "shr eax, 4; mov cr8, rax",
        "add qword ptr [{answers}], 1",
        "mov dword ptr [rsi + {eoi}], 0",
        "mov dword ptr [rsi + {high}], 1 << 24",
        "mov dword ptr [rsi + {low}], {logical} | {ipi}",
        "xor eax, eax; mov cr8, rax",
        "jmp 2b",
        "3: ret",
        answers = sym ANSWERS,
        eoi = const EOI - apic::LOCAL_BASE,
        high = const ICR_HIGH - apic::LOCAL_BASE,
        low = const ICR_LOW - apic::LOCAL_BASE,
        ipi = const IPI_VECTOR,
        logical = const LOGICAL,
    )
}
