//! The snapshots of Hyper-V and VMware, against a raw twin. qemu-img and libvhdi vouch for the files.

use std::fs;
use std::ops::ControlFlow::Continue;
use std::os::unix::fs::MetadataExt;

use proptest::prelude::Rng;
use proptest::test_runner::TestRunner;
use stent_block::{Description, Image, NewImage, Sectors};
use stent_testkit::snapshots::{Change, Snapshot};
use stent_testkit::{require_program, seeded};

use super::hyperv::read_by_libvhdi;
use super::{GIB, KIB, MIB, patch, read, scratch};
use crate::{READ_ONLY, Scratch, WRITABLE, assert_refused, pattern};

/// The part of the disk that has data.
const BUSY: u64 = 7 * MIB;

/// Makes `0.EXTENSION`, with `data` at `origin`.
pub(super) fn base(scratch: &Scratch, kind: Snapshot, origin: u64, data: &[u8]) -> String {
    let (name, size) = (format!("0.{}", kind.extension()), origin + BUSY);
    if kind.extension() == "vmdk" {
        scratch.file("data", data);
        let write = format!("write -s data {origin} {}", data.len());
        scratch.shell(&format!(
            "qemu-img create -f vmdk {name} {size}; qemu-io -t unsafe -c '{write}' {name}"
        ));
    } else {
        let new = NewImage {
            sector_size: Some(kind.unit() as u32),
            ..NewImage::default()
        };
        new.create(&scratch.path(&name), Some(size)).unwrap();
        let image = scratch.open(&name, &WRITABLE);
        image.write_at(origin, data).unwrap();
    }
    name
}

/// Makes `1.EXTENSION` over a small base, and returns its name.
pub(super) fn pair(scratch: &Scratch, kind: Snapshot) -> String {
    let parent = base(scratch, kind, 0, &[1; 8192]);
    let child = parent.replace('0', "1");
    let paths = [&child, &parent].map(|name| scratch.path(name));
    kind.write(&paths[0], &paths[1], &parent, BUSY, &[(4096..12288, 2)]);
    child
}

/// Returns the top's name, and what the disk holds from `origin` on.
fn chain(
    scratch: &Scratch,
    kind: Snapshot,
    origin: u64,
    for_libvhdi: bool,
    random: &mut impl Rng,
) -> (String, Vec<u8>) {
    let mut below = |limit: u64| random.next_u64() % limit;
    // QEMU fills a grain of any part but the first from the wrong place in the parent.
    let unit = if kind == Snapshot::SplitVmdk {
        64 * KIB
    } else {
        kind.unit()
    };
    // libvhdi 20210425 misreads a run that ends within a byte of a bitmap, and shows the parent through
    // a block that is marked as zeros.
    let (end_unit, second_fill) = if for_libvhdi {
        (8 * unit, 8)
    } else {
        (unit, 0)
    };
    let mut twin = pattern(6 << 20, 1);
    let mut top = base(scratch, kind, origin, &twin);
    twin.resize(BUSY as usize, 0);
    for level in 1..=3 {
        // A whole block of data, and then one of zeros.
        let block = origin.next_multiple_of(2 * MIB) - origin + (level - 1) * 2 * MIB;
        let whole =
            (level < 3).then(|| (block..block + 2 * MIB, [7, second_fill][level as usize - 1]));
        let mut changes: Vec<Change> = Vec::from_iter(whole);
        for _ in 0..12 {
            let start = below(BUSY / unit) * unit;
            let limit = [4 * KIB, 200 * KIB][below(2) as usize];
            let end = (start + 1 + below(limit))
                .next_multiple_of(end_unit)
                .min(BUSY);
            if level != 2 || end <= block || start >= block + 2 * MIB {
                changes.push((start..end, (below(4) * below(64)) as u8));
            }
        }
        for (range, fill) in &mut changes {
            twin[range.start as usize..range.end as usize].fill(*fill);
            *range = origin + range.start..origin + range.end;
        }
        let child = format!("{level}.{}", kind.extension());
        let paths = [&child, &top].map(|name| scratch.path(name));
        kind.write(&paths[0], &paths[1], &top, origin + BUSY, &changes);
        top = child;
    }
    (top, twin)
}

