//! Locks on ranges of clusters, so that writes to different ones allocate at the same time.

use std::ops::Range;

use parking_lot::{Condvar, Mutex};

#[derive(Debug, Default)]
pub(super) struct Busy {
    ranges: Mutex<Vec<Range<u64>>>,
    freed: Condvar,
}

pub(super) struct Claim<'a>(&'a Busy, Range<u64>);

impl Busy {
    /// A thread has one claim on an image at a time.
    pub fn claim(&self, range: Range<u64>) -> Claim<'_> {
        let mut ranges = self.ranges.lock();
        while (ranges.iter()).any(|other| other.start < range.end && range.start < other.end) {
            self.freed.wait(&mut ranges);
        }
        ranges.push(range.clone());
        Claim(self, range)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.ranges.lock().retain(|range| *range != self.1);
        self.0.freed.notify_all();
    }
}
