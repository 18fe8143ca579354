//! The same seeded requests on an image and on a raw twin, through the engine.

use std::fs;
use std::os::unix::fs::MetadataExt;

use proptest::prelude::Rng;
use proptest::test_runner::TestRunner;
use stent_block::{Format, NewImage, OpenOptions, Operation, Segment};
use stent_testkit::{LoopDevice, seeded};

use super::{KIB, MIB, TRUSTING, read, scratch};
use crate::{READ_ONLY, Scratch, WRITABLE, drain, engines, pattern, run};

const BATCHES: u64 = 24;
/// The requests of a batch are in flight together, each in its own part of the disk.
const DEPTH: u64 = 5;

/// Starts from the same data as the images that are converted from it, and their backing files.
const TWIN: &str = "qemu-img create -f raw twin.raw 5M
    qemu-io -f raw -c 'write -P 1 3K 700K' -c 'write -P 2 2M 1M' -c 'write -P 3 5119K 1K' twin.raw";

pub(super) fn exercise(scratch: &Scratch, name: &str, direct: bool) {
    let mut random = TestRunner::new(seeded(1)).new_rng();
    let mut below = |limit: u64| random.next_u64() % limit;
    for mut engine in engines() {
        let image = scratch.open(
            name,
            &OpenOptions {
                direct: direct.into(),
                ..TRUSTING
            },
        );
        let twin = scratch.open("twin.raw", &WRITABLE);
        for batch in 0..BATCHES {
            if batch == BATCHES / 2 {
                let size = image.size() + 2 * MIB + 12 * KIB;
                assert_eq!(image.grow(size).unwrap(), twin.grow(size).unwrap());
            }
            let share = image.size() / DEPTH / 512;
            let mut requests = Vec::new();
            for part in 0..DEPTH {
                let limit = [8, 300, share - 1][below(3) as usize];
                let sectors = 1 + below(limit);
                let offset = (part * share + below(share - sectors)) * 512;
                let (range, fua) = (offset..offset + sectors * 512, below(40) == 0);
                let operation = match below(16) {
                    0..4 => Operation::Read { offset },
                    4..10 => Operation::Write { offset, fua },
                    10 | 11 => Operation::Discard {
                        ranges: vec![range],
                    },
                    12 | 13 => {
                        let unmap = below(2) == 0;
                        Operation::WriteZeroes { range, unmap, fua }
                    }
                    14 => Operation::Fill {
                        range,
                        pattern: pattern(512, batch as u8),
                        fua,
                    },
                    _ if batch % 2 == 0 => Operation::Flush,
                    _ => Operation::Read { offset },
                };
                let mut memory = pattern(sectors as usize * 512 + 4096, below(256) as u8);
                let start = memory.as_ptr().align_offset(4096) % [4096, 77][below(2) as usize];
                let buffer = start..start + sectors as usize * 512;
                let mut expected = memory[buffer.clone()].to_vec();
                if operation != Operation::Flush {
                    run(&mut engine, &twin, operation.clone(), [&mut expected[..]]).unwrap();
                }
                memory.truncate(buffer.end);
                requests.push((operation, memory, start, expected));
            }
            for (token, (operation, memory, start, _)) in (0..).zip(&mut requests) {
                let segments = memory[*start..].chunks_mut(12 << 10).map(Segment::from);
                // SAFETY: the memory is left alone until the engine has drained.
                unsafe { engine.submit(&image, operation.clone(), segments, token) };
            }
            drain(&mut engine).into_iter().for_each(Result::unwrap);
            for (operation, memory, start, expected) in requests {
                assert!(memory[start..] == expected, "{name}: {operation:?}");
            }
        }

        let mut offset = 0;
        while offset < image.size() {
            let extent = image.extent_at(offset).unwrap();
            let zeros = || vec![0; extent.length as usize];
            assert!(extent.allocated || read(&twin, offset, extent.length) == zeros());
            offset += extent.length;
        }
    }
    scratch.expect_twin(name);
}

