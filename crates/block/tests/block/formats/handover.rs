//! Growing, sharing and handing over an image that is open.

use std::fs::File;

use stent_block::{Description, Extent, Image, OpenOptions};
use stent_testkit::LoopDevice;

use super::{MIB, TRUSTING, read, scratch};
use crate::{READ_ONLY, Scratch, WRITABLE, assert_refused};

const DORMANT: OpenOptions = OpenOptions {
    dormant: true,
    ..TRUSTING
};

#[test]
fn each_format_changes_hands_and_back() {
    let scratch = scratch!(
        "truncate -s 4M a.raw base; qemu-img create -f qcow2 -b base -F raw a.qcow2
        qemu-img create -f vhdx -o block_size=1M a.vhdx 4M
        qemu-img create -f vpc -o force_size=on a.vhd 4M"
    );
    for name in ["a.raw", "a.qcow2", "a.vhdx", "a.vhd"] {
        let source = scratch.open(name, &TRUSTING);
        let destination = scratch.open(name, &DORMANT);
        assert_eq!(read(&destination, 0, 512), [0; 512]);
        destination.write_at(0, &[9; 512]).unwrap_err();
        assert!(destination.acquire().unwrap_err().kind.is_busy());
        assert!(Description::of(source.path(), None).unwrap().is_in_use);
        source.grow(8 * MIB).unwrap();
        source.write_at(0, &[1; 512]).unwrap();

        source.release().unwrap();
        source.write_at(0, &[9; 512]).unwrap_err();
        destination.acquire().unwrap();
        assert_eq!(read(&destination, 0, 512), [1; 512]);
        destination.write_at(7 * MIB, &[2; 512]).unwrap();
        assert!(source.acquire().unwrap_err().kind.is_busy());

        destination.release().unwrap();
        source.acquire().unwrap();
        drop(destination);
        assert_refused(source.path(), &READ_ONLY, &["open for writing"]);
        source.write_at(5 * MIB, &[3; 512]).unwrap();
        assert_eq!(read(&source, 7 * MIB, 512), [2; 512]);
    }
    scratch.shell("mv a.raw twin.raw");
    for name in ["a.qcow2", "a.vhdx", "a.vhd"] {
        scratch.expect_twin(name);
    }
}

#[test]
fn a_device_changes_hands_and_takes_a_larger_size() {
    let scratch = Scratch::new();
    let file = scratch.file("backing", &[0; 8192]);
    let Some(device) = LoopDevice::attach(&file, &[]) else {
        return;
    };
    let source = Image::open(&device.path, &WRITABLE).unwrap();
    let destination = Image::open(&device.path, &DORMANT).unwrap();
    assert!(destination.acquire().unwrap_err().kind.is_busy());
    source.write_at(0, &[1; 512]).unwrap();
    source.release().unwrap();
    destination.acquire().unwrap();
    assert_refused(&device.path, &WRITABLE, &["held by another program"]);
    assert_eq!(read(&destination, 0, 512), [1; 512]);

    let error = destination.grow(MIB).unwrap_err().to_string();
    assert!(error.contains("extend it first"), "{error}");
    let path = device.path.display();
    scratch.shell(&format!(
        "truncate -s 2M backing; PATH=$PATH:/sbin losetup -c {path}"
    ));
    assert_eq!(destination.grow(MIB).unwrap(), 2 * MIB);
}

#[test]
fn a_raw_file_grows_from_inside_or_outside_and_never_shrinks() {
    let scratch = Scratch::new();
    let path = scratch.file("a.raw", &[1; 4096]);
    let image = Image::open(&path, &WRITABLE).unwrap();
    assert_eq!(image.grow(MIB).unwrap(), MIB);
    let extent = |length, allocated| Extent { length, allocated };
    assert_eq!(image.extent_at(512).unwrap(), extent(3584, true));
    assert_eq!(image.extent_at(4096).unwrap(), extent(MIB - 4096, false));

    let outside = File::options().write(true).open(&path).unwrap();
    outside.set_len(2 * MIB + 100).unwrap();
    assert_eq!(image.grow(image.size()).unwrap(), 2 * MIB);
    assert!(
        image
            .grow(MIB)
            .unwrap_err()
            .to_string()
            .contains("shrinking")
    );
}

#[test]
fn only_those_who_all_agree_share_an_image_and_only_a_raw_one() {
    let scratch = scratch!("truncate -s 1M a.raw; qemu-img create -f qcow2 a.qcow2 1M");
    let shared = OpenOptions {
        shared: true,
        ..WRITABLE
    };
    let both = [(); 2].map(|()| scratch.open("a.raw", &shared));
    both[0].write_at(0, &[1; 512]).unwrap();
    assert_eq!(read(&both[1], 0, 512), [1; 512]);
    assert_refused(&scratch.path("a.raw"), &WRITABLE, &["open for writing"]);
    drop(both);
    let _alone = scratch.open("a.raw", &WRITABLE);
    assert_refused(&scratch.path("a.raw"), &shared, &["open for writing"]);
    assert_refused(
        &scratch.path("a.qcow2"),
        &shared,
        &["several writers", "disk convert"],
    );
}

#[test]
fn backing_files_are_opened_only_if_allowed_are_locked_and_are_never_probed() {
    let scratch = scratch!(
        "qemu-img create -f qcow2 base.qcow2 1M; truncate -s 1M base.qcow2
        qemu-img create -f qcow2 -b base.qcow2 -F raw a.qcow2"
    );
    let (base, overlay) = (scratch.path("base.qcow2"), scratch.path("a.qcow2"));
    assert_refused(&overlay, &WRITABLE, &["base.qcow2", "`backing=true`"]);
    let image = scratch.open("a.qcow2", &TRUSTING);
    assert_eq!(read(&image, 0, 4), b"QFI\xfb");
    assert_refused(&base, &WRITABLE, &["is reading it"]);
    scratch.shell("qemu-io -c 'write 0 512' base.qcow2 2>&1 | grep lock");
    drop(image);

    let _writer = scratch.open("base.qcow2", &WRITABLE);
    assert!(Image::open(&overlay, &TRUSTING).unwrap_err().kind.is_busy());
}
