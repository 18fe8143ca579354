//! A disk workload that checks its data. The guest and the storage benchmark's host both run this
//! very code, each on its own [`Disk`].
//!
//! Reads come from the disk's first [`AREA`], in which every word says where it is. Writes go to
//! the second, and carry a seed, so that the host can tell afterwards that they all arrived.

#![expect(unsafe_code, reason = "RDTSC, and buffers that a device shares")]

use alloc::vec;
use alloc::vec::Vec;

/// Several times a last-level cache.
pub const AREA: u64 = 256 << 20;
pub const PAGE: u64 = 4096;
pub const WORD: u64 = 8;

/// Latencies are counted by their magnitude and this many bits after the first.
const PRECISION: u32 = 10;
const BUCKETS: usize = 64 << PRECISION;

/// Runs requests, each in a slot with its own buffer.
pub trait Disk {
    fn submit(&mut self, slot: usize, offset: u64);
    /// Starts what was submitted, and may wait for a request to end.
    fn turn(&mut self);
    /// The slot of a request that has succeeded.
    fn take(&mut self) -> Option<usize>;
}

#[derive(Clone, Copy)]
pub struct Load {
    pub writes: bool,
    /// Of a request. Those of a page go to random places, and larger ones follow each other.
    pub size: u64,
    pub depth: usize,
    /// A buffer's pages are in falling order, so that no two can be joined.
    pub scattered: bool,
}

/// What a run did, and the TSC cycles that it and its requests took.
pub struct Tally {
    pub requests: u64,
    pub cycles: u64,
    pub median: u64,
    pub p99: u64,
}

/// The word at `offset` in the area that is read.
pub fn stored_word(offset: u64) -> u64 {
    (offset + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn cycles() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe { core::arch::x86_64::_rdtsc() }
}

impl Load {
    /// The word `at` bytes into a write to `offset`. Only its ends differ from the other writes'.
    pub fn written_word(&self, seed: u64, offset: u64, at: u64) -> u64 {
        let is_end = at == 0 || at == self.size - WORD;
        stored_word(if is_end { offset + at } else { at }) ^ seed
    }

    /// Where a byte of a slot's buffer is, counted from the start of all buffers.
    pub fn place(&self, slot: usize, at: u64) -> u64 {
        let page = at - at % PAGE;
        let within = match self.scattered {
            true => self.size - PAGE - page + at % PAGE,
            false => at,
        };
        slot as u64 * self.size + within
    }

    /// The places and lengths of the pieces of a slot's buffer.
    pub fn pieces(&self, slot: usize) -> Vec<(u64, u64)> {
        let length = if self.scattered { PAGE } else { self.size };
        let piece = |index| (self.place(slot, index * length), length);
        (0..self.size / length).map(piece).collect()
    }

    /// Where the request with this number goes.
    pub fn offset(&self, seed: u64, number: u64) -> u64 {
        let index = match self.size {
            PAGE => {
                let mixed = stored_word(seed << 32 | number);
                stored_word(mixed >> 32 ^ mixed >> 1) >> 32
            }
            _ => number,
        };
        index * self.size % AREA + if self.writes { AREA } else { 0 }
    }
}

pub struct Runner {
    load: Load,
    buffers: u64,
    /// For each slot, its request's offset and start.
    slots: Vec<(u64, u64)>,
    latencies: Vec<u32>,
}

impl Runner {
    /// # Safety
    ///
    /// `buffers` is the address of `depth` times `size` bytes, to which there is no reference.
    pub unsafe fn new(load: Load, buffers: u64) -> Self {
        Self {
            load,
            buffers,
            slots: vec![(0, 0); load.depth],
            latencies: vec![0; BUCKETS],
        }
    }

    /// Keeps the disk busy for `duration` cycles. It checks both ends of each read or, if
    /// `thorough`, every word.
    pub fn run(&mut self, disk: &mut impl Disk, duration: u64, seed: u64, thorough: bool) -> Tally {
        let load = self.load;
        self.latencies.fill(0);
        for slot in (0..load.depth).filter(|_| load.writes) {
            for at in (0..load.size).step_by(WORD as usize) {
                self.store(slot, at, load.written_word(seed, 0, at));
            }
        }
        let start = cycles();
        let (mut begun, mut ended) = (0, 0);
        for slot in 0..load.depth {
            self.begin(disk, slot, seed, begun, start);
            begun += 1;
        }
        while ended < begun {
            disk.turn();
            while let Some(slot) = disk.take() {
                let now = cycles();
                let latency = now.saturating_sub(self.slots[slot].1);
                let shift = (latency | 1).ilog2().saturating_sub(PRECISION);
                self.latencies[((shift as usize) << PRECISION) + (latency >> shift) as usize] += 1;
                ended += 1;
                if !load.writes {
                    self.check(slot, thorough);
                }
                if now < start + duration {
                    self.begin(disk, slot, seed, begun, now);
                    begun += 1;
                }
            }
        }
        Tally {
            requests: ended,
            cycles: cycles() - start,
            median: self.latency_of(ended / 2),
            p99: self.latency_of(ended * 99 / 100),
        }
    }

    fn begin(&mut self, disk: &mut impl Disk, slot: usize, seed: u64, number: u64, now: u64) {
        let offset = self.load.offset(seed, number);
        if self.load.writes {
            for at in [0, self.load.size - WORD] {
                self.store(slot, at, self.load.written_word(seed, offset, at));
            }
        }
        self.slots[slot] = (offset, now);
        disk.submit(slot, offset);
    }

    fn check(&self, slot: usize, thorough: bool) {
        let (offset, last) = (self.slots[slot].0, self.load.size - WORD);
        let mut at = 0;
        while at <= last {
            // SAFETY: the word is in a buffer that the disk has finished with.
            let found = unsafe { self.word(slot, at).read_volatile() };
            assert!(
                found == stored_word(offset + at),
                "bad data at {offset}+{at}"
            );
            at += if thorough { WORD } else { last };
        }
    }

    fn store(&self, slot: usize, at: u64, value: u64) {
        // SAFETY: the word is in a buffer that the disk is not using.
        unsafe { self.word(slot, at).write_volatile(value) };
    }

    fn word(&self, slot: usize, at: u64) -> *mut u64 {
        (self.buffers + self.load.place(slot, at)) as *mut u64
    }

    /// The latency of the request that `rank` others beat.
    fn latency_of(&self, rank: u64) -> u64 {
        let mut seen = 0;
        let bucket = self.latencies.iter().position(|&count| {
            seen += u64::from(count);
            seen > rank
        });
        let bucket = bucket.expect("a request of that rank") as u64;
        let shift = (bucket >> PRECISION).saturating_sub(1);
        (bucket - (shift << PRECISION)) << shift
    }
}
