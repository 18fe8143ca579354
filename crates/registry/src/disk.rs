//! What a VM tells of each disk. Only commands that reach the host's storage count.

use serde::{Deserialize, Serialize};

use crate::DiskQueue;

/// A disk on either controller, since it was attached.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    /// Unique within its VM.
    pub serial: String,
    pub path: String,
    pub reads: Requests,
    pub writes: Requests,
    pub flushes: Requests,
    /// Discards, fills and the like.
    pub others: Requests,
    pub in_flight: u64,
    /// How many requests have had to wait for the disk's limits.
    pub throttled: u64,
}

/// The finished requests of one kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Requests {
    /// The sum of `latencies`. Each attempt at a request counts.
    pub count: u64,
    /// The host failed these, and they moved no bytes.
    pub failures: u64,
    pub bytes: u64,
    /// The time that the host took, summed. A wait for the disk's limits is no part of it.
    pub latency_ns: u64,
    /// See [`LATENCY_BUCKETS`](crate::LATENCY_BUCKETS).
    pub latencies: Vec<u64>,
}

impl Requests {
    pub fn add(&mut self, other: &Self) {
        let buckets = self.latencies.len().max(other.latencies.len());
        self.latencies.resize(buckets, 0);
        let totals = [
            (&mut self.count, &other.count),
            (&mut self.failures, &other.failures),
            (&mut self.bytes, &other.bytes),
            (&mut self.latency_ns, &other.latency_ns),
        ];
        for (sum, more) in (self.latencies.iter_mut().zip(&other.latencies)).chain(totals) {
            *sum = sum.saturating_add(*more);
        }
    }
}

impl Disk {
    /// The counts in a queue's form, which has one histogram for all kinds.
    pub fn summary(&self, name: &str) -> DiskQueue {
        let mut all = self.reads.clone();
        for kind in [&self.writes, &self.flushes, &self.others] {
            all.add(kind);
        }
        DiskQueue {
            name: name.into(),
            reads: self.reads.count,
            writes: self.writes.count,
            others: self.flushes.count.saturating_add(self.others.count),
            failures: all.failures,
            read_bytes: self.reads.bytes,
            written_bytes: self.writes.bytes,
            in_flight: self.in_flight,
            latency_ns: all.latency_ns,
            latencies: all.latencies,
        }
    }
}
