use std::collections::BTreeSet;
use std::thread;

use proptest::prelude::*;

use super::*;
use crate::{Image, OpenOptions, Operation};

const TIB: u64 = 1 << 40;

/// Mostly near the ends of words and leaves.
fn range(size: u64) -> impl Strategy<Value = Range<u64>> {
    let near = |unit: u64| {
        (0..=size / unit, 0..4 * GRANULE)
            .prop_map(move |(n, by)| (n * unit + by).saturating_sub(2 * GRANULE))
    };
    let start = prop_oneof![0..size, near(64 * GRANULE), near(LEAF_BITS * GRANULE)];
    let length = prop_oneof![0..2u64, 0..3 * GRANULE, 0..200 * GRANULE, 0..size / 2];
    (start, length).prop_map(|(start, length)| start..start + length)
}

fn stored(map: &DirtyMap) -> Vec<u8> {
    let mut bytes = Vec::new();
    map.write_to(&mut bytes).unwrap();
    bytes
}

proptest! {
    #![proptest_config(stent_testkit::seeded(64))]

    #[test]
    fn a_map_is_a_set_of_granules(
        ranges in prop::collection::vec(range(1 << 30), 0..8),
        size in (1u64 << 29)..(1 << 30),
        asked in range(1 << 30),
    ) {
        let (mut map, mut other) = (DirtyMap::new(size), DirtyMap::new(size));
        let mut model = BTreeSet::new();
        for (index, range) in ranges.into_iter().enumerate() {
            let within = range.start..range.end.min(size);
            if !within.is_empty() {
                model.extend(within.start / GRANULE..within.end.div_ceil(GRANULE));
            }
            [&mut map, &mut other][index % 2].insert(range);
        }
        let mut read = map.clone();
        read.add_from(&mut &stored(&other)[..]).unwrap();
        map.union(&other);
        prop_assert_eq!(&read, &map);

        let granules = Vec::from_iter(model.iter().copied());
        let runs = granules.chunk_by(|a, b| a + 1 == *b);
        let runs = Vec::from_iter(runs.map(|it| it[0] * GRANULE..((it[it.len() - 1] + 1) * GRANULE).min(size)));
        prop_assert_eq!(&Vec::from_iter(map.ranges()), &runs);
        let mut clipped = runs.iter().map(|it| it.start.max(asked.start)..it.end.min(asked.end));
        prop_assert_eq!(map.next_within(asked.clone()), clipped.find(|it| !it.is_empty()));
        prop_assert_eq!(map.contains(asked.start), runs.iter().any(|it| it.contains(&asked.start)));
    }

    #[test]
    fn every_offset_of_any_disk_lies_in_its_bit(offset in (0..64u32, any::<u64>()).prop_map(|(by, it)| it >> by)) {
        let bit = bit_at(offset);
        prop_assert!((start_of(bit)..start_of(bit + 1)).contains(&offset));
        prop_assert!(offset >= 4 * TIB || start_of(bit + 1) - start_of(bit) == GRANULE);
    }
}

#[test]
fn the_bits_of_large_disks_are_few() {
    let mebibytes = |size| (bit_at(size) / 8) >> 20;
    assert_eq!([2, 4, 64].map(|it| mebibytes(it * TIB)), [4, 8, 24]);
    let mut map = DirtyMap::new(u64::MAX);
    map.insert(u64::MAX - 1..u64::MAX);
    assert_eq!(map.next(0).unwrap().end, u64::MAX);
    assert!(stored(&map).len() < 64);
}

#[test]
fn each_kind_of_change_is_marked_before_it_runs_even_where_the_disk_has_grown() {
    let file = tempfile::NamedTempFile::with_suffix(".raw").unwrap();
    file.as_file().set_len(GRANULE).unwrap();
    let image = Image::open(file.path(), &OpenOptions::default()).unwrap();
    let tracker = image.track().unwrap();
    image.grow(TIB).unwrap();
    let at = |granule: u64| granule * GRANULE..granule * GRANULE + 512;
    let (fua, unmap, pattern) = (false, false, vec![1]);
    let (last, offset) = (TIB / GRANULE - 1, 3 * GRANULE - 512);
    for operation in [
        Operation::Read { offset: 0 },
        Operation::Write { offset, fua },
        Operation::WriteZeroes {
            range: at(5),
            unmap,
            fua,
        },
        Operation::Fill {
            range: at(7),
            pattern,
            fua,
        },
        Operation::Discard {
            ranges: vec![at(9), at(last)],
        },
    ] {
        image.check(&operation, 1024).unwrap();
    }
    (image.check(&Operation::Write { offset: TIB, fua }, 512)).unwrap_err();
    let [mut map, mut again] = [(); 2].map(|()| DirtyMap::new(TIB));
    tracker.take_at_rest(&mut map);
    let granules = map.ranges().map(|it| it.start / GRANULE..it.end / GRANULE);
    assert_eq!(
        Vec::from_iter(granules),
        [2..4, 5..6, 7..8, 9..10, last..last + 1]
    );
    tracker.take(&mut again);
    assert!(again.is_empty());
}

#[test]
fn no_mark_is_lost_to_a_take_at_the_same_time() {
    const COUNT: u64 = 1 << 16;
    let (tracker, mut map) = (Tracker::new().unwrap(), DirtyMap::new(COUNT * GRANULE));
    let write = |granule| {
        let (offset, fua) = (granule * GRANULE, false);
        tracker.note(&Operation::Write { offset, fua }, 512);
    };
    thread::scope(|scope| {
        let writers = [0, 1].map(|it| scope.spawn(move || (it..COUNT).step_by(2).for_each(write)));
        while !writers.iter().all(|it| it.is_finished()) {
            tracker.take(&mut map);
        }
    });
    tracker.take(&mut map);
    assert_eq!(map.bytes(), COUNT * GRANULE);
}
