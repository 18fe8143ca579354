//! What every bare-metal guest shares: start-up, a console and drivers.
//!
//! Rust code runs in ring 3 with every port and page open to it, because a page-table KVM emulates
//! ring 0 slowly and without SSE. [`ring0`] runs the few privileged instructions. Memory is mapped
//! one to one, so a pointer is also a DMA address. Drivers panic on anything unexpected.

#![cfg(not(test))]
#![no_std]

extern crate alloc;

pub mod acpi;
pub mod ahci;
pub mod apic;
pub mod boot;
pub mod console;
pub mod fw_cfg;
pub mod hyperv;
pub mod interrupts;
pub mod io;
pub mod memory;
pub mod msix;
pub mod msr;
pub mod pci;
pub mod pit;
pub mod power;
pub mod ring0;
pub mod rtc;
pub mod smp;
pub mod svm;
pub mod time;
pub mod virtio;
pub mod xhci;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    use core::sync::atomic::{AtomicBool, Ordering};
    static PANICKING: AtomicBool = AtomicBool::new(false);

    match info.location() {
        Some(place) => println!("PANIC at {place}: {}", info.message()),
        None => println!("PANIC: {}", info.message()),
    }
    // Powering off reads the ACPI tables, which may be what is wrong.
    if PANICKING.swap(true, Ordering::SeqCst) {
        ring0::stop();
    }
    power::off()
}