macro_rules! twins {
    ($($test:ident: $name:literal, $direct:literal, $script:literal;)*) => {$(
        #[test]
        fn $test() {
            exercise(&scratch!("{TWIN}\n{}", $script), $name, $direct);
        }
    )*};
}

twins! {
    qcow2: "a.qcow2", false, "qemu-img convert -O qcow2 twin.raw a.qcow2";
    qcow2_direct: "a.qcow2", true, "qemu-img convert -O qcow2 twin.raw a.qcow2";
    qcow2_version_2_with_zlib: "a.qcow2", false,
        "qemu-img convert -c -O qcow2 -o compat=0.10 twin.raw a.qcow2";
    qcow2_with_zstd: "a.qcow2", true,
        "qemu-img convert -c -O qcow2 -o compression_type=zstd twin.raw a.qcow2";
    qcow2_with_counts_of_one_bit: "a.qcow2", false,
        "qemu-img convert -O qcow2 -o cluster_size=512,refcount_bits=1 twin.raw a.qcow2";
    qcow2_preallocated_with_huge_clusters: "a.qcow2", false,
        "qemu-img convert -O qcow2 -o cluster_size=2M,preallocation=metadata twin.raw a.qcow2";
    qcow2_with_zero_clusters: "a.qcow2", false,
        "qemu-img convert -O qcow2 twin.raw a.qcow2
        qemu-io -c 'write -z 2M 256K' -c 'write -zu 128K 256K' a.qcow2
        qemu-img convert a.qcow2 twin.raw";
    vhdx_dynamic: "a.vhdx", false, "qemu-img convert -O vhdx -o block_size=1M twin.raw a.vhdx";
    vhdx_fixed_and_direct: "a.vhdx", true,
        "qemu-img convert -O vhdx -o block_size=1M,subformat=fixed twin.raw a.vhdx";
    vhd_dynamic: "a.vhd", false, "qemu-img convert -O vpc -o force_size=on twin.raw a.vhd";
    vhd_dynamic_and_direct: "a.vhd", true, "qemu-img convert -O vpc -o force_size=on twin.raw a.vhd";
    vhd_fixed_and_direct: "a.vhd", true,
        "qemu-img convert -O vpc -o subformat=fixed,force_size=on twin.raw a.vhd";
}

#[test]
fn a_chain_of_mixed_formats_is_read_through_and_left_alone() {
    let scratch = scratch!(
        "{TWIN}; mkdir old; qemu-img convert -O vhdx twin.raw old/base
        qemu-img create -f qcow2 -o compat=0.10,cluster_size=4K -b base -F vhdx old/middle 2560K
        qemu-io -c 'write -P 4 500K 1M' old/middle
        qemu-img create -f qcow2 -b old/middle -F qcow2 a.qcow2 6M
        qemu-img convert a.qcow2 twin.raw; cp old/base old/middle ."
    );
    exercise(&scratch, "a.qcow2", false);
    scratch.shell("cmp base old/base; cmp middle old/middle");
}

#[test]
fn internal_snapshots_keep_their_contents() {
    let scratch = scratch!(
        "{TWIN}; qemu-img convert -O qcow2 -o cluster_size=4K twin.raw a.qcow2
        qemu-img snapshot -c first a.qcow2; cp twin.raw first.raw
        qemu-io -c 'write -P 4 500K 100K' a.qcow2; qemu-img snapshot -c second a.qcow2
        qemu-img convert a.qcow2 twin.raw; cp twin.raw second.raw"
    );
    exercise(&scratch, "a.qcow2", false);
    scratch.shell(
        "for name in first second; do
            qemu-img convert -l $name a.qcow2 kept.raw; qemu-img compare kept.raw $name.raw
        done",
    );
}

