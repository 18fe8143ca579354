//! Copying a disk that requests keep changing.

use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use proptest::prelude::*;
use stent_block::{
    BackingFile, Mirror, MirrorScope, MirrorStep, MirrorTarget, NewImage, RunningMirror,
};
use stent_testkit::{assert_has, require_program, wait_until};

use super::*;

const MIB: u64 = 1 << 20;
/// It ends within a page.
const SIZE: u64 = 5 * MIB + 1536;
const PATIENCE: Duration = Duration::from_secs(600);

type Change = (u8, Range<u64>);

fn change() -> impl Strategy<Value = Change> {
    let sectors = prop_oneof![4 => 1..20u64, 2 => 1..700u64, 1 => 1..5000u64];
    let range = |(start, count): (u64, u64)| start * 512..SIZE.min((start + count) * 512);
    (any::<u8>(), (0..SIZE / 512, sectors).prop_map(range))
}

/// Submits all the changes at once, and waits for them. The twin gets what they left.
fn apply(engine: &mut Engine, image: &Image, changes: &[Change], twin: &mut [u8]) {
    let mut buffers = Vec::new();
    for (seed, range) in changes.iter().cloned() {
        let (fua, unmap, mut data) = (false, seed > 127, Vec::new());
        let operation = match seed % 6 {
            0 => Operation::Discard {
                ranges: vec![range],
            },
            1 => Operation::WriteZeroes { range, unmap, fua },
            2 => Operation::Fill {
                range,
                pattern: pattern(512, seed),
                fua,
            },
            _ => {
                data = pattern((range.end - range.start) as usize, seed);
                write(range.start)
            }
        };
        // SAFETY: the buffer's memory is kept until the request is over.
        unsafe { engine.submit(image, operation, [Segment::from(&mut data[..])], 0) };
        buffers.push(data);
    }
    drain(engine).into_iter().for_each(Result::unwrap);
    for (_, range) in changes {
        let bytes = &mut twin[range.start as usize..range.end as usize];
        image.read_at(range.start, bytes).unwrap();
    }
}

fn create(scratch: &Scratch, name: &str, size: u64, backing: Option<&str>) -> Image {
    let backing = backing.map(|name| BackingFile::new(name, None));
    let new = NewImage {
        backing,
        ..NewImage::default()
    };
    new.create(&scratch.path(name), Some(size)).unwrap();
    let options = OpenOptions {
        backing: true,
        ..DIRECT
    };
    Image::open(scratch.path(name), &options).unwrap()
}

fn until_ready(mirror: &RunningMirror) -> io::Result<()> {
    assert!(mirror.wait_until_ready(PATIENCE)?);
    Ok(())
}

fn catch_up(mirror: &mut Mirror, target: &mut dyn MirrorTarget) -> usize {
    (1..)
        .find(|_| mirror.step(target).unwrap() == MirrorStep::Idle)
        .unwrap()
}

/// Calls `before` ahead of each write to an image.
struct Hooked<F>(Image, F);

