//! The thread that drops the pages which the guest gives up.

use std::io;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::Arc;

use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{BalloonHandle, PAGE, PAGE_POISON, PAGE_REPORTING, STATISTICS};
use crate::memory::Memory;
use crate::virtio::sleeper::Sleeper;
use crate::virtio::{Chain, Doorbells, QueueError, QueueServer, Session, Virtqueue};

/// Linux lists 256 pages at a time, and Windows 512 in two words each. The rest of a longer list
/// stays in memory.
const MOST_PAGES: usize = 1024;
/// A tag of 16 bits and a value of 64.
const FIGURE_SIZE: usize = 10;
const MOST_FIGURES: usize = 64;
pub(super) const FREE: u16 = 4;
pub(super) const AVAILABLE: u16 = 6;

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Inflate,
    Deflate,
    Statistics,
    Report,
}

pub(super) struct BalloonServer {
    handle: Arc<BalloonHandle>,
    sleeper: Sleeper,
    chain: Chain,
    /// The buffer of statistics, while the device has it.
    held: Option<u16>,
}

impl BalloonServer {
    pub fn new(handle: Arc<BalloonHandle>, doorbells: &Doorbells<'_>) -> io::Result<Self> {
        Ok(Self {
            sleeper: Sleeper::new(doorbells, Some(handle.doorbell.as_fd()))?,
            handle,
            chain: Chain::default(),
            held: None,
        })
    }

    fn run(&mut self, session: &mut Session<'_>) -> Result<(), QueueError> {
        let (memory, features) = (session.memory, session.features);
        self.handle.lock().has_driver = true;
        while !session.should_stop() {
            if std::mem::take(&mut self.handle.lock().state.owes_interrupt) {
                session.config_changed();
            }
            let mut again = false;
            for (queue, purpose) in session.queues.iter_mut().zip(purposes(features)) {
                if let Some(queue) = queue {
                    again |= self.step(purpose, queue, memory, features)?;
                }
            }
            if !again {
                self.sleeper.sleep()?;
            }
        }
        Ok(())
    }

    /// Returns whether to look at the queue again without waiting.
    fn step(
        &mut self,
        purpose: Purpose,
        queue: &mut Virtqueue,
        memory: &Memory,
        features: u64,
    ) -> Result<bool, QueueError> {
        let head = match self.held.filter(|_| purpose == Purpose::Statistics) {
            Some(_) if !std::mem::take(&mut self.handle.lock().wants_figures) => return Ok(false),
            Some(head) => {
                self.held = None;
                head
            }
            None if !queue.pop(&mut self.chain)? => return queue.expect_kick(),
            None => {
                match purpose {
                    Purpose::Inflate => self.inflate(memory),
                    // A page comes back when the guest touches it.
                    Purpose::Deflate => {}
                    Purpose::Report => self.take_report(memory, features),
                    Purpose::Statistics => {
                        self.take_figures(memory);
                        return Ok(true);
                    }
                }
                self.chain.head
            }
        };
        queue.complete(head, 0)?;
        queue.publish().map(|()| true)
    }

    fn inflate(&self, memory: &Memory) {
        let mut list = [[0; 4]; MOST_PAGES];
        let count = self.chain.readable.read(memory, 0, list.as_flattened_mut()) / 4;
        let mut pages = list.map(|page| u64::from(u32::from_le_bytes(page)));
        // Each call makes KVM flush the guest's translations, so neighbours go together.
        pages[..count].sort_unstable();
        // Windows' numbers have 64 bits, and their high halves must not pass for page 0.
        let zeros = pages[..count].partition_point(|&page| page == 0);
        for run in pages[zeros..count].chunk_by(|this, next| this + 1 == *next) {
            discard(memory, run[0] * PAGE, run.len() * PAGE as usize);
        }
    }

    fn take_report(&self, memory: &Memory, features: u64) {
        if features & PAGE_POISON != 0 && self.handle.lock().state.poison != 0 {
            return;
        }
        for (address, length) in self.chain.writable.places() {
            discard(memory, address, length);
        }
        let reported = &mut self.handle.lock().reported;
        *reported = reported.saturating_add(self.chain.writable.len() as u64);
    }

    fn take_figures(&mut self, memory: &Memory) {
        let mut figures = [[0; FIGURE_SIZE]; MOST_FIGURES];
        let length = (self.chain.readable).read(memory, 0, figures.as_flattened_mut());
        let find = |wanted: u16| {
            let mut figures = figures[..length / FIGURE_SIZE].iter();
            let [_, _, value @ ..] = figures.find(|it| it[..2] == wanted.to_le_bytes())?;
            // Windows sends all ones until its service runs.
            Some(u64::from_le_bytes(*value)).filter(|&value| value != u64::MAX)
        };
        let mut inner = self.handle.lock();
        (inner.available, inner.free) = (find(AVAILABLE), find(FREE));
        (inner.has_figures, inner.updates) = (true, inner.updates + 1);
        self.held = Some(self.chain.head);
        self.handle.has_fresh_figures.notify_all();
    }
}

impl QueueServer for BalloonServer {
    fn serve(&mut self, mut session: Session<'_>) -> Result<(), QueueError> {
        let outcome = self.run(&mut session);
        let mut queues = session.queues.iter_mut().zip(purposes(session.features));
        if self.held.take().is_some()
            && let Some((Some(queue), _)) = queues.find(|(_, it)| *it == Purpose::Statistics)
        {
            queue.put_back(1);
        }
        outcome
    }
}

/// Of each queue in turn. Drivers leave no gap for a queue whose feature they lack.
fn purposes(features: u64) -> impl Iterator<Item = Purpose> {
    let optional = [
        (STATISTICS, Purpose::Statistics),
        (PAGE_REPORTING, Purpose::Report),
    ];
    let agreed = optional
        .into_iter()
        .filter(move |(feature, _)| features & feature != 0);
    [Purpose::Inflate, Purpose::Deflate]
        .into_iter()
        .chain(agreed.map(|(_, purpose)| purpose))
}

/// What is not RAM is passed over. A page that the host keeps does the guest no harm.
fn discard(memory: &Memory, address: u64, length: usize) {
    if let Some(region) = memory.find_region(GuestAddress(address)) {
        let start = (address - region.start_addr().0) as usize;
        let host = region.deref().bitmap().host_memory();
        _ = host.discard(start..start + length);
    }
}
