//! The entries that are known without reading the file.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use super::{Entry, Layout, Place};

/// What a slice costs beyond its entries.
const SLICE_OVERHEAD: u64 = 64;
/// How many slices can have a [`Retention::Short`].
const PASSING_SLICES: usize = 16;

/// How long a slice is kept.
#[derive(Clone, Copy)]
pub(super) enum Retention {
    Long,
    /// Until the part of the disk that it covers has been read, in passing.
    Short,
}

/// Part of the disk whose clusters are all kept in one way and, if in the file, one after another.
#[derive(Clone, Debug)]
pub(super) struct Run {
    pub range: Range<u64>,
    /// Of the first cluster.
    pub entry: Entry,
    /// How far into that cluster the run begins.
    pub within: u64,
}

impl Run {
    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Where in the file the run can be overwritten.
    pub fn writable_at(&self) -> Option<u64> {
        match self.entry.place() {
            Place::Data(offset) if self.entry.is_owned() => Some(offset + self.within),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub(super) struct Cache {
    cluster_size: u64,
    slice_length: u64,
    /// By their first cluster.
    slices: HashMap<u64, Box<[Entry]>>,
    /// The oldest goes first, so that a lookup changes nothing.
    arrivals: VecDeque<u64>,
    passing: VecDeque<u64>,
    capacity: usize,
}

impl Cache {
    pub fn new(layout: &Layout, bytes: u64) -> Self {
        let slice_bytes = layout.slice_length * size_of::<Entry>() as u64 + SLICE_OVERHEAD;
        Self {
            cluster_size: layout.cluster_size,
            slice_length: layout.slice_length,
            slices: HashMap::new(),
            arrivals: VecDeque::new(),
            passing: VecDeque::new(),
            capacity: (bytes / slice_bytes).max(1) as usize,
        }
    }

    /// The first cluster of the slice that has this one.
    pub fn slice_of(&self, cluster: u64) -> u64 {
        cluster - cluster % self.slice_length
    }

    pub fn contains(&self, first: u64) -> bool {
        self.slices.contains_key(&first)
    }

    pub fn insert(&mut self, first: u64, entries: Box<[Entry]>, stay: Retention) {
        let (queue, capacity) = match stay {
            Retention::Long => (&mut self.arrivals, self.capacity),
            Retention::Short => (&mut self.passing, PASSING_SLICES),
        };
        if queue.len() == capacity
            && let Some(oldest) = queue.pop_front()
        {
            self.slices.remove(&oldest);
        }
        queue.push_back(first);
        self.slices.insert(first, entries);
    }

    pub fn update(&mut self, cluster: u64, entry: Entry) {
        let first = self.slice_of(cluster);
        if let Some(slice) = self.slices.get_mut(&first) {
            slice[(cluster - first) as usize] = entry;
        }
    }

    pub fn clear(&mut self) {
        self.slices.clear();
        self.arrivals.clear();
        self.passing.clear();
    }

    /// The rest of this cluster's slice.
    fn entries_from(&self, cluster: u64) -> Option<&[Entry]> {
        let first = self.slice_of(cluster);
        Some(&self.slices.get(&first)?[(cluster - first) as usize..])
    }

    /// The run with which `range` begins, as far as it is known.
    pub fn run(&self, range: &Range<u64>) -> Option<Run> {
        let within = range.start % self.cluster_size;
        let start = range.start - within;
        let (&entry, mut rest) = self
            .entries_from(start / self.cluster_size)?
            .split_first()?;
        let mut end = start + self.cluster_size;
        while end < range.end && !matches!(entry.place(), Place::Compressed(_)) {
            if rest.is_empty() {
                rest = self
                    .entries_from(end / self.cluster_size)
                    .unwrap_or_default();
            }
            if rest.split_off_first() != Some(&entry.advanced(end - start)) {
                break;
            }
            end += self.cluster_size;
        }
        Some(Run {
            range: range.start..end.min(range.end),
            entry,
            within,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_forgets_its_oldest_slice() {
        let mut cache = Cache {
            cluster_size: 512,
            slice_length: 1,
            slices: HashMap::new(),
            arrivals: VecDeque::new(),
            passing: VecDeque::new(),
            capacity: 2,
        };
        for (cluster, known) in [(0, 0..1), (1, 0..2), (2, 1..3)] {
            cache.insert(cluster, Box::default(), Retention::Long);
            assert!((0..3).filter(|&it| cache.contains(it)).eq(known));
        }
        // A search through the whole disk neither stays nor displaces anything.
        (3..1000).for_each(|cluster| cache.insert(cluster, Box::default(), Retention::Short));
        assert!(cache.contains(1) && cache.contains(2) && cache.contains(999));
        assert_eq!(cache.slices.len(), 2 + PASSING_SLICES);
    }
}
