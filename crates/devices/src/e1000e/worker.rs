//! The card's thread. It moves a batch in each direction by turns, and then interrupts once.
//!
//! It holds one packet in each direction, as the card's FIFO would. A frame for which the driver has
//! no room waits there, and those behind it in the backend.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::card::{Card, State};
use super::receive::Outcome;
use super::registers::{RCTL, rctl};
use super::wire::Wire;
use crate::net::offload::Packet;
use crate::net::packet::HEADER_SIZE;
use crate::virtio::polling::{Awaited, Polling};

/// The most steps in one direction before the other has its turn.
const BATCH: usize = 64;

const DOORBELL: u64 = 0;
const BACKEND: u64 = 1;

/// What a direction needs before it can go on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Needs {
    Nothing,
    Driver,
    Backend,
}

pub struct Worker {
    card: Arc<Card>,
    wire: Wire,
    poller: OwnedFd,
    /// Nothing, while the backend is not in the poller.
    watched: Option<EventFlags>,
    outgoing: Packet,
    incoming: Packet,
    /// The transmit queue that is asked first.
    queue: usize,
    resets: u64,
    polling: Polling,
}

impl Worker {
    pub fn new(card: Arc<Card>, poll_limit: Duration) -> io::Result<Self> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let edge = EventFlags::IN | EventFlags::ET;
        epoll::add(&poller, &card.doorbell, EventData::new_u64(DOORBELL), edge)?;
        Ok(Self {
            wire: Wire::new(&card.cable.link).ok_or(io::ErrorKind::InvalidInput)?,
            card,
            poller,
            watched: None,
            outgoing: Packet::default(),
            incoming: Packet::default(),
            queue: 0,
            resets: 0,
            polling: Polling::new(poll_limit),
        })
    }

    pub fn run(mut self) -> io::Result<()> {
        let card = &*self.card.clone();
        let mut is_readable = true;
        loop {
            card.has_news.store(false, SeqCst);
            let turn = card.turn.lock();
            let sending = self.transmit(card);
            let receiving = self.receive(card, is_readable);
            let mut state = card.state.lock();
            if state.is_closing {
                return Ok(());
            }
            card.settle(&mut state);
            drop((state, turn));

            let is_busy = [sending, receiving].contains(&Needs::Nothing);
            is_readable = receiving != Needs::Backend;
            let mut wanted = EventFlags::ET;
            wanted.set(EventFlags::IN, receiving != Needs::Driver);
            wanted.set(EventFlags::OUT, sending == Needs::Backend);
            self.watch(wanted)?;
            is_readable |= self.wait(card, is_busy)?;
        }
    }

    /// Whether the rings may be used. It drops what a reset has overtaken.
    fn may_work(&mut self, card: &Card, state: &State) -> bool {
        if std::mem::replace(&mut self.resets, state.resets) != state.resets {
            self.outgoing.clear();
            self.incoming.clear();
        }
        card.may_use_memory(state)
    }

    fn transmit(&mut self, card: &Card) -> Needs {
        let (link, mut needs) = (&card.cable.link, Needs::Nothing);
        let announcement = card.state.lock().announcement.take();
        if let Some(address) = announcement {
            self.wire.announce(address);
        }
        for _ in 0..BATCH {
            let mut state = card.state.lock();
            let may_work = self.may_work(card, &state);
            if !may_work || self.outgoing.is_done() && !self.fetch(card, &mut state) {
                needs = Needs::Driver;
                break;
            }
            self.polling.found_work();
            if self.outgoing.is_done() {
                continue;
            } else if state.chip.loops_back() {
                let mut driver = state.receiver(&card.memory);
                if driver.registers.has(RCTL, rctl::ENABLE)
                    && driver.deliver(self.outgoing.next_frame(), false) == Outcome::NoRoom
                {
                    driver.miss();
                }
                self.outgoing.advance();
            } else if link.is_up() {
                drop(state);
                match self.wire.send(&mut self.outgoing) {
                    Ok(length) => link.traffic.pairs[0].sent.count(HEADER_SIZE + length),
                    Err(error) => return needs_after(card, error),
                }
            } else {
                self.outgoing.clear();
            }
        }
        match link.is_up().then(|| self.wire.flush()) {
            Some(Err(error)) => needs_after(card, error),
            _ => needs,
        }
    }

    /// Takes from the queues by turns. Returns whether either had anything.
    fn fetch(&mut self, card: &Card, state: &mut State) -> bool {
        (0..2).any(|_| {
            self.queue ^= 1;
            (state.transmitter(&card.memory, self.queue)).take(&mut self.outgoing)
        })
    }

    fn receive(&mut self, card: &Card, is_readable: bool) -> Needs {
        let link = &card.cable.link;
        for _ in 0..BATCH {
            let mut state = card.state.lock();
            let chip = &state.chip;
            let listens = chip.registers.has(RCTL, rctl::ENABLE) && chip.has_link();
            if !self.may_work(card, &state) || !listens || chip.loops_back() || !link.is_up() {
                return Needs::Driver;
            }
            if self.incoming.is_done() {
                drop(state);
                match is_readable.then(|| self.wire.receive(&mut self.incoming)) {
                    Some(Ok(())) => continue,
                    Some(Err(error)) => return needs_after(card, error),
                    None => return Needs::Backend,
                }
            }
            let is_vouched_for = self.incoming.is_vouched_for();
            let frame = self.incoming.next_frame();
            match state.receiver(&card.memory).deliver(frame, is_vouched_for) {
                Outcome::NoRoom => {
                    state.is_starved = true;
                    return Needs::Driver;
                }
                Outcome::Delivered => {
                    let flow = &link.traffic.pairs[0].received;
                    flow.count(HEADER_SIZE + frame.len());
                    self.polling.found_work();
                }
                Outcome::Dropped => {}
            }
            self.incoming.advance();
        }
        Needs::Nothing
    }

    /// A stand-in is never watched, as it gives way to another file.
    fn watch(&mut self, wanted: EventFlags) -> io::Result<()> {
        let data = EventData::new_u64(BACKEND);
        match self.watched {
            _ if !self.card.cable.link.is_up() => return Ok(()),
            None => epoll::add(&self.poller, &self.wire, data, wanted)?,
            Some(flags) if flags != wanted => {
                epoll::modify(&self.poller, &self.wire, data, wanted)?
            }
            Some(_) => {}
        }
        self.watched = Some(wanted);
        Ok(())
    }

    /// Returns once there may be work, with whether the backend has news.
    fn wait(&mut self, card: &Card, is_busy: bool) -> io::Result<bool> {
        loop {
            let sleeps = !is_busy && !self.polling.goes_on(Awaited::Guest, Instant::now());
            card.is_asleep.store(sleeps, SeqCst);
            let has_work = is_busy || card.has_news.load(SeqCst);
            let mut events = [MaybeUninit::uninit(); 2];
            let timeout = (has_work || !sleeps).then(Timespec::default);
            let events = match epoll::wait(&self.poller, &mut events, timeout.as_ref()) {
                Err(Errno::INTR) => continue,
                result => result?.0,
            };
            card.is_asleep.store(false, SeqCst);
            if let Some(&epoll::Event { flags, .. }) =
                events.iter().find(|event| { event.data }.u64() == BACKEND)
            {
                if flags.intersects(EventFlags::ERR | EventFlags::HUP) {
                    card.cable.link.lose("it has gone away");
                }
                return Ok(true);
            } else if has_work || sleeps {
                return Ok(false);
            }
        }
    }
}

/// Any failure but a wish to be tried later takes the link down, and what waits is then dropped.
fn needs_after(card: &Card, error: io::Error) -> Needs {
    if error.kind() == io::ErrorKind::WouldBlock {
        return Needs::Backend;
    }
    card.cable.link.lose(error);
    Needs::Nothing
}
