//! One writer across hosts. A lock on a device reaches no other host, so where its storage can be
//! seen to be shared, something else must keep them out.
//!
//! | Storage | Fence |
//! |---|---|
//! | A whole LUN or namespace | A persistent reservation |
//! | A logical volume | lvmlockd's exclusive lock, which its activation took |
//! | A loop device | Locks on its backing file |
//! | A file | Its own locks, if its mount sends them to the server |

mod backing;
mod error;
mod ioctl;
mod lvmlockd;
mod mounts;
mod reservation;
#[cfg(test)]
mod tests;
mod topology;

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::host::Host;
use crate::{OpenErrorKind, OpenOptions, lock};
use backing::Backing;
pub use error::FencingError;
use reservation::Reservation;
pub use reservation::Ticket;
use topology::{Device, Reach};

const SYSFS: &str = "/sys";
/// Writes that fail again this soon after a renewal aren't helped by another.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

/// What keeps other hosts from writing to a writable image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fencing {
    /// The image does, and storage on which it can't is refused.
    Auto,
    /// The same, and it opens by taking the reservation from whichever host has it.
    TakeOver,
    /// Something else.
    #[default]
    External,
}

/// Dropping it lets other hosts in.
#[derive(Debug)]
pub(crate) struct Fence {
    host: Arc<Host>,
    options: OpenOptions,
    device: Option<Device>,
    has_local_locks: bool,
    means: Method,
    renewed: Mutex<Option<Instant>>,
}

#[derive(Debug)]
enum Method {
    None,
    Reservation(Mutex<Reservation>),
    Backing(Backing),
    Activation,
}

impl Fence {
    /// Chooses the means, and uses them unless the image is dormant.
    pub fn new(host: &Arc<Host>, options: &OpenOptions) -> Result<Self, OpenErrorKind> {
        let mut this = Self {
            host: host.clone(),
            options: *options,
            device: None,
            has_local_locks: false,
            means: Method::None,
            renewed: Mutex::default(),
        };
        if options.read_only {
            return Ok(this);
        }
        let is_wanted = options.fencing != Fencing::External;
        let metadata = host.raw.file().metadata()?;
        if host.raw.is_device() {
            this.device = Device::find(SYSFS.as_ref(), metadata.rdev());
        } else if let Err(error) = mounts::check_locks(metadata.dev()) {
            this.has_local_locks = true;
            if is_wanted {
                return Err(error.into());
            }
        }
        if let Some(device) = this.device.as_ref().filter(|_| is_wanted) {
            this.means = choose(device)?;
        }
        if !options.dormant {
            this.raise(options.fencing == Fencing::TakeOver)?;
        }
        Ok(this)
    }

    fn file(&self) -> &File {
        self.host.raw.file()
    }

    /// The image must have its own locks, which keep out the rest of this host.
    pub fn raise(&self, takes_over: bool) -> Result<(), OpenErrorKind> {
        match &self.means {
            Method::None => return Ok(()),
            Method::Backing(backing) => backing.claim(&self.options)?,
            Method::Activation => self.device.iter().try_for_each(check_activation)?,
            Method::Reservation(reservation) => {
                let _turn = self.take_turn();
                let mut reservation = reservation.lock();
                if !(self.options.shared && reservation.join(self.file())) {
                    self.check_paths()?;
                    reservation.take(self.file(), takes_over)?;
                }
            }
        }
        // The previous writer may have written until now.
        Ok(self.host.raw.forget_cached_pages()?)
    }

    /// For a handover. After a failure the fence still stands.
    pub fn lower(&self) -> Result<(), FencingError> {
        match &self.means {
            Method::Backing(backing) => backing.release(),
            // A shared disk moves only within its host, whose reservation it stays.
            Method::Reservation(reservation) if !self.options.shared => {
                reservation.lock().give(self.file())?;
            }
            _ => {}
        }
        Ok(())
    }

