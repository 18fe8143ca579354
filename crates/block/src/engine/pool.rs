//! Worker threads for blocking I/O. They start when first needed, and sleep without a timeout.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{EventfdFlags, eventfd};

use super::Job;
use super::batch::{Write, WriteBatch};
use crate::Operation;

const MAX_WORKERS: usize = 16;

pub(super) struct Pool {
    name: String,
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    /// Since the last turn.
    gathered: Vec<WriteBatch>,
}

struct PoolState {
    backlog: Mutex<JobQueue>,
    work: Condvar,
    done: Mutex<Vec<(Job, io::Result<()>)>>,
    /// Rung when `done` stops being empty.
    doorbell: OwnedFd,
}

#[derive(Default)]
struct JobQueue {
    tasks: VecDeque<Task>,
    /// For each file that has a batch queued or running, those that wait for it. They would only
    /// fight over the file's lock.
    later_batches: BTreeMap<RawFd, VecDeque<WriteBatch>>,
    running: usize,
    closed: bool,
}

enum Task {
    One(Job),
    Batch(WriteBatch),
}

impl Pool {
    pub fn new(name: &str) -> io::Result<Self> {
        Ok(Self {
            name: name.into(),
            shared: Arc::new(PoolState {
                backlog: Mutex::default(),
                work: Condvar::new(),
                done: Mutex::default(),
                doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            }),
            workers: Vec::new(),
            gathered: Vec::new(),
        })
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.shared.doorbell.as_fd()
    }

    pub fn submit(&mut self, job: Job) {
        self.start(Task::One(job));
    }

    /// Keeps the write until [`Self::start_batches`].
    pub fn gather(&mut self, write: Write) {
        let last = self.gathered.iter_mut().rfind(|it| it.file == write.file());
        match last.filter(|batch| batch.has_room_for(&write)) {
            Some(batch) => batch.push(write),
            None => self.gathered.push(WriteBatch::new(write)),
        }
    }

    pub fn start_batches(&mut self) {
        if self.gathered.is_empty() {
            return;
        }
        for batch in std::mem::take(&mut self.gathered) {
            batch.mark();
            let mut backlog = self.shared.backlog.lock();
            if let Some(later) = backlog.later_batches.get_mut(&batch.file) {
                let apart = match later.back_mut() {
                    Some(last) => last.join(batch),
                    None => Some(batch),
                };
                later.extend(apart);
            } else {
                drop(backlog);
                self.start(Task::Batch(batch));
            }
        }
    }

    /// Whether a worker has a batch to go on with after the one that it is making.
    pub fn has_batches_waiting(&self) -> bool {
        let backlog = self.shared.backlog.lock();
        backlog.later_batches.values().any(|it| !it.is_empty())
    }

    fn start(&mut self, task: Task) {
        let demand = {
            let backlog = self.shared.backlog.lock();
            backlog.tasks.len() + backlog.running + 1
        };
        if self.workers.len() < demand.min(MAX_WORKERS) {
            let shared = Arc::clone(&self.shared);
            let name = format!("{}-io{}", self.name, self.workers.len());
            match thread::Builder::new()
                .name(name)
                .spawn(move || shared.serve())
            {
                Ok(worker) => self.workers.push(worker),
                Err(error) if self.workers.is_empty() => {
                    let cause = format!("no I/O thread could start: {error}; raise the task limit");
                    let fail = |job| (job, Err(io::Error::other(cause.clone())));
                    return match task {
                        Task::One(job) => self.shared.report([fail(job)]),
                        Task::Batch(batch) => self.shared.report(batch.into_jobs().map(fail)),
                    };
                }
                // The workers that exist will get to it.
                Err(_) => {}
            }
        }
        let mut backlog = self.shared.backlog.lock();
        if let Task::Batch(batch) = &task {
            backlog.later_batches.insert(batch.file, VecDeque::new());
        }
        backlog.tasks.push_back(task);
        drop(backlog);
        self.shared.work.notify_one();
    }

    pub fn collect(&self, mut finish: impl FnMut(Job, io::Result<()>)) {
        for (job, result) in self.shared.done.lock().drain(..) {
            finish(job, result);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.backlog.lock().closed = true;
        self.shared.work.notify_all();
        for worker in self.workers.drain(..) {
            // A worker's panic has been reported already.
            let _ = worker.join();
        }
    }
}

impl PoolState {
    fn serve(&self) {
        let mut backlog = self.backlog.lock();
        loop {
            match backlog.tasks.pop_front() {
                Some(Task::One(job)) => self.run_one(job, &mut backlog),
                Some(Task::Batch(batch)) => self.run_batch(batch, &mut backlog),
                None if backlog.closed => return,
                None => self.work.wait(&mut backlog),
            }
        }
    }

    fn run_one(&self, mut job: Job, backlog: &mut MutexGuard<'_, JobQueue>) {
        backlog.running += 1;
        let result = MutexGuard::unlocked(backlog, || {
            if !job.image.host().tap.admit(&job.operation) {
                // Or the mirror would copy again what has not changed.
                job.operation = Operation::Discard { ranges: Vec::new() };
                return Ok(());
            }
            // SAFETY: `Engine::submit` dropped empty segments, and its caller vouches for the
            // memory until the job is reported.
            unsafe { job.image.execute(&job.operation, &mut job.segments) }
        });
        // Before reporting, or the next request would seem to need another worker.
        backlog.running -= 1;
        MutexGuard::unlocked(backlog, || self.report([(job, result)]));
    }

    fn run_batch(&self, batch: WriteBatch, backlog: &mut MutexGuard<'_, JobQueue>) {
        let file = batch.file;
        backlog.running += 1;
        let outcomes = MutexGuard::unlocked(backlog, || batch.run());
        backlog.running -= 1;
        // Before reporting, after which the descriptor may be another file's.
        match (backlog.later_batches.get_mut(&file)).and_then(VecDeque::pop_front) {
            Some(next) => backlog.tasks.push_back(Task::Batch(next)),
            None => _ = backlog.later_batches.remove(&file),
        }
        MutexGuard::unlocked(backlog, || self.report(outcomes));
    }

    fn report(&self, outcomes: impl IntoIterator<Item = (Job, io::Result<()>)>) {
        let mut done = self.done.lock();
        let first = done.is_empty();
        done.extend(outcomes);
        drop(done);
        if first {
            // Fails only when the count is full, after 2^64 writes.
            let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }
}
