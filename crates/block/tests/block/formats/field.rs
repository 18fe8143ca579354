//! Faults that reached the users of other hypervisors.

use std::fs;
use std::sync::Barrier;
use std::thread;

use stent_block::{Image, OpenOptions};
use stent_testkit::LoopDevice;

use super::{GIB, KIB, MIB, TRUSTING, patch, read, scratch, vhdx_at};
use crate::{DIRECT, READ_ONLY, WRITABLE, drain, engines, pattern, write};

const EMPTY: [(&str, &str); 3] = [
    ("a.qcow2", "qemu-img create -f qcow2 a.qcow2 8M"),
    (
        "a.vhdx",
        "qemu-img create -f vhdx -o block_size=1M a.vhdx 8M",
    ),
    ("a.vhd", "qemu-img create -f vpc -o force_size=on a.vhd 8M"),
];

#[test]
fn a_vhdx_written_across_a_chunk_boundary_is_sound_and_reading_leaves_it_alone() {
    let scratch =
        scratch!("qemu-img create -f vhdx -o block_size=1M a.vhdx 5G; truncate -s 5G twin.raw");
    let offsets = [0, 4 * GIB - 512, 4 * GIB + MIB];
    for name in ["a.vhdx", "twin.raw"] {
        let image = scratch.open(name, &WRITABLE);
        for (seed, offset) in (0..).zip(offsets) {
            image.write_at(offset, &pattern(4096, seed)).unwrap();
        }
    }
    // Comparing all of it would read 5 GiB of zeros.
    let mut script = String::from("qemu-img check a.vhdx");
    for offset in [0, 4 * GIB - 2 * MIB] {
        let part = |format, name| {
            format!(
                "driver=raw,offset={offset},size=4M,file.driver={format},file.file.filename={name}"
            )
        };
        let (image, twin) = (part("vhdx", "a.vhdx"), part("raw", "twin.raw"));
        script += &format!("; qemu-img compare --image-opts {image} {twin}");
    }
    scratch.shell(&script);

    let before = fs::read(scratch.path("a.vhdx")).unwrap();
    for options in [READ_ONLY, WRITABLE] {
        let image = scratch.open("a.vhdx", &options);
        assert_eq!(read(&image, offsets[1], 4096), pattern(4096, 1));
        image.flush().unwrap();
    }
    assert!(fs::read(scratch.path("a.vhdx")).unwrap() == before);
}

#[test]
fn threads_that_write_into_one_new_block_all_land() {
    for (name, script) in EMPTY {
        let scratch = scratch!("{script}; truncate -s 8M twin.raw");
        let images = [name, "twin.raw"].map(|name| scratch.open(name, &WRITABLE));
        let start = Barrier::new(4);
        thread::scope(|scope| {
            for seed in 0..4 {
                let (images, start) = (&images, &start);
                scope.spawn(move || {
                    for block in 0..8 {
                        start.wait();
                        let offset = block * MIB + u64::from(seed) * 4 * KIB;
                        for image in images {
                            image.write_at(offset, &pattern(4096, seed)).unwrap();
                        }
                    }
                });
            }
        });
        drop(images);
        scratch.expect_twin(name);
    }
}

#[test]
fn a_fixed_vhd_has_the_size_in_its_footer_and_never_shows_that() {
    let scratch = scratch!(
        "qemu-img create -f vpc -o subformat=fixed rounded.vhd 64M
        qemu-img create -f vpc -o subformat=fixed,force_size=on exact.vhd 64M"
    );
    for (name, size) in [("rounded.vhd", 67_125_248), ("exact.vhd", 67_108_864)] {
        let image = scratch.open(name, &WRITABLE);
        assert_eq!(image.size(), size);
        assert_eq!(read(&image, size - 512, 512), [0; 512]);
        image.read_at(size, &mut [0; 512]).unwrap_err();
        image.grow(size + 4096).unwrap();
        assert_eq!(read(&image, size, 4096), [0; 4096]);
        drop(image);
        let info = scratch.shell(&format!("qemu-img info -f vpc {name}"));
        assert!(info.contains(&format!("({} bytes)", size + 4096)), "{info}");
    }
}

#[test]
fn a_4kn_vhdx_moves_whole_sectors() {
    let scratch = scratch!(
        "qemu-img create -f vhdx -o block_size=1M a.vhdx 8M; qemu-io -c 'write -P 7 1M 8K' a.vhdx"
    );
    assert_eq!(
        scratch.open("a.vhdx", &READ_ONLY).logical_block_size(),
        Some(512)
    );
    let sizes = [4096u32; 2].map(u32::to_le_bytes).concat();
    patch(&scratch.path("a.vhdx"), vhdx_at::SECTOR_SIZES, &sizes);
    let image = scratch.open("a.vhdx", &WRITABLE);
    assert_eq!(
        (image.logical_block_size(), image.size()),
        (Some(4096), 8 * MIB)
    );
    assert_eq!(read(&image, MIB, 8 * KIB), [7; 8192]);
    let error = image.grow(8 * MIB + 512).unwrap_err();
    assert!(error.to_string().contains("multiple of 4096"), "{error}");
}