/// Just before the end of a chunk, a part or a table.
fn origin(kind: Snapshot) -> u64 {
    let end = match kind {
        Snapshot::Vhdx4kn => 32 * GIB,
        Snapshot::Vhdx | Snapshot::Vhd => 4 * GIB,
        Snapshot::SplitVmdk => 2 * GIB,
        _ => 64 * MIB,
    };
    end - 3 * MIB
}

#[test]
fn a_chain_reads_and_converts_as_its_twin() {
    let mut random = TestRunner::new(seeded(1)).new_rng();
    for kind in Snapshot::ALL {
        let (scratch, origin) = (scratch!(""), origin(kind));
        let (top, twin) = chain(&scratch, kind, origin, false, &mut random);
        let image = Image::open_source(scratch.path(&top), None, false).unwrap();
        image.check_backing().unwrap();
        for _ in 0..100 {
            let start = random.next_u64() % BUSY;
            let length = (random.next_u64() % (100 * KIB)).min(BUSY - start);
            let expected = &twin[start as usize..][..length as usize];
            assert!(read(&image, origin + start, length) == expected, "{kind:?}");
        }
        let (copy, mut steps) = (scratch.path("copy.raw"), 0);
        let count = |_| {
            steps += 1;
            Continue(())
        };
        NewImage::default().convert(&image, &copy, count).unwrap();
        let found = read(&scratch.open("copy.raw", &READ_ONLY), origin, BUSY);
        assert!(found == twin, "{kind:?}");
        assert!(copy.metadata().unwrap().blocks() * 512 < BUSY + MIB);
        assert!(steps < 100, "{kind:?} took {steps} steps over its holes");
        if kind.extension() == "vmdk" {
            scratch.shell(&format!("qemu-img compare {top} copy.raw"));
        }
        let parents = Description::of(scratch.path(&top), None).unwrap().parents;
        let names = ["2", "1", "0"].map(|level| scratch.path(&top.replace('3', level)));
        assert_eq!(parents, names);
    }
}

#[test]
fn libvhdi_reads_the_same_chains() {
    if require_program("vhdimount", "libvhdi-utils").is_none() {
        return;
    }
    let mut random = TestRunner::new(seeded(1)).new_rng();
    for kind in [Snapshot::Vhdx, Snapshot::Vhdx4kn, Snapshot::Vhd] {
        let (scratch, origin) = (scratch!(""), origin(kind));
        let (top, twin) = chain(&scratch, kind, origin, true, &mut random);
        let offsets = Vec::from_iter((origin..origin + BUSY).step_by(4096));
        let theirs = read_by_libvhdi(&scratch, &top, 4, &offsets).concat();
        let wrong = theirs.iter().zip(&twin).position(|(a, b)| a != b);
        assert_eq!(wrong, None, "{kind:?}");
    }
}

#[track_caller]
fn expect_refusal(scratch: &Scratch, name: &str, words: &[&str]) {
    let path = scratch.path(name);
    let opened = Image::open_source(&path, None, false).map(drop);
    for refusal in [opened, Description::of(&path, None).map(drop)] {
        let message = refusal.unwrap_err().to_string();
        assert!(words.iter().all(|it| message.contains(it)), "{message}");
    }
}

#[test]
fn a_parent_that_is_missing_changed_or_another_is_refused() {
    for kind in Snapshot::ALL {
        let scratch = scratch!("");
        let child = pair(&scratch, kind);
        let parent = child.replace('1', "0");
        assert_refused(&scratch.path(&child), &READ_ONLY, &["stent disk convert"]);
        match kind.extension() {
            "vhdx" => scratch
                .open(&parent, &WRITABLE)
                .write_at(0, &[3; 4096])
                .unwrap(),
            "vmdk" => _ = scratch.shell("qemu-io -c 'write 0 4K' 0.vmdk"),
            // Nothing in a VHD tells of a write.
            _ => {
                fs::remove_file(scratch.path(&parent)).unwrap();
                base(&scratch, kind, 0, &[1; 8192]);
            }
        }
        expect_refusal(&scratch, &child, &[&parent, "not the disk", "whole chain"]);
        fs::remove_file(scratch.path(&parent)).unwrap();
        expect_refusal(&scratch, &child, &[&parent, "copy the parent"]);
    }
}

