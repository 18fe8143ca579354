//! A driver that takes the steps of storahci, libahci and edk2, with the specification's numbers.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use stent_block::{Image, OpenOptions};
use tempfile::TempDir;

use crate::ahci::{ADDRESS, Ahci};
use crate::storage::{DiskOptions, Service, Unit};
use crate::testing::{PciDriver, Rig, wait_until};

pub const DISK: u64 = 0;
pub const CDROM: u64 = 1;
pub const SECOND_CDROM: u64 = 2;
pub const READ_ONLY_DISK: u64 = 3;
/// Past what 28 bits reach. The file is sparse.
pub const SECTORS: u64 = 1 << 29;
pub const GSI: u8 = 16;

pub const GHC: u64 = 0x04;
pub const IS: u64 = 0x08;
pub const PX_IS: u64 = 0x10;
pub const PX_IE: u64 = 0x14;
pub const PX_CMD: u64 = 0x18;
pub const PX_TFD: u64 = 0x20;
pub const PX_SIG: u64 = 0x24;
pub const PX_SSTS: u64 = 0x28;
pub const PX_SCTL: u64 = 0x2C;
pub const PX_SACT: u64 = 0x34;
pub const PX_CI: u64 = 0x38;
pub const TFES: u32 = 1 << 30;
pub const HBFS: u32 = 1 << 29;
pub const RUNNING: u32 = 1 << 15;

pub type Fis = [u8; 20];

pub fn fis(opcode: u8, features: u16, lba: u64, count: u16) -> Fis {
    let (features, lba) = (features.to_le_bytes(), lba.to_le_bytes());
    let mut fis = [0; 20];
    fis[..8].copy_from_slice(&[
        0x27,
        0x80,
        opcode,
        features[0],
        lba[0],
        lba[1],
        lba[2],
        0x40,
    ]);
    fis[8..12].copy_from_slice(&[lba[3], lba[4], lba[5], features[1]]);
    fis[12..14].copy_from_slice(&count.to_le_bytes());
    fis
}

pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let byte = |index| ((index + seed * 7) % 251) as u8;
    (0..length as u64).map(byte).collect()
}

pub struct Machine {
    pub rig: Rig,
    pub ahci: Arc<Ahci>,
    pub units: Vec<Unit>,
    pub directory: TempDir,
}

impl Machine {
    /// Each image starts with 64 KiB of its port's pattern.
    pub fn new() -> Self {
        Self::serving(Service::default())
    }

    /// With this service for [`DISK`].
    pub fn serving(mut service: Service) -> Self {
        let (rig, directory) = (Rig::new(), TempDir::new().unwrap());
        let unit = |port: u64| {
            let path = directory.path().join(format!("{port}.raw"));
            let file = File::create(&path).unwrap();
            file.write_all_at(&pattern(port, 1 << 16), 0).unwrap();
            if port == DISK {
                file.set_len(SECTORS * 512).unwrap();
            }
            let options = OpenOptions {
                read_only: port != DISK,
                ..OpenOptions::default()
            };
            let image = Image::open(path, &options).unwrap();
            match port {
                CDROM | SECOND_CDROM => Unit::cdrom(image, format!("drive-{port}")),
                _ => {
                    let options = DiskOptions {
                        service: std::mem::take(&mut service),
                        ..DiskOptions::default()
                    };
                    Unit::disk_with(image, format!("disk-{port}"), options)
                }
            }
        };
        let units: Vec<_> = (0..4).map(unit).collect();
        let ahci = Ahci::new(&rig.platform, ADDRESS, units.clone()).unwrap();
        Self {
            rig,
            ahci,
            units,
            directory,
        }
    }

