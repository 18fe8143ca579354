//! Block devices. Setting up a loop device takes root.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::{self, Command};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use stent_block::{Image, Operation};
use stent_testkit::{LoopDevice, Volume, in_private_network};

use crate::model::{DISK_SIZE, exercise};
use crate::{DIRECT, READ_ONLY, Scratch, WRITABLE};
use crate::{assert_refused, drain, engines, pattern, run, succeed, write};

#[test]
fn devices_of_both_sector_sizes_match_a_model() {
    for (sector_size, options) in [("512", DIRECT), ("4096", DIRECT), ("4096", WRITABLE)] {
        let scratch = Scratch::new();
        let file = scratch.file("backing", &vec![0; DISK_SIZE]);
        let Some(device) = LoopDevice::attach(&file, &["--sector-size", sector_size]) else {
            return;
        };
        let image = Image::open(&device.path, &options).unwrap();
        assert_eq!(image.size(), DISK_SIZE as u64);
        assert_eq!(image.physical_block_size().to_string(), sector_size);
        let model = exercise(&image);
        assert!(fs::read(&file).unwrap() == model);
    }
}

#[test]
fn concurrent_writes_to_parts_of_a_host_block_all_land() {
    for mut engine in engines() {
        let scratch = Scratch::new();
        let file = scratch.file("backing", &vec![0; 1 << 17]);
        let Some(device) = LoopDevice::attach(&file, &["--sector-size", "4096"]) else {
            return;
        };
        let image = Image::open(&device.path, &DIRECT).unwrap();
        let mut buffer = pattern((1 << 17) + 1, 1);
        // From odd addresses.
        let data = &mut buffer[1..];
        for (token, sector) in (0..).zip(data.chunks_mut(512)) {
            // SAFETY: `data` is left alone until the engine has drained.
            unsafe { engine.submit(&image, write(token * 512), [sector.into()], token) };
        }
        assert!(drain(&mut engine).iter().all(Result::is_ok));
        assert!(fs::read(&file).unwrap() == data);
    }
}

#[test]
fn a_busy_or_read_only_device_is_refused() {
    let scratch = Scratch::new();
    let file = scratch.file("backing", &[0; 8192]);
    let Some(read_only) = LoopDevice::attach(&file, &["--read-only"]) else {
        return;
    };
    assert_refused(&read_only.path, &WRITABLE, &["readonly=true"]);
    Image::open(&read_only.path, &READ_ONLY).unwrap();

    let busy = LoopDevice::attach(&file, &[]).unwrap();
    let _holder = Image::open(&busy.path, &WRITABLE).unwrap();
    assert_refused(&busy.path, &WRITABLE, &["held by another program"]);
    assert_refused(&busy.path, &READ_ONLY, &["open for writing"]);
}

#[test]
fn a_cached_device_fails_the_write_itself() {
    for mut engine in engines() {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let backing = File::from(memfd_create("backing", flags).unwrap());
        backing.set_len(1 << 16).unwrap();
        let path = format!("/proc/{}/fd/{}", process::id(), backing.as_raw_fd());
        let Some(device) = LoopDevice::attach(path.as_ref(), &[]) else {
            return;
        };
        let image = Image::open(&device.path, &WRITABLE).unwrap();
        run(&mut engine, &image, Operation::Flush, []).unwrap();

        fcntl_add_seals(&backing, SealFlags::WRITE).unwrap();
        let failure = run(&mut engine, &image, write(0), [&mut [1; 4096][..]]).unwrap_err();
        assert!(
            failure.to_string().contains("check the host's"),
            "{failure}"
        );
        run(&mut engine, &image, Operation::Flush, []).unwrap();
    }
}

#[test]
fn after_a_lost_write_no_flush_succeeds() {
    in_private_network(|| {
        for mut engine in engines() {
            let scratch = Scratch::new();
            let (pool, mount) = (scratch.path("."), ["-t", "tmpfs", "-o", "size=8M", "tmpfs"]);
            succeed(Command::new("mount").args(mount).arg(&pool));
            if let Some(thin) = Volume::within(&pool, 32 << 20) {
                let path = thin.path().join("a.raw");
                File::create(&path).unwrap().set_len(12 << 20).unwrap();
                let image = Image::open(&path, &WRITABLE).unwrap();
                // The page cache takes the write, but can't pass it on.
                run(&mut engine, &image, write(0), [&mut vec![1; 12 << 20][..]]).unwrap();
                run(&mut engine, &image, Operation::Flush, []).unwrap_err();
                run(&mut engine, &image, Operation::Flush, []).unwrap_err();
            }
            succeed(Command::new("umount").arg("--lazy").arg(&pool));
        }
    });
}
