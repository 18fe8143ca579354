//! The drives behind a storage controller.

use std::fs;

use stent_block::{Image, NewImage, OpenOptions};
use stent_devices::storage::{DiskOptions, ErrorPolicy, Limits, Service, Unit};
use tempfile::TempDir;

use crate::scratch;

pub const SECTORS: u64 = 2048;
const SIZE: u64 = SECTORS * 512;
pub const DISK: u8 = 0;
pub const CD: u8 = 1;

pub struct Drives {
    /// A plain disk, a CD, a read-only disk, and one that the shape chooses.
    pub units: Vec<Unit>,
    directory: TempDir,
}

impl Drives {
    pub fn new(shape: u8) -> Self {
        let directory = scratch::directory();
        let path = |name| directory.path().join(name);
        let raw = |name, options: OpenOptions| scratch::raw_image(&path(name), SIZE, &options);
        let (writable, mut options) = (OpenOptions::default(), DiskOptions::default());
        let (mut read_only, mut direct) = (writable, writable);
        (read_only.read_only, direct.direct) = (true, true.into());
        let mut odd = raw("odd.raw", writable);
        match shape % 4 {
            0 => {
                let new = NewImage {
                    cluster_size: Some(4096),
                    ..NewImage::default()
                };
                new.create(&path("odd.qcow2"), Some(SIZE)).unwrap();
                odd = Image::open(path("odd.qcow2"), &writable).unwrap();
            }
            1 => {
                drop(raw("direct.raw", writable));
                // Not every file system has direct I/O.
                odd = Image::open(path("direct.raw"), &direct).unwrap_or(odd);
            }
            2 => {
                let limits = Limits {
                    requests_per_second: 2.try_into().ok(),
                    ..Limits::default()
                };
                options.service = Service::new(limits, ErrorPolicy::Report);
            }
            _ => {
                // The host fails what lies past the new end.
                let file = fs::File::options().write(true).open(odd.path());
                file.unwrap().set_len(512).unwrap();
                options.service = Service::new(Limits::default(), ErrorPolicy::Pause);
            }
        }
        options.wwn = (shape & 0x10 != 0).then(|| vec![0x55; 8]);
        let units = vec![
            Unit::disk(raw("disk.raw", writable), "disk"),
            Unit::cdrom(raw("fixed.raw", read_only), "drive"),
            Unit::disk(raw("fixed.raw", read_only), "fixed"),
            Unit::disk_with(odd, "odd", options),
        ];
        Self { units, directory }
    }

    /// Takes the disc out, or puts it back.
    pub fn change_disc(&self, is_forced: bool) {
        let drive = &self.units[usize::from(CD)];
        let disc = self.units[2].image().filter(|_| drive.image().is_none());
        _ = drive.change_disc(disc, is_forced);
    }

    pub fn check(&self) {
        let metadata = fs::metadata(self.directory.path().join("disk.raw"));
        assert_eq!(metadata.unwrap().len(), SIZE, "a guest wrote past its disk");
    }
}
