//! Copying a disk as it was, while requests change it.

use std::fs;
use std::io;
use std::time::Duration;

use proptest::prelude::*;
use stent_block::{Backlog, DirtyMap, GRANULE, InstantCopy, InstantView, NewImage};
use stent_testkit::{in_private_network, output, wait_until};

use super::*;

/// It ends within a chunk.
const SECTORS: u64 = 6200;
const MIB: usize = 1 << 20;
/// What a [`Target`] starts with.
const UNGIVEN: u8 = 0xee;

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

fn blank(scratch: &Scratch, name: &str, size: u64) -> Image {
    let path = scratch.path(name);
    NewImage::default().create(&path, Some(size)).unwrap();
    Image::open(path, &DIRECT).unwrap()
}

/// Nearly all of it goes to the scratch file, and a loaded host fails nothing.
fn backlog(directory: &Path) -> Backlog {
    Backlog {
        memory: 256 << 10,
        reserve: 0,
        patience: Duration::from_secs(600),
        ..Backlog::within(directory.into())
    }
}

fn begin(image: &Image, backlog: Backlog) -> InstantCopy {
    let copy = InstantCopy::new(backlog).unwrap();
    copy.handle().add(image);
    copy
}

/// What a copy has given. No byte may come twice.
struct Target(Vec<u8>, Vec<bool>);

impl Target {
    fn new(size: usize) -> Self {
        Self(vec![UNGIVEN; size], vec![false; size / 512])
    }

    fn step(&mut self, copy: &mut InstantCopy) -> io::Result<bool> {
        let Some(piece) = copy.step()? else {
            return Ok(false);
        };
        let (start, zeros) = (piece.offset as usize, piece.zeros as usize);
        let length = piece.bytes.len() + zeros;
        assert!(length == 0 || piece.offset.is_multiple_of(GRANULE));
        self.0[start..][..zeros].fill(0);
        self.0[start..][..piece.bytes.len()].copy_from_slice(piece.bytes);
        for seen in &mut self.1[start / 512..][..length / 512] {
            assert!(!std::mem::replace(seen, true));
        }
        Ok(true)
    }

    fn finish(mut self, copy: &mut InstantCopy) -> io::Result<Vec<u8>> {
        while self.step(copy)? {}
        let (done, total) = copy.progress();
        assert_eq!(done, total);
        Ok(self.0)
    }
}

fn full(scratch: &Scratch, size: usize) -> Image {
    Image::open(scratch.file("a.raw", &pattern(size, 1)), &DIRECT).unwrap()
}

#[track_caller]
fn overwrite(image: &Image) {
    let new = pattern(image.size() as usize, 2);
    image.write_at(0, &new).unwrap();
    assert!(contents(image) == new);
}

