//! Damaged, absurd and unsupported images. The work of refusing one is bounded by what it may
//! allocate and read, which doesn't depend on the host's load as its time would.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use proptest::prelude::Rng;
use proptest::test_runner::TestRunner;
use stent_block::{Description, Image, OpenOptions};
use stent_testkit::seeded;

use super::{GIB, KIB, MIB, TRUSTING, patch, peek, read, scratch, seal, vhdx_at};
use crate::{READ_ONLY, Scratch};

const LIMIT: u64 = 64 * MIB;

thread_local! {
    /// All that this thread has asked for, freed or not.
    pub(super) static ALLOCATED: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size() as u64);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[track_caller]
fn within_bounds<T>(work: impl FnOnce() -> T) -> T {
    let counts = || {
        let text = fs::read_to_string("/proc/thread-self/io").unwrap();
        let count = |name| {
            text.lines()
                .find_map(|it| it.strip_prefix(name)?.parse().ok())
        };
        [
            count("rchar: ").unwrap(),
            count("syscr: ").unwrap(),
            ALLOCATED.get(),
        ]
    };
    let (before, result, after) = (counts(), work(), counts());
    let [read, calls, allocated] = [0, 1, 2].map(|index| after[index] - before[index]);
    assert!(
        read < LIMIT && calls < 20_000,
        "{read} bytes in {calls} reads"
    );
    assert!(allocated < LIMIT, "{allocated} bytes were allocated");
    result
}

/// Some of these files are too long to read, so it goes by what any write would change.
#[track_caller]
fn expect_refusal(path: &Path, words: &str) {
    let stamp = || fs::metadata(path).map(|it| (it.len(), it.blocks(), it.modified().unwrap()));
    let file = File::options().write(true).open(path).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    let before = stamp().unwrap();
    let error = within_bounds(|| match path.extension().unwrap() == "vmdk" {
        true => Image::open_source(path, None, false),
        false => Image::open(path, &TRUSTING),
    });
    let message = error.map(drop).expect_err(words).to_string();
    assert!(
        message.contains(words) && message.contains("; "),
        "no {words:?} in {message:?}"
    );
    let after = stamp().unwrap();
    assert_eq!((before.0, before.2), (after.0, after.2));
}

type Damage<'a> = &'a dyn Fn(&Path);

