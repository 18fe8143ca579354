//! A disk or a DVD drive with its image, ready to attach to any controller.
//!
//! A controller runs a SCSI command in up to three steps:
//!
//! 1. [`Unit::execute`] refuses it with a [`Refusal`], or returns an [`Action`].
//! 2. An [`Action::Reply`] is copied to the guest. For an [`Action::Io`], the controller submits
//!    the operation on [`Task::image`] to its [`Engine`](stent_block::Engine), with exactly
//!    `length` bytes of the guest's buffer as the segments. It keeps the [`Task`] until the end.
//! 3. [`Task::finish`] logs any failure, and gives the reply or the refusal.
//!
//! An ATAPI packet is such a command: call [`Unit::use_atapi`] once, and put [`Sense::key`] in the
//! error register. An ATA disk needs only a task and the serial.

mod command;
mod medium;
mod service;
mod sharing;
mod task;
#[cfg(test)]
mod tests;
mod throttle;

use std::sync::Arc;

use parking_lot::Mutex;
pub use stent_block::Sectors;
use stent_block::{Image, IoError};
pub use stent_scsi::{Cdb, Refusal, Sense, TrayLocked, UnitState};
use stent_scsi::{DiskShape, LogicalUnit};

use crate::LogLimit;
pub use command::{Action, DataOut};
pub use medium::Departure;
use medium::Medium;
pub use service::{ErrorPolicy, Service};
pub use sharing::{Sharer, Sharing, SharingError};
pub use task::Task;
pub use throttle::Limits;
pub(crate) use throttle::Ticket;

/// With less, Windows' Optimize Drives fails or takes hours on a large disk.
const DISCARD_GRANULARITY: u32 = 64 << 10;
pub const MAX_DISCARD_GRANULARITY: u32 = DiskShape::MAX_UNMAP_GRANULARITY;

/// A disk or a DVD drive. Clones are the same unit, so that several I/O threads can serve it.
#[derive(Clone, Debug)]
pub struct Unit(Arc<SharedUnit>);

#[derive(Debug)]
struct SharedUnit {
    serial: String,
    wwn: Option<Vec<u8>>,
    /// A drive has none.
    sectors: Option<Sectors>,
    service: Service,
    inner: Mutex<LockedUnit>,
    log: LogLimit,
}

/// Under one lock, so that a command runs on the image that it was checked against.
#[derive(Debug)]
struct LockedUnit {
    logic: LogicalUnit,
    /// An empty drive has none, nor has a disk that was removed.
    medium: Option<Arc<Medium>>,
}

/// How a disk differs from the plainest one.
#[derive(Debug, Default)]
pub struct DiskOptions {
    pub service: Service,
    /// By default logical ones of 512 bytes, in physical ones of the image's or the host's size, up
    /// to 4,096. SATA takes only logical ones of 512.
    pub sectors: Option<Sectors>,
    /// A power of two, from a logical sector to [`MAX_DISCARD_GRANULARITY`].
    pub discard_granularity: Option<u32>,
    pub sharing: Option<Sharing>,
    /// An NAA identifier of 8 or 16 bytes. SATA shows only one of 8.
    pub wwn: Option<Vec<u8>>,
}

/// A disk's sectors by default. SQL Server refuses a disk with larger physical ones.
pub fn sectors_suiting(image: &Image) -> Sectors {
    let Sectors { logical, physical } = Sectors::EMULATED_512;
    Sectors {
        logical,
        physical: image.physical_block_size().clamp(logical, physical),
    }
}

impl Unit {
    /// A disk. Guests tell disks apart by `serial`, so it must be unique and lasting.
    pub fn disk(image: Image, serial: impl Into<String>) -> Self {
        Self::disk_with(image, serial, DiskOptions::default())
    }

