//! A SCSI adapter whose backend may restart at any moment. `scsi-slot=` says where it is.

use alloc::vec::Vec;
use core::iter;
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use runtime::memory::Buffer;
use runtime::msix::Msix;
use runtime::virtio::scsi::{BLOCK, Controller, Options, Request};
use runtime::{acpi, apic, boot, console, interrupts, println, smp, time};

use crate::disk::{VECTOR, scatter};

const DEPTH: u16 = 16;

/// Reads all of LUN 0, which must match the initrd, and does so again after each `again`.
pub fn read() {
    const SEGMENTS: u32 = 65;
    let expected = boot::initrd().expect("an initrd");
    let (_, data) = scatter(SEGMENTS, 0x200);
    let length: u32 = data.iter().map(|segment| segment.length).sum();
    let msix = Msix::of(Controller::function());
    msix.enable(true);
    // The second start is that of a kernel after its firmware.
    for event_index in [false, true] {
        let options = Options {
            msix: true,
            event_index,
            ..Options::default()
        };
        let mut controller = Controller::start_with(options, |_| {});
        msix.route(controller.msix_entry(0), apic::id(), VECTOR);
        while console::ask("started") == "again" {
            for (piece, index) in expected.chunks_exact(length as usize).zip(0..) {
                let request = Request::read(0, index * length / BLOCK, &data).flat();
                controller.queues[0].interrupt_after(1);
                controller.submit(0, 0, &request);
                interrupts::expect(VECTOR, || ());
                controller.complete(0);
                request.assert_succeeded();
                let found = data.iter().flat_map(|segment| segment.bytes());
                assert!(found.eq(piece.iter().copied()), "piece {index} differs");
            }
        }
    }
}

/// Writes a block and reads it back for each line of input, until `off`.
pub fn obey() {
    let mut controller = Controller::start_with(Options::default(), |_| {});
    let (out, back) = (Buffer::allocate(BLOCK), Buffer::allocate(BLOCK));
    for mark in 1.. {
        if console::ask("ready") == "off" {
            return;
        }
        out.fill(iter::repeat(mark));
        controller.submit(0, 0, &Request::write(0, 0, &[out]));
        println!("submitted");
        controller.complete(0);
        controller.run(0, &Request::read(0, 0, &[back]));
        assert!(back.bytes().eq(out.bytes()), "the block changed");
    }
}

/// Submits three writes, of which the backend answers the last two before it ends.
pub fn lose_track() {
    let mut controller = Controller::start_with(Options::default(), |_| {});
    let data = [Buffer::allocate(BLOCK)];
    for head in 1..=3 {
        controller.submit(0, head, &Request::write(0, head.into(), &data));
    }
    time::wait_until("the device to fail", || controller.transport.needs_reset());
    let answers = iter::from_fn(|| controller.queues[0].take_used());
    assert!(answers.map(|used| used.head).eq([2, 3]));
    Controller::start(Options::default());
}

/// Each CPU keeps 16 requests in its own queue. Each of those writes its own block and reads it
/// back, `rounds=` times, and the block ends filled with its number plus the rounds.
pub fn stress() {
    static FINISHED: AtomicUsize = AtomicUsize::new(0);
    let msix = Msix::of(Controller::function());
    msix.enable(true);
    let options = Options {
        msix: true,
        ..Options::default()
    };
    let controller = Controller::start_with(options, |_| {});
    let cpus: Vec<_> = acpi::apic_ids().collect();
    assert_eq!(controller.queues.len(), cpus.len());
    for (queue, &cpu) in cpus.iter().enumerate().rev() {
        msix.route(controller.msix_entry(queue), cpu, VECTOR);
        let controller = controller.clone();
        let work = move || {
            keep_busy(controller, queue);
            FINISHED.fetch_add(1, SeqCst);
        };
        match queue {
            0 => work(),
            _ => smp::start(cpu, work),
        }
    }
    time::wait_until("every CPU", || FINISHED.load(SeqCst) == cpus.len());
}

/// Two heads of the ring, which take turns.
struct Slot {
    block: u32,
    out: Buffer,
    back: Buffer,
    requests: [Request; 2],
    answers: u32,
}

fn keep_busy(mut controller: Controller, queue: usize) {
    let rounds: u32 = boot::option("rounds").expect("rounds=");
    let (transport, ring) = (controller.transport, &mut controller.queues[queue]);
    let new_slot = |index: u16| {
        let block = queue as u32 * u32::from(DEPTH) + u32::from(index);
        let (out, back) = (Buffer::allocate(BLOCK), Buffer::allocate(BLOCK));
        let requests = [
            Request::write(0, block, &[out]),
            Request::read(0, block, &[back]),
        ];
        for (request, head) in requests.iter().zip(2 * index..) {
            ring.store(head, &[request.indirect()]);
        }
        out.fill(iter::repeat(block as u8 + 1));
        Slot {
            block,
            out,
            back,
            requests,
            answers: 0,
        }
    };
    let mut slots: Vec<_> = (0..DEPTH).map(new_slot).collect();
    let mut due: Vec<_> = (0..DEPTH).map(|index| 2 * index).collect();
    while slots.iter().any(|slot| slot.answers < 2 * rounds) {
        for head in due.drain(..) {
            if ring.offer(head) {
                transport.notify(ring);
            }
        }
        // A lost request, kick or interrupt stalls this.
        interrupts::expect(VECTOR, || ());
        while let Some(used) = ring.take_used() {
            let (slot, turn) = (&mut slots[used.head as usize / 2], used.head % 2);
            let awaited = slot.answers < 2 * rounds && slot.answers % 2 == turn;
            assert!(awaited, "head {} came back twice", used.head);
            slot.requests[turn as usize].assert_succeeded();
            slot.answers += 1;
            if turn == 1 {
                assert!(slot.back.bytes().eq(slot.out.bytes()), "a stale block");
                let mark = slot.block + slot.answers / 2 + 1;
                slot.out.fill(iter::repeat(mark as u8));
            }
            if slot.answers < 2 * rounds {
                due.push(used.head as u16 ^ 1);
            }
        }
    }
}
