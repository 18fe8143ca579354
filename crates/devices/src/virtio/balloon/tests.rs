use std::thread;
use std::time::Duration;

use super::server::{AVAILABLE, FREE};
use super::*;
use crate::Device;
use crate::pci::Address;
use crate::testing::{Buffer, RAM_SIZE, Rig, VirtioDriver, wait_until};
use crate::virtio::VirtioPci;

const ADDRESS: Address = Address::new(6, 0);
const SIZE: usize = PAGE as usize;
const CONFIG_INTERRUPT: u64 = 2;

fn plug(rig: &Rig) -> (Arc<BalloonHandle>, Arc<VirtioPci>) {
    let handle = BalloonHandle::new().unwrap();
    let device = VirtioPci::new(&rig.platform, ADDRESS, Balloon(handle.clone()));
    (handle, device.unwrap())
}

/// The address of so many pages of ones.
fn used_pages(rig: &Rig, count: usize) -> u64 {
    let start = rig.allocate((count + 1) * SIZE).next_multiple_of(PAGE);
    rig.write_ram(start, &vec![1; count * SIZE]);
    start
}

fn first_bytes(rig: &Rig, start: u64, count: usize) -> Vec<u8> {
    let bytes = rig.read_ram(start, count * SIZE);
    bytes.into_iter().step_by(SIZE).collect()
}

fn figures(rig: &Rig, list: &[(u16, u64)]) -> Buffer {
    let figure =
        |&(tag, value): &(u16, u64)| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat();
    Buffer::with(rig, &Vec::from_iter(list.iter().flat_map(figure)))
}

#[test]
fn listed_pages_are_dropped_and_no_others() {
    let rig = Rig::new();
    let (handle, device) = plug(&rig);
    let mut driver = VirtioDriver::start(&rig, ADDRESS, 0, 8);
    handle.want(3);
    wait_until(|| driver.take_isr() & CONFIG_INTERRUPT != 0);
    assert_eq!(rig.read_mmio(driver.device_config(), 4), 3);

    let start = used_pages(&rig, 6);
    let (first, last) = ((start / PAGE) as u32, (RAM_SIZE / PAGE) as u32 - 1);
    let pages = [first + 4, first + 2, u32::MAX, first + 1, last, last + 1];
    let list = Buffer::with(&rig, pages.map(u32::to_le_bytes).as_flattened());
    for (queue, expected) in [(1, [1; 6]), (0, [1, 0, 0, 1, 0, 1])] {
        let head = driver.submit(queue, &[list]);
        assert_eq!(driver.wait(queue), (head, 0));
        assert_eq!(first_bytes(&rig, start, 6), expected);
    }

    rig.write_mmio(driver.device_config(), 4, 9);
    rig.write_mmio(driver.device_config() + 4, 4, 2);
    let read = || handle.read(Duration::ZERO);
    assert_eq!((read().wanted_pages, read().given_pages), (3, 2));
    device.reset();
    assert_eq!((read().wanted_pages, read().given_pages), (3, 0));
    assert!(!read().has_driver);
}

#[test]
fn a_list_of_windows_64_bit_numbers_spares_page_0() {
    let rig = Rig::new();
    plug(&rig);
    let mut driver = VirtioDriver::start(&rig, ADDRESS, STATISTICS, 8);
    rig.write_ram(0, &[1]);
    let start = used_pages(&rig, 513);
    let list = Vec::from_iter((start / PAGE..).take(512).flat_map(u64::to_le_bytes));
    driver.submit(0, &[Buffer::with(&rig, &list)]);
    driver.wait(0);
    assert_eq!(
        first_bytes(&rig, start, 513),
        [&[0; 512][..], &[1]].concat()
    );
    assert_eq!(first_bytes(&rig, 0, 1), [1]);
}

#[test]
fn reported_pages_are_dropped_unless_they_hold_a_poison() {
    for (features, queue, poison, expected) in [
        (PAGE_REPORTING, 2, 0, [1, 0, 0, 1]),
        (
            PAGE_REPORTING | STATISTICS | PAGE_POISON,
            3,
            0,
            [1, 0, 0, 1],
        ),
        (PAGE_REPORTING | PAGE_POISON, 2, 0x0101_0101, [1; 4]),
    ] {
        let rig = Rig::new();
        plug(&rig);
        let mut driver = VirtioDriver::start(&rig, ADDRESS, features, 8);
        rig.write_mmio(driver.device_config() + 12, 4, poison);
        let start = used_pages(&rig, 4);
        let ragged = Buffer {
            address: start + 1,
            length: 4 * SIZE as u32 - 2,
            device_writes: true,
        };
        let head = driver.submit(queue, &[ragged]);
        assert_eq!(driver.wait(queue), (head, 0));
        assert_eq!(first_bytes(&rig, start + 1, 4), expected);
    }
}

#[test]
fn statistics_are_asked_for_only_when_read_and_outlast_a_pause() {
    let rig = Rig::new();
    let (handle, device) = plug(&rig);
    let mut driver = VirtioDriver::start(&rig, ADDRESS, STATISTICS, 8);
    let head = driver.submit(2, &[figures(&rig, &[(AVAILABLE, u64::MAX), (FREE, 5)])]);
    wait_until(|| handle.lock().has_figures);
    device.quiesce();
    device.resume();
    wait_until(|| handle.lock().updates == 2);
    assert_eq!((handle.lock().available, driver.poll(2)), (None, None));

    let reading = thread::scope(|scope| {
        let reader = scope.spawn(|| handle.read(Duration::from_secs(60)));
        assert_eq!(driver.wait(2), (head, 0));
        driver.submit(2, &[figures(&rig, &[(0, 1), (FREE, 7), (AVAILABLE, 8)])]);
        reader.join().unwrap()
    });
    assert_eq!((reading.free, reading.available), (Some(7), Some(8)));
}

#[test]
fn version_1_of_its_state_restores() {
    const STATE: &[u8] =
        b"\xA4\x6Cwanted_pages\x03\x6Bgiven_pages\x02\x66poison\x01\x6Eowes_interrupt\xF5";
    let (mut balloon, saved) = (Balloon(BalloonHandle::new().unwrap()), Saved(STATE.into()));
    balloon.restore(&saved).unwrap();
    let mut config = [0; 16];
    balloon.read_config(0, &mut config);
    assert_eq!(config, [3, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0]);
    assert_eq!(balloon.save().unwrap(), saved);
}
