//! The guest agent's port on virtio-serial, for a test that plays the agent itself.

use alloc::string::String;
use alloc::vec::Vec;

use runtime::memory::Buffer;
use runtime::pci::Function;
use runtime::virtio::{Descriptor, Queue, Transport};
use runtime::{console, println, time};

const VIRTIO_CONSOLE: (u16, u16) = (0x1af4, 0x1043);
const MULTIPORT: u64 = 1 << 1;
/// Control messages to the device, and the port's bytes from it and to it.
const QUEUES: [u16; 3] = [3, 4, 5];
const PORT: u8 = 1;
const PORT_OPEN: u8 = 6;

/// Prints `ready`, then obeys lines of serial input, and prints `done` after each:
///
/// | Line | Does |
/// |---|---|
/// | `open`, `close` | as an agent does that starts or dies |
/// | `read` | prints the ASCII of the host's next line |
/// | `write TEXT` | sends a line |
pub fn relay() {
    let function = Function::find(VIRTIO_CONSOLE.0, VIRTIO_CONSOLE.1).expect("virtio-serial");
    let transport = Transport::locate(function);
    transport.negotiate(MULTIPORT);
    let [mut control, mut incoming, mut outgoing] = QUEUES.map(|index| {
        let mut queue = Queue::new(index, transport.queue_size(index), false);
        transport.enable_queue(&mut queue, None);
        queue
    });
    transport.start();
    let transfer = |queue: &mut Queue, buffer, flags| {
        queue.store(0, &[Descriptor::new(buffer, flags)]);
        queue.offer(0);
        transport.notify(queue);
        time::wait_until("the port", || queue.take_used().is_some());
    };
    let letter = Buffer::allocate(1);
    console::enable_input();
    println!("ready");
    loop {
        let line = console::read_line();
        match line.split_once(' ').unwrap_or((&line, "")) {
            (verb @ ("open" | "close"), _) => {
                let message = [PORT, 0, 0, 0, PORT_OPEN, 0, (verb == "open").into(), 0];
                transfer(&mut control, Buffer::holding(&message), 0);
            }
            ("read", _) => {
                let bytes = core::iter::from_fn(|| {
                    transfer(&mut incoming, letter, Descriptor::WRITE);
                    letter.bytes().find(|&byte| byte != b'\n')
                });
                let text = String::from_iter(bytes.filter(u8::is_ascii).map(char::from));
                println!("{text}");
            }
            ("write", text) => {
                let bytes = Vec::from_iter(text.bytes().chain([b'\n']));
                transfer(&mut outgoing, Buffer::holding(&bytes), 0);
            }
            (other, _) => panic!("no command is called {other:?}"),
        }
        println!("done");
    }
}
