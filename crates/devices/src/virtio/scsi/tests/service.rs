//! Commands that a limit delays, or that are held after a failure. Both happen on target 1.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use virtio_bindings::virtio_scsi::*;

use super::*;
use crate::Device;
use crate::storage::{ErrorPolicy, Limits, Refusal};
use crate::testing::{Descriptor, wait_until};
use crate::virtio::MAX_DESCRIPTORS;
use crate::virtio::common::field;
use crate::virtio::scsi::commands::MAX_PIECES;

const COUNT: usize = 12;

fn limited(rig: &Rig, requests: u64, bytes: u64) -> Bench<'_> {
    let limits = Limits {
        requests_per_second: NonZeroU64::new(requests),
        bytes_per_second: NonZeroU64::new(bytes),
    };
    Bench::serving(rig, Service::new(limits, ErrorPolicy::Report))
}

/// Reads fail while the file is cut short.
fn broken(rig: &Rig, policy: ErrorPolicy) -> Bench<'_> {
    let bench = Bench::serving(rig, Service::new(Limits::default(), policy));
    fs::write(bench.path(1), []).unwrap();
    bench
}

/// Reads a sector each, on every queue. Returns each one's response and data.
fn send_reads(bench: &mut Bench<'_>) -> Vec<(Buffer, Buffer)> {
    let queues = (QUEUE..QUEUE + REQUEST_QUEUES).cycle();
    let send = |(sector, queue)| {
        let data = Buffer::room(bench.rig, 512);
        let cdb = transfer(READ, sector, 1);
        (bench.send(queue, lun(1), &cdb, &[data]), data)
    };
    (0..COUNT).zip(queues).map(send).collect()
}

fn take_answers(bench: &mut Bench<'_>) -> usize {
    let take = |queue| std::iter::from_fn(|| bench.driver.poll(queue)).count();
    (QUEUE..QUEUE + REQUEST_QUEUES).map(take).sum()
}

fn wait_for_answers(bench: &mut Bench<'_>, mut count: usize) {
    wait_until(|| {
        count -= take_answers(bench);
        count == 0
    });
}

fn wait_for_holds(rig: &Rig) {
    let mut failures = Vec::new();
    wait_until(|| {
        failures.extend(rig.take_failed_disks());
        failures.len() == COUNT
    });
    for (serial, cause) in failures {
        assert!(serial == "second" && cause.contains("1.raw"), "{cause}");
    }
}

/// Spends hours of the limit, so that every later command is delayed.
fn exhausted(rig: &Rig) -> Bench<'_> {
    let mut bench = limited(rig, 0, 1);
    let data = Buffer::room(rig, 1 << 15);
    assert_eq!(bench.run(1, &transfer(READ, 0, 64), &[data]), GOOD);
    bench
}

#[test]
fn a_limit_holds_over_all_threads_and_through_pauses() {
    for (requests, bytes) in [(40, 0), (1000, 40 * 512)] {
        let rig = &Rig::new();
        let mut bench = limited(rig, requests, bytes);
        // A running thread may have read its clock already, and would count from then.
        bench.device.quiesce();
        let start = Instant::now();
        bench.device.resume();
        let reads = send_reads(&mut bench);
        for _ in 0..10 {
            bench.device.quiesce();
            bench.device.resume();
        }
        wait_for_answers(&mut bench, COUNT);
        // The first and a burst of four are free.
        assert!(start.elapsed() >= Duration::from_millis(25) * (COUNT as u32 - 5));
        for (response, _) in reads {
            assert_eq!(Response::parse(&response.contents(rig)), GOOD);
        }
    }
}

#[test]
fn one_disks_limit_does_not_stall_another() {
    let rig = Rig::new();
    let mut bench = exhausted(&rig);
    send_reads(&mut bench);
    bench.assert_disk_works(1);
    assert_eq!(bench.run(1, &[0x35], &[]), GOOD, "a flush is free");
    assert_eq!(take_answers(&mut bench), 0);
}

