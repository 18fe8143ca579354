//! What a vast, nearly empty image costs. Counts of steps, reads and bytes don't depend on the load.

use std::fs;

use proptest::prelude::*;
use stent_block::{Backlog, Description, Image, InstantCopy, NewImage};

use super::{GIB, MIB, TRUSTING, read, scratch};
use crate::{Scratch, WRITABLE};

/// The largest that every format has.
const SIZE: u64 = 2040 * GIB;
const DATA_AT: [u64; 2] = [700 * GIB + MIB, SIZE - 4096];

/// Returns how many reads this thread has made, and how many bytes it has allocated.
fn cost(work: impl FnOnce()) -> (u64, u64) {
    let counts = || {
        let text = fs::read_to_string("/proc/thread-self/io").unwrap();
        let reads = text.lines().find_map(|it| it.strip_prefix("syscr: "));
        let reads: u64 = reads.unwrap().parse().unwrap();
        (reads, super::damage::ALLOCATED.get())
    };
    let (before, (), after) = (counts(), work(), counts());
    (after.0 - before.0, after.1 - before.1)
}

fn allocated(image: &Image) -> Vec<std::ops::Range<u64>> {
    let (mut offset, mut found) = (0, Vec::new());
    while offset < image.size() {
        let extent = image.extent_at(offset).unwrap();
        found.extend(extent.allocated.then_some(offset..offset + extent.length));
        offset += extent.length;
    }
    found
}

#[test]
fn finding_the_data_costs_what_the_data_does_in_every_format_and_chain() {
    let [first, last] = DATA_AT;
    let scratch = scratch!(
        "put() {{ qemu-io -f $1 -c 'write -P 7 {first} 4k' -c 'write -P 7 {last} 4k' $2; }}
        for format in raw qcow2 vmdk; do
            qemu-img create -f $format a.$format {SIZE}; put $format a.$format
        done
        qemu-img create -f qcow2 -b a.qcow2 -F qcow2 middle.qcow2
        qemu-img create -f qcow2 -b middle.qcow2 -F qcow2 chain.qcow2
        qemu-img create -f qcow2 -b a.raw -F raw longer.qcow2 64T"
    );
    for (name, cluster_size) in [("a.vhdx", Some(MIB)), ("a.vhd", None)] {
        let new = NewImage {
            cluster_size,
            ..NewImage::default()
        };
        new.create(&scratch.path(name), Some(SIZE)).unwrap();
        let image = scratch.open(name, &WRITABLE);
        for offset in DATA_AT {
            image.write_at(offset, &[7; 4096]).unwrap();
        }
    }
    for name in "a.raw a.qcow2 a.vmdk a.vhdx a.vhd chain.qcow2 longer.qcow2".split(' ') {
        let image = Image::open_source(scratch.path(name), None, true).unwrap();
        let (reads, bytes) = cost(|| {
            let found = allocated(&image);
            assert!(found.iter().map(|it| it.end - it.start).sum::<u64>() <= 4 * MIB);
            for offset in DATA_AT {
                assert!(found.iter().any(|it| it.contains(&offset)), "{name}");
            }
        });
        assert!(reads < 1000 && bytes < 8 * MIB, "{name}: {reads}, {bytes}");

        let mut steps = 0;
        let copy = scratch.path(&format!("{name}.copy.qcow2"));
        let count = |_| {
            steps += 1;
            std::ops::ControlFlow::Continue(())
        };
        NewImage::default().convert(&image, &copy, count).unwrap();
        assert!(steps < 300, "{name}: {steps} steps");
        let copy = Image::open(copy, &WRITABLE).unwrap();
        assert!(DATA_AT.iter().all(|&it| read(&copy, it, 4096) == [7; 4096]));
    }
}

#[test]
fn an_empty_overlay_is_described_opened_copied_and_discarded_for_next_to_nothing() {
    let scratch = scratch!(
        "qemu-img create -f qcow2 base.qcow2 600G; qemu-img create -f qcow2 plain.qcow2 600G
        qemu-img create -f qcow2 -b base.qcow2 -F qcow2 a.qcow2"
    );
    let (reads, bytes) = cost(|| {
        Description::of(scratch.path("a.qcow2"), None).unwrap();
        let mut copy = InstantCopy::new(Backlog::within(scratch.path(""))).unwrap();
        copy.handle().add(&scratch.open("a.qcow2", &TRUSTING));
        while copy.step().unwrap().is_some() {}
        assert_eq!(copy.progress(), (600 * GIB, 600 * GIB));
        let plain = scratch.open("plain.qcow2", &WRITABLE);
        plain.zero_at(0..600 * GIB).unwrap();
    });
    assert!(reads < 100 && bytes < 4 * MIB, "{reads}, {bytes}");
}

proptest! {
    #![proptest_config(stent_testkit::seeded(24))]

    #[test]
    fn no_write_is_skipped_whether_or_not_it_is_in_the_files_tables(
        (name, cluster_size) in prop::sample::select(
            &[("a.qcow2", Some(4096)), ("a.vhdx", Some(MIB)), ("a.vhd", None)][..]
        ),
        // Next to the ends of slices, tables and VHDX's chunks.
        writes in prop::collection::vec((1..128u64, -2..2i64, any::<bool>()), 1..8),
    ) {
        let scratch = Scratch::new();
        let new = NewImage { cluster_size, ..NewImage::default() };
        new.create(&scratch.path(name), Some(64 * GIB)).unwrap();
        let image = scratch.open(name, &WRITABLE);
        let at = |&(place, nudge, _): &(u64, i64, bool)| {
            (place * GIB / 2).strict_add_signed(nudge * 4096)
        };
        for write in &writes {
            image.write_at(at(write), &[7; 4096]).unwrap();
            if write.2 {
                image.flush().unwrap();
            }
        }
        let found = allocated(&image);
        for offset in writes.iter().map(at) {
            prop_assert!(found.iter().any(|it| it.contains(&offset)));
        }
        image.zero_at(512..64 * GIB).unwrap();
        for offset in writes.iter().map(at) {
            prop_assert!(read(&image, offset, 4096) == [0; 4096]);
        }
    }
}
