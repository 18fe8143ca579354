//! Pausing, resuming and resetting a VM from outside.

use stent::{ErrorKind, Event, Exit, OnReboot, Pause};

use crate::harness::{MIB, assert_same_bytes, noise, scenario};

#[test]
fn pauses_in_the_midst_of_disk_io_lose_nothing() {
    let image = noise(7, 16 * MIB);
    let copier = scenario!("copy-disks bytes={} wait=true", image.len()).cpus("2");
    let mut guest = copier.disk(&image).disk(&vec![0; image.len()]).start();
    guest.console.until("ready");
    let mut pauses = 0;
    while guest.vm.pause().is_ok() {
        // The answers to both of its questions, so that it can't end before the first pause.
        if pauses == 0 {
            guest.console.send("\n");
        }
        let before = (guest.vm.stats(), pauses < 8 && guest.disk(1) == image);
        assert_eq!(guest.vm.paused(), Some(Pause::Requested));
        let after = (guest.vm.stats(), pauses < 8 && guest.disk(1) == image);
        assert_eq!(before, after);
        guest.vm.resume().unwrap();
        pauses += 1;
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    guest.pass();
    assert_same_bytes(&guest.disk(1), &image);
    assert_eq!(guest.vm.pause().unwrap_err().kind(), ErrorKind::Ended);
}

#[test]
fn a_paused_vm_can_be_reset_and_stopped() {
    let mut guest = scenario!("spin").cpus("2").start();
    guest.console.until("ready");
    for _ in 0..2 {
        guest.vm.pause().unwrap();
    }
    guest.vm.reset().unwrap();
    assert_eq!(guest.vm.paused(), Some(Pause::Requested));
    for _ in 0..2 {
        guest.vm.resume().unwrap();
    }
    guest.console.until("ready");
    guest.vm.pause().unwrap();
    guest.vm.stop().unwrap();
    let paused = Event::Paused(Pause::Requested);
    let ended = Event::Ended(Ok(Exit::Stopped));
    let events: Vec<_> = guest.vm.events().map(|notice| notice.event).collect();
    assert_eq!(
        events,
        [
            paused.clone(),
            Event::Rebooted,
            Event::Resumed,
            paused,
            ended
        ]
    );
}

#[test]
fn a_reset_ends_a_vm_that_may_not_reboot() {
    let once = scenario!("spin").configure(|config| config.on_reboot(OnReboot::Stop));
    let guest = once.start();
    guest.vm.reset().unwrap();
    assert_eq!(guest.exit(), Exit::Rebooted);
}
