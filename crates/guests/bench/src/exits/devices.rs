//! Accesses that reach the VMM's devices.

use core::cell::RefCell;

use runtime::console::SCRATCH;
use runtime::io::{output, write};
use runtime::memory::Buffer;
use runtime::pci::Function;
use runtime::ring0::Routine;
use runtime::time;
use runtime::virtio::{Descriptor, Queue, Transport};

use super::{Case, Prepared};

const VIRTIO_VENDOR: u16 = 0x1af4;
const VIRTIO_RNG: u16 = 0x1044;
/// Only a UART can give this back, and KVM has none.
const MARK: u8 = 0x5a;

pub fn port() -> Prepared {
    scratch_reads(timed!(["xor r10d, r10d; mov r11, r14"], ["in al, dx"], []))
}

/// Where ring 0 is emulated, the loop's own instructions would blur the differences between VMMs.
pub fn port_burst() -> Prepared {
    scratch_reads(timed!(
        ["xor r10d, r10d; mov r11, r14"],
        [".rept 100", "in al, dx", ".endr"],
        []
    ))
}

fn scratch_reads(routine: Routine) -> Prepared {
    output(SCRATCH, MARK);
    let check = |_, value| assert_eq!(value, u64::from(MARK), "the reads did not reach the UART");
    Ok(Case::new(routine, [SCRATCH.into(), 0], check))
}

fn entropy_device() -> Prepared<Transport> {
    let function = Function::find(VIRTIO_VENDOR, VIRTIO_RNG).ok_or("there is no virtio-rng")?;
    let transport = Transport::locate(function);
    transport.negotiate(0);
    Ok(transport)
}

pub fn mmio() -> Prepared {
    let routine = timed!(["xor r10d, r10d"], ["mov ax, [r14]"], []);
    let register = entropy_device()?.queue_count_register();
    let check = |_, queues| assert_eq!(queues, 1, "the reads did not reach virtio-rng");
    Ok(Case::new(routine, [register, 0], check))
}

/// Rings the doorbell of an empty queue.
pub fn ioeventfd() -> Prepared {
    let routine = timed!(["xor r10d, r10d"], ["mov [r14], ax"], []);
    let transport = entropy_device()?;
    let mut queue = Queue::new(0, transport.queue_size(0), false);
    queue.suppress_interrupts();
    queue.store(
        0,
        &[Descriptor::new(Buffer::allocate(1), Descriptor::WRITE)],
    );
    transport.enable_queue(&mut queue, None);
    transport.start();
    let (doorbell, queue) = (transport.doorbell(&queue), RefCell::new(queue));
    let check = move |_, _| {
        let mut queue = queue.borrow_mut();
        queue.offer(0);
        write(doorbell, 0u16);
        time::wait_until("the doorbell's answer", || queue.take_used().is_some());
    };
    Ok(Case::new(routine, [doorbell, 0], check))
}
