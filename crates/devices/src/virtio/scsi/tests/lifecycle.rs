//! Task management, pauses, resets, and drivers that get it wrong.

use virtio_bindings::virtio_ring::VRING_DESC_F_NEXT;
use virtio_bindings::virtio_scsi::*;

use super::*;
use crate::Device;
use crate::testing::{Descriptor, RAM_SIZE, wait_until};
use crate::virtio::common::field;

/// More than one batch.
const DEPTH: usize = 40;
const LUN_RESET: u32 = VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET;

/// Fills every request queue with durable writes to target 1, which take a while.
fn send_slow_writes(bench: &mut Bench<'_>, data: Buffer) -> Vec<Buffer> {
    let mut responses = Vec::new();
    for queue in (QUEUE..QUEUE + REQUEST_QUEUES).cycle().take(DEPTH * 3) {
        let mut cdb = transfer(WRITE, responses.len(), 1);
        cdb[1] = 0x08;
        responses.push(bench.send(queue, lun(1), &cdb, &[data]));
    }
    responses
}

#[track_caller]
fn assert_writes_are_complete(bench: &mut Bench<'_>, responses: &[Buffer], data: Buffer) {
    for queue in QUEUE..QUEUE + REQUEST_QUEUES {
        assert_eq!(
            std::iter::from_fn(|| bench.driver.poll(queue)).count(),
            DEPTH
        );
    }
    for response in responses {
        assert_eq!(Response::parse(&response.contents(bench.rig)), GOOD);
    }
    assert!(
        bench
            .image(1)
            .starts_with(&data.contents(bench.rig).repeat(responses.len()))
    );
}

#[test]
fn resetting_target_0_waits_for_the_commands_of_every_target_and_queue() {
    let rig = Rig::new();
    let mut bench = Bench::new(&rig);
    for paused in [false, true] {
        if paused {
            bench.device.quiesce();
        }
        let data = Buffer::with(&rig, &pattern(512, paused.into()));
        let responses = send_slow_writes(&mut bench, data);
        let response = bench.send_task(LUN_RESET, lun(0));
        bench.device.resume();
        bench.driver.wait(CONTROL_QUEUE);
        assert_writes_are_complete(&mut bench, &responses, data);
        assert_eq!(response.contents(&rig), [0]);

        assert_eq!(bench.run(1, TEST_UNIT_READY, &[]), GOOD);
        assert_eq!(
            bench.run(0, TEST_UNIT_READY, &[]),
            Response::check(Sense::UNIT_WAS_RESET, 0)
        );
        bench.assert_disk_works(1);
    }
}

#[test]
fn pauses_lose_and_repeat_nothing() {
    let rig = Rig::new();
    let mut bench = Bench::new(&rig);
    let data = Buffer::with(&rig, &pattern(512, 1));
    let responses = send_slow_writes(&mut bench, data);
    bench.send_task(VIRTIO_SCSI_T_TMF_ABORT_TASK, lun(1));
    for _ in 0..3 {
        bench.device.quiesce();
        // Whatever has reached the image has also been answered.
        for (sector, response) in bench.image(1).chunks(512).zip(&responses) {
            assert_eq!(sector[0] != 0, response.contents(&rig)[11] == 0);
        }
        bench.device.resume();
    }
    bench.driver.wait(CONTROL_QUEUE);
    bench.device.quiesce();
    assert_writes_are_complete(&mut bench, &responses, data);
    assert_eq!(bench.driver.poll(CONTROL_QUEUE), None);
}

#[test]
fn nothing_changes_once_a_device_reset_has_returned() {
    let rig = Rig::new();
    let mut bench = Bench::new(&rig);
    let responses = send_slow_writes(&mut bench, Buffer::with(&rig, &[1; 512]));
    bench.send_task(LUN_RESET, lun(0));
    bench.driver.write_common(field::STATUS, 1, 0);
    let before = (gather(&rig, &responses), bench.image(1));

    bench.driver.restart(FEATURES, RING_SIZE);
    bench.assert_disk_works(1);
    assert_eq!(bench.manage(LUN_RESET, lun(0)), VIRTIO_SCSI_S_OK);
    assert!(before == (gather(&rig, &responses), bench.image(1)));
    assert_eq!(bench.driver.poll(QUEUE), None);
}

