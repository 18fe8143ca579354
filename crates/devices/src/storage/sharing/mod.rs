//! One disk's reservations, between all the VMs on this host that have it.
//!
//! They are kept in a [`ledger`] file that every VM maps, so a command costs a few atomic loads, a
//! write two more atomic operations, and neither a system call of its own. Each VM has a seat in that
//! file, and shows that it is alive by a mark on the image, which the kernel takes back if it dies.

mod error;
mod fence;
mod ledger;
mod mapping;
mod witness;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use stent_block::Image;
use stent_scsi::{Change, Initiator, Refusal, Reservations, Sense};

use crate::LogLimit;
pub use error::SharingError;
use fence::Fence;
pub(super) use fence::Ticket;
use ledger::{Ledger, Record, SEATS};
use witness::Known;

/// How long a change waits for other VMs: less than the 30 s after which guests reset a disk.
const PATIENCE: Duration = Duration::from_secs(20);
/// Nothing tells one process that another has died, so waits poll.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The image's marks are the seats, then hashes of ledgers up to here, then the [`witness`]es.
const LEDGER_MARKS_END: i64 = 1 << 62;

/// How a VM comes to a shared disk.
#[derive(Clone, Copy, Debug)]
pub struct Sharer<'a> {
    /// Lasts as long as the VM does, through restarts and migrations.
    pub name: &'a str,
    /// Names this boot of this host.
    pub boot: &'a str,
    /// Whether it is to take over from a running VM of the same name.
    pub is_incoming: bool,
    /// What the VM's settings call the disk.
    pub serial: Option<&'a str>,
    /// What to call a disk that has no serial yet.
    pub new_serial: &'a str,
}

/// One VM's part in a shared disk.
#[derive(Debug)]
pub struct Sharing {
    image: Image,
    ledger: Ledger,
    initiator: Initiator,
    seat: usize,
    known: Mutex<Known>,
    lease: Duration,
    has_joined: bool,
    /// The ledger's lock does not keep this VM's own threads apart.
    changing: Mutex<()>,
    /// What is left of fences that ran out of time. Until it is complete, every command is busy.
    overdue: Mutex<Fence>,
    is_overdue: AtomicBool,
    patience: Duration,
    log: LogLimit,
}

impl Sharing {
    /// Takes a seat. `file` is the disk's reservations file, open for reading and writing, and
    /// empty if the disk has had none.
    pub fn join(image: &Image, file: File, sharer: Sharer<'_>) -> Result<Self, SharingError> {
        Self::try_join(image, file, sharer).inspect_err(|_| image.clear_marks())
    }

    fn try_join(image: &Image, file: File, sharer: Sharer<'_>) -> Result<Self, SharingError> {
        agree_on_ledger(image, &file, sharer.boot)?;
        let first = Record {
            serial: sharer.serial.unwrap_or(sharer.new_serial).into(),
            boot: sharer.boot.into(),
            reservations: Reservations::default(),
        };
        let deadline = Instant::now() + PATIENCE;
        let mut this = Self {
            image: image.clone(),
            ledger: Ledger::open(file, &first, || has_company(image), deadline)?,
            initiator: Initiator::named(sharer.name),
            seat: 0,
            known: Mutex::new(Known::new(0, first)),
            lease: witness::LEASE,
            has_joined: false,
            changing: Mutex::default(),
            overdue: Mutex::default(),
            is_overdue: AtomicBool::new(false),
            patience: PATIENCE,
            log: LogLimit::default(),
        };
        let lock = this.ledger.lock(deadline)?;
        this.check_witnesses()?;
        let (_, found) = this.ledger.read()?;
        let mut record = found.clone();
        if let Some(serial) = sharer.serial.filter(|&serial| serial != found.serial) {
            if has_company(image)? {
                return Err(SharingError::OtherSerial(found.serial));
            }
            record.serial = serial.into();
        }
        if record.boot != sharer.boot {
            record.boot = sharer.boot.into();
            record.reservations = record.reservations.after_power_loss();
        }
        this.seat = this.take_seat(sharer.is_incoming)?;
        if record != found {
            this.ledger.write(&lock, &record)?;
        }
        let (number, record) = this.ledger.read()?;
        this.bear_witness(number)?;
        drop(lock);
        (*this.known.get_mut(), this.has_joined) = (Known::new(number, record), true);
        Ok(this)
    }

    /// Needs the ledger's lock.
    fn take_seat(&self, is_incoming: bool) -> Result<usize, SharingError> {
        let mut free = None;
        for index in 0..SEATS {
            let is_ours = self.ledger.seat(index).initiator.load(SeqCst) == self.initiator.0;
            if !self.is_taken(index)? {
                free.get_or_insert(index);
            } else if is_ours && !is_incoming {
                return Err(SharingError::Twin);
            }
        }
        let index = free.ok_or(SharingError::Full)?;
        let seat = self.ledger.seat(index);
        seat.writes.iter().for_each(|count| count.store(0, SeqCst));
        seat.initiator.store(self.initiator.0, SeqCst);
        self.image.set_mark(index as i64)?;
        Ok(index)
    }

