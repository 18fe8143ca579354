//! A set of chunks whose memory follows what it holds, and which forgets what a sweep has passed.

use std::collections::BTreeMap;

use super::CHUNK;

const WORDS: usize = 8;
/// What a word covers, and what an entry does.
const WORD: u64 = CHUNK * u64::BITS as u64;
const ENTRY: u64 = WORD * WORDS as u64;

/// A chunk is named by any of its bytes.
#[derive(Default)]
pub(super) struct ChunkSet(BTreeMap<u64, [u64; WORDS]>);

fn locate(offset: u64) -> (u64, usize, u64) {
    let word = (offset % ENTRY / WORD) as usize;
    (offset / ENTRY, word, 1 << (offset % WORD / CHUNK))
}

impl ChunkSet {
    pub fn contains(&self, offset: u64) -> bool {
        let (key, word, bit) = locate(offset);
        self.0.get(&key).is_some_and(|it| it[word] & bit != 0)
    }

    pub fn insert(&mut self, offset: u64) {
        let (key, word, bit) = locate(offset);
        self.0.entry(key).or_default()[word] |= bit;
    }

    /// The start of the first chunk after that of `offset`.
    pub fn first_after(&self, offset: u64) -> Option<u64> {
        let words = self.0.range(offset / ENTRY..).flat_map(|(key, words)| {
            let starts = (key * ENTRY..).step_by(WORD as usize);
            words.iter().copied().zip(starts)
        });
        let later = !(locate(offset).2 - 1) << 1;
        let mut words = words.filter(|&(_, start)| start + WORD > offset);
        words.find_map(|(word, start)| {
            let word = if start <= offset { word & later } else { word };
            (word != 0).then(|| start + u64::from(word.trailing_zeros()) * CHUNK)
        })
    }

    /// Frees most of what lies before `offset`.
    pub fn forget_before(&mut self, offset: u64) {
        while let Some(entry) = (self.0.first_entry()).filter(|it| *it.key() < offset / ENTRY) {
            entry.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(stent_testkit::seeded(32))]

        #[test]
        fn it_agrees_with_a_plain_set(chunks in prop::collection::btree_set(0..1600u64, 0..40)) {
            let plain = BTreeSet::from_iter(chunks.iter().map(|it| it * CHUNK));
            let mut set = ChunkSet::default();
            plain.iter().for_each(|&it| set.insert(it + 5));
            for start in (0..1601).map(|it| it * CHUNK) {
                prop_assert_eq!(set.contains(start), plain.contains(&start));
                let next = plain.range(start + 1..).next().copied();
                prop_assert_eq!([start, start + CHUNK - 1].map(|it| set.first_after(it)), [next; 2]);
            }
        }
    }
}