    /// A shared disk's users come and go one at a time, as the last releases the reservation.
    fn take_turn(&self) -> Option<lock::Turn<'_>> {
        self.options.shared.then(|| lock::Turn::take(self.file()))
    }

    /// dm-multipath undoes the registrations of all paths if that of one fails.
    fn check_paths(&self) -> Result<(), FencingError> {
        let failed = self.device.as_ref().and_then(Device::failed_path);
        failed.map_or(Ok(()), |path| Err(FencingError::FailedPath(path)))
    }

    fn own_reservation(&self) -> Option<&Mutex<Reservation>> {
        match &self.means {
            Method::Reservation(reservation) if !self.options.shared => Some(reservation),
            _ => None,
        }
    }

    pub fn identity(&self) -> Option<&str> {
        self.device.as_ref()?.identity.as_deref()
    }

    pub fn reserves(&self) -> bool {
        self.own_reservation().is_some()
    }

    pub fn set_ticket(&self, ticket: Option<Ticket>) {
        if let Some(reservation) = self.own_reservation() {
            reservation.lock().ticket = ticket;
        }
    }

    /// The caller keeps the rest of this host out meanwhile.
    pub fn is_vacant(&self) -> Result<bool, FencingError> {
        let Some(reservation) = self.own_reservation() else {
            return Ok(false);
        };
        self.check_paths()?;
        reservation.lock().is_vacant(self.file())
    }

    /// The file on which the image's users see each other's locks and writes.
    pub fn lock_file(&self) -> Option<&File> {
        match &self.means {
            Method::Backing(backing) => backing.whole_file(),
            _ => (!self.has_local_locks).then(|| self.file()),
        }
    }

    pub fn check(&self) -> Result<(), FencingError> {
        match &self.means {
            Method::Reservation(reservation) => reservation.lock().check(self.file()),
            _ => Ok(()),
        }
    }

    /// Registers the paths that have come since the start.
    pub fn renew(&self) -> Result<(), FencingError> {
        let Method::Reservation(reservation) = &self.means else {
            return Ok(());
        };
        let mut reservation = reservation.lock();
        reservation.check(self.file())?;
        self.check_paths()?;
        reservation.renew(self.file())
    }

    /// An NFS server gives a silent client's lock to another, and fails the first one's requests.
    fn has_lost_its_lock(&self) -> bool {
        let is_held = self.options.is_exclusive() && !self.host.raw.is_device();
        is_held && lock::has_another_writer(self.file()) == Some(true)
    }

    /// Makes a conflict of a request's error, if that is the result of a lost lock.
    pub fn diagnose(&self, error: io::Error) -> io::Error {
        match error.raw_os_error() == Some(libc::EIO) && self.has_lost_its_lock() {
            true => io::Error::from_raw_os_error(libc::EBADE),
            false => error,
        }
    }

    /// After a conflict: whether it is worth trying again.
    pub fn recover(&self) -> Result<bool, FencingError> {
        if self.has_lost_its_lock() {
            return Err(FencingError::Fenced);
        }
        self.check()?;
        let last = self.renewed.lock().replace(Instant::now());
        let is_due = last.is_none_or(|last| last.elapsed() > RENEWAL_INTERVAL);
        let can = is_due && matches!(self.means, Method::Reservation(_));
        can.then(|| self.renew()).transpose().map(|it| it.is_some())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let Method::Reservation(reservation) = &self.means else {
            return;
        };
        let _turn = self.take_turn();
        if self.options.shared {
            lock::release(self.file());
            if lock::has_another_writer(self.file()) != Some(false) {
                return;
            }
        }
        if let Err(error) = reservation.lock().leave(self.file()) {
            let name = self.device.as_ref().map_or("", |device| &device.name);
            tracing::warn!("{name} may stay reserved for this host, as {error}");
        }
    }
}

fn choose(device: &Device) -> Result<Method, OpenErrorKind> {
    Ok(match &device.reach {
        Reach::Local => Method::None,
        Reach::Lun(lun) => Method::Reservation(Reservation::new(lun).into()),
        Reach::Loop(files) => Method::Backing(Backing::open(SYSFS.as_ref(), files)?),
        Reach::Shared { .. } => check_activation(device).map(|()| Method::Activation)?,
    })
}

fn check_activation(device: &Device) -> Result<(), FencingError> {
    let Reach::Shared { what, volume } = &device.reach else {
        return Ok(());
    };
    match volume {
        Some(volume) => lvmlockd::check_exclusive(Path::new(lvmlockd::SOCKET), volume, what),
        None => Err(FencingError::Unfenced(what.clone())),
    }
}

/// Whether the storage refused a request because of a reservation.
pub(crate) fn is_conflict(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EBADE)
}
