//! The thread of one queue pair.
//!
//! It moves a batch in each direction by turns. When neither can go on it polls for a moment, if that
//! has paid lately, and then sleeps. A direction that waits for the driver asks for a kick only then,
//! and one that waits for the backend watches its descriptor.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use stent_sandbox::Role;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MQ, VIRTIO_NET_F_RSS};

use super::held::HeldBuffers;
use super::port::Port;
use super::receive::Receiver;
use super::transmit::Transmitter;
use super::{CardState, control, has};
use crate::memory::Memory;
use crate::virtio::polling::{Awaited, Polling};
use crate::virtio::{Chain, Doorbells, QueueError, QueueServer, Session, Virtqueue};

/// The most that is received between two interrupts, and before the other direction has its turn. It
/// is a quarter of a ring of pages, so that the driver refills that while the rest is in use.
const MOST_PACKETS: usize = 64;
const MOST_BYTES: usize = 240 << 10;

const DOORBELL: u64 = 0;
const BACKEND: u64 = 1;
const INBOX: u64 = 2;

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
    /// The backend is gone, and the driver is yet to be told.
    has_lost_link: bool,
    command: Chain,
    transmitter: Transmitter,
    polling: Polling,
}

impl<P: Port> Pair<P> {
    pub fn new(
        index: u16,
        card: Arc<CardState>,
        port: P,
        poll_limit: Duration,
        doorbells: &Doorbells<'_>,
    ) -> io::Result<Self> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let watched = EventFlags::IN | EventFlags::ET;
        for doorbell in doorbells.kicks.iter().chain([&doorbells.stop]) {
            epoll::add(&poller, doorbell, EventData::new_u64(DOORBELL), watched)?;
        }
        epoll::add(&poller, &port, EventData::new_u64(BACKEND), watched)?;
        if let Some(inbox) = card.inboxes().get(usize::from(index)) {
            epoll::add(&poller, &inbox.doorbell, EventData::new_u64(INBOX), watched)?;
        }
        Ok(Self {
            index,
            card,
            port,
            poller,
            watched,
            has_lost_link: false,
            command: Chain::default(),
            transmitter: Transmitter::new(index),
            polling: Polling::new(poll_limit),
        })
    }

    fn control(&mut self, queue: &mut Virtqueue, memory: &Memory) -> Result<Needs, QueueError> {
        if !queue.pop(&mut self.command)? {
            return Ok(Needs::Driver);
        }
        let written = control::execute(&self.card, memory, &self.command)?;
        queue.complete(self.command.head, written)?;
        Ok(Needs::Nothing)
    }

    fn transmit(&mut self, queue: &mut Virtqueue, memory: &Memory) -> Result<Needs, QueueError> {
        queue.suppress_kicks()?;
        let (count, outcome) =
            (self.transmitter).send(&self.card, queue, memory, &mut self.port)?;
        if count > 0 {
            self.polling.found_work();
        }
        Ok(match self.must_wait(outcome) {
            true => Needs::Backend,
            false if count > 0 && queue.waiting()? > 0 => Needs::Nothing,
            false => Needs::Driver,
        })
    }

    fn receive(
        &mut self,
        queue: &mut Virtqueue,
        held: &mut HeldBuffers,
        memory: &Memory,
    ) -> Result<Needs, QueueError> {
        let settings = self.card.settings.read();
        if self.index >= settings.active_pairs || !self.card.link.is_up() {
            return Ok(Needs::Backend);
        }
        queue.suppress_kicks()?;
        let mut driver = Receiver {
            queue,
            held,
            memory,
            settings: &settings,
            flow: &self.card.link.traffic.pairs[usize::from(self.index)].received,
            pair: self.index,
            inboxes: self.card.inboxes(),
            is_behind: false,
            bytes: 0,
        };
        let outcome = fill(&mut driver, &mut self.port);
        if driver.bytes > 0 {
            self.polling.found_work();
        }
        drop(settings);
        match outcome {
            Err(QueueError::Host(error)) => {
                self.must_wait(Err(error));
                Ok(Needs::Backend)
            }
            outcome => outcome,
        }
    }

    /// Whether the backend asks to be tried again later. Any other failure takes the link down.
    fn must_wait(&mut self, outcome: io::Result<()>) -> bool {
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
            // The other pairs' queues also fail, on some kernels, while they are merely detached.
            Err(error) if self.index == 0 => self.has_lost_link |= self.card.link.lose(error),
            _ => {}
        }
        false
    }

    /// Sleeps unless `busy`. Returns whether the backend or the inbox has news.
    fn wait(&mut self, receive: Needs, transmit: Needs, busy: bool) -> io::Result<bool> {
        let mut wanted = EventFlags::ET;
        if self.card.link.is_up() {
            wanted.set(EventFlags::IN, receive != Needs::Driver);
            wanted.set(EventFlags::OUT, transmit == Needs::Backend);
        }
        // News that is not wanted does no harm until it would end a sleep.
        if wanted != self.watched && !(busy && self.watched.contains(wanted)) {
            self.watched = wanted;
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
        let mut has_news = false;
        for &mut epoll::Event { flags, data, .. } in events {
            has_news |= data.u64() != DOORBELL;
            if data.u64() == BACKEND && flags.intersects(EventFlags::ERR | EventFlags::HUP) {
                self.must_wait(Err(io::Error::other("it has gone away")));
            }
        }
        Ok(has_news)
    }
}