#[test]
fn the_control_queue_refuses_what_it_lacks() {
    let rig = Rig::new();
    let mut bench = Bench::new(&rig);
    assert_eq!(bench.manage(LUN_RESET, lun(9)), VIRTIO_SCSI_S_BAD_TARGET);
    assert_eq!(
        bench.manage(LUN_RESET, [1, 0, 0, 1]),
        VIRTIO_SCSI_S_INCORRECT_LUN
    );
    assert_eq!(bench.manage(99, lun(0)), VIRTIO_SCSI_S_FUNCTION_REJECTED);

    let query = [
        VIRTIO_SCSI_T_AN_QUERY.to_le_bytes(),
        lun(CD),
        [0; 4],
        [0xff; 4],
    ];
    let response = bench.response_room(5);
    bench.driver.submit(
        CONTROL_QUEUE,
        &[Buffer::with(&rig, query.as_flattened()), response],
    );
    bench.driver.wait(CONTROL_QUEUE);
    assert_eq!(response.contents(&rig), [0; 5]);
}

#[test]
fn a_short_header_fails_the_request() {
    let rig = Rig::new();
    let mut bench = Bench::new(&rig);
    let response = bench.response_room(RESPONSE_SIZE);
    let header = Buffer::with(&rig, &header(lun(0), TEST_UNIT_READY)[..HEADER_SIZE - 1]);
    bench.driver.submit(QUEUE, &[header, response]);
    bench.driver.wait(QUEUE);
    assert_eq!(
        Response::parse(&response.contents(&rig)).code,
        VIRTIO_SCSI_S_FAILURE
    );
    bench.assert_disk_works(1);
}

#[test]
fn a_malformed_chain_fails_the_device_and_a_reset_revives_it() {
    let rig = Rig::new();
    let mut bench = Bench::new(&rig);
    let header = Buffer::with(&rig, &header(lun(0), TEST_UNIT_READY));
    let response = Buffer::room(&rig, RESPONSE_SIZE);
    let good = Descriptor::chain(&[header, response]);
    let linked_to = |next| {
        vec![
            good[0],
            Descriptor {
                flags: good[1].flags | VRING_DESC_F_NEXT,
                next,
                ..good[1]
            },
        ]
    };
    let table = |descriptors: &[Descriptor]| vec![Descriptor::indirect(&rig, descriptors)];
    let chains = [
        linked_to(1),
        table(&linked_to(1)),
        linked_to(RING_SIZE),
        table(&linked_to(2)),
        table(&[]),
        table(&table(&good)),
        Descriptor::chain(&[header]),
        Descriptor::chain(&[
            header,
            Buffer {
                length: 0,
                ..response
            },
        ]),
        Descriptor::chain(&[response, header]),
        Descriptor::chain(&[
            header,
            Buffer {
                address: RAM_SIZE - 1,
                ..response
            },
        ]),
    ];
    for (seed, chain) in (0..).zip(&chains) {
        for queue in [CONTROL_QUEUE, QUEUE, QUEUE + 1] {
            // With a command in flight beside it.
            bench.send(QUEUE + 1, lun(1), &[0x35], &[]);
            bench.driver.submit_descriptors(queue, chain);
            wait_until(|| bench.driver.needs_reset());
            bench.driver.restart(FEATURES, RING_SIZE);
            bench.assert_disk_works(seed);
        }
    }
}

/// The state and the counts of context switches of each I/O thread in this process.
fn thread_activity() -> Vec<String> {
    stent_testkit::activity(std::process::id(), "scsi")
}

#[test]
fn an_idle_controller_wakes_no_thread() {
    let rig = Rig::new();
    let mut bench = Bench::new(&rig);
    bench.assert_disk_works(1);
    assert_eq!(bench.run(0, &[0x35], &[]), GOOD);
    assert_eq!(bench.manage(LUN_RESET, lun(0)), VIRTIO_SCSI_S_OK);
    // The other tests' controllers have to end first.
    wait_until(|| {
        let before = thread_activity();
        std::thread::sleep(std::time::Duration::from_millis(300));
        assert!(before.len() >= 3, "two threads and a worker: {before:?}");
        before.iter().all(|thread| thread.contains("sleeping")) && before == thread_activity()
    });
}
