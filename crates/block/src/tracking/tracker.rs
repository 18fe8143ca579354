//! The live bitmap that requests mark.
//!
//! It is one mapping, large enough for any disk, of which only the pages that are marked take
//! memory. So marking never locks or allocates, and a disk can grow under it.

#![expect(unsafe_code, reason = "the bits are in a mapping of their own")]

use std::io;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{BITS, DirtyMap, GRANULE, LEAF_BITS, LEAF_WORDS, bit_at, ones, words_of};
use crate::Operation;

const WORDS: usize = (BITS / 64) as usize;
/// After the words comes the summary, with a bit for each leaf that may have a mark.
const LENGTH: usize = (WORDS + WORDS / LEAF_WORDS / 64) * size_of::<u64>();
/// A word of the summary stands for this many bytes of the mapping, which are whole pages.
const GROUP: usize = 64 * LEAF_WORDS * size_of::<u64>();

/// What has been written to an [`Image`](crate::Image) since it was last asked.
#[derive(Debug)]
pub struct Tracker(*mut AtomicU64);

// SAFETY: it owns its mapping, and reaches that only through atomics.
unsafe impl Send for Tracker {}
// SAFETY: the same.
unsafe impl Sync for Tracker {}

impl Tracker {
    pub(crate) fn new() -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address.
        let address = unsafe { mm::mmap_anonymous(ptr::null_mut(), LENGTH, access, flags) }?;
        // SAFETY: the advice changes no contents. A kernel without huge pages refuses it.
        _ = unsafe { mm::madvise(address, LENGTH, Advice::LinuxNoHugepage) };
        Ok(Self(address.cast()))
    }

    /// The words, and the summary.
    fn parts(&self) -> (&[AtomicU64], &[AtomicU64]) {
        // SAFETY: the mapping is aligned, starts as zeros, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.0, LENGTH / size_of::<u64>()) }.split_at(WORDS)
    }

    /// The operation must fit the disk. This is short for a small write to a granule that is marked,
    /// so that the cache misses of several overlap.
    #[inline]
    pub(crate) fn note(&self, operation: &Operation, data_length: u64) {
        match *operation {
            Operation::Write { offset, .. }
                if offset % GRANULE + data_length <= GRANULE && self.is_marked(offset) => {}
            _ => self.note_all(operation, data_length),
        }
    }

    fn is_marked(&self, offset: u64) -> bool {
        let bit = bit_at(offset);
        self.parts().0[(bit / 64) as usize].load(SeqCst) & 1 << (bit % 64) != 0
    }

    #[inline(never)]
    fn note_all(&self, operation: &Operation, data_length: u64) {
        operation.changes(data_length).for_each(|it| self.mark(it));
    }

    fn mark(&self, range: Range<u64>) {
        // Most writes find their bits set, and then leave the cache line shared.
        let set = |word: &AtomicU64, bits| {
            let is_new = word.load(SeqCst) & bits != bits;
            if is_new {
                word.fetch_or(bits, SeqCst);
            }
            is_new
        };
        let (words, summary) = self.parts();
        for (word, bits) in words_of(range) {
            // In this order, as `take` goes in the other.
            if set(&words[word], bits) {
                let leaf = word / LEAF_WORDS;
                set(&summary[leaf / 64], 1 << (leaf % 64));
            }
        }
    }

    /// Moves the marks to `map`, which must be as large as the disk. No mark is lost if requests
    /// run meanwhile, but one that is taken may be for a write that has yet to land.
    pub fn take(&self, map: &mut DirtyMap) {
        self.drain(map, |_| ());
    }

    /// Like [`Self::take`], and frees the memory. No request may be in flight.
    pub fn take_at_rest(&self, map: &mut DirtyMap) {
        self.drain(map, |group| {
            let start = self.0.wrapping_byte_add(group * GROUP).cast();
            // SAFETY: the pages are this mapping's, and they hold zeros before and after.
            _ = unsafe { mm::madvise(start, GROUP, Advice::LinuxDontNeed) };
        });
    }

    fn drain(&self, map: &mut DirtyMap, emptied: impl Fn(usize)) {
        let take = |word: &AtomicU64| match word.load(SeqCst) {
            0 => 0,
            _ => word.swap(0, SeqCst),
        };
        let (words, summary) = self.parts();
        let groups = (bit_at(map.size()) / LEAF_BITS / 64) as usize + 1;
        for (group, leaves) in summary[..groups].iter().map(take).enumerate() {
            for leaf in ones(leaves).map(|place| group * 64 + place) {
                let taken = std::array::from_fn(|place| take(&words[leaf * LEAF_WORDS + place]));
                map.add_leaf(leaf as u32, &taken);
            }
            if leaves != 0 {
                emptied(group);
            }
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        _ = unsafe { mm::munmap(self.0.cast(), LENGTH) };
    }
}
