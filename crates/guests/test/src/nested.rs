//! A guest of the guest's own.

use runtime::memory::Buffer;
use runtime::ring0::{cpuid, raise_io_privilege, read_msr};
use runtime::{console, power, svm};

const FEATURE_CONTROL: u32 = 0x3a;
const LOCKED_WITH_VMX: u64 = 0b101;

const VMMCALL: [u8; 3] = [0x0f, 0x01, 0xd9];
/// `mov dx, 0xcf9; mov al, 6; out dx, al; jmp $`.
const RESET_THE_MACHINE: [u8; 9] = [0x66, 0xba, 0xf9, 0x0c, 0xb0, 0x06, 0xee, 0xeb, 0xfe];
/// `mov dx, 0x3f8; mov al, 10; out dx, al; mov dl, 0xfd; 1: in al, dx; test al, 1; jz 1b`.
const PRINT_A_LINE_AND_AWAIT_INPUT: [u8; 14] = [
    0x66, 0xba, 0xf8, 0x03, 0xb0, 0x0a, 0xee, 0xb2, 0xfd, 0xec, 0xa8, 0x01, 0x74, 0xfb,
];

/// On AMD: a nested guest prints an empty line, and runs until the host answers.
pub fn wait_inside() {
    raise_io_privilege();
    let code = Buffer::allocate(32);
    code.fill(PRINT_A_LINE_AND_AWAIT_INPUT.into_iter().chain(VMMCALL));
    assert_eq!(svm::Guest::new(code.address).enter(), svm::EXIT_VMMCALL);
}

/// Runs a nested guest. Then the host says `off`, or `reset` for that guest to reset the machine.
/// On Intel it checks only that VMX may be used.
pub fn run_a_guest() {
    if cpuid(1, 0)[2] >> 5 & 1 != 0 {
        assert_eq!(read_msr(FEATURE_CONTROL), LOCKED_WITH_VMX);
        if console::ask("what next?") == "reset" {
            power::reset_by_chipset();
        }
        return;
    }
    let code = Buffer::allocate(16);
    code.fill(VMMCALL.into_iter().chain(RESET_THE_MACHINE));
    let guest = svm::Guest::new(code.address);
    assert_eq!(guest.enter(), svm::EXIT_VMMCALL);
    if console::ask("what next?") == "reset" {
        guest.jump(code.address + VMMCALL.len() as u64);
        panic!("the nested guest exited with {:#x}", guest.enter());
    }
}