proptest! {
    #![proptest_config(stent_testkit::seeded(24))]

    #[test]
    fn the_copy_shows_the_instant_whatever_comes_between_or_beside_its_steps(
        before in prop::collection::vec(change(), 0..8),
        after in prop::collection::vec((change(), any::<bool>()), 1..24),
        beside: bool,
        changes in prop::option::of(prop::collection::vec(change(), 0..12)),
        name in prop::sample::select(&["a.raw", "a.qcow2"][..]),
    ) {
        for mut engine in engines() {
            let scratch = Scratch::new();
            let image = blank(&scratch, name, SECTORS * 512);
            for (kind, range) in before.clone() {
                apply(&mut engine, &image, kind, range);
            }
            let mut expected = contents(&image);
            let mut copy = begin(&image, backlog(scratch.0.path()));
            let mut target = Target::new(expected.len());
            image.grow(2 * SECTORS * 512).unwrap();
            apply(&mut engine, &image, 0, (SECTORS - 1) * 512..2 * SECTORS * 512);
            if let Some(changes) = changes.clone() {
                let mut map = DirtyMap::new(SECTORS * 512);
                changes.into_iter().for_each(|(_, range)| map.insert(range));
                for (granule, at) in expected.chunks_mut(GRANULE as usize).zip(0..) {
                    if !map.contains(at * GRANULE) {
                        granule.fill(UNGIVEN);
                    }
                }
                copy.narrow(0, map.into());
            }
            for ((kind, range), steps) in after.clone() {
                std::thread::scope(|scope| {
                    let step = scope.spawn(|| steps && target.step(&mut copy).unwrap());
                    if !beside {
                        step.join().unwrap();
                    }
                    apply(&mut engine, &image, kind, range);
                });
            }
            prop_assert!(target.finish(&mut copy).unwrap() == expected);
        }
    }

    #[test]
    fn a_view_shows_the_instant_wherever_and_however_often_it_is_read(
        before in prop::collection::vec(change(), 0..8),
        after in prop::collection::vec((change(), 0..SECTORS * 512), 1..12),
        name in prop::sample::select(&["a.raw", "a.qcow2"][..]),
    ) {
        let (scratch, mut engine) = (Scratch::new(), engines().remove(0));
        let image = blank(&scratch, name, SECTORS * 512);
        for (kind, range) in before {
            apply(&mut engine, &image, kind, range);
        }
        let expected = contents(&image);
        let view = InstantView::new(backlog(scratch.0.path())).unwrap();
        view.handle().add(&image);
        image.grow(2 * SECTORS * 512).unwrap();
        let check_from = |mut offset: u64| {
            let mut found = vec![UNGIVEN; expected.len() - offset as usize];
            view.read_at(0, offset, &mut found).unwrap();
            assert!(found == expected[offset as usize..]);
            while offset < SECTORS * 512 {
                let extent = view.extent_at(0, offset).unwrap();
                let bytes = &expected[offset as usize..][..extent.length as usize];
                assert!(!bytes.is_empty() && (extent.allocated || stent_block::is_zero(bytes)));
                offset += extent.length;
            }
        };
        for ((kind, range), offset) in after {
            std::thread::scope(|scope| {
                scope.spawn(|| check_from(offset));
                apply(&mut engine, &image, kind, range);
            });
        }
        check_from(0);
        view.check().unwrap();
    }
}

#[test]
fn a_narrowed_copy_costs_what_changed_and_writes_elsewhere_keep_nothing() {
    let scratch = Scratch::new();
    let image = blank(&scratch, "a.raw", 2 << 40);
    image.write_at(0, &pattern(8 * MIB, 1)).unwrap();
    image.write_at(9 << 30, &[7; 512]).unwrap();
    let mut changes = DirtyMap::new(image.size());
    changes.insert(9 << 30..(9 << 30) + 1);
    changes.insert(1 << 40..2 << 40);
    // Old data would overflow into a scratch file that can't be made.
    let mut copy = begin(&image, backlog(&scratch.path("missing")));
    copy.narrow(0, changes.into());
    image.write_at(0, &pattern(8 * MIB, 2)).unwrap();
    let (mut read, mut zeros) = (0, 0);
    for _ in 0..4 {
        let piece = copy.step().unwrap().unwrap();
        (read, zeros) = (read + piece.bytes.len(), zeros + piece.zeros);
    }
    assert!(copy.step().unwrap().is_none());
    assert!(read < MIB && read as u64 + zeros == GRANULE + (1 << 40));
}

#[test]
fn a_view_asks_the_file_only_once_where_a_run_of_data_ends() {
    let scratch = Scratch::new();
    let (image, view) = (full(&scratch, 4 * MIB), backlog(scratch.0.path()));
    let view = InstantView::new(view).unwrap();
    view.handle().add(&image);
    assert_eq!(view.extent_at(0, 0).unwrap().length, 4 << 20);
    // A second look would move the file's position.
    let file = image.descriptor();
    rustix::fs::seek(file, rustix::fs::SeekFrom::Start(0)).unwrap();
    assert_eq!(view.extent_at(0, 1 << 20).unwrap().length, 3 << 20);
    assert_eq!(rustix::fs::tell(file), Ok(0));
}

#[test]
fn a_view_whose_backlog_has_no_room_gives_errors_and_never_new_data() {
    let scratch = Scratch::new();
    let (image, mut backlog) = (full(&scratch, 4 * MIB), backlog(scratch.0.path()));
    backlog.scratch = 1 << 20;
    let view = InstantView::new(backlog).unwrap();
    view.handle().add(&image);
    overwrite(&image);
    let failure = view.read_at(0, 3 << 20, &mut [0; 512]).unwrap_err();
    stent_testkit::assert_has(failure.to_string(), &["it is full"]);
    assert!(view.extent_at(0, 0).is_err() && view.check().is_err());
}

