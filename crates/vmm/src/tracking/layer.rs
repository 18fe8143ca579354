//! Telling whether a file or a device that nobody should be writing has changed.

use std::io;
use std::time::Duration;

use rustix::fs::{AtFlags, StatxFlags, StatxTimestamp};
use serde::{Deserialize, Serialize};
use stent_block::Image;

/// The longest that a file's times may stand still under writes, with fractions and without.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

pub(super) type Time = (i64, u32);

/// An image's own file or device, as it was at one time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum LayerStamp {
    File {
        inode: u64,
        length: u64,
        modified: Time,
        /// No program can set this back, as `touch -r` does the other.
        changed: Time,
    },
    Device {
        identity: Option<String>,
        size: u64,
        recent_writes: Vec<u64>,
        sample: u32,
        writes: Option<DeviceWrites>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct DeviceWrites {
    boot: String,
    device: [u64; 2],
    sectors: u64,
}

impl DeviceWrites {
    fn to(image: &Image) -> Option<Self> {
        let count = image.write_count()?;
        Some(Self {
            boot: stent_host::boot_id().ok()?,
            device: count.device,
            sectors: count.sectors,
        })
    }

    /// Counts start anew when the host does, and when the device is attached again.
    fn is_contradicted_by(&self, now: &Self) -> bool {
        (&self.boot, self.device) == (&now.boot, now.device) && self.sectors != now.sectors
    }
}

impl LayerStamp {
    /// A device is sampled where it was last written, or else where it was for the `earlier` one.
    pub fn of(image: &Image, earlier: Option<&Self>) -> io::Result<Self> {
        if !image.is_device() {
            return Self::of_file(image);
        }
        let recent_writes = match (image.recent_writes(), earlier) {
            (own, Some(Self::Device { recent_writes, .. })) if own.is_empty() => {
                recent_writes.clone()
            }
            (own, _) => own,
        };
        Ok(Self::Device {
            identity: image.identity().map(String::from),
            size: image.size(),
            writes: DeviceWrites::to(image),
            sample: image.sample(&recent_writes).map_err(io::Error::other)?,
            recent_writes,
        })
    }

    fn of_file(image: &Image) -> io::Result<Self> {
        // NFS would otherwise answer from its cache.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        let file = rustix::fs::statx(image.descriptor(), "", flags, StatxFlags::BASIC_STATS)?;
        let time = |it: StatxTimestamp| (it.tv_sec, it.tv_nsec);
        Ok(Self::File {
            inode: file.stx_ino,
            length: file.stx_size,
            modified: time(file.stx_mtime),
            changed: time(file.stx_ctime),
        })
    }

    /// Says how `image` differs.
    pub fn check(&self, image: &Image) -> Result<(), String> {
        let path = image.path().display();
        match self.difference(image) {
            Ok(None) => Ok(()),
            Ok(Some(how)) => Err(format!("{path} {how}")),
            Err(error) => Err(format!("{path} can't be examined: {error}")),
        }
    }

    fn difference(&self, image: &Image) -> io::Result<Option<&'static str>> {
        const REPLACED: &str = "has been replaced or copied";
        const WRITTEN: &str = "has been written by another program, or by an older stent";
        Ok(match self {
            Self::File { inode, .. } if !image.is_device() => match Self::of_file(image)? {
                now if now == *self => None,
                Self::File { inode: now, .. } if now != *inode => Some(REPLACED),
                now if now.is_like(self) => {
                    Some("has been touched, renamed or written by another program")
                }
                _ => Some(WRITTEN),
            },
            Self::Device {
                identity,
                size,
                recent_writes,
                sample,
                writes,
            } if image.is_device() => {
                let identities = identity.as_deref().zip(image.identity());
                let counts = writes.as_ref().zip(DeviceWrites::to(image));
                if identities.is_some_and(|(then, now)| then != now) || image.size() < *size {
                    return Ok(Some(REPLACED));
                }
                // It may have been extended.
                let now =
                    (image.sample_of_first(*size, recent_writes)).map_err(io::Error::other)?;
                let was_counted = counts.is_some_and(|(then, now)| then.is_contradicted_by(&now));
                (was_counted || now != *sample).then_some(WRITTEN)
            }
            _ => Some(REPLACED),
        })
    }

    /// For the layers of two hosts, which may each have a copy.
    pub fn is_like(&self, other: &Self) -> bool {
        let outline = |layer: &Self| match *layer {
            Self::File {
                length, modified, ..
            } => (length, Ok(modified)),
            Self::Device { size, sample, .. } => (size, Err(sample)),
        };
        outline(self) == outline(other)
    }

    /// How long it takes until a write is sure to change it.
    pub fn tick(&self) -> Duration {
        match self {
            Self::File {
                changed: (_, 0), ..
            } => COARSE_TICK,
            Self::File { .. } => FINE_TICK,
            Self::Device { .. } => Duration::ZERO,
        }
    }
}

pub(super) fn check_all<'a>(
    layers: &[LayerStamp],
    images: impl Iterator<Item = &'a Image>,
) -> Result<(), String> {
    let images = Vec::from_iter(images);
    (layers.iter().zip(&images)).try_for_each(|(layer, image)| layer.check(image))?;
    match layers.len() == images.len() {
        true => Ok(()),
        false => Err("the disk has other backing files than it had".into()),
    }
}
