use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::thread;

use rustix::event::{EventfdFlags, eventfd};
use stent_block::{Backend, DirtyMap, Engine, Event, GRANULE, Image, Operation};

use crate::{DIRECT, READ_ONLY, Scratch, WRITABLE, drain, engines, pattern, run, write};

#[test]
fn a_request_may_have_more_segments_than_one_system_call_takes() {
    const SEGMENTS: usize = 2500;
    for options in [WRITABLE, DIRECT] {
        for mut engine in engines() {
            let scratch = Scratch::new();
            let path = scratch.file("disk.raw", &vec![0; SEGMENTS * 512]);
            let image = Image::open(&path, &options).unwrap();
            let mut memory = pattern(SEGMENTS * 512 + 4096, 3);
            let padding = memory.as_ptr().align_offset(4096);
            let memory = &mut memory[padding..][..SEGMENTS * 512];
            let original = memory.to_vec();

            // Backwards, so that no two segments merge.
            run(&mut engine, &image, write(0), memory.rchunks_mut(512)).unwrap();
            assert!(
                fs::read(&path)
                    .unwrap()
                    .chunks(512)
                    .eq(original.rchunks(512))
            );
            memory.fill(0);
            let read = Operation::Read { offset: 0 };
            run(&mut engine, &image, read, memory.rchunks_mut(512)).unwrap();
            assert!(memory == original);
        }
    }
}

#[test]
fn more_requests_than_the_ring_holds_each_finish_once() {
    const REQUESTS: usize = 3000;
    let scratch = Scratch::new();
    let contents = pattern(REQUESTS * 512, 5);
    let image = Image::open(scratch.file("disk.raw", &contents), &WRITABLE).unwrap();
    for mut engine in engines() {
        let mut seen = vec![0; contents.len()];
        for (token, sector) in (0..).zip(seen.chunks_mut(512)) {
            let read = Operation::Read {
                offset: token * 512,
            };
            // SAFETY: `seen` is left alone until the engine has drained.
            unsafe { engine.submit(&image, read, [sector.into()], token) };
        }
        let results = drain(&mut engine);
        assert_eq!(results.iter().flatten().count(), REQUESTS);
        assert!(seen == contents);
    }
}

#[test]
fn dropping_an_engine_waits_for_its_requests() {
    for mut engine in engines() {
        let scratch = Scratch::new();
        let path = scratch.file("disk.raw", &vec![0; 1 << 20]);
        let image = Image::open(&path, &WRITABLE).unwrap();
        let mut data = pattern(1 << 20, 9);
        // SAFETY: `data` outlives the engine.
        unsafe { engine.submit(&image, write(0), [data.as_mut_slice().into()], 0) };
        drop(engine);
        assert!(fs::read(&path).unwrap() == data);
    }
}

#[test]
fn every_write_is_tracked_although_it_begins_in_a_marked_granule() {
    for options in [WRITABLE, DIRECT] {
        for mut engine in engines() {
            let scratch = Scratch::new();
            let path = scratch.file("disk.raw", &vec![0; 8 * GRANULE as usize]);
            let image = Image::open(&path, &options).unwrap();
            let (tracker, mut data) = (image.track().unwrap(), [1; 1024]);
            let offsets = [GRANULE, 2 * GRANULE - 512, 6 * GRANULE - 1024, 5 * GRANULE];
            for (token, offset) in (0..).zip(offsets) {
                // SAFETY: `data` is left alone until the engine has drained.
                unsafe { engine.submit(&image, write(offset), [(&mut data[..]).into()], token) };
            }
            assert_eq!(drain(&mut engine).iter().flatten().count(), 4);
            let mut map = DirtyMap::new(image.size());
            tracker.take_at_rest(&mut map);
            let granules = map.ranges().map(|it| it.start / GRANULE..it.end / GRANULE);
            assert_eq!(Vec::from_iter(granules), [1..3, 5..6]);
        }
    }
}

#[test]
fn a_short_read_is_an_error_that_names_the_file() {
    let scratch = Scratch::new();
    let path = scratch.file("disk.raw", &[1; 8192]);
    let image = Image::open(&path, &WRITABLE).unwrap();
    File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .set_len(5000)
        .unwrap();
    for mut engine in engines() {
        let read = Operation::Read { offset: 4096 };
        let error = run(&mut engine, &image, read, [&mut [0; 4096][..]]).unwrap_err();
        let expected = format!("cannot read {} at offset 4096", path.display());
        assert!(error.to_string().starts_with(&expected), "{error}");
        assert!(error.to_string().contains("shrunk"), "{error}");
    }
}

#[test]
fn writes_outside_the_disk_or_to_a_read_only_one_change_nothing() {
    let scratch = Scratch::new();
    for (options, offset) in [
        (WRITABLE, 4096),
        (WRITABLE, !511),
        (WRITABLE, 1),
        (READ_ONLY, 0),
    ] {
        let path = scratch.file(&format!("{offset}.raw"), &[1; 4096]);
        let image = Image::open(&path, &options).unwrap();
        for mut engine in engines() {
            run(&mut engine, &image, write(offset), [&mut [2; 512][..]]).unwrap_err();
        }
        assert_eq!(fs::read(&path).unwrap(), [1; 4096]);
    }
}

