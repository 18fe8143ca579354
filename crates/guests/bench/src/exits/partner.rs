//! The second CPU, which has a part in each series of samples and is halted in between.

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use runtime::{apic, interrupts, smp, time};

/// Also its index for Hyper-V.
pub const APIC_ID: u32 = 1;
/// In xAPIC's flat mode and in x2APIC's first cluster alike.
pub const LOGICAL_ID: u32 = 1 << APIC_ID;
/// Below those of the cases.
const CONTROL_VECTOR: u8 = 0x30;

static BUSY: AtomicBool = AtomicBool::new(true);

pub fn start(set_up: impl FnOnce() + Send + 'static, part: impl Fn() + Send + 'static) {
    smp::start(APIC_ID, move || {
        set_up();
        loop {
            BUSY.store(false, SeqCst);
            assert_eq!(interrupts::wait(), CONTROL_VECTOR, "a stray interrupt");
            apic::end_of_interrupt();
            BUSY.store(true, SeqCst);
            part();
        }
    });
    await_end();
}

/// Returns once it has begun its part.
pub fn begin() {
    interrupt();
    time::wait_until("the other CPU to begin", || BUSY.load(SeqCst));
}

/// Ends a part that lasts until an interrupt other than the case's.
pub fn interrupt() {
    apic::send_ipi(APIC_ID, CONTROL_VECTOR.into());
}

pub fn await_end() {
    time::wait_until("the other CPU to end", || !BUSY.load(SeqCst));
}
