//! The thread of one queue pair.
//!
//! It moves a batch in each direction by turns, and sleeps when neither can go on. A direction that
//! waits for the driver asks for a kick, and one that waits for the backend watches its descriptor.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use stent_sandbox::Role;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MQ;

use super::receive::{HeldBuffers, Receiver};
use super::{CardState, control, has, packet};
use crate::memory::{Memory, ScatterList};
use crate::virtio::{Chain, Doorbells, QueueError, QueueServer, Session, Virtqueue};

/// The most packets between two interrupts, and before the other direction has its turn.
const BATCH: usize = 64;

const DOORBELL: u64 = 0;
const BACKEND: u64 = 1;

/// One queue of a backend. An I/O error other than `WouldBlock` means that the backend is gone.
pub trait Port: AsFd + Send + 'static {
    /// For messages.
    const NAME: &str;

    /// Moves one packet towards the driver, or returns false for want of buffers.
    fn receive(&mut self, driver: &mut Receiver<'_>) -> Result<bool, QueueError>;

    /// Takes or drops one packet, whose length is from [`packet::SMALLEST`] to [`packet::LARGEST`].
    fn send(&mut self, memory: &Memory, packet: &ScatterList) -> io::Result<()>;

    /// Sends what it has taken.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What a queue needs before it can go on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Needs {
    Nothing,
    Driver,
    Backend,
}

pub struct Pair<P> {
    index: u16,
    card: Arc<CardState>,
    port: P,
    poller: OwnedFd,
    watched: EventFlags,
    /// Why the backend is gone, until the driver has been told.
    loss: Option<io::Error>,
    chain: Chain,
}

impl<P: Port> Pair<P> {
    pub fn new(
        index: u16,
        card: Arc<CardState>,
        port: P,
        doorbells: &Doorbells<'_>,
    ) -> io::Result<Self> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let watched = EventFlags::IN | EventFlags::ET;
        for doorbell in doorbells.kicks.iter().chain([&doorbells.stop]) {
            epoll::add(&poller, doorbell, EventData::new_u64(DOORBELL), watched)?;
        }
        epoll::add(&poller, &port, EventData::new_u64(BACKEND), watched)?;
        Ok(Self {
            index,
            card,
            port,
            poller,
            watched,
            loss: None,
            chain: Chain::default(),
        })
    }

    fn control(&mut self, queue: &mut Virtqueue, memory: &Memory) -> Result<Needs, QueueError> {
        if !queue.pop(&mut self.chain)? {
            return wait_for_driver(queue);
        }
        let written = control::execute(&self.card, memory, &self.chain)?;
        queue.complete(self.chain.head, written)?;
        Ok(Needs::Nothing)
    }

    fn transmit(&mut self, queue: &mut Virtqueue, memory: &Memory) -> Result<Needs, QueueError> {
        queue.suppress_kicks()?;
        let mut drained = false;
        for _ in 0..BATCH {
            drained = !queue.pop(&mut self.chain)?;
            if drained {
                break;
            }
            let packet = &self.chain.readable;
            if self.card.link_is_up()
                && (packet::SMALLEST..=packet::LARGEST).contains(&packet.len())
            {
                let (length, sent) = (packet.len(), self.port.send(memory, packet));
                if self.must_wait(sent) {
                    queue.put_back(1);
                    return Ok(Needs::Backend);
                }
                self.card.traffic.pairs[usize::from(self.index)]
                    .sent
                    .count(length);
            }
            queue.complete(self.chain.head, 0)?;
        }
        let flushed = if self.card.link_is_up() {
            self.port.flush()
        } else {
            Ok(())
        };
        match (self.must_wait(flushed), drained) {
            (true, _) => Ok(Needs::Backend),
            (false, true) => wait_for_driver(queue),
            (false, false) => Ok(Needs::Nothing),
        }
    }

    fn receive(
        &mut self,
        queue: &mut Virtqueue,
        held: &mut HeldBuffers,
        memory: &Memory,
    ) -> Result<Needs, QueueError> {
        let settings = self.card.settings.read();
        if self.index >= settings.active_pairs || !self.card.link_is_up() {
            return Ok(Needs::Backend);
        }
        queue.suppress_kicks()?;
        let mut driver = Receiver {
            queue,
            held,
            memory,
            settings: &settings,
            flow: &self.card.traffic.pairs[usize::from(self.index)].received,
        };
        for _ in 0..BATCH {
            match self.port.receive(&mut driver) {
                Ok(true) => {}
                Ok(false) => return wait_for_driver(queue),
                Err(QueueError::Host(error)) => {
                    drop(settings);
                    self.must_wait(Err(error));
                    return Ok(Needs::Backend);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Needs::Nothing)
    }

    /// Whether the backend asks to be tried again later. Any other failure takes the link down.
    fn must_wait(&mut self, outcome: io::Result<()>) -> bool {
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
            // The other pairs' queues also fail, on some kernels, while they are merely detached.
            Err(error) if self.index == 0 && self.card.link_is_up.swap(false, Ordering::AcqRel) => {
                self.loss = Some(error)
            }
            _ => {}
        }
        false
    }

    /// Sleeps unless `busy`. Returns whether the backend has news.
    fn wait(&mut self, receive: Needs, transmit: Needs, busy: bool) -> io::Result<bool> {
        let mut wanted = EventFlags::ET;
        if self.card.link_is_up() {
            wanted.set(EventFlags::IN, receive != Needs::Driver);
            wanted.set(EventFlags::OUT, transmit == Needs::Backend);
        }
        if std::mem::replace(&mut self.watched, wanted) != wanted {
            epoll::modify(
                &self.poller,
                &self.port,
                EventData::new_u64(BACKEND),
                wanted,
            )?;
        }
        let mut events = [MaybeUninit::uninit(); 8];
        let timeout = busy.then(Timespec::default);
        let events = match epoll::wait(&self.poller, &mut events, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(false),
            result => result?.0,
        };
        let Some(&epoll::Event { flags, .. }) =
            events.iter().find(|event| { event.data }.u64() == BACKEND)
        else {
            return Ok(false);
        };
        if flags.intersects(EventFlags::ERR | EventFlags::HUP) {
            self.must_wait(Err(io::Error::other("it has gone away")));
        }
        Ok(true)
    }
}

