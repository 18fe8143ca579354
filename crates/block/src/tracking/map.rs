//! A set of a disk's granules, which takes room and time only for the regions that have some.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::ops::Range;

use super::{BITS, LEAF_BITS, LEAF_WORDS, Leaf, bit_at, ones, start_of, words_of};

/// The unit in which changes are noted. Past 4 TiB, several go together.
pub const GRANULE: u64 = 64 << 10;

/// Follows the last leaf of the stored form.
const END: u32 = u32::MAX;

/// The parts of a disk that have changed, in whole [granules](GRANULE).
#[derive(Clone, Default, PartialEq, Eq, derive_more::Debug)]
#[debug("DirtyMap({} of {size} bytes)", self.bytes())]
pub struct DirtyMap {
    size: u64,
    /// None is empty.
    leaves: BTreeMap<u32, Box<Leaf>>,
}

impl DirtyMap {
    /// An empty one, for a disk of `size` bytes.
    pub fn new(size: u64) -> Self {
        let leaves = BTreeMap::new();
        Self { size, leaves }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_empty(&self) -> bool {
        self.next(0).is_none()
    }

    pub fn contains(&self, offset: u64) -> bool {
        let bit = bit_at(offset);
        let leaf = self.leaves.get(&((bit / LEAF_BITS) as u32));
        let word = leaf.map_or(0, |leaf| leaf[(bit / 64) as usize % LEAF_WORDS]);
        offset < self.size && word & (1 << (bit % 64)) != 0
    }

    /// Adds each granule of the disk that the range touches.
    pub fn insert(&mut self, range: Range<u64>) {
        let mut words = words_of(range.start..range.end.min(self.size)).peekable();
        while let Some(index) = words.peek().map(|(word, _)| word / LEAF_WORDS) {
            let leaf = self.leaf(index as u32);
            while let Some((word, bits)) = words.next_if(|(word, _)| word / LEAF_WORDS == index) {
                leaf[word % LEAF_WORDS] |= bits;
            }
        }
    }

    /// Adds all of `other`, and takes its size if that is larger.
    pub fn union(&mut self, other: &Self) {
        self.size = self.size.max(other.size);
        for (&index, leaf) in &other.leaves {
            self.add_leaf(index, leaf);
        }
    }

    /// The first run of changes at or after `offset`. It starts no earlier, and ends within the disk.
    pub fn next(&self, offset: u64) -> Option<Range<u64>> {
        self.next_within(offset..self.size)
    }

    /// Like [`Self::next`], but looks no further than the range's end.
    pub fn next_within(&self, range: Range<u64>) -> Option<Range<u64>> {
        let end = range.end.min(self.size);
        let limit = bit_at(end.checked_sub(1)?) + 1;
        let first = self.first_set(bit_at(range.start))?;
        let run =
            start_of(first).max(range.start)..start_of(self.first_clear(first, limit)).min(end);
        (!run.is_empty()).then_some(run)
    }

    /// Every run, in order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        std::iter::successors(self.next(0), |run| self.next(run.end))
    }

    /// The length of all runs.
    pub fn bytes(&self) -> u64 {
        self.ranges().map(|run| run.end - run.start).sum()
    }

    /// Writes the size, and then each leaf in little-endian: its number, a mask of its full words,
    /// a mask of those that are neither full nor empty, and these words.
    pub fn write_to(&self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&self.size.to_le_bytes())?;
        for (index, leaf) in &self.leaves {
            let (mut full, mut mixed) = (0u64, 0u64);
            for (place, &word) in leaf.iter().enumerate() {
                match word {
                    0 => {}
                    u64::MAX => full |= 1 << place,
                    _ => mixed |= 1 << place,
                }
            }
            to.write_all(&index.to_le_bytes())?;
            let words = [full, mixed].into_iter();
            let mut words = words.chain(ones(mixed).map(|place| leaf[place]));
            words.try_for_each(|word| to.write_all(&word.to_le_bytes()))?;
        }
        to.write_all(&END.to_le_bytes())
    }

    /// A [`union`](Self::union) with what [`Self::write_to`] wrote, which may be hostile. After an
    /// error the map has a part of it.
    pub fn add_from(&mut self, from: &mut impl Read) -> io::Result<()> {
        fn bytes<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
            let mut bytes = [0; N];
            from.read_exact(&mut bytes).map(|()| bytes)
        }
        let size = u64::from_le_bytes(bytes(from)?);
        self.size = self.size.max(size);
        let mut allowed = 0..size
            .checked_sub(1)
            .map_or(0, |it| bit_at(it) / LEAF_BITS + 1);
        loop {
            let index = u32::from_le_bytes(bytes(from)?);
            if index == END {
                return Ok(());
            }
            if !allowed.contains(&index.into()) {
                let message = "its changes are out of order, or outside the disk";
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
            allowed.start = u64::from(index) + 1;
            let mut word = || bytes(from).map(u64::from_le_bytes);
            let (full, mixed, mut leaf) = (word()?, word()?, [0; LEAF_WORDS]);
            ones(full).for_each(|place| leaf[place] = u64::MAX);
            for place in ones(mixed) {
                leaf[place] = word()?;
            }
            self.add_leaf(index, &leaf);
        }
    }

    pub(super) fn add_leaf(&mut self, index: u32, words: &Leaf) {
        if *words != [0; LEAF_WORDS] {
            let pairs = self.leaf(index).iter_mut().zip(words);
            pairs.for_each(|(own, added)| *own |= added);
        }
    }

    fn leaf(&mut self, index: u32) -> &mut Leaf {
        (self.leaves.entry(index)).or_insert_with(|| Box::new([0; LEAF_WORDS]))
    }

    fn first_set(&self, from: u64) -> Option<u64> {
        let mut leaves = self.leaves.range((from / LEAF_BITS) as u32..);
        leaves.find_map(|(&index, leaf)| find_in(index, leaf, from, 0))
    }

    /// It may stop at any bit from `limit` on.
    fn first_clear(&self, mut from: u64, limit: u64) -> u64 {
        while from < limit.min(BITS) {
            let index = (from / LEAF_BITS) as u32;
            let Some(leaf) = self.leaves.get(&index) else {
                break;
            };
            match find_in(index, leaf, from, u64::MAX) {
                Some(bit) => return bit,
                None => from = u64::from(index + 1) * LEAF_BITS,
            }
        }
        from
    }
}

/// The first bit of a leaf, from `from` on, that differs from its like in `skipped`.
fn find_in(index: u32, leaf: &Leaf, from: u64, skipped: u64) -> Option<u64> {
    let base = u64::from(index) * LEAF_BITS;
    let from = from.saturating_sub(base);
    (from / 64..LEAF_WORDS as u64).find_map(|place| {
        let wanted = u64::MAX << from.saturating_sub(place * 64);
        let bit = ones((leaf[place as usize] ^ skipped) & wanted).next()?;
        Some(base + place * 64 + bit as u64)
    })
}
