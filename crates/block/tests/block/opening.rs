use std::fs;
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use stent_block::{Format, Image, OpenOptions};
use stent_testkit::require_program;

use crate::{READ_ONLY, Scratch, WRITABLE, assert_refused, pattern, succeed};

const RAW: OpenOptions = OpenOptions {
    format: Some(Format::Raw),
    ..WRITABLE
};

#[test]
fn a_wrong_file_is_refused_with_a_remedy_and_left_alone() {
    let scratch = Scratch::new();
    let missing = scratch.path("missing.raw");
    assert_refused(&missing, &WRITABLE, &["does not exist", "check the path"]);
    assert!(!missing.exists());

    let pipe = scratch.path("pipe");
    mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0).unwrap();
    for (path, words) in [
        (pipe, ["a pipe", "regular file"]),
        (scratch.path(""), ["a directory", "regular file"]),
        (scratch.file("empty.raw", b""), ["empty", "disk create"]),
        (scratch.file("odd.raw", &[1; 700]), ["700 bytes", "%512"]),
        (scratch.file("tiny.img", b"x"), ["not a multiple", "%512"]),
        (scratch.file("a.img", b"\x1f\x8b\x08"), ["gzip", "unpack"]),
        (scratch.file("a.VHDX", &[0; 512]), ["not a VHDX", "copy"]),
        (scratch.file("a.vdi", &[0; 512]), ["VDI", "convert"]),
        (scratch.file("a.vmdk", &[0; 512]), ["VMDK", "disk convert"]),
    ] {
        assert_refused(&path, &WRITABLE, &words);
    }
}

#[test]
fn contents_never_choose_the_format() {
    let Some(qemu_img) = require_program("qemu-img", "qemu-utils") else {
        return;
    };
    let scratch = Scratch::new();
    for (arguments, name) in [
        (&["qcow2"][..], "qcow2"),
        (&["vhdx"], "VHDX"),
        (&["vpc"], "VHD"),
        (&["vpc", "-o", "subformat=fixed"], "VHD"),
        (&["vmdk"], "VMDK"),
        (&["vdi"], "VDI"),
    ] {
        let made = scratch.path(&arguments.concat());
        let mut create = Command::new(&qemu_img);
        succeed(
            create
                .args(["create", "-f"])
                .args(arguments)
                .arg(&made)
                .arg("1M"),
        );
        let mut contents = fs::read(&made).unwrap();
        contents.resize(contents.len().next_multiple_of(512), 0);

        let file =
            |extension| scratch.file(&format!("{}.{extension}", arguments.concat()), &contents);
        assert_refused(&file("img"), &WRITABLE, &[name, "format=raw"]);
        for (path, options) in [(file("raw"), WRITABLE), (file("qcow2"), RAW)] {
            let image = Image::open(path, &options).unwrap();
            let mut seen = vec![0; image.size() as usize];
            image.read_at(0, &mut seen).unwrap();
            assert!(seen == contents);
        }
    }
}

#[test]
fn a_read_only_file_is_padded_to_whole_sectors() {
    let scratch = Scratch::new();
    let mut contents = pattern(700, 1);
    let path = scratch.file("odd.img", &contents);
    contents.resize(1024, 0);
    for direct in [false, true] {
        let image = Image::open(
            &path,
            &OpenOptions {
                direct: direct.into(),
                ..READ_ONLY
            },
        )
        .unwrap();
        assert_eq!(image.size(), 1024);
        for mut engine in crate::engines() {
            let mut seen = vec![0xff; 1024];
            let read = stent_block::Operation::Read { offset: 0 };
            crate::run(&mut engine, &image, read, [&mut seen[..]]).unwrap();
            assert_eq!(seen, contents);
        }
    }
}