impl<P: Port> QueueServer for Pair<P> {
    const ROLE: Role = Role::Network;

    fn serve(&mut self, session: Session<'_>) -> Result<(), QueueError> {
        let (memory, features) = (session.memory, session.features);
        self.card.change(|settings| settings.negotiate(features));
        self.transmitter.features = features;
        // A backend that was plugged in during the pause is new to the poller.
        let backend = EventData::new_u64(BACKEND);
        _ = epoll::add(&self.poller, &self.port, backend, self.watched);
        // To a driver that knows of one pair, the control queue is the third, whatever follows it.
        let (receive, transmit, control) = match self.index {
            0 => (Some(0), Some(1), Some(2)),
            _ if has(features, VIRTIO_NET_F_MQ) || has(features, VIRTIO_NET_F_RSS) => {
                (Some(0), Some(1), None)
            }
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
            let needs = [
                (control, controlling),
                (transmit, sending),
                (receive, receiving),
            ];
            let busy = self.has_lost_link
                || needs.iter().any(|&(_, needs)| needs == Needs::Nothing)
                || self.polling.goes_on(Awaited::Guest, Instant::now())
                || ask_for_kicks(session.queues, needs)?;
            if self.wait(receiving, sending, busy)? {
                receiving = Needs::Nothing;
            }
            if std::mem::take(&mut self.has_lost_link) {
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

/// Gives the driver one batch from the inbox, and then from the port.
fn fill(driver: &mut Receiver<'_>, port: &mut impl Port) -> Result<Needs, QueueError> {
    let mut from_inbox = 0;
    while from_inbox < MOST_PACKETS && driver.bytes < MOST_BYTES {
        match driver.deliver_from_inbox()? {
            Some(true) => from_inbox += 1,
            Some(false) => return Ok(Needs::Driver),
            None => break,
        }
    }
    driver.is_behind = from_inbox == MOST_PACKETS || driver.bytes >= MOST_BYTES;
    for _ in 0..MOST_PACKETS {
        match port.receive(driver) {
            Ok(true) if driver.bytes < MOST_BYTES => {}
            Ok(true) => break,
            Ok(false) => return Ok(Needs::Driver),
            Err(QueueError::Host(_)) if driver.is_behind => break,
            Err(error) => return Err(error),
        }
    }
    Ok(Needs::Nothing)
}

/// Returns true if a queue that waits for the driver has had a request meanwhile.
fn ask_for_kicks(
    queues: &mut [Option<Virtqueue>],
    needs: [(Option<usize>, Needs); 3],
) -> Result<bool, QueueError> {
    let mut has_request = false;
    for (slot, needs) in needs {
        if let (Some(queue), Needs::Driver) = (slot.and_then(|it| queues[it].as_mut()), needs) {
            has_request |= queue.expect_kick()?;
        }
    }
    Ok(has_request)
}