    pub fn pci(&self) -> PciDriver<'_> {
        PciDriver::enable(&self.rig, ADDRESS)
    }

    /// Starts a port, with every interrupt enabled.
    pub fn port(&self, index: u64) -> Port<'_> {
        let port = Port {
            rig: &self.rig,
            base: self.pci().bar(5),
            index,
            list: self.rig.allocate(1024),
            received: self.rig.allocate(256),
            tables: self.rig.allocate(32 << 10),
            buffer: self.rig.allocate(1 << 17),
        };
        port.write(0, port.list as u32);
        port.write(8, port.received as u32);
        port.write(PX_CMD, 0x10);
        port.write(PX_IE, !0);
        port.write(PX_CMD, 0x11);
        port.write_global(GHC, 0x8000_0002);
        port
    }

    pub fn on_disk(&self, lba: u64, length: usize) -> Vec<u8> {
        let mut data = vec![0; length];
        self.units[0]
            .image()
            .unwrap()
            .read_at(lba * 512, &mut data)
            .unwrap();
        data
    }
}

pub struct Port<'a> {
    pub rig: &'a Rig,
    pub base: u64,
    pub index: u64,
    pub list: u64,
    pub received: u64,
    pub tables: u64,
    pub buffer: u64,
}

impl Port<'_> {
    pub fn read_global(&self, offset: u64) -> u32 {
        self.rig.read_mmio(self.base + offset, 4) as u32
    }

    pub fn write_global(&self, offset: u64, value: u32) {
        self.rig.write_mmio(self.base + offset, 4, value.into());
    }

    pub fn read(&self, offset: u64) -> u32 {
        self.read_global(0x100 + 0x80 * self.index + offset)
    }

    pub fn write(&self, offset: u64, value: u32) {
        self.write_global(0x100 + 0x80 * self.index + offset, value);
    }

    pub fn prepare(&self, slot: u64, fis: Fis, regions: &[(u64, usize)]) {
        let table = self.tables + 1024 * slot;
        let header = [5 | (regions.len() as u64) << 16, table];
        let words = |words: [u64; 2]| words.map(u64::to_le_bytes).concat();
        self.rig.write_ram(self.list + 32 * slot, &words(header));
        self.rig.write_ram(table, &fis);
        for (at, &(address, length)) in (table + 0x80..).step_by(16).zip(regions) {
            let region = [address, (length as u64 - 1) << 32];
            self.rig.write_ram(at, &words(region));
        }
    }

    pub fn issue_queued(&self, slots: u32) {
        self.write(PX_SACT, slots);
        self.write(PX_CI, slots);
    }

    /// Waits until the port is idle or has halted, and returns the causes of its interrupt.
    pub fn wait(&self) -> u32 {
        let is_idle = || self.read(PX_CI) | self.read(PX_SACT) == 0;
        wait_until(|| is_idle() || self.read(PX_IS) & (TFES | HBFS) != 0);
        self.read(PX_IS)
    }

    pub fn restart(&self) {
        self.write(PX_CMD, 0x10);
        wait_until(|| self.read(PX_CMD) & RUNNING == 0);
        self.write(PX_IS, !0);
        self.write(PX_CMD, 0x11);
    }

    /// Runs a command on a buffer that holds `data`. Returns what moved, or the error register.
    pub fn run(&self, fis: Fis, data: &[u8]) -> Result<Vec<u8>, u8> {
        self.rig.write_ram(self.buffer, data);
        let regions = [(self.buffer, data.len())];
        self.prepare(0, fis, &regions[..data.len().min(1)]);
        self.write(PX_IS, !0);
        self.write(PX_CI, 1);
        if self.wait() & TFES != 0 {
            let [status, error, ..] = self.read(PX_TFD).to_le_bytes();
            assert_eq!(status, 0x41);
            self.restart();
            return Err(error);
        }
        let moved = crate::registers::value_of(&self.rig.read_ram(self.list + 4, 4));
        Ok(self.rig.read_ram(self.buffer, moved as usize))
    }

    pub fn packet(&self, cdb: &[u8], uses_dma: bool, room: usize) -> Result<Vec<u8>, u8> {
        self.rig.write_ram(self.tables + 0x40, &[0; 16]);
        self.rig.write_ram(self.tables + 0x40, cdb);
        self.run(fis(0xA0, uses_dma.into(), 0xFF_FE00, 0), &vec![0; room])
    }

    pub fn received(&self, place: u64, length: usize) -> Vec<u8> {
        self.rig.read_ram(self.received + place, length)
    }
}
