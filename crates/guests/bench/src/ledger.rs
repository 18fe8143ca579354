//! Keeps a ring of numbered pages on a disk, and goes on with it after a boot.

use core::time::Duration;

use runtime::apic::{self, Trigger};
use runtime::io::{read, write};
use runtime::memory::{Buffer, PAGE};
use runtime::pit::{self, Mode};
use runtime::virtio::Descriptor;
use runtime::virtio::scsi::{BLOCK, Controller, Options, Request};
use runtime::{acpi, console, interrupts, println, ring0};

use crate::Words;

const PAGES: u64 = 32;
const TICK: Duration = Duration::from_millis(50);
/// Between two writes, so that an emulated host has time for other work.
const IDLE_TICKS: u32 = 10;
const TICK_VECTOR: u8 = 0x60;

/// Checks the ring, prints its latest number and `working`, and adds to it. Each line of input has
/// it check again, and print the latest number that it has flushed.
pub fn serve(_: &mut Words) {
    ring0::raise_io_privilege();
    let mut controller = Controller::start(Options::default());
    controller.ready(0);
    pit::start(0, Mode::Periodic, TICK);
    apic::route(acpi::gsi(pit::IRQ), TICK_VECTOR, Trigger::Edge);
    let [page, ring] = [PAGE, PAGES * PAGE].map(|size| Buffer::allocate(size as u32));
    let [writing, flushing, reading] = [
        Request::write(0, 0, &[page]),
        Request::flush(0),
        Request::read(0, 0, &[ring]),
    ]
    .map(|request| (request.indirect(), request));

    run(&mut controller, &reading);
    let mut latest = check(ring);
    println!("{latest}");
    println!("working");
    loop {
        latest += 1;
        (0..PAGE / 8).for_each(|word| write(page.address + word * 8, latest));
        writing.1.move_to((latest % PAGES * PAGE) as u32 / BLOCK);
        run(&mut controller, &writing);
        run(&mut controller, &flushing);
        if console::has_input() {
            console::read_line();
            run(&mut controller, &reading);
            assert_eq!(check(ring), latest, "another guest has written");
            println!("{latest}");
        }
        (0..IDLE_TICKS)
            .take_while(|_| !console::has_input())
            .for_each(|_| nap());
    }
}

/// Gives the latest number. Each page must be filled with the last that was due there.
fn check(ring: Buffer) -> u64 {
    let word = |page: u64, index: u64| read::<u64>(ring.address + page * PAGE + index * 8);
    let latest = (0..PAGES).map(|page| word(page, 0)).max().unwrap_or(0);
    for page in 0..PAGES {
        let due = latest.saturating_sub((latest + PAGES - page) % PAGES);
        (0..PAGE / 8).for_each(|index| assert_eq!(word(page, index), due, "in page {page}"));
    }
    latest
}

/// It has no deadline, as a pause may last any time.
fn run(controller: &mut Controller, (table, request): &(Descriptor, Request)) {
    let queue = &mut controller.queues[0];
    queue.store(0, &[*table]);
    if queue.offer(0) {
        controller.transport.notify(queue);
    }
    while controller.queues[0].take_used().is_none() {
        nap();
    }
    request.assert_succeeded();
}

fn nap() {
    interrupts::wait();
    apic::end_of_interrupt();
}
