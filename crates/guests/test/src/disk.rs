//! Moves data through virtio-scsi.

use alloc::vec::Vec;

use runtime::memory::{Buffer, PAGE};
use runtime::msix::Msix;
use runtime::virtio::Transport;
use runtime::virtio::scsi::{BLOCK, Controller, Options, RESPONSE_SIZE, Request};
use runtime::{apic, boot, console};

pub const VECTOR: u8 = 0x50;

const UNTOUCHED: u8 = 0xa5;

/// A buffer that starts `offset` bytes into a page, cut at page boundaries as Windows does it.
/// The pages lie in falling order with gaps, so no two segments can be merged.
pub fn scatter(segments: u32, offset: u32) -> (Buffer, Vec<Buffer>) {
    const PAGE_SIZE: u32 = PAGE as u32;
    let arena = Buffer::allocate(2 * segments * PAGE_SIZE);
    arena.fill(core::iter::repeat(UNTOUCHED));
    let pages = (0..u64::from(segments)).rev().map(|page| Buffer {
        address: arena.address + 2 * page * PAGE,
        length: PAGE_SIZE,
    });
    let mut pages: Vec<_> = pages.collect();
    pages[0].address += u64::from(offset);
    pages[0].length -= offset;
    pages[segments as usize - 1].length = offset;
    (arena, pages)
}

/// Reads the start of disk 0, which must match the initrd, and writes the initrd's complement just
/// after it. Each is one request with `segments=` data segments, the first `offset=` into a page.
pub fn large_requests() {
    let segments = boot::option("segments").expect("segments=");
    let expected = boot::initrd().expect("an initrd");
    let (arena, data) = scatter(segments, boot::option("offset").expect("offset="));
    let length: u32 = data.iter().map(|segment| segment.length).sum();
    assert_eq!(length as usize, expected.len());

    let mut controller = Controller::start_with(Options::default(), |queue| {
        let transport = Transport::locate(Controller::function());
        let offered = transport.queue_size(queue.index);
        assert!(queue.size < offered, "the device offers only {offered}");
    });
    assert!(!Msix::of(Controller::function()).is_enabled());
    controller.ready(0);

    let used = controller.run(0, &Request::read(0, 0, &data));
    assert_eq!(used.written, RESPONSE_SIZE + length);
    let found = data.iter().flat_map(|segment| segment.bytes());
    let difference = found.zip(expected).position(|(found, &byte)| found != byte);
    assert_eq!(difference, None, "the offset of a wrong byte");

    let mut complement = expected.iter().map(|byte| !byte);
    data.iter()
        .for_each(|segment| segment.fill(&mut complement));
    controller.run(0, &Request::write(0, length / BLOCK, &data));
    controller.run(0, &Request::flush(0));

    for segment in data {
        segment.fill(core::iter::repeat(UNTOUCHED));
    }
    let stray = arena.bytes().position(|byte| byte != UNTOUCHED);
    assert_eq!(stray, None, "the device wrote between the segments");
}

/// Copies the first `bytes=` of disk 0 to disk 1. With `wait=true`, it asks before and after.
pub fn copy() {
    let data = [Buffer::allocate(boot::option("bytes").expect("bytes="))];
    let mut controller = Controller::start(Options::default());
    controller.ready(1);
    let ask = |question| {
        if boot::option("wait") == Some(true) {
            console::ask(question);
        }
    };
    ask("ready");
    controller.run(0, &Request::read(0, 0, &data));
    controller.run(0, &Request::write(1, 0, &data));
    ask("copied");
}

/// Starts the controller with request queue N on vector `VECTOR + N` of this CPU.
pub fn start_with_msix(event_index: bool) -> (Controller, Msix) {
    let msix = Msix::of(Controller::function());
    msix.enable(true);
    let options = Options {
        msix: true,
        event_index,
        ..Options::default()
    };
    let mut controller = Controller::start_with(options, |_| {});
    for queue in 0..controller.queues.len() {
        msix.route(
            controller.msix_entry(queue),
            apic::id(),
            VECTOR + queue as u8,
        );
    }
    controller.ready_with(0, |controller| controller.complete_by_interrupt(0, VECTOR));
    (controller, msix)
}

/// Writes a block and reads it back, with an interrupt for each.
#[track_caller]
pub fn round_trip(controller: &mut Controller, queue: usize, block: u32, mark: u8) {
    let (out, back) = (Buffer::allocate(BLOCK), Buffer::allocate(BLOCK));
    out.fill(core::iter::repeat(mark));
    for request in [
        Request::write(0, block, &[out]),
        Request::read(0, block, &[back]),
    ] {
        controller.submit(queue, 0, &request);
        controller.complete_by_interrupt(queue, VECTOR + queue as u8);
        request.assert_succeeded();
    }
    assert!(back.bytes().eq(out.bytes()), "the block changed");
}

pub fn exitless_io() {
    between_counts(&mut start_with_msix(false).0);
}

/// Runs 200 requests between the questions `before` and `after`, at which the host counts exits.
pub fn between_counts(controller: &mut Controller) {
    console::ask("before");
    for block in 0..100 {
        round_trip(controller, 0, block, block as u8);
    }
    console::ask("after");
}