#[test]
fn a_parent_is_found_beside_its_child_and_elsewhere_only_on_trust() {
    for (kind, written) in [
        (Snapshot::Vhdx, r"\\?\D:\Hyper-V\Röntgen\"),
        (Snapshot::Vhd, r"C:\VMs\"),
        (Snapshot::SeSparse, "/vmfs/volumes/5f0c/ehr/"),
    ] {
        let scratch = scratch!("mkdir vm");
        let name = base(&scratch, kind, 0, &[1; 4096]);
        let parent = scratch.path(&name);
        let beside = scratch.path(&format!("child.{}", kind.extension()));
        kind.write(&beside, &parent, &format!("{written}{name}"), BUSY, &[]);
        // As a linked clone may, it has its parent's name.
        let below = scratch.path(&format!("vm/{name}"));
        kind.write(&below, &parent, &format!(r"..\{name}"), BUSY, &[]);
        expect_refusal(&scratch, &format!("vm/{name}"), &["`backing=true`"]);
        for (path, is_trusted) in [(beside, false), (below, true)] {
            let image = Image::open_source(path, None, is_trusted).unwrap();
            assert_eq!(read(&image, 0, 4096), [1; 4096]);
        }
    }
}

#[test]
fn a_loop_or_an_endless_chain_is_refused() {
    let scratch = Scratch::new();
    let write = |level: u32, parent: u32| {
        let text = format!(
            "CID={level}\nparentCID={parent}\nparentFileNameHint=\"C:\\a\\{parent}.vmdk\"\nRW 8 ZERO"
        );
        scratch.file(&format!("{level}.vmdk"), text.as_bytes())
    };
    scratch.file(
        "0.vmdk",
        b"CID=0\nRW 8 ZERO\nddb.logicalSectorSize=\"4096\"",
    );
    (1..=64).for_each(|level| _ = write(level, level - 1));
    let longest = Image::open_source(scratch.path("63.vmdk"), None, false).unwrap();
    assert_eq!(longest.files().len(), 64);
    assert_eq!(longest.sectors(), Some(Sectors::NATIVE_4K));
    expect_refusal(&scratch, "64.vmdk", &["longer than 64"]);
    write(0, 9);
    expect_refusal(&scratch, "9.vmdk", &["9.vmdk", "whole chain"]);
}

#[test]
fn a_delta_that_is_cut_short_or_was_in_use_is_refused() {
    for (kind, file) in [
        (Snapshot::Vhdx, "1.vhdx"),
        (Snapshot::Vhd, "1.vhd"),
        (Snapshot::VmfsSparse, "1-delta.vmdk"),
        (Snapshot::SeSparse, "1-sesparse.vmdk"),
    ] {
        let scratch = scratch!("");
        let child = scratch.path(&pair(&scratch, kind));
        scratch.shell(&format!("truncate -s -1K {file}"));
        let convert = || -> Result<_, stent_block::MakeError> {
            let image = Image::open_source(&child, None, false)?;
            NewImage::default().convert(&image, &scratch.path("copy.raw"), |_| Continue(()))
        };
        let message = convert().unwrap_err().to_string();
        assert!(message.contains("truncated"), "{kind:?}: {message}");
        assert!(!scratch.path("copy.raw").exists());
        if kind == Snapshot::SeSparse {
            patch(&scratch.path(file), 512 + 24, &[1]);
            expect_refusal(&scratch, "1.vmdk", &["shut the VM down"]);
        }
    }
}
