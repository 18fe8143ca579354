//! XCR0, as the processor itself reports it.

use runtime::{println, ring0};

/// Enables every component on offer, as a system does, and prints what XGETBV then says.
pub fn print() {
    ring0::set_xcr0(ring0::offered_xcr0());
    println!("XGETBV {:#x}", ring0::xcr0());
}