#[test]
fn holes_take_few_steps_and_zeroing_them_takes_none() {
    let scratch = Scratch::new();
    let image = blank(&scratch, "a.raw", 8 << 40);
    image.write_at(9 << 30, &[7; 512]).unwrap();
    let mut copy = begin(&image, backlog(scratch.0.path()));
    image.zero_at(0..8 << 40).unwrap();
    let mut found = Vec::new();
    for _ in 0..5 {
        let piece = copy.step().unwrap().filter(|it| !it.bytes.is_empty());
        found.extend(piece.map(|it| (it.offset, it.bytes[0])));
    }
    assert_eq!(found, [(9 << 30, 7)]);
    assert!(copy.step().unwrap().is_none());
}

#[test]
fn writes_go_on_while_nobody_takes_the_copy_and_the_scratch_file_has_no_name() {
    let scratch = Scratch::new();
    let image = full(&scratch, 8 * MIB);
    let mut copy = begin(&image, backlog(scratch.0.path()));
    overwrite(&image);
    assert_eq!(stent_testkit::names_in(scratch.0.path()), ["a.raw"]);
    assert!(Target::new(8 * MIB).finish(&mut copy).unwrap() == pattern(8 * MIB, 1));
}

#[test]
fn a_backlog_with_no_room_fails_the_copy_and_no_write() {
    let scratch = Scratch::new();
    let usual = backlog(scratch.0.path());
    let (mut small, mut crowded) = (usual.clone(), usual);
    (small.scratch, crowded.reserve) = (1 << 20, u64::MAX);
    for (backlog, words) in [
        (small, "it is full"),
        (crowded, "left to the guest"),
        (backlog(&scratch.path("missing")), "No such file"),
    ] {
        let image = full(&scratch, 4 * MIB);
        let mut copy = begin(&image, backlog);
        overwrite(&image);
        stent_testkit::assert_has(copy.handle().failure().unwrap(), &[words]);
        assert!(copy.step().is_err());
    }
}

#[test]
fn a_large_discard_is_not_worth_a_backlog() {
    let scratch = Scratch::new();
    let image = full(&scratch, 16 * MIB);
    let mut copy = begin(&image, backlog(&scratch.path("missing")));
    let ranges = Vec::from([0..image.size(); 1]);
    run(&mut engines()[0], &image, Operation::Discard { ranges }, []).unwrap();
    assert!(Target::new(16 * MIB).finish(&mut copy).unwrap() == pattern(16 * MIB, 1));
}

#[test]
fn a_copy_that_is_closed_holds_no_image_although_its_thread_lives() {
    let scratch = Scratch::new();
    let mut copy = begin(&full(&scratch, 4 * MIB), backlog(scratch.0.path()));
    copy.step().unwrap();
    Image::open(scratch.path("a.raw"), &WRITABLE).unwrap_err();
    copy.handle().close();
    Image::open(scratch.path("a.raw"), &WRITABLE).unwrap();
    assert!(copy.step().is_err());
}

#[test]
fn a_scratch_file_that_hangs_fails_the_copy_and_no_write() {
    in_private_network(|| {
        let Some(volume) = stent_testkit::Volume::new(16 << 20) else {
            return;
        };
        let scratch = Scratch::new();
        let image = full(&scratch, 4 * MIB);
        let mut backlog = backlog(volume.path());
        backlog.patience = Duration::from_millis(200);
        let copy = begin(&image, backlog);
        let _frozen = volume.freeze();
        overwrite(&image);
        stent_testkit::assert_has(copy.handle().failure().unwrap(), &["had waited 200ms"]);
        drop(copy);
    });
}

#[test]
fn the_scratch_file_gives_its_space_back_when_the_file_system_fills() {
    in_private_network(|| {
        let (scratch, place) = (Scratch::new(), TempDir::new().unwrap());
        let mount = ["-t", "tmpfs", "-o", "size=16M", "tmpfs"];
        output(Command::new("mount").args(mount).arg(place.path()));
        let image = full(&scratch, 4 * MIB);
        let copy = begin(&image, backlog(place.path()));
        overwrite(&image);
        assert_eq!(copy.handle().failure(), None);
        fs::write(place.path().join("growing"), vec![1; 10 * MIB]).unwrap();
        wait_until(|| rustix::fs::statvfs(place.path()).unwrap().f_bavail == 6 << 8);
        stent_testkit::assert_has(copy.handle().failure().unwrap(), &["left to the guest"]);
        output(Command::new("umount").arg("--lazy").arg(place.path()));
    });
}