#[test]
fn images_that_stent_made_match_too() {
    for (name, fixed) in [
        ("a.qcow2", false),
        ("a.vhdx", false),
        ("a.vhdx", true),
        ("a.vhd", false),
        ("a.vhd", true),
    ] {
        let scratch = scratch!("truncate -s 3M twin.raw");
        let new = NewImage {
            fixed,
            cluster_size: name.ends_with('x').then_some(MIB),
            ..NewImage::default()
        };
        let format = new.create(&scratch.path(name), Some(3 * MIB)).unwrap();
        assert_ne!(format, Format::Raw);
        scratch.expect_twin(name);
        exercise(&scratch, name, false);
    }
}

#[test]
fn a_discard_returns_space_and_the_file_does_not_outgrow_its_disk() {
    for (format, name) in [("qcow2", "a.qcow2"), ("vhdx", "a.vhdx"), ("vpc", "a.vhd")] {
        let scratch = scratch!("qemu-img create -f {format} {name} 8M");
        let image = scratch.open(name, &WRITABLE);
        let file = || fs::metadata(image.path()).unwrap();
        let mut engine = engines().remove(0);
        let mut lengths = Vec::new();
        for _ in 0..2 {
            image.write_at(0, &vec![1; 2 << 20]).unwrap();
            assert!(image.extent_at(MIB).unwrap().allocated);
            let before = file().blocks() * 512;
            let ranges = vec![0..MIB, MIB..2 * MIB];
            run(&mut engine, &image, Operation::Discard { ranges }, []).unwrap();
            assert!(
                before - file().blocks() * 512 > 2 * MIB - 64 * KIB,
                "{name}"
            );
            assert!(!image.extent_at(MIB).unwrap().allocated);
            lengths.push(file().len());
        }
        assert_eq!(lengths[0], lengths[1]);
    }
}

#[test]
fn changes_outlast_the_cache_and_need_not_fit_one_commit() {
    let scratch = scratch!(
        "qemu-img create -f qcow2 -o cluster_size=512 a.qcow2 4G; truncate -s 4G twin.raw
        qemu-img create -f vhdx -o block_size=1M a.vhdx 70G"
    );
    let data = pattern(3 << 20, 1);
    scratch
        .open("twin.raw", &WRITABLE)
        .write_at(0, &data)
        .unwrap();
    let image = scratch.open("a.qcow2", &WRITABLE);
    image.write_at(0, &data).unwrap();
    let mut offset = 0;
    while offset < image.size() {
        offset += image.extent_at(offset).unwrap().length;
    }
    assert!(read(&image, 0, 3 * MIB) == data);
    drop(image);
    scratch.expect_twin("a.qcow2");

    // More sectors of the BAT than one entry of the log has.
    let image = scratch.open("a.vhdx", &WRITABLE);
    let mut script = String::from("qemu-io -r a.vhdx");
    for byte in 1..=130 {
        let offset = u64::from(byte) * 512 * MIB;
        image.write_at(offset, &[byte; 512]).unwrap();
        script += &format!(" -c 'read -P {byte} {offset} 512'");
    }
    drop(image);
    scratch.shell(&script);
}

#[test]
fn a_copy_onto_a_device_also_writes_its_zeros() {
    let scratch = scratch!("{TWIN}; qemu-img convert -O qcow2 twin.raw a.qcow2");
    let file = scratch.file("backing", &vec![0xee; 6 << 20]);
    let Some(device) = LoopDevice::attach(&file, &[]) else {
        return;
    };
    let source = scratch.open("a.qcow2", &READ_ONLY);
    let mut done = 0;
    let mut convert = |replace| {
        let new = NewImage {
            replace,
            ..NewImage::default()
        };
        new.convert(&source, &device.path, |so_far| {
            done = so_far;
            std::ops::ControlFlow::Continue(())
        })
    };
    assert!(convert(false).unwrap_err().to_string().contains("--force"));
    convert(true).unwrap();
    assert_eq!(done, 5 * MIB);
    let mut expected = fs::read(scratch.path("twin.raw")).unwrap();
    expected.resize(6 << 20, 0xee);
    assert!(fs::read(file).unwrap() == expected);
}
