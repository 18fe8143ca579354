//! Waiting, without blocking, until every thread has finished the commands sent so far.
//!
//! The leader starts a round. Each thread then takes what its queues hold, and passes the round
//! once all that it has taken is complete. Later commands flow meanwhile.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::bus::Doorbell;

/// The thread that starts rounds.
pub(super) const LEADER: usize = 0;

pub(super) struct Barrier {
    round: AtomicU64,
    threads: Vec<Member>,
}

struct Member {
    doorbell: Doorbell,
    passed: AtomicU64,
}

impl Barrier {
    pub fn new(threads: usize) -> io::Result<Self> {
        let member = |_| {
            Ok(Member {
                doorbell: Doorbell::new()?,
                passed: AtomicU64::new(0),
            })
        };
        Ok(Self {
            round: AtomicU64::new(0),
            threads: (0..threads).map(member).collect::<io::Result<_>>()?,
        })
    }

    /// Rings when a round starts and, for the leader, when a thread passes it.
    pub fn doorbell(&self, thread: usize) -> BorrowedFd<'_> {
        self.threads[thread].doorbell.as_fd()
    }

    pub fn start_round(&self) {
        self.round.fetch_add(1, Ordering::AcqRel);
        for thread in &self.threads {
            thread.doorbell.ring();
        }
    }

    pub fn round(&self) -> u64 {
        self.round.load(Ordering::Acquire)
    }

    pub fn pass(&self, thread: usize, round: u64) {
        self.threads[thread].passed.store(round, Ordering::Release);
        self.wake_leader();
    }

    pub fn wake_leader(&self) {
        self.threads[LEADER].doorbell.ring();
    }

    pub fn all_have_passed(&self) -> bool {
        let round = self.round();
        self.threads
            .iter()
            .all(|thread| thread.passed.load(Ordering::Acquire) == round)
    }
}