    fn has_its_seat(&self) -> bool {
        self.ledger.seat(self.seat).initiator.load(SeqCst) == self.initiator.0
    }

    /// Whether another VM, still alive, has this seat.
    fn is_taken(&self, seat: usize) -> io::Result<bool> {
        self.image.others_have_mark(seat as i64..seat as i64 + 1)
    }

    /// The serial that all the disk's VMs show.
    pub fn serial(&self) -> String {
        self.known.lock().record.serial.clone()
    }

    pub(super) fn initiator(&self) -> Initiator {
        self.initiator
    }

    /// The reservations as they are now.
    pub(super) fn reservations(&self) -> Result<MappedMutexGuard<'_, Reservations>, Refusal> {
        if self.is_overdue.load(SeqCst) {
            let mut fence = self.overdue.lock();
            if !fence.is_complete(self) {
                return Err(Refusal::Busy);
            }
            self.is_overdue.store(false, SeqCst);
        }
        let mut known = self.known.lock();
        self.refresh(&mut known).map_err(|it| self.refuse(it))?;
        Ok(MutexGuard::map(known, |known| {
            &mut known.record.reservations
        }))
    }

    /// The record as it is now, whatever the lease.
    fn latest(&self) -> Result<Record, Refusal> {
        let mut known = self.known.lock();
        known.end_lease();
        self.refresh(&mut known).map_err(|it| self.refuse(it))?;
        Ok(known.record.clone())
    }

    /// Makes a change that was `asked` for at that time, and waits for any writes that it aborts.
    pub(super) fn change(&self, change: Change, asked: Instant) -> Result<(), Refusal> {
        let deadline = asked + self.patience;
        let changing = self
            .changing
            .try_lock_until(deadline)
            .ok_or(Refusal::Busy)?;
        let lock = self.ledger.lock(deadline).map_err(|it| self.refuse(it))?;
        let mut record = self.latest()?;
        let (next, aborted) = record.reservations.changed(self.initiator, change)?;
        if next == record.reservations {
            return Ok(());
        }
        record.reservations = next;
        let written = self.ledger.write(&lock, &record);
        self.latest()?;
        drop((lock, changing));
        if has_company(&self.image).unwrap_or(true) {
            thread::sleep(witness::LEASE_AT_MOST);
        }

        let mut fence = Fence::around(self, &aborted);
        while !fence.is_complete(self) {
            if Instant::now() >= deadline {
                return Err(self.leave_overdue(fence));
            }
            thread::sleep(POLL_INTERVAL);
        }
        // The fence has gone by the counts in the file.
        self.latest()?;
        written.map_err(|error| self.refuse(error.into()))
    }

    fn leave_overdue(&self, fence: Fence) -> Refusal {
        if self.log.allows() {
            tracing::warn!(
                "{} is busy until a VM that this one preempted ends its writes; continue or end \
                 any VM that is suspended, and check the host's storage",
                self.image.path().display()
            );
        }
        let mut overdue = self.overdue.lock();
        overdue.extend(fence);
        self.is_overdue.store(true, SeqCst);
        Refusal::Busy
    }

    fn refuse(&self, error: SharingError) -> Refusal {
        if !matches!(error, SharingError::Overwritten) && self.log.allows() {
            let path = self.image.path().display();
            tracing::warn!("cannot use the reservations file of {path}: {error}");
        }
        match error {
            SharingError::Stuck => Refusal::Busy,
            _ => Sense::INTERNAL_FAILURE.into(),
        }
    }

    #[cfg(test)]
    pub(crate) fn with_lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    #[cfg(test)]
    pub(crate) fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        // Even a VM that was idle must not leave an older copy for the next start to trust.
        if self.has_joined {
            _ = self.latest();
        }
        self.image.clear_marks();
    }
}

/// Whether another VM, still alive, has a seat.
fn has_company(image: &Image) -> io::Result<bool> {
    image.others_have_mark(0..SEATS as i64)
}

/// Every VM marks the image with a hash of its host and its ledger. Marking comes before looking,
/// so two that disagree can't both win.
fn agree_on_ledger(image: &Image, file: &File, boot: &str) -> Result<(), SharingError> {
    let metadata = file.metadata()?;
    let name = format!("{boot} {} {}", metadata.dev(), metadata.ino());
    let mark = SEATS as i64 + i64::from(crc32fast::hash(name.as_bytes()));
    image.set_mark(mark)?;
    if image.others_have_mark(SEATS as i64..mark)?
        || image.others_have_mark(mark + 1..LEDGER_MARKS_END)?
    {
        return Err(SharingError::SharedElsewhere);
    }
    Ok(())
}
