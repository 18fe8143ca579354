//! A nested guest's CPUID: this guest enters its own, which exits back to it at once.
//!
//! The nested guest has CR4.OSXSAVE off, so KVM recomputes CPUID leaf 0xD both ways.

use runtime::memory::Buffer;
use runtime::{ring0, svm};

use super::{Case, Prepared, vmx};

const CPUID: [u8; 2] = [0x0f, 0xa2];

pub fn cpuid() -> Prepared {
    let code = Buffer::holding(&CPUID).address;
    if ring0::cpuid(1, 0)[2] >> 5 & 1 != 0 {
        Ok(on_intel(code))
    } else if ring0::cpuid(0x8000_0001, 0)[2] >> 2 & 1 != 0 {
        Ok(on_amd(code))
    } else {
        Err("KVM offers neither VT-x nor AMD-V to a guest")
    }
}

fn on_amd(code: u64) -> Case {
    let routine = timed!(["mov r10, r14; clgi"], ["vmrun rax"], ["stgi"]);
    let guest = svm::Guest::new(code);
    let check = move |_, _| assert_eq!(guest.exit_code(), svm::EXIT_CPUID);
    Case::new(routine, [guest.control_block, 0], check)
}

fn on_intel(code: u64) -> Case {
    let routine = timed!(
        [
            // VMWRITE may exit, so only the first sample says where the guest returns to.
            "test r15, r15; jnz 2f; mov r15d, 1",
            "mov eax, {host_rsp}; vmwrite rax, rsp",
            "mov eax, {host_rip}; lea rdx, [rip + 3f]; vmwrite rax, rdx",
            "2:",
        ],
        ["vmresume", "vmlaunch", "ud2", "3:"],
        [],
        host_rsp = const vmx::HOST_RSP,
        host_rip = const vmx::HOST_RIP,
    );
    vmx::load_guest(code);
    let check = |_, _| assert_eq!(vmx::exit_reason(), vmx::EXIT_CPUID);
    Case::new(routine, [0; 2], check).then(vmx::restore_task_register)
}