    pub fn disk_with(image: Image, serial: impl Into<String>, options: DiskOptions) -> Self {
        let serial = serial.into();
        let sectors = options.sectors.unwrap_or(sectors_suiting(&image));
        let shape = DiskShape {
            size: image.size(),
            block_size: sectors.logical,
            physical_block_size: sectors.physical,
            unmap_granularity: options.discard_granularity.unwrap_or(DISCARD_GRANULARITY),
            read_only: image.is_read_only(),
            is_shared: options.sharing.is_some(),
        };
        let mut logic = LogicalUnit::disk(&serial, shape);
        options.wwn.iter().for_each(|wwn| logic.set_wwn(wwn));
        if let Some(Ok(reservations)) = options.sharing.as_ref().map(Sharing::reservations) {
            logic.join(&reservations);
        }
        let medium = Some(Medium::new(image, options.sharing));
        Self::new(
            serial,
            options.wwn,
            Some(sectors),
            options.service,
            LockedUnit { logic, medium },
        )
    }

    /// A drive, empty or with a disc. Open that with [`Image::open_disc`], which checks that it is
    /// whole.
    pub fn cdrom(disc: impl Into<Option<Image>>, serial: impl Into<String>) -> Self {
        let (disc, serial) = (disc.into(), serial.into());
        let logic = LogicalUnit::cdrom(&serial, disc.as_ref().map_or(0, Image::size));
        let medium = disc.map(|image| Medium::new(image, None));
        Self::new(
            serial,
            None,
            None,
            Service::default(),
            LockedUnit { logic, medium },
        )
    }

    fn new(
        serial: String,
        wwn: Option<Vec<u8>>,
        sectors: Option<Sectors>,
        service: Service,
        inner: LockedUnit,
    ) -> Self {
        Self(Arc::new(SharedUnit {
            serial,
            wwn,
            sectors,
            service,
            inner: Mutex::new(inner),
            log: LogLimit::default(),
        }))
    }

    /// The image that the unit has now. Keeping it keeps the file locked.
    pub fn image(&self) -> Option<Image> {
        let inner = self.0.inner.lock();
        inner.medium.as_ref().map(|medium| medium.image.clone())
    }

    pub fn serial(&self) -> &str {
        &self.0.serial
    }

    /// The World Wide Name that it was given.
    pub fn wwn(&self) -> Option<&[u8]> {
        self.0.wwn.as_deref()
    }

    pub fn is_cdrom(&self) -> bool {
        self.0.sectors.is_none()
    }

    /// A disk's sectors.
    pub fn sectors(&self) -> Option<Sectors> {
        self.0.sectors
    }

    pub fn service(&self) -> &Service {
        &self.0.service
    }

    /// Makes a drive describe itself as ATAPI, and keep each failure's sense for REQUEST SENSE.
    pub fn use_atapi(&self) {
        self.0.inner.lock().logic.use_atapi();
    }

    /// For an operation that no SCSI command asked for.
    pub fn task(&self) -> Option<Task> {
        let inner = self.0.inner.lock();
        inner.medium.as_ref().map(|medium| Task::new(self, medium))
    }

    /// Ends a command whose operation the host failed.
    pub fn fail(&self, error: &IoError) -> Sense {
        if self.0.log.allows() {
            tracing::warn!("{error}");
        }
        self.0.inner.lock().logic.fail(error)
    }

    /// For a reset of the controller: closes and unlocks the tray, and leaves nothing to report.
    pub fn reset(&self) {
        self.0.inner.lock().logic.reset();
    }

    /// What a unit must be to take this one's place. Snapshots hold the words.
    pub fn outline(&self) -> String {
        let serial = match self.wwn() {
            Some(wwn) => format!("{} with the WWN {wwn:02x?}", self.serial()),
            None => self.serial().into(),
        };
        // A drive's serial follows from the name of the disc that it started with.
        match self.image() {
            None => "empty CD drive".into(),
            Some(image) if self.is_cdrom() => format!("CD of {} bytes", image.size()),
            Some(image) if image.is_read_only() => {
                format!("read-only disk {serial} of {} bytes", image.size())
            }
            Some(image) => format!("disk {serial} of {} bytes", image.size()),
        }
    }

    pub fn save(&self) -> UnitState {
        self.0.inner.lock().logic.state().clone()
    }

    pub fn restore(&self, state: UnitState) {
        self.0.inner.lock().logic.set_state(state);
    }
}
