//! A host file system that is really full, under both controllers.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use stent::{Disk, Event, EventStream, Exit, Pause};
use stent_testkit::{LoopDevice, in_private_network, output};
use tempfile::TempDir;

use crate::harness::{Guest, MIB, PATIENCE, Scenario, assert_same_bytes, noise};

const BUSES: [&str; 2] = ["scsi", "sata"];

/// A sparse disk of 1 MiB, on a file system that has room for part of it.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let this = Self(TempDir::new().unwrap());
        let mount = ["-t", "tmpfs", "-o", "size=1M", "tmpfs"];
        output(Command::new("mount").args(mount).arg(this.0.path()));
        fs::write(this.0.path().join("clutter"), vec![1; 600 << 10]).unwrap();
        let disk = File::create(this.disk()).unwrap();
        disk.set_len(MIB as u64).unwrap();
        this
    }

    fn disk(&self) -> PathBuf {
        self.0.path().join("disk.raw")
    }

    fn make_room(&self) {
        fs::remove_file(self.0.path().join("clutter")).unwrap();
    }

    fn start(&self, bus: &str, keys: &str) -> Option<Guest> {
        let disk = format!("{},serial=records,bus={bus}{keys}", self.disk().display());
        let scenario = Scenario::new(&format!("full-disk bus={bus}"))?.initrd(&noise(1, MIB));
        let disk: Disk = disk.parse().unwrap();
        Some(scenario.configure(|config| config.disk(disk)).start())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        _ = Command::new("umount").arg(self.0.path()).status();
    }
}

/// Runs `test` for each controller, once the VM has paused for the full disk.
fn when_paused(test: impl Fn(&Host, &mut Guest, &mut EventStream)) {
    in_private_network(|| {
        for bus in BUSES {
            let host = Host::new();
            let Some(mut guest) = host.start(bus, "") else {
                return;
            };
            let mut events = guest.vm.events();
            expect_pause(&mut events);
            test(&host, &mut guest, &mut events);
        }
    });
}

#[track_caller]
fn expect_pause(events: &mut EventStream) {
    loop {
        match events.next_timeout(PATIENCE).expect("an event").event {
            Event::Paused(Pause::Disk { serial, cause, .. }) => {
                assert_eq!(serial, "records");
                let words = ["disk.raw", "No space left", "free space on the host"];
                return assert!(words.iter().all(|it| cause.contains(it)), "{cause}");
            }
            Event::Resumed | Event::Rebooted => {}
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_full_disk_pauses_the_vm_and_no_write_is_lost() {
    when_paused(|host, guest, events| {
        guest.vm.resume().unwrap();
        expect_pause(events);
        let stats = &guest.vm.disk_stats()[0];
        assert!(
            stats.writes.failures >= 2 && stats.in_flight == 0,
            "{stats:?}"
        );

        host.make_room();
        guest.vm.resume().unwrap();
        assert_eq!(guest.pass(), [""; 0]);
        assert_same_bytes(&fs::read(host.disk()).unwrap(), &noise(1, MIB));
        let stats = &guest.vm.disk_stats()[0];
        assert_eq!((stats.writes.bytes, stats.flushes.count), (MIB as u64, 1));
        let counted = stats.writes.histogram.iter().map(|&(_, count)| count);
        assert_eq!(counted.sum::<u64>(), 16 + stats.writes.failures);
    });
}

/// The host's cache would take the writes, and drop them when the volume refused them.
#[test]
fn a_thin_volume_that_fills_pauses_the_vm_and_no_write_is_lost() {
    in_private_network(|| {
        // A device's cache doesn't pass on why a write failed.
        let cached = ",direct=false,on-error=pause";
        for (has_file_system, keys) in [(false, ""), (false, cached), (true, "")] {
            let (pool, mounted) = (Host(TempDir::new().unwrap()), TempDir::new().unwrap());
            let shell = |script: &str| {
                output((Command::new("sh").args(["-ec", script])).current_dir(&pool.0));
            };
            shell("mount -t tmpfs -o size=16M tmpfs .");
            shell("truncate -s 64M disk.raw");
            let Some(volume) = LoopDevice::attach(&pool.disk(), &[]) else {
                return;
            };
            let (mut disk, mounted) = (volume.path.clone(), has_file_system.then(|| Host(mounted)));
            if let Some(host) = &mounted {
                let (device, place) = (disk.display(), host.0.path().display());
                shell(&format!(
                    "mkfs.ext4 -q -b 4096 {device}; fallocate -l 12M disk.raw
                     mount -o noinit_itable {device} {place}; fallocate -l 20M {place}/spacer
                     truncate -s 1M {place}/disk.raw; sync -f {place}"
                ));
                disk = host.disk();
            }
            shell("! cat /dev/zero >clutter");
            let text = format!("{},serial=records{keys}", disk.display());
            let mut guest = crate::harness::scenario!("full-disk bus=scsi")
                .initrd(&noise(1, MIB))
                .configure(|config| config.disk(text.parse().unwrap()))
                .start();
            let event = guest.vm.events().next_timeout(PATIENCE).unwrap().event;
            assert!(
                matches!(event, Event::Paused(Pause::Disk { .. })),
                "{event:?}"
            );
            pool.make_room();
            guest.vm.resume().unwrap();
            assert_eq!(guest.pass(), [""; 0]);
            let stored = fs::read(mounted.as_ref().unwrap_or(&pool).disk()).unwrap();
            assert_same_bytes(&stored[..MIB], &noise(1, MIB));
        }
    });
}

#[test]
fn a_vm_with_a_full_disk_can_be_reset_and_stopped() {
    when_paused(|_, guest, events| {
        guest.vm.reset().unwrap();
        guest.vm.resume().unwrap();
        expect_pause(events);
        guest.vm.stop().unwrap();
        assert_eq!(guest.exit(), Exit::Stopped);
    });
}

#[test]
fn a_full_disk_that_reports_gives_the_guest_an_error() {
    in_private_network(|| {
        // DATA PROTECT, and an aborted command.
        for (bus, error) in BUSES.into_iter().zip(["sense key 7", "error register 4"]) {
            let host = Host::new();
            let Some(mut guest) = host.start(bus, ",on-error=report") else {
                return;
            };
            assert_eq!(guest.pass(), [error]);
        }
    });
}

#[test]
fn limits_delay_writes_and_lose_none() {
    for bus in BUSES {
        let host = TempDir::new().unwrap();
        let (path, data) = (host.path().join("disk.raw"), noise(1, MIB));
        fs::write(&path, vec![0; MIB]).unwrap();
        let disk = format!("{},bus={bus},bandwidth=3M", path.display());
        let start = std::time::Instant::now();
        let mut guest = crate::harness::scenario!("full-disk bus={bus}")
            .initrd(&data)
            .configure(|config| config.disk(disk.parse().unwrap()))
            .start();
        assert_eq!(guest.pass(), [""; 0]);
        // The first piece and a burst of 100 ms are free.
        assert!(start.elapsed().as_millis() >= 1000 * 15 / 16 / 3 - 100);
        assert_same_bytes(&fs::read(&path).unwrap(), &data);
    }
}
