//! The event loop's half of an I/O thread: runs requests, and waits for them and for doorbells.
//!
//! With io_uring, one system call per [`Engine::turn`] submits the new reads and writes, collects
//! the finished ones and sleeps. Whatever takes more than one call (flushes, discards, misaligned
//! or short transfers) goes to worker threads, as does everything where the host forbids io_uring.
//! So do cached writes, in batches, unless their file system lets io_uring make them at once.

#![expect(
    unsafe_code,
    reason = "the kernel and other threads use submitted memory"
)]

mod batch;
mod overdue;
mod poller;
mod pool;
mod reserve;
mod ring;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::operation::total_length;
use crate::{Image, IoError, Operation, Segment};
use batch::Write;
pub use overdue::OVERDUE;
use overdue::Watchdog;
use poller::Poller;
use pool::Pool;
use ring::Ring;

/// `epoll_wait` counts milliseconds in 31 bits.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(1 << 20);
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// How an [`Engine`] runs reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    IoUring,
    Threads,
}

/// What an [`Engine::turn`] found.
#[derive(Debug)]
pub enum Event {
    /// A watched eventfd was written, once or more.
    Doorbell { token: u64 },
    /// A request is over, and its memory is the submitter's again.
    Done {
        token: u64,
        result: Result<(), IoError>,
    },
}

struct Job {
    token: u64,
    /// The watchdog's.
    period: u64,
    image: Image,
    operation: Operation,
    segments: Vec<Segment>,
    /// That of the segments, which running the job may use up.
    length: u64,
}

/// What a [`Waiter`] woke for.
enum Wake {
    /// The doorbell at this index rang.
    Doorbell(usize),
    Done(Job, io::Result<()>),
    /// The job needs more than one system call after all.
    Unfinished(Job),
}

enum Waiter {
    Ring(Box<Ring>),
    Poller(Poller),
}

/// One thread's I/O. It may move to that thread, but not after its first turn.
///
/// Dropping it waits for the requests in flight.
pub struct Engine {
    waiter: Waiter,
    pool: Pool,
    /// Each eventfd with its token. The pool's own has none.
    doorbells: Vec<(OwnedFd, Option<u64>)>,
    /// Requests that ended before they began.
    refused: Vec<(Job, io::Error)>,
    wakes: Vec<Wake>,
    /// Segment lists of finished jobs, so that a steady load allocates nothing.
    spare_segments: Vec<Vec<Segment>>,
    in_flight: usize,
    watchdog: Watchdog,
}

impl Engine {
    /// An engine on io_uring if the host allows it. Its workers are named `NAME-io0` and so on.
    pub fn new(name: &str) -> io::Result<Self> {
        Self::with_backend(name, Backend::IoUring).or_else(|error| {
            tracing::debug!("{name} uses threads, as io_uring is unavailable: {error}");
            Self::with_backend(name, Backend::Threads)
        })
    }

    pub fn with_backend(name: &str, backend: Backend) -> io::Result<Self> {
        let mut engine = Self {
            waiter: match backend {
                Backend::IoUring => Waiter::Ring(Box::new(Ring::new()?)),
                Backend::Threads => Waiter::Poller(Poller::new()?),
            },
            pool: Pool::new(name)?,
            doorbells: Vec::new(),
            refused: Vec::new(),
            wakes: Vec::new(),
            spare_segments: Vec::new(),
            in_flight: 0,
            watchdog: Watchdog::new(),
        };
        engine.add_doorbell(engine.pool.doorbell().try_clone_to_owned()?, None)?;
        Ok(engine)
    }

    pub fn backend(&self) -> Backend {
        match self.waiter {
            Waiter::Ring(_) => Backend::IoUring,
            Waiter::Poller(_) => Backend::Threads,
        }
    }

    /// Reports writes to `eventfd` from now on. Nobody should read it: its 64-bit count can't fill
    /// up, and leaving it saves a system call per kick.
    pub fn watch(&mut self, eventfd: BorrowedFd<'_>, token: u64) -> io::Result<()> {
        self.add_doorbell(eventfd.try_clone_to_owned()?, Some(token))
    }

    fn add_doorbell(&mut self, eventfd: OwnedFd, token: Option<u64>) -> io::Result<()> {
        let index = self.doorbells.len();
        match &mut self.waiter {
            Waiter::Ring(ring) => ring.watch(&eventfd, index),
            Waiter::Poller(poller) => poller.watch(&eventfd, index)?,
        }
        self.doorbells.push((eventfd, token));
        Ok(())
    }

    /// Has a waiting turn call `alarm` every few seconds, while a request is taking that long.
    pub fn on_delay(&mut self, alarm: impl FnMut() + Send + 'static) {
        self.watchdog.alarm = Box::new(alarm);
    }

