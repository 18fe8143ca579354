//! A lean virtio-scsi driver for the storage benchmark.
//!
//! Like Linux's and Windows', it has MSI-X, the event index and an indirect table for each request,
//! and kicks only when the device asks. Unlike them it builds its requests once.

#![expect(unsafe_code, reason = "it lends its buffers to the workload")]

mod load;

use alloc::vec::Vec;

use load::{Disk, Load, PAGE, Runner};
use runtime::memory::{self, Buffer};
use runtime::virtio::scsi::{BLOCK, Controller, Request};
use runtime::{apic, console, interrupts, println};

const VECTOR: u8 = 0x50;

struct Driver {
    controller: Controller,
    requests: Vec<Request>,
    halts: bool,
    must_kick: bool,
    kicks: u64,
    /// If the host gives a count and a distance, every request goes to one of so many places.
    places: Option<(u64, u64)>,
}

/// Sets up the load that the numbers describe, then runs it for each line of input.
pub fn serve(mut number: impl FnMut() -> u32) -> ! {
    let load = Load {
        writes: number() != 0,
        size: number().into(),
        depth: number() as usize,
        scattered: number() != 0,
    };
    let buffers = memory::allocate(load.size * load.depth as u64);
    let mut driver = Driver::start(&load, buffers, number() != 0);
    // SAFETY: the buffers have just been allocated.
    let mut runner = unsafe { Runner::new(load, buffers) };
    println!("ready");
    loop {
        let line = console::read_line();
        let mut numbers = line.split(' ').map(|word| word.parse().expect("a number"));
        let [cycles, seed, thorough] = [(); 3].map(|()| numbers.next().expect("an argument"));
        driver.places = numbers.next().zip(numbers.next());
        let tally = runner.run(&mut driver, cycles, seed, thorough != 0);
        let kicks = core::mem::take(&mut driver.kicks);
        let (requests, cycles) = (tally.requests, tally.cycles);
        println!("{requests} {cycles} {} {} {kicks}", tally.median, tally.p99);
    }
}

impl Driver {
    fn start(load: &Load, buffers: u64, halts: bool) -> Self {
        let controller = Controller::start_interrupting(VECTOR);
        let request = |slot| {
            let piece = |(place, length)| Buffer {
                address: buffers + place,
                length: length as u32,
            };
            let data: Vec<_> = load.pieces(slot).into_iter().map(piece).collect();
            let request = match load.writes {
                true => Request::write(0, 0, &data),
                false => Request::read(0, 0, &data),
            };
            controller.queues[0].store(slot as u16, &[request.indirect()]);
            request
        };
        Self {
            requests: (0..load.depth).map(request).collect(),
            controller,
            halts,
            must_kick: false,
            kicks: 0,
            places: None,
        }
    }
}

impl Disk for Driver {
    fn submit(&mut self, slot: usize, offset: u64) {
        let spread = |(count, distance)| offset / PAGE % count * distance;
        let offset = self.places.map_or(offset, spread);
        self.requests[slot].move_to((offset / u64::from(BLOCK)) as u32);
        self.must_kick |= self.controller.queues[0].offer(slot as u16);
    }

    fn turn(&mut self) {
        let queue = &self.controller.queues[0];
        if core::mem::take(&mut self.must_kick) {
            self.kicks += 1;
            self.controller.transport.notify(queue);
        }
        if self.halts {
            queue.interrupt_after(1);
            if !queue.has_used() {
                interrupts::wait();
                apic::end_of_interrupt();
            }
        }
    }

    fn take(&mut self) -> Option<usize> {
        let slot = self.controller.queues[0].take_used()?.head as usize;
        self.requests[slot].assert_succeeded();
        Some(slot)
    }
}