/// Expects each change to a copy of `good.EXTENSION` to be refused with its words.
#[track_caller]
fn expect_refusals(scratch: &Scratch, extension: &str, cases: &[(&str, Damage<'_>)]) {
    let good = scratch.path(&format!("good.{extension}"));
    let bad = good.with_file_name(format!("bad.{extension}"));
    for (words, damage) in cases {
        scratch.shell(&format!(
            "cp --sparse=always good.{extension} bad.{extension}"
        ));
        damage(&bad);
        expect_refusal(&bad, words);
    }
}

fn resize(path: &Path, length: impl FnOnce(u64) -> u64) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(length(file.metadata().unwrap().len()))
        .unwrap();
}

#[test]
fn a_damaged_or_absurd_qcow2_image_is_refused() {
    let scratch =
        scratch!("qemu-img create -f qcow2 good.qcow2 1G; qemu-io -c 'write 0 1M' good.qcow2");
    let word = |offset, value: u32| move |path: &Path| patch(path, offset, &value.to_be_bytes());
    let long = |offset, value: u64| move |path: &Path| patch(path, offset, &value.to_be_bytes());
    let (l1, l2) = (192 * KIB, 256 * KIB);
    let largest_tables = |path: &Path| {
        // In a sparse file, with every entry naming one L2 table.
        word(20, 12)(path);
        long(24, 2 << 40)(path);
        word(36, 1 << 20)(path);
        long(40, GIB)(path);
        long(48, 2 * GIB)(path);
        word(56, 2048)(path);
        patch(path, GIB, &l2.to_be_bytes().repeat(1 << 20));
        resize(path, |_| 3 * GIB);
    };
    expect_refusals(
        &scratch,
        "qcow2",
        &[
            ("cluster size", &word(20, 40)),
            ("claims a disk of", &long(24, u64::MAX)),
            ("L1 table claims", &word(36, u32::MAX)),
            ("L1 table claims", &word(36, 1)),
            ("truncated", &word(36, 1 << 22)),
            ("truncated", &long(40, u64::MAX << 16)),
            ("refcount table claims", &word(56, u32::MAX)),
            ("snapshots", &word(60, u32::MAX)),
            ("impossible width", &word(96, 7)),
            ("too long", &word(100, 1 << 20)),
            ("too long", &|path| patch(path, 8, &[0xff; 12])),
            ("two tables", &long(l1, 128 * KIB)),
            ("two tables", &largest_tables),
            ("misplaced", &long(l1, l2 + 512)),
            ("overlaps the table", &long(l2, (1 << 63) | l1)),
            ("truncated", &long(l2, 1 << 50)),
            ("truncated", &|path| resize(path, |length| length - 512)),
            ("truncated", &|path| resize(path, |length| length / 2)),
            ("truncated", &|path| resize(path, |_| 80)),
            ("version 1", &word(4, 1)),
            ("encryption", &word(32, 2)),
            ("dirty flag", &long(72, 1)),
            ("corrupt flag", &long(72, 2)),
            ("unknown feature 40", &long(72, 1 << 40)),
        ],
    );
}

#[test]
fn tables_in_a_files_holes_are_not_read() {
    let scratch = scratch!("qemu-img create -f qcow2 a.qcow2 4T; qemu-io -c 'write 0 1M' a.qcow2");
    let (path, l1, l2) = (scratch.path("a.qcow2"), 192 * KIB, 256 * KIB);
    let tables = (1..8192).flat_map(|index: u64| (GIB + index * 64 * KIB).to_be_bytes());
    patch(&path, l1 + 8, &Vec::from_iter(tables));
    resize(&path, |_| 2 * GIB);
    // The dirty flag has every table checked, and the damaged one comes last.
    patch(&path, 72, &1u64.to_be_bytes());
    patch(&path, l2, &(1u64 << 50).to_be_bytes());
    let refusal = within_bounds(|| Image::open_source(&path, None, false)).unwrap_err();
    assert!(refusal.to_string().contains("truncated"), "{refusal}");
}

#[test]
fn what_qemu_made_with_other_features_is_refused_by_name() {
    let scratch = scratch!(
        "new() {{ qemu-img create -f qcow2 \"$@\" 1M; }}
        new -o extended_l2=on subclusters.qcow2; new -o data_file=data external.qcow2
        new bitmap.qcow2; qemu-img bitmap --add bitmap.qcow2 changes
        new -o lazy_refcounts=on dirty.qcow2
        ! qemu-io -c 'write -P 8 0 4K' -c 'sigraise 9' dirty.qcow2
        new -u -b ./self.qcow2 -F qcow2 self.qcow2
        new -u -b pong.qcow2 -F qcow2 ping.qcow2; new -u -b ./ping.qcow2 -F qcow2 pong.qcow2
        new -u -b gone -F raw orphan.qcow2; new -u -b gone -F vdi foreign.qcow2
        new -u -b json:{{}} -F raw protocol.qcow2
        mkfifo pipe; new -u -b pipe -F raw pipe.qcow2; new -u -b 00 -F qcow2 00.qcow2"
    );
    let first = fs::read(scratch.path("00.qcow2")).unwrap();
    let name_at = u64::from_be_bytes(peek(&scratch.path("00.qcow2"), 8));
    for link in 0..70 {
        let path = scratch.file(&format!("{link:02}"), &first);
        patch(&path, name_at, format!("{:02}", link + 1).as_bytes());
    }
    for (name, words) in [
        ("subclusters", "extended L2 entries"),
        ("external", "external data file"),
        ("bitmap", "qemu-img bitmap --remove"),
        ("dirty", "qemu-img check -r all"),
        ("self", "loop"),
        ("ping", "loop"),
        ("orphan", "gone\" can't be used: it does not exist"),
        ("foreign", "guessing is unsafe"),
        ("protocol", "protocol"),
        ("pipe", "a pipe"),
        ("00", "longer than 64"),
    ] {
        expect_refusal(&scratch.path(&format!("{name}.qcow2")), words);
    }
    assert_eq!(
        read(&scratch.open("dirty.qcow2", &READ_ONLY), 0, 4096),
        [8; 4096]
    );
    scratch.open("bitmap.qcow2", &READ_ONLY);
}

#[test]
fn a_damaged_absurd_or_differencing_vhdx_image_is_refused() {
    use vhdx_at::*;
    let scratch = scratch!(
        "qemu-img create -f vhdx -o block_size=1M good.vhdx 1G; qemu-io -c 'write 0 2M' good.vhdx"
    );
    let word = |offset, value: u32| move |path: &Path| patch(path, offset, &value.to_le_bytes());
    let long = |offset, value: u64| move |path: &Path| patch(path, offset, &value.to_le_bytes());
    let reseal = |path: &Path, offsets: [u64; 2], length, at: usize, bytes: &[u8]| {
        for offset in offsets {
            let mut structure = peek::<{ 64 << 10 }>(path, offset)[..length].to_vec();
            structure[at..][..bytes.len()].copy_from_slice(bytes);
            seal(&mut structure);
            patch(path, offset, &structure);
        }
    };
    let regions =
        |path: &Path, at, bytes: &[u8]| reseal(path, [192 * KIB, 256 * KIB], 64 << 10, at, bytes);
    let huge_log = |path: &Path| {
        reseal(path, HEADERS, 4096, 48, &[1; 16]);
        reseal(path, HEADERS, 4096, 68, &(1u32 << 31).to_le_bytes());
        resize(path, |_| 3 * GIB);
    };
    let largest_bat = |path: &Path| {
        long(DISK_SIZE, 64 << 40)(path);
        regions(path, 32, &[GIB, GIB].map(u64::to_le_bytes).concat());
        long(GIB + 512 * MIB, 7)(path);
        resize(path, |_| 2 * GIB);
    };
    expect_refusals(
        &scratch,
        "vhdx",
        &[
            ("metadata is missing", &word(FLAGS, 2)),
            ("neither header", &|path| {
                HEADERS.iter().for_each(|it| word(it + 8, 1)(path))
            }),
            ("version 2", &|path| reseal(path, HEADERS, 4096, 66, &[2])),
            ("huge log", &huge_log),
            ("regions", &|path| regions(path, 8, &[0xff; 4])),
            ("misplaced", &|path| regions(path, 32, &[0xff; 8])),
            ("blocks of", &word(BLOCK_SIZE, 0)),
            ("sectors of", &word(SECTOR_SIZES, 520)),
            ("a disk of", &long(DISK_SIZE, 1 << 62)),
            ("BAT is too small", &long(DISK_SIZE, 1 << 40)),
            ("state 7", &largest_bat),
            ("two things", &long(BAT, BAT | 6)),
            ("two things", &|path| {
                patch(path, BAT, &peek::<8>(path, BAT + 8))
            }),
            ("truncated", &long(BAT, u64::MAX - 1)),
            ("truncated", &|path| resize(path, |length| length - 512)),
            ("truncated", &|path| resize(path, |_| 2 * MIB)),
            ("truncated", &|path| resize(path, |_| 100)),
        ],
    );
}

#[test]
fn a_damaged_absurd_or_differencing_vhd_image_is_refused() {
    let scratch = scratch!("qemu-img create -f vpc good.vhd 1G; qemu-io -c 'write 0 4M' good.vhd");
    let reseal =
        |path: &Path, offset: u64, length: usize, sum_at: usize, at: usize, bytes: &[u8]| {
            let mut structure = [peek::<512>(path, offset), [0; 512]].concat()[..length].to_vec();
            structure[at..][..bytes.len()].copy_from_slice(bytes);
            structure[sum_at..][..4].fill(0);
            let sum = !structure.iter().map(|&byte| u32::from(byte)).sum::<u32>();
            structure[sum_at..][..4].copy_from_slice(&sum.to_be_bytes());
            patch(path, offset, &structure);
        };
    let footer = |path: &Path, at, bytes: &[u8]| {
        for offset in [0, fs::metadata(path).unwrap().len() - 512] {
            reseal(path, offset, 512, 64, at, bytes);
        }
    };
    let header = |path: &Path, at, bytes: &[u8]| reseal(path, 512, 1024, 36, at, bytes);
    expect_refusals(
        &scratch,
        "vhd",
        &[
            ("differencing", &|path| footer(path, 63, &[4])),
            ("a disk of", &|path| footer(path, 48, &[0xff; 8])),
            ("truncated", &|path| footer(path, 63, &[2])),
            ("truncated", &|path| footer(path, 16, &[0xff; 8])),
            ("checksum", &|path| patch(path, 600, &[1])),
            ("blocks of", &|path| header(path, 32, &[0; 4])),
            ("truncated", &|path| header(path, 28, &[0xff; 4])),
            ("too small", &|path| header(path, 28, &[0; 4])),
            ("two things", &|path| patch(path, 1536, &[0, 0, 0, 1])),
            ("two things", &|path| {
                patch(path, 1536, &peek::<4>(path, 1540))
            }),
            ("truncated", &|path| resize(path, |length| length - 1024)),
        ],
    );
    scratch.shell("qemu-img create -f vpc -o subformat=fixed good.vhd 1M");
    expect_refusals(
        &scratch,
        "vhd",
        &[("copy is complete", &|path| resize(path, |_| MIB / 2))],
    );
}

#[test]
fn a_damaged_or_unsupported_vmdk_image_is_refused() {
    let scratch = scratch!(
        "qemu-img create -f vmdk good.vmdk 1G; qemu-io -c 'write 0 1M' good.vmdk
        qemu-img create -f vmdk -o subformat=twoGbMaxExtentSparse split.vmdk 3G
        rm split-s002.vmdk; ln -s /dev/null link"
    );
    expect_refusals(
        &scratch,
        "vmdk",
        &[
            ("absurd", &|path| patch(path, 12, &[0xff; 8])),
            ("absurd", &|path| patch(path, 20, &[0; 8])),
            ("as text", &|path| patch(path, 75, b"\n")),
            ("footer is missing", &|path| patch(path, 56, &[0xff; 8])),
            ("truncated", &|path| resize(path, |length| length - 512)),
        ],
    );
    for name in ["split", "split-s001"] {
        let words = "s002.vmdk\" can't be used";
        expect_refusal(&scratch.path(&format!("{name}.vmdk")), words);
    }
    for (text, words) in [
        ("RW 1 FLAT \"../good.vmdk\" 0", "any file of the host"),
        ("RW 1 FLAT \"link\" 0", "any file of the host"),
        ("RW 99999 FLAT \"good.vmdk\" 0", "truncated"),
        ("RW 1 VSANSPARSE \"good.vmdk\"", "VSANSPARSE"),
        ("RW 1 VMFS \"vsan://52a1\"", "vSAN"),
        ("RW 1 VMFSRDM \"a-rdm.vmdk\"", "raw device mapping"),
        (
            "createType=\"fullDevice\"\nRW 1 FLAT \"/dev/sdb\" 0",
            "raw device mapping",
        ),
        ("encryption.keySafe = \"vmware:key\"", "encryption"),
        ("parentCID=1\nRW 1 ZERO", "names none"),
        ("RW 99999999999999999999 ZERO", "invalid extent"),
        (&"RW 1 ZERO\n".repeat(5000), "too many parts"),
    ] {
        expect_refusal(&scratch.file("text.vmdk", text.as_bytes()), words);
    }
}

#[test]
fn random_damage_never_panics_or_takes_much() {
    let scratch = scratch!(
        "truncate -s 2M twin.raw; qemu-io -f raw -c 'write -P 1 0 9K' -c 'write -P 2 1M 1K' twin.raw
        copy() {{ qemu-img convert -f raw -O \"$@\"; }}
        copy qcow2 -o cluster_size=512 twin.raw a.qcow2; copy vpc twin.raw a.vhd
        copy qcow2 -c -o cluster_size=1K,compression_type=zstd twin.raw b.qcow2
        copy vhdx -o block_size=1M twin.raw a.vhdx
        copy vmdk -o subformat=streamOptimized twin.raw a.vmdk"
    );
    let mut random = TestRunner::new(seeded(1)).new_rng();
    let mut below = |limit: usize| random.next_u64() as usize % limit;
    for name in ["a.qcow2", "b.qcow2", "a.vhd", "a.vhdx", "a.vmdk"] {
        let (path, mut opened) = (scratch.path(name), 0);
        let good = fs::read(&path).unwrap();
        // Near what isn't empty, and isn't the disk's data.
        let words = good.chunks_exact(8).enumerate();
        let busy: Vec<_> = words.filter(|(_, word)| word[1..] != word[..7]).collect();
        for round in 0..150 {
            let is_written = good.len() < MIB as usize && round % 3 == 0;
            let offset = busy[below(busy.len())].0 * 8 + below(8);
            patch(
                &path,
                offset as u64,
                &[[0, 1, 0x80, 0xff, below(256) as u8][below(5)]],
            );
            within_bounds(|| {
                _ = Description::of(&path, None);
                if let Ok(image) = Image::open_source(&path, None, false) {
                    opened += 1;
                    for offset in [0, MIB, image.size() - 512] {
                        _ = image.read_at(offset, &mut [0; 512]);
                        _ = image.extent_at(offset);
                    }
                }
                if let Ok(image) = Image::open(&path, &OpenOptions::default())
                    && is_written
                {
                    _ = image.write_at(4096, &[3; 8192]);
                    _ = image.zero_at(MIB..2 * MIB);
                    _ = image.grow(image.size() + 4 * MIB);
                }
            });
            match is_written {
                true => fs::write(&path, &good).unwrap(),
                false => patch(&path, offset as u64, &good[offset..=offset]),
            }
        }
        assert!((1..150).contains(&opened), "{name} opened {opened} times");
        assert!(fs::read(&path).unwrap() == good);
    }
}
