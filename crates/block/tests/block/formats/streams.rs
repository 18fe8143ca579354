//! Converting from a plain reader.

use std::fs;
use std::io::{self, Read, Write};
use std::ops::ControlFlow::{Break, Continue};
use std::os::unix::fs::MetadataExt;

use flate2::write::ZlibEncoder;
use proptest::prelude::Rng;
use proptest::test_runner::TestRunner;
use stent_block::{Converted, MakeError, NewImage, Sectors, Stream};
use stent_testkit::{names_in, seeded};

use super::{MIB, scratch};
use crate::{READ_ONLY, Scratch};

const GRAIN: usize = 64 << 10;
const SIZE: u64 = 40 * MIB + 1536;

/// Makes `twin.raw`, which needs two tables and ends within a grain.
fn twin(scratch: &Scratch) -> Vec<u8> {
    let mut random = TestRunner::new(seeded(1)).new_rng();
    let mut disk = vec![0; SIZE as usize];
    disk[MIB as usize..4 * MIB as usize].fill(1);
    for _ in 0..12 {
        let start = random.next_u64() as usize % (disk.len() - 20_000);
        random.fill_bytes(&mut disk[start..start + 20_000]);
    }
    disk[SIZE as usize - 1] = 2;
    scratch.file("twin.raw", &disk);
    disk
}

/// As VMware exports it: each table follows its grains, and the footer says where the directory is.
fn exported(disk: &[u8]) -> Vec<u8> {
    let sectors = disk.len() as u64 / 512;
    let header = |directory: u64| {
        let places = [sectors, 128, 1, 1].map(u64::to_le_bytes);
        let more = [0, directory, 128].map(u64::to_le_bytes);
        let start = b"KDMV\x03\0\0\0\x01\0\x03\0";
        [
            start,
            places.as_flattened(),
            &[0, 2, 0, 0],
            more.as_flattened(),
            b"\0\n \r\n\x01\0",
        ]
        .concat()
    };
    let mut file = Vec::new();
    let mut add = |bytes: &[u8]| {
        let sector = file.len() as u32 / 512;
        file.extend(bytes);
        file.resize(file.len().next_multiple_of(512), 0);
        sector
    };
    let marker = |sectors: u64, kind: u64| [sectors, kind << 32].map(u64::to_le_bytes).concat();
    add(&header(u64::MAX));
    let text = format!(
        "CID=1\nparentCID=ffffffff\ncreateType=\"streamOptimized\"\nRW {sectors} SPARSE \"a.vmdk\"\n"
    );
    add(text.as_bytes());
    add(&[0; 126 * 512]);
    let (mut directory, mut sector) = (Vec::new(), 0u64);
    for part in disk.chunks(512 * GRAIN) {
        let mut table = [0; 512];
        for (entry, grain) in table.iter_mut().zip(part.chunks(GRAIN)) {
            if !stent_block::is_zero(grain) {
                let mut packer = ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
                packer.write_all(grain).unwrap();
                let packed = packer.finish().unwrap();
                let length = (packed.len() as u32).to_le_bytes();
                *entry = add(&[&sector.to_le_bytes()[..], &length, &packed].concat());
            }
            sector += 128;
        }
        add(&marker(4, 1));
        directory.extend(add(table.map(u32::to_le_bytes).as_flattened()).to_le_bytes());
    }
    add(&marker(1, 2));
    let directory = add(&directory);
    add(&marker(1, 3));
    add(&header(directory.into()));
    add(&marker(0, 0));
    file
}

fn convert(
    scratch: &Scratch,
    mut reader: impl Read,
    [name, target]: [&str; 2],
    max_size: u64,
) -> Result<Converted, MakeError> {
    let stream = Stream {
        reader: &mut reader,
        path: name.as_ref(),
        format: None,
        max_size,
    };
    NewImage::default().convert_stream(stream, &scratch.path(target), |_| Continue(()))
}

