//! Model-specific registers that may not exist.

#![expect(unsafe_code, reason = "privileged instructions")]

use core::arch::naked_asm;

use crate::ring0;

/// Returns nothing if the read faults.
pub fn read(index: u32) -> Option<u64> {
    #[unsafe(naked)]
    unsafe extern "C" fn routine(index: u64, _: u64) -> u64 {
        naked_asm!("mov ecx, edi", "rdmsr", "shl rdx, 32", "or rax, rdx", "ret")
    }
    // SAFETY: the routine changes nothing.
    unsafe { ring0::try_call(routine, index.into(), 0) }
}

/// Returns false if the write faults.
pub fn write(index: u32, value: u64) -> bool {
    #[unsafe(naked)]
    unsafe extern "C" fn routine(index: u64, value: u64) -> u64 {
        naked_asm!(
            "mov ecx, edi",
            "mov eax, esi",
            "mov rdx, rsi",
            "shr rdx, 32",
            "wrmsr",
            "ret"
        )
    }
    // SAFETY: a guest can harm nothing but itself.
    unsafe { ring0::try_call(routine, index.into(), value) }.is_some()
}
