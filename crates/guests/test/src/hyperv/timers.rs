//! The reference clock, in units of 100 ns, and the synthetic timers that count it.

use runtime::io::{read, write};
use runtime::ring0::{read_msr, write_msr};
use runtime::{interrupts, memory, time};

use super::*;

pub const MILLISECOND: u64 = 10_000;
pub const PERIODIC: u64 = 1 << 1;
pub const DIRECT: u64 = 1 << 12 | (VECTOR as u64) << 4;
pub const TIMER_EXPIRED: u32 = 0x8000_0010;

pub fn now() -> u64 {
    read_msr(REFERENCE_COUNTER)
}

/// The reference time at a value of the TSC.
pub fn by_page(page: u64, cycles: u64) -> u64 {
    let scaled = u128::from(cycles) * u128::from(read::<u64>(page + 8));
    ((scaled >> 64) as u64).wrapping_add(read(page + 16))
}

pub fn use_clocks() {
    assert_eq!(read_msr(APIC_FREQUENCY), 1_000_000_000);
    let run_time = read_msr(RUN_TIME);
    time::wait_until("the run time to grow", || read_msr(RUN_TIME) > run_time);

    let page = memory::allocate(memory::PAGE);
    write_msr(TSC_PAGE, page | ENABLE);
    // A sequence of 0 sends the guest to the counter, as on a host whose own clock is not the TSC.
    time::wait_until("a valid TSC page", || read::<u32>(page) != 0);
    let (before, cycles, after) = (now(), time::cycles(), now());
    let reference = by_page(page, cycles);
    assert!(
        (before..=after).contains(&reference),
        "{before} {reference} {after}"
    );
    let second = by_page(page, read_msr(TSC_FREQUENCY)).wrapping_sub(by_page(page, 0));
    assert!(
        second.abs_diff(1000 * MILLISECOND) < MILLISECOND,
        "{second}"
    );
}

pub fn use_timers() {
    let page = memory::allocate(memory::PAGE);
    let message = page + 2 * MESSAGE_BYTES;
    write_msr(SYNIC_CONTROL, ENABLE);
    write_msr(MESSAGE_PAGE, page | ENABLE);
    write_msr(SINT2, VECTOR.into());

    for (route, message_type) in [(TO_SINT2, TIMER_EXPIRED), (DIRECT, 0)] {
        let due = now() + 5 * MILLISECOND;
        write_msr(TIMER_COUNT, due);
        write_msr(TIMER_CONFIG, route | ENABLE);
        interrupts::expect(VECTOR, || ());
        assert!(now() >= due, "the timer came early");
        assert_eq!(read::<u32>(message), message_type);
        if message_type == TIMER_EXPIRED {
            let [timer, expiry, delivery] = [16, 24, 32].map(|at| read::<u64>(message + at));
            assert!(timer == 0 && expiry == due && delivery >= due);
            write(message, 0u32);
        }
    }
}

/// For a reset to stop.
pub fn leave_one_running() {
    write_msr(TIMER_COUNT, MILLISECOND);
    write_msr(TIMER_CONFIG, TO_SINT2 | PERIODIC | ENABLE);
}
