//! A guest of the guest's own, on VT-x (Intel SDM volume 3, chapters 26 to 29, and appendices A
//! and B). It runs in 64-bit mode on this guest's page tables.

use core::arch::naked_asm;

use runtime::io::{read, write};
use runtime::memory;
use runtime::ring0::{self, read_msr};

const BASIC: u32 = 0x480;
const CR4_VMXE: u64 = 1 << 13;
const CR4_OSXSAVE: u64 = 1 << 18;
const LONG_MODE: u64 = 1 << 9;
/// Each field, the MSR that says which of its bits must be set, and those that this adds.
const CONTROLS: [(u64, u32, u64); 4] = [
    (0x4000, 0x48d, 0),
    (0x4002, 0x48e, 0),
    (0x400c, 0x48f, LONG_MODE),
    (0x4012, 0x490, LONG_MODE),
];

const EXIT_REASON: u64 = 0x4402;
pub const EXIT_CPUID: u64 = 10;
const LINK_POINTER: u64 = 0x2800;
/// Each is followed by CR3's and CR4's.
const HOST_CR0: u64 = 0x6c00;
const GUEST_CR0: u64 = 0x6800;
const HOST_CS: u64 = 0xc02;
const HOST_SS: u64 = 0xc04;
const HOST_TR: u64 = 0xc0c;
const HOST_TR_BASE: u64 = 0x6c0a;
const HOST_GDT_BASE: u64 = 0x6c0c;
const HOST_IDT_BASE: u64 = 0x6c0e;
pub const HOST_RSP: u64 = 0x6c14;
pub const HOST_RIP: u64 = 0x6c16;
const GUEST_RIP: u64 = 0x681e;
const GUEST_RFLAGS: u64 = 0x6820;
const GUEST_TR_LIMIT: u64 = 0x480e;
/// Those of ES, CS, SS, DS, FS, GS, LDTR and TR.
const GUEST_ACCESS_RIGHTS: u64 = 0x4814;
const UNUSABLE: u64 = 1 << 16;
const CODE_64: u64 = 0x209b;
const BUSY_TSS: u64 = 0x8b;

// As the runtime's GDT has them.
const CODE_SELECTOR: u64 = 0x10;
const DATA_SELECTOR: u64 = 0x18;
const TSS_SELECTOR: u64 = 0x38;
const AVAILABLE_TSS: u8 = 0x89;
const TSS_LIMIT: u64 = 0x67;

/// This CPU's state, in the order that `turn_on` stores it.
#[derive(Default)]
#[repr(C, packed)]
struct Host {
    control_registers: [u64; 3],
    gdt_limit: u16,
    gdt: u64,
    idt_limit: u16,
    idt: u64,
}

/// Turns VT-x on and loads a VMCS that lacks only the host's RSP and RIP.
pub fn load_guest(code: u64) {
    #[unsafe(naked)]
    unsafe extern "C" fn turn_on(regions: u64, host: u64) -> u64 {
        naked_asm!(
            "mov rax, cr0; mov [rsi], rax; mov rax, cr3; mov [rsi + 8], rax",
            "mov rax, cr4; or rax, {vmxe}; mov cr4, rax; mov [rsi + 16], rax",
            "sgdt [rsi + 24]; sidt [rsi + 34]",
            "vmxon [rdi]; vmclear [rdi + 8]; vmptrld [rdi + 8]",
            "ret",
            vmxe = const CR4_VMXE,
        )
    }
    let regions = [(); 2].map(|()| memory::allocate(memory::PAGE));
    for region in regions {
        write(region, read_msr(BASIC) as u32);
    }
    let mut host = Host::default();
    // SAFETY: the routine writes only `host`, and gives the processor the two pages.
    unsafe { ring0::call(turn_on, regions.as_ptr() as u64, &raw mut host as u64) };

    for (field, limits, wanted) in CONTROLS {
        set(field, read_msr(limits) & u64::from(u32::MAX) | wanted);
    }
    let [cr0, cr3, cr4] = host.control_registers;
    set_each(HOST_CR0, [cr0, cr3, cr4]);
    set_each(GUEST_CR0, [cr0, cr3, cr4 & !CR4_OSXSAVE]);
    let mut rights = [UNUSABLE; 8];
    (rights[1], rights[7]) = (CODE_64, BUSY_TSS);
    set_each(GUEST_ACCESS_RIGHTS, rights);
    let descriptor = read::<u64>(host.gdt + TSS_SELECTOR);
    let tss = descriptor >> 16 & 0xff_ffff | descriptor >> 56 << 24;
    for (field, value) in [
        (HOST_CS, CODE_SELECTOR),
        (HOST_SS, DATA_SELECTOR),
        (HOST_TR, TSS_SELECTOR),
        (HOST_TR_BASE, tss),
        (HOST_GDT_BASE, host.gdt),
        (HOST_IDT_BASE, host.idt),
        (LINK_POINTER, u64::MAX),
        (GUEST_TR_LIMIT, TSS_LIMIT),
        (GUEST_RFLAGS, 2),
        (GUEST_RIP, code),
    ] {
        set(field, value);
    }
}

fn set_each<const N: usize>(first: u64, values: [u64; N]) {
    for (field, value) in (first..).step_by(2).zip(values) {
        set(field, value);
    }
}

fn set(field: u64, value: u64) {
    #[unsafe(naked)]
    unsafe extern "C" fn routine(field: u64, value: u64) -> u64 {
        naked_asm!("xor eax, eax", "vmwrite rdi, rsi", "setbe al", "ret")
    }
    // SAFETY: the routine changes only the VMCS.
    let failed = unsafe { ring0::call(routine, field, value) };
    assert_eq!(failed, 0, "VMWRITE of field {field:#x}");
}

pub fn exit_reason() -> u64 {
    #[unsafe(naked)]
    unsafe extern "C" fn routine(field: u64, _: u64) -> u64 {
        naked_asm!("vmread rax, rdi", "ret")
    }
    // SAFETY: the routine changes nothing.
    unsafe { ring0::call(routine, EXIT_REASON, 0) }
}

/// A VM exit cuts the TSS short of its port bitmap, without which ring 3 can't reach the console.
pub fn restore_task_register() {
    #[unsafe(naked)]
    unsafe extern "C" fn routine(selector: u64, _: u64) -> u64 {
        naked_asm!(
            "sub rsp, 16; sgdt [rsp]; mov rax, [rsp + 2]; add rsp, 16",
            "mov byte ptr [rax + rdi + 5], {available}",
            "ltr di",
            "ret",
            available = const AVAILABLE_TSS,
        )
    }
    // SAFETY: no other CPU has started, so the descriptor is still this one's.
    unsafe { ring0::call(routine, TSS_SELECTOR, 0) };
}
