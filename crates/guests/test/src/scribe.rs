//! Changes its first disk as it is told, so that the host can keep a twin of it.

use alloc::vec::Vec;

use runtime::io::{read, write};
use runtime::memory::Buffer;
use runtime::virtio::scsi::{BLOCK, Controller, Options, Request};
use runtime::{console, println};

const WRITE_SAME_10: u8 = 0x41;
const UNMAP: u8 = 0x42;
const UNIT_ATTENTION: u8 = 6;
const MOST_BLOCKS: u32 = 1024;
const DEPTH: u32 = 8;

/// Prints `ready`, and answers each of these lines with `done`. Data is one 8-byte word, repeated.
///
/// - `write BLOCK COUNT WORD`, and `fill BLOCK COUNT WORD` by WRITE SAME
/// - `discard BLOCK COUNT`, which then prints what is there, in lines of `COUNT WORD`
/// - `storm BLOCK STRIDE WORD` writes one block after another, several at once, until the next
///   line comes, and prints how many
/// - `flush`, and `quit`
pub fn obey() {
    let mut controller = Controller::start(Options::default());
    let space = Buffer::allocate(MOST_BLOCKS * BLOCK);
    let blocks = |count: u32| Buffer {
        length: count.min(MOST_BLOCKS) * BLOCK,
        ..space
    };
    console::enable_input();
    println!("ready");
    loop {
        let line = console::read_line();
        let mut words = line.split(' ');
        let verb = words.next().unwrap_or_default();
        let [block, count, word] = [(); 3].map(|()| words.next().map_or(0, number));
        let mut run = |request| run(&mut controller, &request);
        match verb {
            "write" => run(Request::write(0, block, &[filled(blocks(count), word)])),
            "fill" => run(write_same(block, count, filled(blocks(1), word))),
            "discard" => {
                run(unmap(block, count));
                run(Request::read(0, block, &[blocks(count)]));
                print_runs(blocks(count));
            }
            "storm" => storm(&mut controller, block, count, filled(blocks(1), word)),
            "flush" => run(Request::flush(0)),
            "quit" => return,
            _ => panic!("{line:?} is no order"),
        }
        println!("done");
    }
}

fn number(text: &str) -> u32 {
    text.parse().expect("a number")
}

fn filled(buffer: Buffer, word: u32) -> Buffer {
    (buffer.addresses().step_by(8)).for_each(|address| write(address, u64::from(word)));
    buffer
}

fn write_same(block: u32, count: u32, pattern: Buffer) -> Request {
    let ([a, b, c, d], [_, _, e, f]) = (block.to_be_bytes(), count.to_be_bytes());
    Request::new(0, &[WRITE_SAME_10, 0, a, b, c, d, 0, e, f], &[pattern], &[])
}

fn unmap(block: u32, count: u32) -> Request {
    let mut list = [0; 24];
    (list[1], list[3]) = (22, 16);
    list[12..16].copy_from_slice(&block.to_be_bytes());
    list[16..20].copy_from_slice(&count.to_be_bytes());
    let cdb = [UNMAP, 0, 0, 0, 0, 0, 0, 0, list.len() as u8];
    Request::new(0, &cdb, &[Buffer::holding(&list)], &[])
}

fn print_runs(buffer: Buffer) {
    let words = Vec::from_iter(buffer.addresses().step_by(BLOCK as usize).map(read::<u64>));
    for run in words.chunk_by(|a, b| a == b) {
        println!("{} {}", run.len(), run[0]);
    }
}

fn storm(controller: &mut Controller, first: u32, stride: u32, data: Buffer) {
    let request = |_| {
        let request = Request::write(0, 0, &[data]);
        (request.indirect(), request)
    };
    let (requests, mut count) = (Vec::from_iter((0..DEPTH).map(request)), 0);
    while !console::has_input() {
        for (head, (table, request)) in (0..).zip(&requests) {
            request.move_to(first + count * stride);
            count += 1;
            let queue = &mut controller.queues[0];
            queue.store(head, &[*table]);
            if queue.offer(head) {
                controller.transport.notify(queue);
            }
        }
        (0..DEPTH).for_each(|_| wait(controller));
        requests.iter().for_each(|it| it.1.assert_succeeded());
    }
    console::read_line();
    println!("{count}");
}

/// A disk that has grown says so in place of an answer.
fn run(controller: &mut Controller, request: &Request) {
    for _ in 0..4 {
        controller.submit(0, 0, request);
        wait(controller);
        if request.succeeded() || request.sense_key() != UNIT_ATTENTION {
            break;
        }
    }
    request.assert_succeeded();
}

/// It has no deadline, as a pause may last any time.
fn wait(controller: &mut Controller) {
    while controller.queues[0].take_used().is_none() {
        core::hint::spin_loop();
    }
}