#[test]
fn a_discard_frees_host_space() {
    let scratch = Scratch::new();
    let path = scratch.file("disk.raw", &pattern(1 << 20, 0));
    let image = Image::open(&path, &WRITABLE).unwrap();
    let mut engine = Engine::new("test").unwrap();
    let ranges = vec![0..1 << 19, 1 << 19..1 << 20];
    run(&mut engine, &image, Operation::Discard { ranges }, []).unwrap();
    let metadata = fs::metadata(&path).unwrap();
    assert_eq!(metadata.len(), 1 << 20);
    assert!(metadata.blocks() < 64, "{metadata:?}");
}

#[test]
fn each_ring_of_a_doorbell_is_reported_and_silence_is_not() {
    for mut engine in engines() {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        engine.watch(doorbell.as_fd(), 7).unwrap();
        for _ in 0..3 {
            let mut events = Vec::new();
            engine.turn(false, &mut events).unwrap();
            assert!(events.is_empty(), "{events:?}");
            rustix::io::write(&doorbell, &1u64.to_ne_bytes()).unwrap();
            while events.is_empty() {
                engine.turn(true, &mut events).unwrap();
            }
            assert!(matches!(events[..], [Event::Doorbell { token: 7 }]));
        }
    }
}

/// Fails `io_uring_setup` on the calling thread, as container runtimes do.
fn forbid_io_uring() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let instruction = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ, 1, libc::SYS_io_uring_setup as u32),
        instruction(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        instruction(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program and its instructions outlive the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
    assert_eq!(result, 0);
}

#[test]
fn a_host_that_forbids_io_uring_gets_threads() {
    let confined = thread::spawn(|| {
        forbid_io_uring();
        let scratch = Scratch::new();
        let path = scratch.file("disk.raw", &[0; 512]);
        let image = Image::open(&path, &WRITABLE).unwrap();
        let mut engine = Engine::new("test").unwrap();
        assert_eq!(engine.backend(), Backend::Threads);
        run(&mut engine, &image, write(0), [&mut [2; 512][..]]).unwrap();
        assert_eq!(fs::read(&path).unwrap(), [2; 512]);
    });
    confined.join().unwrap();
}

#[test]
fn a_turn_with_a_deadline_sleeps_until_then() {
    use std::time::{Duration, Instant};

    for mut engine in engines() {
        let (deadline, mut events) = (Instant::now() + Duration::from_millis(30), Vec::new());
        let mut turns = 0;
        while Instant::now() < deadline {
            engine.turn_until(deadline, &mut events).unwrap();
            turns += 1;
        }
        assert!(events.is_empty() && turns <= 3, "{turns} turns");
    }
}

#[test]
fn writes_that_follow_each_other_land_each_in_its_own_file_and_place() {
    const SECTORS: usize = 3000;
    for mut engine in engines() {
        let scratch = Scratch::new();
        let paths = ["a.raw", "b.raw"].map(|name| scratch.file(name, &vec![0; SECTORS * 512]));
        let images = paths
            .each_ref()
            .map(|it| Image::open(it, &WRITABLE).unwrap());
        let mut data = pattern(SECTORS * 512, 1);
        let mut expected = [vec![0; data.len()], vec![0; data.len()]];
        // One run is longer than a system call takes; the rest end at a gap or at the other file.
        for (sector, bytes) in data.chunks_mut(512).rev().enumerate() {
            let file = usize::from(sector > 1500 && sector % 7 < 3);
            if sector < 1500 || sector % 11 != 0 {
                expected[file][sector * 512..][..512].copy_from_slice(bytes);
                let (operation, token) = (write(sector as u64 * 512), sector as u64);
                // SAFETY: `data` is left alone until the engine has drained.
                unsafe { engine.submit(&images[file], operation, [bytes.into()], token) };
            }
        }
        assert!(drain(&mut engine).iter().all(Result::is_ok));
        assert!(paths.map(|path| fs::read(path).unwrap()) == expected);
    }
}

#[test]
fn cached_writes_to_one_place_land_in_the_order_in_which_they_came() {
    const WRITES: usize = 500;
    for mut engine in engines() {
        let scratch = Scratch::new();
        let path = scratch.file("a.raw", &[0; 8 * 512]);
        let image = Image::open(&path, &WRITABLE).unwrap();
        let (mut data, mut expected) = (pattern(WRITES * 512, 1), [0; 8 * 512]);
        let mut events = Vec::new();
        for (number, bytes) in data.chunks_mut(512).enumerate() {
            let offset = number * 3 % 8 * 512;
            expected[offset..][..512].copy_from_slice(bytes);
            // SAFETY: `data` is left alone until the engine has drained.
            unsafe { engine.submit(&image, write(offset as u64), [bytes.into()], number as u64) };
            if number % 7 == 0 {
                engine.turn(false, &mut events).unwrap();
            }
        }
        while engine.in_flight() > 0 {
            engine.turn(true, &mut events).unwrap();
        }
        let succeeded = |event: &&Event| matches!(event, Event::Done { result: Ok(()), .. });
        assert_eq!(events.iter().filter(succeeded).count(), WRITES);
        assert!(fs::read(path).unwrap() == expected);
    }
}
