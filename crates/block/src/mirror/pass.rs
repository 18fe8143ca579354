//! What one pass has to copy: the ranges that changed during the pass before.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{DirtyMap, GRANULE};

/// Ranges are rounded to this, so that the target needn't read before it writes.
const PAGE: u64 = 4096;
/// About a megabyte of memory. Any more go to a bitmap, which is coarser but of a fixed size.
const MOST_RANGES: usize = 1 << 15;
/// A request costs the host about as much as this many more bytes in another would.
pub(super) const REQUEST_COST: u64 = 32 << 10;

pub(super) struct Pass {
    size: u64,
    /// Each one's end by its start. No two touch.
    ranges: BTreeMap<u64, u64>,
    /// That of `ranges`.
    cost: u64,
    overflow: Option<Overflow>,
}

struct Overflow {
    map: DirtyMap,
    /// What lies before this has been taken.
    cursor: u64,
    /// Until [`Pass::close`], what is added twice counts twice.
    cost: u64,
}

pub(super) fn cost_of(range: &Range<u64>) -> u64 {
    range.end - range.start + REQUEST_COST
}

impl Pass {
    pub fn new(size: u64) -> Self {
        Self {
            size,
            ranges: BTreeMap::new(),
            cost: 0,
            overflow: None,
        }
    }

    /// The work that is left, in bytes. It is 0 only if there is none.
    pub fn cost(&self) -> u64 {
        let overflow = self.overflow.as_ref();
        self.cost + overflow.map_or(0, |it| it.cost.clamp(1, self.size))
    }

    pub fn insert(&mut self, range: Range<u64>) {
        let mut start = range.start - range.start % PAGE;
        let mut end = range.end.next_multiple_of(PAGE).min(self.size);
        if range.is_empty() || start >= end {
            return;
        }
        if self.ranges.len() >= MOST_RANGES {
            let overflow = self.overflow.get_or_insert_with(|| Overflow {
                map: DirtyMap::new(self.size),
                cursor: 0,
                cost: 0,
            });
            overflow.map.insert(start..end);
            overflow.cost = (overflow.cost).saturating_add(end - start + GRANULE);
            return;
        }
        while let Some((&from, &to)) = self.ranges.range(..=end).next_back()
            && to >= start
        {
            self.ranges.remove(&from);
            self.cost -= cost_of(&(from..to));
            (start, end) = (start.min(from), end.max(to));
        }
        self.ranges.insert(start, end);
        self.cost += cost_of(&(start..end));
    }

    /// Counts the work exactly, once nothing more is to be inserted.
    pub fn close(&mut self) {
        if let Some(overflow) = &mut self.overflow {
            overflow.cost = overflow.map.bytes();
        }
    }

    pub fn take(&mut self) -> Option<Range<u64>> {
        if let Some(overflow) = &mut self.overflow
            && let Some(found) = overflow.map.next(overflow.cursor)
        {
            let range = found.start..found.end.min(self.size);
            overflow.cursor = found.end;
            overflow.cost = overflow.cost.saturating_sub(range.end - range.start);
            return Some(range);
        }
        self.overflow = None;
        let (start, end) = self.ranges.pop_first()?;
        self.cost -= cost_of(&(start..end));
        Some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_changes_to_a_vast_disk_are_all_kept_in_few_ranges() {
        let (size, stride) = ((2 << 40) + 512, 20 << 20);
        let mut pass = Pass::new(size);
        let sectors = Vec::from_iter((0..size).step_by(stride).chain([size - 512]));
        sectors.iter().for_each(|&at| pass.insert(at..at + 512));
        assert_eq!(pass.ranges.len(), MOST_RANGES);
        pass.close();
        assert!(pass.cost() <= sectors.len() as u64 * GRANULE);
        let mut taken = Vec::from_iter(std::iter::from_fn(|| pass.take()));
        taken.sort_by_key(|range| range.start);
        assert_eq!(Vec::from_iter(taken.iter().map(|it| it.start)), sectors);
        assert_eq!((taken.last().unwrap().end, pass.cost()), (size, 0));
    }

    #[test]
    fn ranges_that_touch_become_one() {
        let mut pass = Pass::new(1 << 20);
        for range in [0..512, 8192..8704, 65536..66048, 4096..4608, 0..512] {
            pass.insert(range);
        }
        assert_eq!(pass.cost(), 4 * PAGE + 2 * REQUEST_COST);
        let taken = Vec::from_iter(std::iter::from_fn(|| pass.take()));
        assert_eq!(taken, [0..12288, 65536..69632]);
    }
}
