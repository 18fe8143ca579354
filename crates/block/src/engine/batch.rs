//! The cached writes of one turn to one file, which a worker makes in order and reports together.
//!
//! Given to io_uring, each would go to a kernel worker and wake us by itself, which costs about as
//! much as a small write. A batch takes one wake-up each way, and the guest one interrupt.

use std::io;
use std::os::fd::RawFd;

use super::Job;
use crate::{Operation, Segment};

/// The first write's answer waits for the last, so this is about a millisecond of copying.
const MOST_BYTES: u64 = 4 << 20;
/// Batches that wait are joined up to so many writes, which leaves the guest others to renew.
const MOST_JOINED: usize = 16;

pub(super) struct WriteBatch {
    pub file: RawFd,
    writes: Vec<Write>,
    bytes: u64,
}

pub(super) struct Write {
    job: Job,
    file: RawFd,
    /// In the file, not the disk.
    start: u64,
    length: u64,
}

impl Write {
    /// Hands the job back, unless it is a plain copy into the page cache.
    pub fn of(job: Job) -> Result<Self, Job> {
        let (raw, length) = (job.image.raw(), job.length);
        let is_plain = matches!(job.operation, Operation::Write { fua: false, .. });
        if is_plain
            && raw.batches_writes()
            && let Some(route) = job.image.route(&job.operation, length)
        {
            let (file, start) = (raw.fd(), route.offset);
            return Ok(Self {
                job,
                file,
                start,
                length,
            });
        }
        Err(job)
    }

    pub fn file(&self) -> RawFd {
        self.file
    }
}

impl WriteBatch {
    pub fn new(first: Write) -> Self {
        Self {
            file: first.file,
            bytes: first.length,
            writes: vec![first],
        }
    }

    pub fn has_room_for(&self, write: &Write) -> bool {
        self.bytes + write.length <= MOST_BYTES
    }

    pub fn push(&mut self, write: Write) {
        self.bytes += write.length;
        self.writes.push(write);
    }

    /// Comes before the batch is started. A large disk's bits are seldom in the cache, and one miss
    /// after another would take 3% of the writes' time.
    pub fn mark(&self) {
        for Write { job, .. } in &self.writes {
            job.image.mark(&job.operation, job.length);
        }
    }

    /// Hands `next` back, unless it has become part of this one.
    pub fn join(&mut self, mut next: Self) -> Option<Self> {
        let count = self.writes.len() + next.writes.len();
        if count > MOST_JOINED || self.bytes + next.bytes > MOST_BYTES {
            return Some(next);
        }
        self.bytes += next.bytes;
        self.writes.append(&mut next.writes);
        None
    }

    /// Makes the writes. Those that follow each other in the file are made as one.
    pub fn run(self) -> impl Iterator<Item = (Job, io::Result<()>)> {
        let (mut results, mut segments) = (Vec::with_capacity(self.writes.len()), Vec::new());
        let follows = |one: &Write, next: &Write| one.start + one.length == next.start;
        for run in self.writes.chunk_by(follows) {
            if run.len() > 1 && store(run, &mut segments).is_ok() {
                results.extend(run.iter().map(|_| Ok(())));
            } else {
                // Each finds its own error, and repeating a part that was done is harmless.
                results.extend(run.chunks(1).map(|one| store(one, &mut segments)));
            }
        }
        self.into_jobs().zip(results)
    }

    pub fn into_jobs(self) -> impl Iterator<Item = Job> {
        self.writes.into_iter().map(|it| it.job)
    }
}

fn store(run: &[Write], segments: &mut Vec<Segment>) -> io::Result<()> {
    segments.clear();
    for write in run {
        segments.extend_from_slice(&write.job.segments);
    }
    let (offset, fua) = (run[0].start, false);
    let raw = run[0].job.image.raw();
    // SAFETY: `Engine::submit` dropped empty segments, and its caller vouches for the memory until
    // the jobs are reported.
    unsafe { raw.run(&Operation::Write { offset, fua }, segments) }
}
