//! Workloads for a host that has many guests. Each needs two CPUs and a disk.

pub mod requests;
pub mod visit;

use runtime::virtio::scsi::{Controller, Request};
use runtime::{apic, interrupts};

const SECOND_CPU: u32 = 1;
const PAGE: u32 = 4096;
const VECTOR: u8 = 0x50;

/// Runs the request that descriptor 0 points at.
fn run(disk: &mut Controller, request: &Request, page: u32) {
    let queue = &mut disk.queues[0];
    request.move_to(page * (PAGE / runtime::virtio::scsi::BLOCK));
    queue.interrupt_after(1);
    if queue.offer(0) {
        disk.transport.notify(queue);
    }
    halt_until(|| queue.take_used().is_some());
    request.assert_succeeded();
}

/// Spinning would take the time of other guests. It halts at least once, so that each interrupt is
/// taken by the wait that it belongs to.
fn halt_until(mut is_done: impl FnMut() -> bool) {
    loop {
        interrupts::wait();
        apic::end_of_interrupt();
        if is_done() {
            return;
        }
    }
}

fn wake(cpu: u32) {
    apic::send_ipi(cpu, VECTOR.into());
}
