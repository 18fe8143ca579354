//! A block device as a move's destination.
//!
//! It has no name to change, so its first megabyte, by which disks are recognised, is written last.

use std::io;
use std::ops::Range;

use stent_block::{Image, IoError, MirrorTarget, is_zero};

use crate::{Error, ErrorKind, Size};

const HEAD: u64 = 1 << 20;
/// Partition tables, file systems and volume managers all keep something this near an end.
const END_LENGTH: u64 = 4 << 20;
const SAMPLES: u64 = 256;
const SAMPLE_LENGTH: u64 = 64 << 10;

/// Takes all of a disk but its head.
pub(super) struct Headless(pub Image);

impl MirrorTarget for Headless {
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        let skipped = HEAD.saturating_sub(offset).min(data.len() as u64);
        self.0.write(offset + skipped, &data[skipped as usize..])
    }

    fn zero(&mut self, range: Range<u64>) -> io::Result<()> {
        self.0.zero(range)
    }

    fn flush(&mut self) -> io::Result<()> {
        MirrorTarget::flush(&mut self.0)
    }
}

pub(super) fn read_head(disk: &Image) -> Result<Vec<u8>, IoError> {
    let mut head = vec![0; HEAD.min(disk.size()) as usize];
    disk.read_at(0, &mut head).map(|()| head)
}

pub(super) fn write_head(device: &Image, head: &[u8]) -> Result<(), IoError> {
    device.write_at(0, head).and_then(|()| device.flush())
}

pub(super) fn erase_head(device: &Image) -> Result<(), IoError> {
    device.zero_at(0..HEAD.min(device.size()))?;
    device.flush()
}

/// Refuses a device that would change the disk's size, or lose data unawares.
pub(super) fn check(device: &Image, size: u64, may_overwrite: bool) -> Result<(), Error> {
    let [found, needed] = [device.size(), size].map(Size::from_bytes);
    let holds_data = || holds_data(device).map_err(|error| Error::new(ErrorKind::Host, error));
    let objection = if device.size() < size {
        format!("has {found}, and the disk has {needed}; extend it")
    } else if device.size() > size {
        let bytes = device.size();
        format!(
            "has {found}, so the guest's disk of {needed} would grow; do that first, with `stent \
             disk grow --to {bytes}`"
        )
    } else if !may_overwrite && holds_data()? {
        "holds data; check that it is the right device, and add `--force` to overwrite it".into()
    } else {
        return Ok(());
    };
    let path = device.path().display();
    Err(Error::config(format_args!("{path} {objection}")))
}

/// Goes by both ends and by samples, as reading it all could take hours.
fn holds_data(device: &Image) -> Result<bool, IoError> {
    let size = device.size();
    let ends = [0, size.saturating_sub(END_LENGTH)].map(|start| (start, END_LENGTH));
    let stride = (size / SAMPLES).max(1).next_multiple_of(SAMPLE_LENGTH);
    let samples = (0..size).step_by(stride as usize);
    for (start, length) in (ends.into_iter()).chain(samples.map(|start| (start, SAMPLE_LENGTH))) {
        let mut bytes = vec![0; length.min(size - start) as usize];
        device.read_at(start, &mut bytes)?;
        if !is_zero(&bytes) {
            return Ok(true);
        }
    }
    Ok(false)
}