#[test]
fn held_commands_are_tried_again_on_each_resume() {
    let rig = Rig::new();
    let mut bench = broken(&rig, ErrorPolicy::Pause);
    let reads = send_reads(&mut bench);
    wait_for_holds(&rig);
    // Later commands end first, so the held ones are not the last in their ring.
    bench.assert_disk_works(1);
    bench.device.quiesce();
    bench.device.resume();
    wait_for_holds(&rig);
    bench.device.quiesce();
    assert_eq!(take_answers(&mut bench), 0);

    // A snapshot carries them.
    let saved = bench.device.save().unwrap();
    bench.device.reset();
    bench.device.restore(&saved).unwrap();

    let contents = pattern(DISK_SIZE, 7);
    fs::write(bench.path(1), &contents).unwrap();
    bench.device.resume();
    wait_for_answers(&mut bench, COUNT);
    for ((response, data), sector) in reads.iter().zip(contents.chunks(512)) {
        assert_eq!(Response::parse(&response.contents(&rig)), GOOD);
        assert_eq!(data.contents(&rig), sector);
    }
    bench.assert_disk_works(2);
    assert_eq!(take_answers(&mut bench), 0);
}

#[test]
fn by_default_only_a_lack_of_space_is_held() {
    let rig = Rig::new();
    let mut bench = broken(&rig, ErrorPolicy::default());
    let response = bench.run(1, &transfer(READ, 0, 1), &[Buffer::room(&rig, 512)]);
    assert_eq!((response.status, response.sense[2]), (2, 3));
    assert_eq!(rig.take_failed_disks(), []);
}

#[test]
fn task_management_and_resets_end_held_and_delayed_commands() {
    for is_held in [false, true] {
        let rig = Rig::new();
        let mut bench = match is_held {
            true => broken(&rig, ErrorPolicy::Pause),
            false => exhausted(&rig),
        };
        let reads = send_reads(&mut bench);
        let abort = VIRTIO_SCSI_T_TMF_ABORT_TASK;
        assert_eq!(bench.manage(abort, lun(0)), VIRTIO_SCSI_S_OK);
        assert_eq!(take_answers(&mut bench), COUNT);
        for (response, _) in reads {
            let response = Response::parse(&response.contents(&rig));
            assert_eq!(response.code, VIRTIO_SCSI_S_RESET);
        }

        let reads = send_reads(&mut bench);
        bench.assert_disk_works(1);
        bench.driver.write_common(field::STATUS, 1, 0);
        fs::write(bench.path(1), pattern(DISK_SIZE, 1)).unwrap();
        bench.driver.restart(FEATURES, RING_SIZE);
        bench.assert_disk_works(2);
        bench.device.quiesce();
        assert_eq!(take_answers(&mut bench), 0);
        for (response, _) in reads {
            assert_eq!(response.contents(&rig), [0xff; RESPONSE_SIZE]);
        }
    }
}

#[test]
fn the_queues_are_spread_over_the_threads_that_were_asked_for() {
    for (asked, expected) in [(3, 3), (64, 5)] {
        let rig = Rig::new();
        let controller = Controller::new(Default::default(), 5).tuned(Some(asked), None);
        let _device = VirtioPci::new(&rig.platform, ADDRESS, controller).unwrap();
        let mut driver = VirtioDriver::start(&rig, ADDRESS, FEATURES, RING_SIZE);
        for queue in QUEUE..QUEUE + 5 {
            let request = Buffer::with(&rig, &header(lun(0), TEST_UNIT_READY));
            driver.submit(queue, &[request, Buffer::room(&rig, RESPONSE_SIZE)]);
            driver.wait(queue);
        }
        assert_eq!(rig.platform.activity.threads().len(), expected);
    }
}

#[test]
fn past_a_threads_pieces_only_large_commands_are_busy() {
    let rig = &Rig::new();
    let mut bench = exhausted(rig);
    let data = scatter(rig, &[0; MAX_DESCRIPTORS], &[1; MAX_DESCRIPTORS - 3], true);
    let (read, response) = (transfer(READ, 0, 2), bench.response_room(RESPONSE_SIZE));
    let start = [Buffer::with(rig, &header(lun(1), &read)), response];
    let longest = Descriptor::indirect(rig, &Descriptor::chain(&[&start, &data[..]].concat()));
    let count = MAX_PIECES / MAX_DESCRIPTORS;
    for _ in 0..count {
        bench.driver.submit_descriptors(QUEUE, &[longest]);
    }
    bench.assert_disk_works(1);
    assert_eq!(response.contents(rig), [0xff; RESPONSE_SIZE]);

    let large = &data[..1024];
    assert_eq!(bench.run(0, &read, large).status, Refusal::Busy.status());
    bench.assert_disk_works(2);

    bench.manage(VIRTIO_SCSI_T_TMF_ABORT_TASK, lun(0));
    assert_eq!(take_answers(&mut bench), count);
    assert_eq!(bench.run(0, &read, large), GOOD);
}
