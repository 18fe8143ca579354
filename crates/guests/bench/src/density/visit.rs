//! Proof that a guest among hundreds has its own CPUs, disk and network.

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use runtime::memory::Buffer;
use runtime::msix::Msix;
use runtime::pci::Function;
use runtime::virtio::scsi::{Controller, Request};
use runtime::virtio::{Descriptor, Queue, Transport};
use runtime::{apic, println, smp};

use super::{PAGE, SECOND_CPU, VECTOR, halt_until, run, wake};
use crate::Words;

const HAS_ADDRESS: u64 = 1 << 5;
const RING_SIZE: u16 = 16;
const HEADER_SIZE: usize = 12;
const ARP_FOR_IPV4: [u8; 8] = [8, 6, 0, 1, 8, 0, 6, 4];
const HOST: [u8; 4] = [192, 0, 2, 1];

static IS_STORED: AtomicBool = AtomicBool::new(false);

/// The disk's first page is left full of the guest's number, for the host to check.
pub fn serve(words: &mut Words) {
    let number: u16 = words.number();
    smp::start(SECOND_CPU, move || {
        store(&mut Controller::start_interrupting(VECTOR), number);
        IS_STORED.store(true, SeqCst);
        wake(0);
    });
    halt_until(|| IS_STORED.load(SeqCst));
    resolve_host(number);
    println!("verified");
}

fn store(disk: &mut Controller, number: u16) {
    let [out, back] = [(); 2].map(|()| Buffer::allocate(PAGE));
    out.fill(number.to_le_bytes().into_iter().cycle());
    for request in [Request::write(0, 0, &[out]), Request::read(0, 0, &[back])] {
        disk.queues[0].store(0, &[request.indirect()]);
        run(disk, &request, 0);
    }
    assert!(back.bytes().eq(out.bytes()), "the page differs");
}

fn resolve_host(number: u16) {
    let function = Function::find(0x1af4, 0x1041).expect("a network card");
    let (card, msix) = (Transport::locate(function), Msix::of(function));
    card.negotiate(HAS_ADDRESS);
    msix.enable(true);
    msix.route(0, apic::id(), VECTOR);
    let [mut receiver, mut sender] = [0, 1].map(|index| {
        let mut queue = Queue::new(index, RING_SIZE, false);
        card.enable_queue(&mut queue, (index == 0).then_some(0));
        queue
    });
    card.start();

    let mac = [0, 1, 2, 3, 4, 5].map(|offset| card.device_config::<u8>(offset));
    let [high, low] = number.to_be_bytes();
    let asker = [&mac[..], &[198, 18, high, low]].concat();
    let parts = [
        &[0; HEADER_SIZE][..],
        &[u8::MAX; 6],
        &mac,
        &ARP_FOR_IPV4,
        &[0, 1],
        &asker,
        &[0; 6],
        &HOST,
    ];
    let answer = Buffer::allocate(PAGE);
    for (queue, descriptor) in [
        (&mut receiver, Descriptor::new(answer, Descriptor::WRITE)),
        (
            &mut sender,
            Descriptor::new(Buffer::holding(&parts.concat()), 0),
        ),
    ] {
        queue.store(0, &[descriptor]);
        queue.offer(0);
        card.notify(queue);
    }
    halt_until(|| receiver.take_used().is_some());
    // The last two parts of an answer are who gives it and whom it is for.
    let found = answer
        .bytes()
        .skip(HEADER_SIZE + 28)
        .take(HOST.len() + asker.len());
    assert!(found.eq(HOST.into_iter().chain(asker)), "a wrong answer");
}
