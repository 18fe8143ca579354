//! Noting which blocks of a disk are written.
//!
//! A bit stands for a granule. Past 4 TiB the granules double whenever the offset does, so a bit
//! means the same on a disk of any size, and 64 TiB take 24 MiB at most.

mod map;
#[cfg(test)]
mod tests;
mod tracker;

use std::ops::Range;

pub use map::{DirtyMap, GRANULE};
pub use tracker::Tracker;

/// Bits are kept in leaves of 64 words.
const LEAF_WORDS: usize = 64;
const LEAF_BITS: u64 = 64 * LEAF_WORDS as u64;
/// How many bits each doubling of the offset adds.
const OCTAVE: u64 = 1 << 25;
/// The last one stands for all that lies past 1 PiB too.
const BITS: u64 = 10 * OCTAVE;

type Leaf = [u64; LEAF_WORDS];

fn bit_at(offset: u64) -> u64 {
    let granule = offset / GRANULE;
    let doublings = (granule / OCTAVE).max(1).ilog2();
    (u64::from(doublings) * OCTAVE + (granule >> doublings)).min(BITS - 1)
}

fn start_of(bit: u64) -> u64 {
    if bit >= BITS {
        return u64::MAX;
    }
    let doublings = (bit / OCTAVE).saturating_sub(1);
    ((bit - doublings * OCTAVE) << doublings) * GRANULE
}

/// The number of each word that a range of bytes touches, with its bits in that word.
fn words_of(range: Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    let (first, last) = (bit_at(range.start), bit_at(range.end.saturating_sub(1)));
    let end = if range.is_empty() { 0 } else { last / 64 + 1 };
    (first / 64..end).map(move |word| {
        let below = first.saturating_sub(word * 64);
        let above = (word * 64 + 63).saturating_sub(last);
        (word as usize, (u64::MAX << below) & (u64::MAX >> above))
    })
}

/// The numbers of the bits that are set.
fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(lowest)
    })
}
