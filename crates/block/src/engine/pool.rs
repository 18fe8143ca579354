//! Worker threads for blocking I/O. They start when first needed, and sleep without a timeout.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{EventfdFlags, eventfd};

use super::Job;

const MAX_WORKERS: usize = 16;

pub(super) struct Pool {
    name: String,
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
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
    jobs: VecDeque<Job>,
    running: usize,
    closed: bool,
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
        })
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.shared.doorbell.as_fd()
    }

    pub fn submit(&mut self, job: Job) {
        let demand = {
            let backlog = self.shared.backlog.lock();
            backlog.jobs.len() + backlog.running + 1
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
                    return self.shared.report(job, Err(io::Error::other(cause)));
                }
                // The workers that exist will get to it.
                Err(_) => {}
            }
        }
        self.shared.backlog.lock().jobs.push_back(job);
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
            if let Some(mut job) = backlog.jobs.pop_front() {
                backlog.running += 1;
                let result = MutexGuard::unlocked(&mut backlog, || {
                    // SAFETY: `Engine::submit` dropped empty segments, and its caller vouches for
                    // the memory until the job is reported.
                    unsafe { job.image.execute(&job.operation, &mut job.segments) }
                });
                // Before reporting, or the next request would seem to need another worker.
                backlog.running -= 1;
                MutexGuard::unlocked(&mut backlog, || self.report(job, result));
            } else if backlog.closed {
                return;
            } else {
                self.work.wait(&mut backlog);
            }
        }
    }

    fn report(&self, job: Job, result: io::Result<()>) {
        let mut done = self.done.lock();
        done.push((job, result));
        let first = done.len() == 1;
        drop(done);
        if first {
            // Fails only when the count is full, after 2^64 writes.
            let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }
}