impl<F: FnMut(usize) -> io::Result<()>> MirrorTarget for Hooked<F> {
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        (self.1)(data.len()).and_then(|()| self.0.write(offset, data))
    }

    fn zero(&mut self, range: Range<u64>) -> io::Result<()> {
        self.0.zero(range)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

proptest! {
    #![proptest_config(stent_testkit::seeded(18))]

    #[test]
    fn the_target_ends_equal_to_a_twin_whatever_runs_beside_the_copy(
        before in prop::collection::vec(change(), 0..8),
        during in prop::collection::vec(prop::collection::vec(change(), 1..6), 1..12),
        scope in prop::sample::select(&[MirrorScope::Data, MirrorScope::Everything, MirrorScope::Overlay][..]),
        from in prop::sample::select(&["a.raw", "a.qcow2"][..]),
        to in prop::sample::select(&["b.raw", "b.qcow2"][..]),
    ) {
        let Some(judge) = require_program("qemu-img", "qemu-utils") else {
            return Ok(());
        };
        for mut engine in engines() {
            let (scratch, mut twin) = (Scratch::new(), vec![0; SIZE as usize]);
            let target = create(&scratch, to, SIZE, None);
            if scope != MirrorScope::Data {
                target.write_at(0, &pattern(SIZE as usize, 9)).unwrap();
            }
            let source = if scope == MirrorScope::Overlay {
                twin = pattern(SIZE as usize, 9);
                scratch.file("base.raw", &twin);
                create(&scratch, "top.qcow2", SIZE, Some("base.raw"))
            } else {
                create(&scratch, from, SIZE, None)
            };
            apply(&mut engine, &source, &before, &mut twin);
            let mirror = thread::scope(|threads| {
                let begin = || Mirror::new(&source, scope).unwrap().spawn(target).unwrap();
                let mirror = threads.spawn(begin);
                during.iter().for_each(|it| apply(&mut engine, &source, it, &mut twin));
                mirror.join().unwrap()
            });
            mirror.finish(PATIENCE).unwrap();
            let twin = scratch.file("twin.raw", &twin);
            succeed(Command::new(&judge).arg("compare").args([twin, scratch.path(to)]));
        }
    }
}

#[test]
fn a_write_that_was_in_flight_while_its_block_was_copied_is_copied_again() {
    for mut engine in engines() {
        let scratch = Scratch::new();
        let source = Image::open(scratch.file("a.raw", &[0; 1 << 16]), &WRITABLE).unwrap();
        let mut target = create(&scratch, "b.raw", 1 << 16, None);
        let mut data = pattern(4096, 1);
        // SAFETY: the buffer outlives the request. A cached write starts only with the next turn.
        unsafe { engine.submit(&source, write(8192), [Segment::from(&mut data[..])], 0) };
        let mut mirror = Mirror::new(&source, MirrorScope::Data).unwrap();
        catch_up(&mut mirror, &mut target);
        drain(&mut engine).pop().unwrap().unwrap();
        mirror.finish(&mut target).unwrap();
        assert!(fs::read(scratch.path("b.raw")).unwrap()[8192..][..4096] == data);
    }
}

#[test]
fn a_vast_sparse_disk_takes_few_steps_and_keeps_its_holes() {
    for (name, scope) in [
        ("a.raw", MirrorScope::Data),
        ("a.qcow2", MirrorScope::Overlay),
    ] {
        let scratch = Scratch::new();
        let source = create(&scratch, name, 2 << 40, None);
        let mut target = create(&scratch, "b.raw", 2 << 40, None);
        source.write_at(9 << 30, &[7; 512]).unwrap();
        let mut mirror = Mirror::new(&source, scope).unwrap();
        assert!(catch_up(&mut mirror, &mut target) < 12);
        assert_eq!(mirror.handle().progress(), (2 << 40, 2 << 40));
        let mut found = [0; 512];
        target.read_at(9 << 30, &mut found).unwrap();
        assert_eq!(found, [7; 512]);
        assert!(scratch.path("b.raw").metadata().unwrap().blocks() <= 64);
    }
}

#[test]
fn a_commit_leaves_alone_what_the_overlay_does_not_hold_and_copies_its_zeros() {
    let scratch = Scratch::new();
    scratch.file("base.raw", &vec![1; MIB as usize]);
    let source = create(&scratch, "top.qcow2", MIB, Some("base.raw"));
    source.zero_at(1 << 16..2 << 16).unwrap();
    source.write_at(3 << 16, &[3; 1 << 16]).unwrap();
    let path = scratch.file("other.raw", &vec![2; MIB as usize]);
    let mut mirror = Mirror::new(&source, MirrorScope::Overlay).unwrap();
    (mirror.finish(&mut Image::open(&path, &WRITABLE).unwrap())).unwrap();
    let found = Vec::from_iter(fs::read(path).unwrap().into_iter().step_by(1 << 16).take(5));
    assert_eq!(found, [2, 0, 2, 3, 2]);
}

#[test]
fn it_catches_up_with_a_guest_that_outruns_the_target_and_the_cap() {
    const DISK: u64 = 16 * MIB;
    for mut engine in engines() {
        let scratch = Scratch::new();
        let source =
            Image::open(scratch.file("a.raw", &vec![0; DISK as usize]), &WRITABLE).unwrap();
        let (stop, written) = (AtomicBool::new(false), Arc::<AtomicU64>::default());
        let counter = written.clone();
        let slowly = move |length| {
            counter.fetch_add(length as u64, Ordering::Relaxed);
            thread::sleep(Duration::from_millis(1 + length as u64 / 100_000));
            Ok(())
        };
        let target = Hooked(create(&scratch, "b.raw", DISK, None), slowly);
        let mirror = Mirror::new(&source, MirrorScope::Data).unwrap();
        mirror.handle().set_residue(MIB);
        mirror.handle().set_bandwidth(NonZeroU64::new(60 * MIB));
        let mirror = thread::scope(|threads| {
            let (started, has_started) = mpsc::channel();
            let (source, stop) = (&source, &stop);
            threads.spawn(move || {
                let mut data = vec![0; 128 << 10];
                for round in (1..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                    data.fill(round as u8 | 1);
                    let offset = round * 37 * data.len() as u64 % DISK;
                    run(&mut engine, source, write(offset), [&mut data[..]]).unwrap();
                    (round == 128).then(|| started.send(()));
                }
            });
            has_started.recv().unwrap();
            let mirror = mirror.spawn(target).unwrap();
            let outcome = mirror.wait_until_ready(Duration::from_secs(100));
            stop.store(true, Ordering::Relaxed);
            assert!(outcome.unwrap());
            mirror
        });
        let before = written.load(Ordering::Relaxed);
        mirror.finish(PATIENCE).unwrap();
        assert!(written.load(Ordering::Relaxed) - before <= 2 * MIB);
        let [a, b] = ["a.raw", "b.raw"].map(|name| fs::read(scratch.path(name)).unwrap());
        assert!(a == b);
    }
}

#[test]
fn a_target_that_fails_or_hangs_fails_the_mirror_and_no_request() {
    let scratch = Scratch::new();
    let source = create(&scratch, "a.raw", MIB, None);
    let target = create(&scratch, "b.raw", MIB, None);
    source.write_at(0, &[1; 512]).unwrap();
    let begin = || Mirror::new(&source, MirrorScope::Data);

    let full = Hooked(target.clone(), |_| Err(io::ErrorKind::StorageFull.into()));
    let mirror = begin().unwrap().spawn(full).unwrap();
    let error = until_ready(&mirror).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    source.write_at(0, &[2; 512]).unwrap();

    let (wake, hang) = mpsc::channel();
    wake.send(()).unwrap();
    let hanging = Hooked(target, move |_| hang.recv().map_err(io::Error::other));
    let mirror = begin().unwrap().spawn(hanging).unwrap();
    assert_has(
        begin().err().unwrap().to_string(),
        &["being copied already"],
    );
    until_ready(&mirror).unwrap();
    mirror.handle().set_residue(0);
    source.write_at(0, &pattern(MIB as usize, 3)).unwrap();
    thread::scope(|threads| {
        let waiting = threads.spawn(|| source.write_at(0, &[4; 512]));
        let error = mirror.finish(Duration::from_millis(20)).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
        waiting.join().unwrap().unwrap();
    });
    // The thread that hangs keeps no lock on the source.
    drop(source);
    wait_until(|| Image::open(scratch.path("a.raw"), &WRITABLE).is_ok());
}

#[test]
fn a_cap_holds_the_copy_back_until_it_is_cancelled() {
    let scratch = Scratch::new();
    let source = Image::open(scratch.file("a.raw", &pattern(4 << 20, 1)), &WRITABLE).unwrap();
    let mut target = create(&scratch, "b.raw", 4 * MIB, None);
    let mut mirror = Mirror::new(&source, MirrorScope::Data).unwrap();
    mirror.handle().set_bandwidth(NonZeroU64::new(1));
    for _ in 0..6 {
        assert_eq!(mirror.step(&mut target).unwrap(), MirrorStep::Busy);
    }
    assert_eq!(mirror.handle().progress(), (MIB, 4 * MIB));
    mirror.handle().cancel();
    let error = mirror.step(&mut target).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::Interrupted);
}

#[test]
fn a_vast_discard_gives_a_ready_mirror_nothing_to_do() {
    for mut engine in engines() {
        let scratch = Scratch::new();
        let source = create(&scratch, "a.raw", 64 * MIB, None);
        let mut target = create(&scratch, "b.raw", 64 * MIB, None);
        source.write_at(MIB, &[1; 512]).unwrap();
        let mut mirror = Mirror::new(&source, MirrorScope::Data).unwrap();
        catch_up(&mut mirror, &mut target);
        let ranges = Vec::from([0..64 * MIB; 1]);
        run(&mut engine, &source, Operation::Discard { ranges }, []).unwrap();
        assert_eq!(mirror.handle().remaining(), 0);
        let mut found = [0; 512];
        source.read_at(MIB, &mut found).unwrap();
        assert_eq!(found, [1; 512]);
    }
}
