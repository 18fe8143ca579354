//! A disk, the guest that writes 4 KiB at a time to it, and the VMMs that back it up.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use tempfile::TempDir;

use crate::cpus::Cpus;
use crate::driver::Driver;
use crate::load::{self, PAGE};
use crate::qemus::Installed;
use crate::series::{self, Role, Sample};
use crate::{ours, qemu};

pub const KERNEL: &str = "guest.elf";
pub const DISK: &str = "disk.raw";
/// What both VMMs track and copy at a time.
pub const GRANULE: u64 = 64 << 10;
pub const TIB: u64 = 1 << 40;

/// A sparse raw disk, with data at evenly spread places.
#[derive(Clone, Copy)]
pub struct Disk {
    pub size: u64,
    pub places: u64,
    /// The data at each.
    pub filled: u64,
    pub direct: bool,
}

pub trait Vmm {
    /// Starts to track changes, as a full backup does.
    fn track(&mut self);
    /// Makes a durable qcow2 image of the changes since the last backup, and returns its path.
    fn increment(&mut self) -> PathBuf;
    /// Returns once a full backup has its instant. It copies at most `rate` bytes a second.
    fn begin_backup(&mut self, rate: Option<u64>);
    /// Waits for that backup, which must succeed, and removes it.
    fn end_backup(&mut self);
}

pub struct Contestant {
    pub vmm: Box<dyn Vmm>,
    pub driver: Driver,
    pub disk: Disk,
    pub directory: TempDir,
}

pub struct Bench {
    pub is_quick: bool,
    qemus: Vec<Installed>,
    cycles_per_second: u64,
    seed: Cell<u64>,
}

impl Bench {
    pub fn new(is_quick: bool) -> Self {
        Self {
            is_quick,
            qemus: Installed::all(),
            cycles_per_second: series::tsc_rate(load::cycles),
            seed: Cell::new(0),
        }
    }

    /// The VMMs, in the order of [`Self::start`]'s numbers. stent is the first.
    pub fn names(&self) -> Vec<(String, Role)> {
        let qemus = self
            .qemus
            .iter()
            .map(|it| (format!("QEMU {}", it.version), Role::Qemu));
        [("stent".into(), Role::Stent)]
            .into_iter()
            .chain(qemus)
            .collect()
    }

    pub fn start(&self, vmm: usize, disk: Disk, depth: usize) -> Contestant {
        let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = directory.path();
        fs::write(path.join(KERNEL), stent_guests::BENCH_GUEST).unwrap();
        disk.create(&path.join(DISK));
        let load = format!("disk 1 {PAGE} {depth} 0 0");
        let boot = |command| Driver::start(command, &load, Cpus::divide(true));
        let (driver, vmm): (_, Box<dyn Vmm>) = match vmm.checked_sub(1) {
            None => (
                boot(ours::command(path, disk)),
                Box::new(ours::Ours::new(path)),
            ),
            Some(index) => (
                boot(qemu::command(&self.qemus[index], path, disk)),
                Box::new(qemu::Peer::new(path, disk)),
            ),
        };
        Contestant {
            vmm,
            driver,
            disk,
            directory,
        }
    }

    /// Has the guest write to `places` of its disk's places, at random.
    pub fn write(&self, guest: &mut Contestant, places: u64, time: Duration) -> Sample {
        let seed = self.seed.replace(self.seed.get() + 1);
        let cycles = time.as_millis() as u64 * self.cycles_per_second / 1000;
        let distance = guest.disk.distance() * (guest.disk.places / places);
        let line = format!("{cycles} {seed} 0 {places} {distance}");
        let ([requests, cycles, median, p99, kicks], cpu) = guest.driver.take_turn(&line);
        Sample::of(
            requests,
            [cycles, median, p99],
            cpu,
            kicks,
            self.cycles_per_second,
        )
    }
}

impl Disk {
    fn distance(&self) -> u64 {
        self.size / self.places / GRANULE * GRANULE
    }

    pub fn create(&self, path: &Path) {
        let file = File::create_new(path).unwrap();
        file.set_len(self.size).unwrap();
        let data = noise(self.filled);
        for place in 0..self.places {
            file.write_all_at(&data, place * self.distance()).unwrap();
        }
        file.sync_all().unwrap();
        if self.direct {
            fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        }
    }
}

pub fn noise(length: u64) -> Vec<u8> {
    Vec::from_iter((0..length / 8).flat_map(|it| load::stored_word(it).to_le_bytes()))
}
