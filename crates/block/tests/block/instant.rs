//! Copying a disk as it was, while requests change it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;

use super::*;

/// It ends within a chunk.
const SECTORS: u64 = 4200;

fn change() -> impl Strategy<Value = (u8, std::ops::Range<u64>)> {
    let range = |(start, count): (u64, u64)| start * 512..SECTORS.min(start + count) * 512;
    (0..5u8, (0..SECTORS, 1..700u64).prop_map(range))
}

fn apply(engine: &mut Engine, image: &Image, kind: u8, range: std::ops::Range<u64>) {
    let mut data = pattern((range.end - range.start) as usize, kind);
    let (fua, pattern) = (false, vec![kind; 512]);
    let (operation, data) = match kind {
        0 | 1 => (write(range.start), Some(&mut data[..])),
        2 => (
            Operation::Discard {
                ranges: [range].into(),
            },
            None,
        ),
        3 => (
            Operation::WriteZeroes {
                range,
                unmap: true,
                fua,
            },
            None,
        ),
        _ => (
            Operation::Fill {
                range,
                pattern,
                fua,
            },
            None,
        ),
    };
    run(engine, image, operation, data).unwrap();
}

fn contents(image: &Image) -> Vec<u8> {
    let mut bytes = vec![0; image.size() as usize];
    image.read_at(0, &mut bytes).unwrap();
    bytes
}

fn blank(scratch: &Scratch, size: u64) -> Image {
    File::create(scratch.path("a.raw"))
        .unwrap()
        .set_len(size)
        .unwrap();
    Image::open(scratch.path("a.raw"), &WRITABLE).unwrap()
}

proptest! {
    #![proptest_config(stent_testkit::seeded(24))]

    #[test]
    fn the_copy_shows_the_instant_whatever_comes_between_or_beside_its_steps(
        before in prop::collection::vec(change(), 0..8),
        after in prop::collection::vec(change(), 1..24),
        beside: bool,
    ) {
        for mut engine in engines() {
            let scratch = Scratch::new();
            let image = blank(&scratch, SECTORS * 512);
            for (kind, range) in before.clone() {
                apply(&mut engine, &image, kind, range);
            }
            let expected = contents(&image);
            let mut copy = image.copy_instant(File::create(scratch.path("copy")).unwrap()).unwrap();
            image.grow(2 * SECTORS * 512).unwrap();
            apply(&mut engine, &image, 0, (SECTORS - 1) * 512..2 * SECTORS * 512);
            for (kind, range) in after.clone() {
                std::thread::scope(|scope| {
                    let step = scope.spawn(|| copy.step().unwrap());
                    if !beside {
                        step.join().unwrap();
                    }
                    apply(&mut engine, &image, kind, range);
                });
            }
            while copy.done() < copy.size() {
                copy.step().unwrap();
            }
            prop_assert!(fs::read(scratch.path("copy")).unwrap() == expected);
        }
    }
}

#[test]
fn holes_and_zeros_take_no_space_and_few_steps() {
    let scratch = Scratch::new();
    let image = blank(&scratch, 16 << 30);
    image.write_at(1 << 20, &[0; 1 << 20]).unwrap();
    image.write_at(9 << 30, &[7; 512]).unwrap();
    let target = File::create(scratch.path("copy")).unwrap();
    let mut copy = image.copy_instant(target.try_clone().unwrap()).unwrap();
    (0..40).for_each(|_| copy.step().unwrap());
    assert_eq!(copy.done(), 16 << 30);
    assert!((1..=64).contains(&target.metadata().unwrap().blocks()));
}

#[test]
fn a_copy_that_fails_costs_the_guest_nothing() {
    let scratch = Scratch::new();
    let image = blank(&scratch, 1 << 20);
    image.write_at(0, &[1; 512]).unwrap();
    let flags = rustix::fs::MemfdFlags::ALLOW_SEALING | rustix::fs::MemfdFlags::CLOEXEC;
    let target = File::from(rustix::fs::memfd_create("copy", flags).unwrap());
    let mut copy = image.copy_instant(target.try_clone().unwrap()).unwrap();
    rustix::fs::fcntl_add_seals(&target, rustix::fs::SealFlags::WRITE).unwrap();
    image.write_at(0, &[2; 512]).unwrap();
    assert_eq!(contents(&image)[..512], [2; 512]);
    assert!(copy.step().is_err());
}