    /// How many submitted requests have not been reported as done.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Whether writes are queued for a worker that is busy, and may need the caller's processor.
    pub fn has_backlog(&self) -> bool {
        self.pool.has_batches_waiting()
    }

    /// Queues a request, which the coming turns start. Exactly one [`Event::Done`] follows.
    /// Requests run in no particular order.
    ///
    /// # Safety
    ///
    /// Until that event, or until the engine has been dropped, the segments must stay mapped (and
    /// writable, for a read), and no Rust reference may point into them.
    pub unsafe fn submit(
        &mut self,
        image: &Image,
        operation: Operation,
        segments: impl IntoIterator<Item = Segment>,
        token: u64,
    ) {
        let mut list = self.spare_segments.pop().unwrap_or_default();
        for segment in segments.into_iter().filter(|segment| segment.length != 0) {
            match list.last_mut() {
                Some(last) if last.address.wrapping_add(last.length) == segment.address => {
                    last.length += segment.length;
                }
                _ => list.push(segment),
            }
        }
        let length = total_length(&list);
        let checked = image.validate(&operation, length);
        let job = Job {
            token,
            period: self.watchdog.begin(),
            image: image.clone(),
            operation,
            segments: list,
            length,
        };
        self.in_flight += 1;
        if let Err(error) = checked {
            return self.refused.push((job, error));
        }
        let job = match Write::of(job) {
            // It is marked with its batch.
            Ok(write) => return self.pool.gather(write),
            Err(job) => job,
        };
        image.mark(&job.operation, length);
        match &mut self.waiter {
            Waiter::Ring(ring) => {
                if let Some(declined) = ring.offer(job) {
                    self.pool.submit(declined);
                }
            }
            Waiter::Poller(_) => self.pool.submit(job),
        }
    }

    /// Starts what was submitted and appends what has happened to `events`. With `wait`, first
    /// sleeps until something happens; even so there may be nothing to report. Without, it is cheap
    /// enough to poll with: on io_uring, a turn with nothing to do makes no system call.
    pub fn turn(&mut self, wait: bool, events: &mut Vec<Event>) -> io::Result<()> {
        self.turn_within((!wait).then_some(Duration::ZERO), events)
    }

    /// A turn that waits, but not past `deadline`.
    pub fn turn_until(&mut self, deadline: Instant, events: &mut Vec<Event>) -> io::Result<()> {
        let left = deadline.saturating_duration_since(Instant::now());
        self.turn_within(Some(left.min(LONGEST_TIMEOUT)), events)
    }

    fn turn_within(
        &mut self,
        mut timeout: Option<Duration>,
        events: &mut Vec<Event>,
    ) -> io::Result<()> {
        self.pool.start_batches();
        if !self.refused.is_empty() {
            timeout = Some(Duration::ZERO);
        } else if self.in_flight > 0 && timeout != Some(Duration::ZERO) {
            let limit = self.watchdog.look();
            timeout = Some(timeout.map_or(limit, |it| it.min(limit)));
        }
        match &mut self.waiter {
            Waiter::Ring(ring) => ring.turn(timeout, &mut self.wakes)?,
            Waiter::Poller(poller) => poller.turn(timeout, &mut self.wakes)?,
        }
        let mut finish = |mut job: Job, result: io::Result<()>| {
            job.segments.clear();
            job.segments.shrink_to(Segment::KEPT);
            self.spare_segments.push(job.segments);
            self.in_flight -= 1;
            self.watchdog.end(job.period);
            Event::Done {
                token: job.token,
                result: result.map_err(|cause| job.image.error(&job.operation, cause)),
            }
        };
        for (job, error) in self.refused.drain(..) {
            events.push(finish(job, Err(error)));
        }
        let mut finish = |job: Job, result| {
            job.image.host().tap.note(&job.operation, job.length);
            finish(job, result)
        };
        for wake in self.wakes.drain(..) {
            match wake {
                Wake::Done(job, result) => events.push(finish(job, result)),
                Wake::Unfinished(job) => self.pool.submit(job),
                Wake::Doorbell(index) => match self.doorbells[index].1 {
                    Some(token) => events.push(Event::Doorbell { token }),
                    None => self
                        .pool
                        .collect(|job, result| events.push(finish(job, result))),
                },
            }
        }
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let mut events = Vec::new();
        while self.in_flight > 0 {
            events.clear();
            match (self.turn(true, &mut events), &self.waiter) {
                (Ok(()), _) => {}
                // The kernel may yet write to the submitter's memory.
                (Err(_), Waiter::Ring(ring)) if ring.is_enabled => std::thread::sleep(RETRY_DELAY),
                // The pool waits for its own.
                (Err(_), _) => return,
            }
        }
    }
}