#[test]
fn every_stream_is_read_to_its_end_and_gives_its_twin() {
    let scratch = scratch!("");
    scratch.file("vmware.vmdk", &exported(&twin(&scratch)));
    scratch.shell(
        "qemu-img compare vmware.vmdk twin.raw
        qemu-img convert -O vmdk -o subformat=streamOptimized twin.raw qemu.vmdk
        qemu-img convert -O vmdk twin.raw sparse.vmdk
        qemu-img convert -O vpc -o force_size=on twin.raw a.vhd",
    );
    for name in [
        "vmware.vmdk",
        "qemu.vmdk",
        "sparse.vmdk",
        "a.vhd",
        "twin.raw",
    ] {
        let bytes = fs::read(scratch.path(name)).unwrap();
        for extension in ["raw", "vhdx"] {
            let (mut rest, mut last) = (&bytes[..], 0);
            let target = format!("{name}.{extension}");
            let stream = Stream {
                reader: &mut rest,
                path: name.as_ref(),
                format: None,
                max_size: SIZE,
            };
            let path = scratch.path(&target);
            let made = NewImage::default().convert_stream(stream, &path, |done| {
                last = done;
                Continue(())
            });
            let sectors = (name != "twin.raw").then_some(Sectors::NATIVE_512);
            assert_eq!(
                made.map(|it| (it.size, it.sectors)).unwrap(),
                (SIZE, sectors)
            );
            assert_eq!((rest.len(), last), (0, bytes.len() as u64));
            scratch.shell(&format!(
                "qemu-img compare -f {extension} -F raw {target} twin.raw"
            ));
            assert!(path.metadata().unwrap().blocks() * 512 < 5 * MIB);
            if extension == "vhdx" {
                let kept = scratch.open(&target, &READ_ONLY).sectors();
                assert_eq!(kept, sectors.or(Some(Sectors::EMULATED_512)));
            }
        }
    }
}

#[test]
fn a_stream_that_is_cut_anywhere_is_refused() {
    let scratch = scratch!(
        "truncate -s 33M twin.raw; qemu-io -f raw -c 'write -P 1 0 130K' -c 'write 32M 1K' twin.raw
        qemu-img convert -O vmdk -o subformat=streamOptimized twin.raw qemu.vmdk"
    );
    let disk = fs::read(scratch.path("twin.raw")).unwrap();
    for bytes in [
        exported(&disk),
        fs::read(scratch.path("qemu.vmdk")).unwrap(),
    ] {
        let used = bytes.iter().rposition(|&byte| byte != 0).unwrap();
        for length in (512..bytes.len()).step_by(256) {
            match convert(&scratch, &bytes[..length], ["a.vmdk", "new.raw"], SIZE) {
                Ok(_) => {
                    assert!(length > used, "{length} of {used} bytes were enough");
                    fs::remove_file(scratch.path("new.raw")).unwrap();
                }
                Err(error) => assert!(error.to_string().contains("truncated"), "{error}"),
            }
            assert_eq!(names_in(scratch.0.path()), ["qemu.vmdk", "twin.raw"]);
        }
    }
}

struct Failing;

impl Read for Failing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("the digest is wrong"))
    }
}

#[test]
fn a_stream_that_fails_or_is_a_bomb_leaves_nothing() {
    let scratch = Scratch::new();
    let disk = vec![1; 3 << 20];
    let good = exported(&disk);
    let changed = |offset: usize, bytes: &[u8]| {
        let mut file = good.clone();
        file[offset..][..bytes.len()].copy_from_slice(bytes);
        file
    };
    let refuses = |reader: &mut dyn Read, name, words| {
        let error = convert(&scratch, reader, [name, "new.raw"], 4 * MIB).unwrap_err();
        assert!(error.to_string().contains(words), "no {words:?} in {error}");
    };
    for (bytes, words) in [
        (changed(12, &[0, 0, 1]), "more than the 4194304 bytes"),
        (changed(512 + 16, b"0"), "another file"),
        (changed(GRAIN, &[128]), "grain at byte"),
        (changed(GRAIN + 4, &[1]), "grain at byte"),
        (changed(GRAIN + 11, &[0xff]), "grain at byte"),
        (changed(GRAIN + 20, &[0xff; 4]), "compressed data"),
        (b"RW 8 FLAT \"/etc/hostname\" 0".into(), "another file"),
    ] {
        refuses(&mut &bytes[..], "a.vmdk", words);
    }
    refuses(&mut io::repeat(0), "a.raw", "more than");
    refuses(&mut good.chain(io::repeat(0)), "a.vmdk", "more than");
    refuses(&mut &b"\x1f\x8b\x08"[..], "a.img", "gzip");
    for (name, bytes) in [("a.vmdk", &good), ("a.raw", &disk)] {
        refuses(&mut bytes.chain(Failing), name, "the digest is wrong");
        let stream = Stream {
            reader: &mut &bytes[..],
            path: name.as_ref(),
            format: None,
            max_size: SIZE,
        };
        let made =
            NewImage::default().convert_stream(stream, &scratch.path("new.raw"), |_| Break(()));
        assert!(matches!(made, Err(MakeError::Cancelled)), "{made:?}");
    }
    assert!(names_in(scratch.0.path()).is_empty());
}
