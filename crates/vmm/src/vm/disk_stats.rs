//! Each disk's counts and latencies, for the VM's owner.

use std::time::Duration;

use stent_registry::{Disk, Requests};

use crate::Vm;

/// What a disk has asked of the host's storage since it was attached.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskStats {
    /// What the guest knows the disk by.
    pub serial: String,
    /// The guest's reads.
    pub reads: RequestStats,
    /// Its writes.
    pub writes: RequestStats,
    /// Its flushes.
    pub flushes: RequestStats,
    /// Its discards, fills and the like.
    pub others: RequestStats,
    /// How many requests the host has now.
    pub in_flight: u64,
    /// How many have had to wait for the disk's limits.
    pub throttled: u64,
}

/// A disk's finished requests of one kind. Each attempt at a request counts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RequestStats {
    /// How many there were.
    pub count: u64,
    /// How many of them the host failed.
    pub failures: u64,
    /// What the rest read or wrote.
    pub bytes: u64,
    /// The time that the host took over them, summed. A wait for a limit is no part of it.
    pub latency: Duration,
    /// Rising bounds, each with the number of requests that it was the first to exceed. The last
    /// is [`Duration::MAX`].
    pub histogram: Vec<(Duration, u64)>,
}

impl Vm {
    /// The counts of each disk, on either controller. After the VM has ended, they are its last.
    pub fn disk_stats(&self) -> Vec<DiskStats> {
        let convert = |disk: Disk| DiskStats {
            serial: disk.serial,
            reads: requests(disk.reads),
            writes: requests(disk.writes),
            flushes: requests(disk.flushes),
            others: requests(disk.others),
            in_flight: disk.in_flight,
            throttled: disk.throttled,
        };
        let disks = self.overview().activity.disks();
        disks.into_iter().map(convert).collect()
    }
}

fn requests(counts: Requests) -> RequestStats {
    let finite = (0..counts.latencies.len() - 1).map(|power| Duration::from_micros(1 << power));
    RequestStats {
        count: counts.count,
        failures: counts.failures,
        bytes: counts.bytes,
        latency: Duration::from_nanos(counts.latency_ns),
        histogram: finite
            .chain([Duration::MAX])
            .zip(counts.latencies)
            .collect(),
    }
}
