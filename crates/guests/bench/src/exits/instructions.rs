//! Instructions that KVM handles by itself.

use runtime::memory::Buffer;
use runtime::ring0;

use super::{Case, Prepared, conditions};

const X87_AND_SSE: u64 = 0b11;
const CR4_OSXSAVE: u64 = 1 << 18;
const VMCALL_AND_RETURN: [u8; 4] = [0x0f, 0x01, 0xc1, 0xc3];
const VMMCALL_AND_RETURN: [u8; 4] = [0x0f, 0x01, 0xd9, 0xc3];
/// KVM_HC_VAPIC_POLL_IRQ, which does nothing.
const EMPTY_HYPERCALL: u64 = 1;

pub fn cpuid() -> Prepared {
    let routine = timed!(["xor r10d, r10d; xor ecx, ecx"], ["cpuid"], []);
    let last_leaf = ring0::cpuid(0, 0)[0].into();
    let check = move |_, eax| assert_eq!(eax, last_leaf);
    Ok(Case::new(routine, [0; 2], check))
}

fn current_xcr0() -> Prepared<u64> {
    let xcr0 = conditions::has_xsave().then(ring0::xcr0);
    xcr0.ok_or("KVM offers no XSAVE")
}

/// Turns all but x87 and SSE off and on by turns, as KVM recomputes nothing for the same value.
pub fn xsetbv() -> Prepared {
    let routine = timed!(
        ["xor r14, r15; mov r10d, r14d; mov r11, r14; shr r11, 32; xor ecx, ecx"],
        ["xsetbv"],
        []
    );
    let xcr0 = current_xcr0()?;
    if xcr0 == X87_AND_SSE {
        return Err("XCR0 has nothing to turn off");
    }
    let check = move |samples: usize, _| {
        assert_eq!(ring0::xcr0(), [xcr0, X87_AND_SSE][samples % 2]);
        ring0::set_xcr0(xcr0);
    };
    Ok(Case::new(routine, [xcr0, xcr0 ^ X87_AND_SSE], check))
}

/// Turns OSXSAVE off and on by turns.
pub fn cr4() -> Prepared {
    let routine = timed!(["mov r10, cr4; xor r10, r14"], ["mov cr4, rax"], []);
    let xcr0 = current_xcr0()?;
    let check = move |samples: usize, _| {
        let is_on = ring0::cpuid(1, 0)[2] >> 27 & 1 != 0;
        assert_eq!(is_on, samples.is_multiple_of(2), "CPUID's OSXSAVE");
        ring0::set_xcr0(xcr0);
    };
    Ok(Case::new(routine, [CR4_OSXSAVE, 0], check))
}

pub fn hypercall() -> Prepared {
    let routine = timed!(["mov r10, r15"], ["call r14"], []);
    let code = Buffer::holding(match conditions::is_amd() {
        true => &VMMCALL_AND_RETURN,
        false => &VMCALL_AND_RETURN,
    });
    let check = |_, status| assert_eq!(status, 0, "the hypercall failed");
    Ok(Case::new(routine, [code.address, EMPTY_HYPERCALL], check))
}