impl<P: Port> QueueServer for Pair<P> {
    const ROLE: Role = Role::Network;

    fn serve(&mut self, session: Session<'_>) -> Result<(), QueueError> {
        let (memory, features) = (session.memory, session.features);
        self.card.change(|settings| settings.negotiate(features));
        // A backend that was plugged in during the pause is new to the poller.
        let backend = EventData::new_u64(BACKEND);
        _ = epoll::add(&self.poller, &self.port, backend, self.watched);
        // To a driver that knows of one pair, the control queue is the third, whatever follows it.
        let (receive, transmit, control) = match self.index {
            0 => (Some(0), Some(1), Some(2)),
            _ if has(features, VIRTIO_NET_F_MQ) => (Some(0), Some(1), None),
            1 => (None, None, Some(0)),
            _ => (None, None, None),
        };
        let mut held = HeldBuffers::default();
        let mut receiving = Needs::Nothing;

        while !session.should_stop() {
            let controlling = turn(session.queues, control, |queue| self.control(queue, memory))?;
            let sending = turn(session.queues, transmit, |queue| {
                self.transmit(queue, memory)
            })?;
            if receiving != Needs::Backend {
                receiving = turn(session.queues, receive, |queue| {
                    self.receive(queue, &mut held, memory)
                })?;
            }
            let busy =
                self.loss.is_some() || [controlling, sending, receiving].contains(&Needs::Nothing);
            if self.wait(receiving, sending, busy)? {
                receiving = Needs::Nothing;
            }
            if let Some(error) = self.loss.take() {
                let name = P::NAME;
                tracing::warn!(
                    "the network card has lost {name}, and has no link until the VM is started anew: {error}"
                );
                session.config_changed();
            }
        }
        if let Some(queue) = receive.and_then(|slot| session.queues[slot].as_mut()) {
            held.put_back(queue);
        }
        Ok(())
    }
}

/// Gives the queue in `slot`, if the driver uses it, one turn and at most one interrupt.
fn turn(
    queues: &mut [Option<Virtqueue>],
    slot: Option<usize>,
    work: impl FnOnce(&mut Virtqueue) -> Result<Needs, QueueError>,
) -> Result<Needs, QueueError> {
    let Some(queue) = slot.and_then(|slot| queues[slot].as_mut()) else {
        return Ok(Needs::Driver);
    };
    let needs = work(queue)?;
    queue.publish()?;
    Ok(needs)
}

fn wait_for_driver(queue: &mut Virtqueue) -> Result<Needs, QueueError> {
    Ok(if queue.expect_kick()? {
        Needs::Nothing
    } else {
        Needs::Driver
    })
}
