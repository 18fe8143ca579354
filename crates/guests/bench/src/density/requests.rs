//! What a record system does for a user, at its smallest.
//!
//! A timer wakes the first CPU, which wakes the second. That reads a page from the disk and wakes the
//! first again. A request lasts from when its timer was due. Each page starts with its own number.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use core::time::Duration;

use runtime::io::read;
use runtime::memory::Buffer;
use runtime::virtio::scsi::{Controller, Request};
use runtime::{apic, console, println, smp, time};

use super::{PAGE, SECOND_CPU, VECTOR, halt_until, run, wake};
use crate::Words;

const PAGES: u64 = 1024;
/// The pause before each request is anything up to this, so that guests don't fall into step.
const LONGEST_PAUSE_US: u64 = 2000;
const SHORTEST_PAUSE_US: u64 = 100;
const MOST_REQUESTS: usize = 1 << 16;

/// One more than the page that is wanted, or 0 once it has been read.
static WANTED: AtomicU32 = AtomicU32::new(1);

pub fn serve(words: &mut Words) {
    let khz: u64 = words.number();
    let mut latencies = Vec::with_capacity(MOST_REQUESTS);
    smp::start(SECOND_CPU, read_pages);
    halt_until(|| WANTED.load(SeqCst) == 0);
    println!("ready");
    loop {
        let line = console::read_line();
        let mut words = Words(line.split(' '));
        let (count, mut random): (usize, u64) = (words.number(), words.number());
        latencies.clear();
        for _ in 0..count {
            random = random.wrapping_mul(0x5851_F42D_4C95_7F2D).wrapping_add(1);
            let pause = SHORTEST_PAUSE_US + (random >> 44) % (LONGEST_PAUSE_US - SHORTEST_PAUSE_US);
            let due = time::cycles() + pause * khz / 1000;
            apic::start_timer(Some(VECTOR), Duration::from_micros(pause));
            // The timer counts in coarser steps than the TSC.
            halt_until(|| time::cycles() + khz / 100 >= due);
            WANTED.store(((random >> 32) % PAGES) as u32 + 1, SeqCst);
            wake(SECOND_CPU);
            halt_until(|| WANTED.load(SeqCst) == 0);
            latencies.push(time::cycles().saturating_sub(due));
        }
        latencies.sort_unstable();
        let [p50, p99] = [50, 99].map(|percent| latencies[(count * percent).div_ceil(100) - 1]);
        println!("{p50} {p99}");
    }
}

fn read_pages() {
    let (mut disk, buffer) = (
        Controller::start_interrupting(VECTOR),
        Buffer::allocate(PAGE),
    );
    let request = Request::read(0, 0, &[buffer]);
    disk.queues[0].store(0, &[request.indirect()]);
    loop {
        let page = WANTED.load(SeqCst) - 1;
        run(&mut disk, &request, page);
        assert_eq!(read::<u32>(buffer.address), page, "the page's number");
        WANTED.store(0, SeqCst);
        wake(0);
        halt_until(|| WANTED.load(SeqCst) != 0);
    }
}
