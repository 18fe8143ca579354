//! Commands that a limit delays, that are held after a failure, or that the host still has.

use std::fs;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use super::driver::*;
use crate::Device;
use crate::storage::{ErrorPolicy, Limits, Service};
use crate::testing::wait_until;

const READ_DMA_EXT: u8 = 0x25;
const READ_QUEUED: u8 = 0x60;
const WRITE_QUEUED: u8 = 0x61;
const IDENTIFY: u8 = 0xEC;
const COUNT: u64 = 12;

fn limited(requests: u64, bytes: u64) -> Machine {
    let limits = Limits {
        requests_per_second: NonZeroU64::new(requests),
        bytes_per_second: NonZeroU64::new(bytes),
    };
    Machine::serving(Service::new(limits, ErrorPolicy::Report))
}

/// Slot N moves sector N, to or from its place in the port's buffer.
fn issue(port: &Port<'_>, opcode: u8, forced: bool) {
    for slot in 0..COUNT {
        let mut command = fis(opcode, 1, slot, (slot as u16) << 3);
        command[7] |= u8::from(forced) << 7;
        port.prepare(slot, command, &[(port.buffer + 512 * slot, 512)]);
    }
    port.issue_queued((1 << COUNT) - 1);
}

#[track_caller]
fn assert_reads_succeed(port: &Port<'_>) {
    assert_eq!(port.wait() & TFES, 0);
    let length = 512 * COUNT as usize;
    assert!(port.rig.read_ram(port.buffer, length) == pattern(DISK, length));
}

#[test]
fn a_limit_holds_through_pauses() {
    let (machine, start) = (limited(40, 0), Instant::now());
    let port = machine.port(DISK);
    issue(&port, READ_QUEUED, false);
    for _ in 0..10 {
        machine.ahci.quiesce();
        machine.ahci.resume();
    }
    assert_reads_succeed(&port);
    // The first and a burst of four are free.
    assert!(start.elapsed() >= Duration::from_millis(25) * (COUNT as u32 - 5));
}

#[test]
fn a_limit_stalls_no_other_port_and_no_reset() {
    let machine = limited(0, 1);
    let (port, other) = (machine.port(DISK), machine.port(READ_ONLY_DISK));
    let read = |port: &Port<'_>| port.run(fis(READ_DMA_EXT, 0, 0, 64), &[0; 1 << 15]);
    read(&port).unwrap();
    issue(&port, READ_QUEUED, false);
    assert!(read(&other).unwrap() == pattern(READ_ONLY_DISK, 1 << 15));
    assert_eq!(port.read(PX_SACT), (1 << COUNT) - 1);
    port.restart();
    port.run(fis(IDENTIFY, 0, 0, 0), &[0; 512]).unwrap();
}

#[test]
fn held_commands_are_tried_again_on_each_resume_unless_the_port_has_stopped() {
    let machine = Machine::serving(Service::new(Limits::default(), ErrorPolicy::Pause));
    let (port, path) = (machine.port(DISK), machine.directory.path().join("0.raw"));
    let pause = || {
        wait_until(|| !machine.rig.take_failed_disks().is_empty());
        machine.ahci.quiesce();
        machine.rig.take_failed_disks();
    };
    fs::write(&path, []).unwrap();
    issue(&port, READ_QUEUED, false);
    pause();
    machine.ahci.resume();
    pause();
    assert_eq!(port.read(PX_SACT), (1 << COUNT) - 1);
    assert_eq!(port.read(PX_IS) & TFES, 0);
    // A snapshot carries them.
    let saved = machine.ahci.save().unwrap();
    machine.ahci.reset();
    machine.ahci.restore(&saved).unwrap();
    fs::write(&path, pattern(DISK, 1 << 16)).unwrap();
    machine.ahci.resume();
    assert_reads_succeed(&port);

    port.prepare(0, fis(READ_DMA_EXT, 0, 1000, 1), &[(port.buffer, 512)]);
    port.write(PX_CI, 1);
    wait_until(|| !machine.rig.take_failed_disks().is_empty());
    port.restart();
    port.run(fis(IDENTIFY, 0, 0, 0), &[0; 512]).unwrap();
}

#[test]
fn an_end_to_bus_mastering_waits_for_the_host() {
    const COMMAND: usize = 4;
    const MEMORY_SPACE: u64 = 2;
    let machine = Machine::new();
    let port = machine.port(DISK);
    let in_flight = || machine.units[0].service().meter.read().in_flight;
    for _ in 0..5 {
        let pci = machine.pci();
        issue(&port, WRITE_QUEUED, true);
        while port.read(PX_CI) != 0 {
            std::thread::yield_now();
        }
        pci.write_config(COMMAND, 2, MEMORY_SPACE);
        assert_eq!((in_flight(), port.read(PX_SACT)), (0, 0));
    }
}
