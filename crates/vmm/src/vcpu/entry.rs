//! A processor's registers at a kernel's entry point.

use std::io;

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use stent_boot::linux::Entry;

/// Puts a vCPU that has just been created or reset in the state that `entry` describes.
pub fn enter_kernel(vcpu: &VcpuFd, entry: &Entry) -> io::Result<()> {
    const CODE: u8 = 0xB;
    const DATA: u8 = 0x3;
    /// Protection and the FPU type bit, with caching on and paging off.
    const CR0: u64 = 0x11;
    const RFLAGS_RESERVED: u64 = 1 << 1;

    let flat = |selector, type_| kvm_segment {
        limit: u32::MAX,
        selector,
        type_,
        present: 1,
        db: 1,
        s: 1,
        g: 1,
        ..Default::default()
    };
    let mut sregs = vcpu.get_sregs()?;
    sregs.cs = flat(entry.code_selector, CODE);
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [flat(entry.data_selector, DATA); 5];
    (sregs.gdt.base, sregs.gdt.limit) = (entry.gdt_base, entry.gdt_limit);
    // With no IDT, an early fault resets the machine instead of jumping through stray memory.
    sregs.idt.limit = 0;
    sregs.cr0 = CR0;
    vcpu.set_sregs(&sregs)?;
    Ok(vcpu.set_regs(&kvm_regs {
        rip: entry.rip,
        rbx: entry.rbx,
        rsi: entry.rsi,
        rflags: RFLAGS_RESERVED,
        ..Default::default()
    })?)
}
