//! Cached writes that follow each other in a file, made as one.
//!
//! Some file systems, ext4 among them, pass each cached write to a kernel worker, which does them
//! one by one and wakes us after each. A run takes one wake-up, and the guest one interrupt.

use std::iter;

use super::Job;
use crate::Segment;
use crate::operation::total_length;
use crate::raw::IOV_MAX;

/// The first write's answer waits for the last, so this is about a millisecond of copying.
const MOST_BYTES: u64 = 4 << 20;

pub(super) struct WriteRun {
    /// All but the first.
    jobs: Vec<Job>,
    /// Of all, the first included.
    segments: Vec<Segment>,
    bytes: u64,
}

impl WriteRun {
    pub fn after(first: &Job) -> Self {
        Self {
            jobs: Vec::new(),
            segments: first.segments.clone(),
            bytes: total_length(&first.segments),
        }
    }

    pub fn has_room_for(&self, job: &Job) -> bool {
        self.segments.len() + job.segments.len() <= IOV_MAX
            && self.bytes + total_length(&job.segments) <= MOST_BYTES
    }

    /// Returns the whole run's segments, which stay in place until the next push.
    pub fn push(&mut self, job: Job) -> &[Segment] {
        self.bytes += total_length(&job.segments);
        self.segments.extend(&job.segments);
        self.jobs.push(job);
        &self.segments
    }

    /// Gives each job the count of its own bytes that were written. One that falls short is made
    /// again by itself, and so finds its own error.
    pub fn divide(self, first: Job, result: i32) -> impl Iterator<Item = (Job, i32)> {
        let mut left = result.max(0);
        iter::once(first).chain(self.jobs).map(move |job| {
            let own = left.min(total_length(&job.segments).try_into().unwrap_or(i32::MAX));
            left -= own;
            (job, own)
        })
    }
}
