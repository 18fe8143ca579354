//! Counts and latencies of the requests that reach the host's storage.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use stent_block::Operation;

use super::{Disk, DiskQueue, LATENCY_BUCKETS, Requests, latency_bucket};
use crate::virtio::scsi::MAX_REQUEST_QUEUES;

const READ: usize = 0;
const WRITE: usize = 1;
const FLUSH: usize = 2;
const OTHER: usize = 3;

/// One thread's counts for a queue or for a disk. Only that thread writes them, so that takes no
/// locked instruction.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(crate) struct DiskLoad {
    kinds: [Counts; OTHER + 1],
}

#[derive(Debug, Default)]
struct Counts {
    in_flight: AtomicU64,
    /// When one last ended, or began with none before it.
    moved_ns: AtomicU64,
    failures: AtomicU64,
    bytes: AtomicU64,
    latency_ns: AtomicU64,
    latencies: [AtomicU64; LATENCY_BUCKETS],
}

impl DiskLoad {
    fn add_to(&self, disk: &mut Disk) {
        let sums = [
            &mut disk.reads,
            &mut disk.writes,
            &mut disk.flushes,
            &mut disk.others,
        ];
        for (sum, counts) in sums.into_iter().zip(&self.kinds) {
            disk.in_flight += get(&counts.in_flight);
            let latencies: Vec<_> = counts.latencies.iter().map(get).collect();
            sum.add(&Requests {
                count: latencies.iter().sum(),
                failures: get(&counts.failures),
                bytes: get(&counts.bytes),
                latency_ns: get(&counts.latency_ns),
                latencies,
            });
        }
    }

    pub(super) fn read(&self, name: &str) -> DiskQueue {
        let mut counts = Disk::default();
        self.add_to(&mut counts);
        counts.summary(name)
    }
}

/// A disk's counts, over the threads of its controller.
#[derive(Debug)]
pub(crate) struct DiskMeter {
    threads: [OnceLock<Box<DiskLoad>>; MAX_REQUEST_QUEUES as usize],
    throttled: AtomicU64,
}

impl Default for DiskMeter {
    fn default() -> Self {
        Self {
            threads: [const { OnceLock::new() }; _],
            throttled: AtomicU64::new(0),
        }
    }
}

impl DiskMeter {
    pub fn of_thread(&self, thread: usize) -> &DiskLoad {
        self.threads[thread].get_or_init(Box::default)
    }

    pub fn count_throttled(&self) {
        self.throttled.fetch_add(1, Ordering::Relaxed);
    }

    /// The longest that any kind of request has waited with none of its kind ending. A frozen file
    /// system still answers reads.
    pub(super) fn silence(&self) -> Duration {
        let loads = self.threads.iter().filter_map(OnceLock::get);
        let kinds = loads.flat_map(|load| &load.kinds);
        let waiting = kinds.filter(|it| it.in_flight.load(Ordering::Acquire) != 0);
        let since = waiting.map(|it| get(&it.moved_ns)).min();
        let silence = since.map(|it| nanoseconds(Instant::now()).saturating_sub(it));
        Duration::from_nanos(silence.unwrap_or_default())
    }

    pub(crate) fn read(&self) -> Disk {
        let mut disk = Disk {
            throttled: get(&self.throttled),
            ..Disk::default()
        };
        // So that even an unused disk has every bucket.
        DiskLoad::default().add_to(&mut disk);
        let loads = self.threads.iter().filter_map(OnceLock::get);
        loads.for_each(|load| load.add_to(&mut disk));
        disk
    }
}

/// A request that the host has. It counts for its queue and for its disk.
pub(crate) struct Pending {
    kind: usize,
    bytes: usize,
    since: Instant,
}

impl Pending {
    /// The caller gives the time, so that one reading of the clock can serve a batch.
    pub fn begin(loads: [&DiskLoad; 2], operation: &Operation, bytes: usize, now: Instant) -> Self {
        let (kind, bytes) = match operation {
            Operation::Read { .. } => (READ, bytes),
            Operation::Write { .. } => (WRITE, bytes),
            Operation::Flush => (FLUSH, 0),
            _ => (OTHER, 0),
        };
        for counts in loads.map(|load| &load.kinds[kind]) {
            if get(&counts.in_flight) == 0 {
                counts.moved_ns.store(nanoseconds(now), Ordering::Relaxed);
            }
            (counts.in_flight).store(get(&counts.in_flight) + 1, Ordering::Release);
        }
        Self {
            kind,
            bytes,
            since: now,
        }
    }

    pub fn end(self, loads: [&DiskLoad; 2], succeeded: bool, now: Instant) {
        let latency = now.duration_since(self.since);
        let (bucket, moved) = (latency_bucket(latency), nanoseconds(now));
        for load in loads {
            let counts = &load.kinds[self.kind];
            match succeeded {
                true => add(&counts.bytes, self.bytes as u64),
                false => add(&counts.failures, 1),
            }
            add(&counts.latency_ns, latency.as_nanos() as u64);
            add(&counts.latencies[bucket], 1);
            add(&counts.in_flight, 1u64.wrapping_neg());
            counts.moved_ns.store(moved, Ordering::Relaxed);
        }
    }
}

/// Since the process's first request.
fn nanoseconds(time: Instant) -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    time.duration_since(*START.get_or_init(|| time)).as_nanos() as u64
}

fn get(counter: &AtomicU64) -> u64 {
    counter.load(Ordering::Relaxed)
}

fn add(counter: &AtomicU64, amount: u64) {
    counter.store(get(counter).wrapping_add(amount), Ordering::Relaxed);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_count_by_kind_and_outcome() {
        let (queue, meter, start) = (DiskLoad::default(), DiskMeter::default(), Instant::now());
        let run = |thread, operation, succeeded, microseconds| {
            let loads = [&queue, meter.of_thread(thread)];
            let end = start + Duration::from_micros(microseconds);
            Pending::begin(loads, operation, 4096, start).end(loads, succeeded, end);
        };
        let read = Operation::Read { offset: 0 };
        run(0, &read, true, 3);
        run(5, &read, false, 100);
        run(0, &Operation::Flush, true, 100);
        Pending::begin([&queue, meter.of_thread(1)], &read, 4096, start);

        let mut latencies = vec![0; LATENCY_BUCKETS];
        (latencies[2], latencies[7]) = (1, 2);
        let expected = DiskQueue {
            name: "queue".into(),
            reads: 2,
            others: 1,
            failures: 1,
            read_bytes: 4096,
            in_flight: 1,
            latency_ns: 203_000,
            latencies,
            ..DiskQueue::default()
        };
        assert_eq!(queue.read("queue"), expected);
        let disk = meter.read();
        assert_eq!(disk.summary("queue"), expected);
        assert_eq!((disk.reads.latency_ns, disk.reads.failures), (103_000, 1));
        assert_eq!((disk.flushes.count, disk.flushes.latencies[7]), (1, 1));
    }
}
