//! When an image bypasses the host's cache by itself.

use std::fs;
use std::process::Command;

use stent_block::{Direct, Image, OpenOptions, Segment};
use stent_testkit::{LoopDevice, in_private_network, require_program};

use crate::{DIRECT, Scratch, WRITABLE, engines, succeed, write};

const AUTO: OpenOptions = OpenOptions {
    direct: Direct::Auto,
    ..WRITABLE
};

#[test]
fn it_does_for_a_writer_and_not_for_a_reader() {
    let scratch = Scratch::new();
    let path = scratch.file("a.raw", &[0; 4096]);
    assert!(Image::open(&path, &AUTO).unwrap().is_direct());
    let read_only = OpenOptions {
        read_only: true,
        ..AUTO
    };
    assert!(!Image::open(&path, &read_only).unwrap().is_direct());
}

#[test]
fn no_image_is_refused_for_it_and_each_keeps_its_size_and_its_data() {
    in_private_network(|| {
        let (scratch, shared) = (
            Scratch::new(),
            OpenOptions {
                shared: true,
                ..AUTO
            },
        );
        let volume = scratch.file("volume", &vec![0; 64 << 20]);
        let device = LoopDevice::attach(&volume, &["--sector-size", "4096"]);
        let Some((device, _)) = device.zip(require_program("qemu-img", "qemu-utils")) else {
            return;
        };
        let shell = |script: &str| {
            succeed((Command::new("sh").args(["-ec", script])).current_dir(scratch.path(".")));
        };
        let device = device.path.display();
        shell(&format!(
            "mkdir large ram; mkfs.ext4 -q {device}; mount {device} large; mount -t ramfs none ram"
        ));
        const ODD: u64 = (1 << 20) + 512;
        let fixed = "vpc -o subformat=fixed,force_size=on";
        for (name, format, size, options, is_direct) in [
            ("large/whole.raw", "raw", 1 << 20, AUTO, true),
            ("large/odd.raw", "raw", ODD, AUTO, false),
            ("large/shared.raw", "raw", 1 << 20, shared, false),
            ("large/odd.qcow2", "qcow2", ODD, AUTO, true),
            ("large/odd.vhdx", "vhdx", ODD, AUTO, true),
            ("large/dynamic.vhd", "vpc -o force_size=on", ODD, AUTO, true),
            ("large/whole.vhd", fixed, 1 << 20, AUTO, true),
            ("large/odd.vhd", fixed, ODD, AUTO, false),
            ("ram/whole.raw", "raw", 1 << 20, AUTO, false),
        ] {
            shell(&format!("qemu-img create -q -f {format} {name} {size}"));
            let image = Image::open(scratch.path(name), &options).unwrap();
            assert_eq!(
                (image.size(), image.is_direct()),
                (size, is_direct),
                "{name}"
            );
            image.write_at(size - 512, &[7; 512]).unwrap();
            drop(image);
            let format = format.split(' ').next().unwrap();
            shell(&format!("qemu-img convert -f {format} {name} seen"));
            let mut expected = vec![0; size as usize];
            expected[size as usize - 512..].fill(7);
            assert!(
                fs::read(scratch.path("seen")).unwrap() == expected,
                "{name}"
            );
        }
        shell("umount large ram");
    });
}

/// With its checksums, Btrfs would refuse to read a block that had changed while it was written.
#[test]
fn btrfs_keeps_its_cache_and_with_direct_io_survives_a_page_that_changes_under_a_write() {
    in_private_network(|| {
        let scratch = Scratch::new();
        let volume = scratch.file("volume", &[]);
        fs::File::create(&volume)
            .unwrap()
            .set_len(256 << 20)
            .unwrap();
        let device = LoopDevice::attach(&volume, &[]);
        let Some((device, mkfs)) = device.zip(require_program("mkfs.btrfs", "btrfs-progs")) else {
            return;
        };
        let (place, path) = (scratch.path("btrfs"), scratch.path("btrfs/a.raw"));
        fs::create_dir(&place).unwrap();
        succeed(Command::new(mkfs).args(["-q", "-K"]).arg(&device.path));
        succeed(Command::new("mount").arg(&device.path).arg(&place));
        fs::write(&path, vec![0; 1 << 20]).unwrap();
        assert!(!Image::open(&path, &AUTO).unwrap().is_direct());

        let (image, mut engine) = (Image::open(&path, &DIRECT).unwrap(), engines().remove(0));
        let mut buffer = vec![0u8; 2 << 20];
        let start = buffer.as_ptr().align_offset(4096);
        let pages = Segment::from(&mut buffer[start..][..1 << 20]);
        for round in 0..20 {
            // SAFETY: the buffer outlives the request, and is only used through its address.
            unsafe { engine.submit(&image, write(0), [pages], round) };
            while engine.in_flight() > 0 {
                // SAFETY: the same.
                unsafe {
                    pages
                        .address
                        .write_volatile(pages.address.read_volatile().wrapping_add(1))
                };
                engine.turn(false, &mut Vec::new()).unwrap();
            }
            image.read_at(0, &mut [0; 4096]).unwrap();
        }
        drop(image);
        succeed(Command::new("umount").arg(&place));
    });
}

#[test]
fn a_sample_of_a_large_device_covers_where_its_guest_last_wrote() {
    let scratch = Scratch::new();
    let path = scratch.file("volume", &[]);
    let file = fs::File::options().write(true).open(&path).unwrap();
    file.set_len(1 << 40).unwrap();
    let Some(device) = LoopDevice::attach(&path, &[]) else {
        return;
    };
    let (image, journal) = (
        Image::open(&device.path, &AUTO).unwrap(),
        (3 << 30) + (5 << 20),
    );
    image.write_at(journal, &[1; 512]).unwrap();
    let recent = image.recent_writes();
    let before = image.sample(&recent).unwrap();
    assert_eq!(image.sample(&recent).unwrap(), before);
    // Another host's write, to the journal's next record.
    std::os::unix::fs::FileExt::write_all_at(&file, &[2], journal + (64 << 10)).unwrap();
    assert_ne!(image.sample(&recent).unwrap(), before);
}
