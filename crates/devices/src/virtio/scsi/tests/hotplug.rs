//! Units that come, grow and go, and the events that say so.

use std::fs::File;

use virtio_bindings::virtio_scsi::VIRTIO_SCSI_S_BAD_TARGET;

use super::*;
use crate::virtio::scsi::{EVENT_QUEUE, events};

/// The kind, the address and the reason of the next event.
fn next_event(bench: &mut Bench<'_>) -> (u64, u64, u64) {
    let room = bench.response_room(events::EVENT_LENGTH);
    bench.driver.submit(EVENT_QUEUE, &[room]);
    assert_eq!(bench.driver.wait(EVENT_QUEUE).1, 16);
    let event = room.contents(bench.rig);
    (
        value_of(&event[..4]),
        value_of(&event[4..12]),
        value_of(&event[12..]),
    )
}

#[test]
fn the_driver_hears_of_each_change_even_if_it_is_late_with_its_buffers() {
    let rig = Rig::new();
    let mut bench = Bench::new(&rig);
    bench.driver.restart(FEATURES | events::FEATURES, RING_SIZE);
    File::create(bench.path(7)).unwrap().set_len(4096).unwrap();
    let image = Image::open(bench.path(7), &OpenOptions::default()).unwrap();
    let unit = Unit::disk(image.clone(), "new");
    assert_eq!(
        bench.run(7, TEST_UNIT_READY, &[]).code,
        VIRTIO_SCSI_S_BAD_TARGET
    );

    bench.targets.insert(7, unit.clone());
    assert_eq!(bench.run(7, TEST_UNIT_READY, &[]), GOOD);
    image.grow(8192).unwrap();
    assert!(unit.adopt_size());
    bench.targets.announce_growth(7);
    let attention = Response::check(Sense::CAPACITY_CHANGED, 0);
    assert_eq!(bench.run(7, TEST_UNIT_READY, &[]), attention);
    assert_eq!(
        bench.run(7, &transfer(READ, 15, 1), &[Buffer::room(&rig, 512)]),
        GOOD
    );
    bench.targets.remove(7);
    assert_eq!(
        bench.run(7, TEST_UNIT_READY, &[]).code,
        VIRTIO_SCSI_S_BAD_TARGET
    );

    for expected in [(1, 0x701, 1), (3, 0x701, 0x092a), (1, 0x701, 2)] {
        assert_eq!(next_event(&mut bench), expected);
    }
    bench.assert_disk_works(1);

    // A driver that looks away for too long is told to look at everything.
    (0..766).for_each(|_| bench.targets.announce_growth(0));
    assert_eq!(next_event(&mut bench), (0x8000_0001, 1, 1));
}

#[test]
fn verify_and_lba_status_use_the_guests_buffers() {
    let rig = Rig::new();
    let mut bench = Bench::new(&rig);
    let mut data = vec![0; 2048];
    data[1500] = 1;
    let pieces = scatter(&rig, &data, &[700, 900], false);
    let verify = [0x2f, 0x02, 0, 0, 0, 0, 0, 0, 4];
    let miscompare = Response::check(Sense::miscompare_at(1500), 2048);
    assert_eq!(bench.run(0, &verify, &pieces), miscompare);

    let room = Buffer::room(&rig, 64);
    let status = [0x9e, 0x12, 0, 0, 0, 0, 0, 0, 0, 5, 0, 0, 0, 24];
    assert_eq!(
        bench.run(0, &status, &[room]),
        Response {
            residual: 40,
            ..GOOD
        }
    );
    assert_eq!(room.contents(&rig)[8..16], 5u64.to_be_bytes());
}
