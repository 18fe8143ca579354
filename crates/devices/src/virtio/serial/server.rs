//! The thread that moves control messages and the port's bytes.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::channel::{Channel, MAX_LINE, Port};
use super::{PORT, PORT_NAME};
use crate::memory::Memory;
use crate::virtio::sleeper::Sleeper;
use crate::virtio::{Chain, Doorbells, QueueError, QueueServer, Session, Virtqueue};

/// Control from the driver and to it, then the port's bytes from it and to it.
pub(super) const QUEUES: [u16; 4] = [3, 2, 5, 4];
const STEPS: [Step; 4] = [
    Step::Take(take_control),
    Step::Give(owes_control, give_control),
    Step::Take(take_bytes),
    Step::Give(|port| !port.state.unread.is_empty(), give_bytes),
];

pub(super) const DEVICE_READY: u16 = 0;
pub(super) const DEVICE_ADD: u16 = 1;
pub(super) const PORT_READY: u16 = 3;
pub(super) const PORT_OPEN: u16 = 6;
pub(super) const NAME: u16 = 7;

#[derive(Clone, Copy)]
enum Step {
    Take(fn(&mut Port, &Chain, &Memory)),
    /// Whether there is something to give, and giving it, which returns the bytes written.
    Give(fn(&Port) -> bool, fn(&mut Port, &Chain, &Memory) -> usize),
}

pub(super) struct SerialServer {
    channel: Arc<Channel>,
    sleeper: Sleeper,
    chain: Chain,
}

impl SerialServer {
    pub fn new(channel: Arc<Channel>, doorbells: &Doorbells<'_>) -> io::Result<Self> {
        Ok(Self {
            sleeper: Sleeper::new(doorbells, Some(channel.doorbell.as_fd()))?,
            channel,
            chain: Chain::default(),
        })
    }

    /// Returns whether to look at the queue again without waiting.
    fn step(
        &mut self,
        step: Step,
        queue: &mut Virtqueue,
        memory: &Memory,
    ) -> Result<bool, QueueError> {
        self.channel.change(|port| {
            if matches!(step, Step::Give(has_any, _) if !has_any(port)) {
                return Ok(false);
            }
            if !queue.pop(&mut self.chain)? {
                return queue.expect_kick();
            }
            let written = match step {
                Step::Take(take) => {
                    take(port, &self.chain, memory);
                    0
                }
                Step::Give(_, give) => give(port, &self.chain, memory),
            };
            queue.complete(self.chain.head, written as u32)?;
            queue.publish()?;
            Ok(true)
        })
    }
}

impl QueueServer for SerialServer {
    fn serve(&mut self, session: Session<'_>) -> Result<(), QueueError> {
        while !session.should_stop() {
            let mut again = false;
            for (queue, step) in session.queues.iter_mut().zip(STEPS) {
                if let Some(queue) = queue {
                    again |= self.step(step, queue, session.memory)?;
                }
            }
            if !again {
                self.sleeper.sleep()?;
            }
        }
        Ok(())
    }
}

pub(super) fn message(event: u16, value: u16) -> Vec<u8> {
    [
        &PORT.to_le_bytes()[..],
        &event.to_le_bytes(),
        &value.to_le_bytes(),
    ]
    .concat()
}

fn take_control(port: &mut Port, chain: &Chain, memory: &Memory) {
    let mut bytes = [0; 8];
    if chain.readable.read(memory, 0, &mut bytes) < bytes.len() {
        return;
    }
    let [id @ .., event_low, event_high, value_low, value_high] = bytes;
    let (is_ours, yes) = (id == PORT.to_le_bytes(), value_low | value_high != 0);
    match u16::from_le_bytes([event_low, event_high]) {
        DEVICE_READY => port.state.owes_port = yes,
        PORT_READY if is_ours => (port.state.owes_name, port.state.owes_opening) = (yes, yes),
        PORT_OPEN if is_ours => port.set_open(yes),
        _ => {}
    }
}

fn owes_control(port: &Port) -> bool {
    port.state.owes_port || port.state.owes_name || port.state.owes_opening
}

fn give_control(port: &mut Port, chain: &Chain, memory: &Memory) -> usize {
    let bytes = if std::mem::take(&mut port.state.owes_port) {
        message(DEVICE_ADD, 1)
    } else if std::mem::take(&mut port.state.owes_name) {
        [&message(NAME, 1), PORT_NAME].concat()
    } else {
        port.state.owes_opening = false;
        message(PORT_OPEN, 1)
    };
    chain.writable.write(memory, 0, &bytes)
}

fn take_bytes(port: &mut Port, chain: &Chain, memory: &Memory) {
    let mut bytes = vec![0; chain.readable.len().min(MAX_LINE + 1)];
    chain.readable.read(memory, 0, &mut bytes);
    port.receive(&bytes);
}

fn give_bytes(port: &mut Port, chain: &Chain, memory: &Memory) -> usize {
    let unread = &mut port.state.unread;
    let written = chain.writable.write(memory, 0, unread.make_contiguous());
    unread.drain(..written);
    written
}
