//! The counts of disks, cards and threads. Other releases of stent read them as JSON, so a field
//! keeps its name and meaning.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Bucket N counts the latencies under 2^N microseconds. The last counts all the rest.
pub const LATENCY_BUCKETS: usize = 26;

pub fn latency_bucket(latency: Duration) -> usize {
    let bits = u128::BITS - latency.as_micros().leading_zeros();
    (bits as usize).min(LATENCY_BUCKETS - 1)
}

/// A disk on either controller, since it was attached. Only commands that reach the host's storage
/// count.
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
    /// See [`LATENCY_BUCKETS`].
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thread {
    /// Such as `vcpu0` or `scsi1`.
    pub role: String,
    pub id: u32,
    pub scheduling: Option<Scheduling>,
}

/// A network card, as the guest sees its directions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    pub mac: String,
    pub received_packets: u64,
    pub received_bytes: u64,
    pub sent_packets: u64,
    pub sent_bytes: u64,
}

/// Linux, `Documentation/scheduler/sched-stats.rst`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scheduling {
    pub running_ns: u64,
    /// Time on a run queue, ready but without a CPU.
    pub waiting_ns: u64,
    /// How often it was given a CPU.
    pub turns: u64,
}

impl Scheduling {
    /// Of one of this process's threads.
    pub fn of_thread(id: u32) -> Option<Self> {
        // Reading to the end would ask for the file's size, which the monitor's role may not.
        let mut file = File::open(format!("/proc/self/task/{id}/schedstat")).ok()?;
        let mut bytes = [0; 64];
        let length = file.read(&mut bytes).ok()?;
        let text = str::from_utf8(&bytes[..length]).ok()?;
        let mut numbers = text.split_whitespace().map(|word| word.parse().ok());
        let found = Self {
            running_ns: numbers.next()??,
            waiting_ns: numbers.next()??,
            turns: numbers.next()??,
        };
        // A kernel that isn't counting prints zeros.
        (found.turns != 0).then_some(found)
    }
}

/// A virtio-scsi request queue or a SATA port. Only commands that reach the host's storage count.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DiskQueue {
    pub name: String,
    pub reads: u64,
    pub writes: u64,
    /// Flushes, discards and the like.
    pub others: u64,
    /// These count as reads, writes or others too, but move no bytes.
    pub failures: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub in_flight: u64,
    /// The time that the host took over each request, summed.
    pub latency_ns: u64,
    /// See [`LATENCY_BUCKETS`].
    pub latencies: Vec<u64>,
}