/// On a device, which also holds rubbish wherever the image has not been.
#[test]
fn neighbouring_sectors_survive_where_direct_io_takes_only_pages() {
    for (name, script) in &EMPTY[..2] {
        let scratch = scratch!("{script}; truncate -s 8M twin.raw");
        let path = scratch.path(name);
        let length = fs::metadata(&path)
            .unwrap()
            .len()
            .next_multiple_of(64 * KIB);
        patch(&path, length, &vec![0xee; 3 << 20]);
        let Some(device) = LoopDevice::attach(&path, &["--sector-size", "4096"]) else {
            return;
        };
        let format = name.strip_prefix("a.").unwrap().parse().ok();
        let image = Image::open(&device.path, &OpenOptions { format, ..DIRECT }).unwrap();
        let mut data = pattern(1 + (16 << 10), 1);
        for (start, mut engine) in [512, MIB + 512].into_iter().zip(engines()) {
            patch(&scratch.path("twin.raw"), start, &data[1..]);
            for (token, sector) in (0..).zip(data[1..].chunks_mut(512)) {
                let operation = write(start + token * 512);
                // SAFETY: `data` is left alone until the engine has drained.
                unsafe { engine.submit(&image, operation, [sector.into()], token) };
            }
            assert!(drain(&mut engine).iter().all(Result::is_ok));
        }
        image.flush().unwrap();
        if *name == "a.qcow2" {
            let full = image.write_at(4 * MIB, &vec![1; 4 << 20]).unwrap_err();
            assert!(full.is_out_of_space(), "{full}");
        }
        drop((image, device));
        scratch.expect_twin(name);
    }
}

#[test]
fn a_zeroed_cluster_never_shows_the_backing_file_again() {
    for version in ["0.10", "1.1"] {
        let scratch = scratch!(
            "qemu-img create -f raw base 1M; qemu-io -f raw -c 'write -P 0xaa 0 1M' base
            qemu-img create -f qcow2 -o compat={version} -b base -F raw a.qcow2"
        );
        let image = scratch.open("a.qcow2", &TRUSTING);
        image.zero_at(64 * KIB..128 * KIB).unwrap();
        image.write_at(65 * KIB, &[1; 512]).unwrap();
        drop(image);
        let mut expected = vec![0xaa; 192 << 10];
        expected[64 << 10..128 << 10].fill(0);
        expected[65 << 10..][..512].fill(1);
        assert!(read(&scratch.open("a.qcow2", &TRUSTING), 0, 192 * KIB) == expected);
    }
}

#[test]
fn racing_discards_flushes_writes_and_growth_harm_nothing() {
    let compressed = "qemu-img create -f raw base 8M; qemu-io -f raw -c 'write -P 9 0 2M' base
        qemu-img convert -c -O qcow2 base a.qcow2; mv base twin.raw";
    for (name, script) in EMPTY.into_iter().chain([("a.qcow2", compressed)]) {
        let scratch = scratch!("{script}; truncate -s 8M twin.raw");
        let [image, twin] = [name, "twin.raw"].map(|name| scratch.open(name, &WRITABLE));
        thread::scope(|scope| {
            // Each has every fourth stripe, and stripes straddle clusters.
            let writers = [0, 1, 2, 3].map(|lane| {
                let (image, twin) = (&image, &twin);
                scope.spawn(move || {
                    for round in 0..60 {
                        let start = (round * 7 % 5 * 4 + lane) * 100 * KIB;
                        let range = start + round % 3 * 512..start + 100 * KIB;
                        let length = range.end - range.start;
                        assert!(read(image, start, length) == read(twin, start, length));
                        for image in [image, twin] {
                            match (round + lane) % 3 {
                                0 => image.zero_at(range.clone()).unwrap(),
                                _ => (image
                                    .write_at(range.start, &vec![round as u8; length as usize]))
                                .unwrap(),
                            }
                        }
                    }
                })
            });
            loop {
                image.flush().unwrap();
                twin.grow(image.grow((image.size() + MIB).min(12 * MIB)).unwrap())
                    .unwrap();
                if writers.iter().all(|writer| writer.is_finished()) {
                    break;
                }
            }
        });
        drop((image, twin));
        scratch.expect_twin(name);
    }
}
