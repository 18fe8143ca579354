//! Noticing that someone has truncated the reservations file, or put an older copy back.
//!
//! The file can't tell: to an idle VM that was preempted meanwhile, an older copy looks as the file did
//! at its last command. So there are two witnesses outside it. The ledger's canary dies of any
//! truncation, as by `cp`. Against an overwrite in place, each VM marks on the image the latest record
//! that it knows, and looks at the others' marks when its [`LEASE`] has run out. A change is answered
//! only once every lease from before it has.
//!
//! What was in flight can't be known afterwards, so the disk then refuses every command.

use std::io;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use stent_block::Image;

use super::ledger::Record;
use super::{LEDGER_MARKS_END, Sharing, SharingError};

pub(super) const LEASE: Duration = Duration::from_millis(10);
/// The coarse clock may be a tick behind, at 100 Hz or more.
pub(super) const LEASE_AT_MOST: Duration = Duration::from_millis(25);
/// What a VM that has lost the file claims to know, so that the others stop too.
const BEYOND_ANY: u64 = (Image::MARKS - LEDGER_MARKS_END - 1) as u64;

/// The latest record that a VM has read.
#[derive(Debug)]
pub(super) struct Known {
    pub number: u64,
    pub record: Record,
    /// When it last looked at the others' marks.
    checked: Option<Duration>,
    is_lost: bool,
    is_unlinked: bool,
}

impl Known {
    pub fn new(number: u64, record: Record) -> Self {
        Self {
            number,
            record,
            checked: None,
            is_lost: false,
            is_unlinked: false,
        }
    }

    pub fn end_lease(&mut self) {
        self.checked = None;
    }
}

fn mark(number: u64) -> i64 {
    LEDGER_MARKS_END + number.min(BEYOND_ANY) as i64
}

impl Sharing {
    /// Brings `known` up to date. Within a lease, and with no change, it makes no system call.
    pub(super) fn refresh(&self, known: &mut Known) -> Result<(), SharingError> {
        let outcome = match known.is_lost {
            true => Err(SharingError::Overwritten),
            false => self.follow(known),
        };
        match outcome {
            Err(SharingError::Overwritten | SharingError::Damaged) => Err(self.lose(known)),
            outcome => outcome,
        }
    }

    fn follow(&self, known: &mut Known) -> Result<(), SharingError> {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let now = Duration::try_from(now).unwrap_or_default();
        if (known.checked).is_none_or(|then| now.saturating_sub(then) >= self.lease) {
            self.check_witnesses()?;
            known.checked = Some(now);
            if !known.is_unlinked && self.ledger.is_unlinked() {
                known.is_unlinked = true;
                tracing::warn!(
                    "the reservations file of {} has been removed or replaced; its running VMs go on \
                     with the old one and no other can join, so stop them all when you can",
                    self.image.path().display()
                );
            }
        }
        if self.ledger.current() != known.number {
            let (number, record) = self.ledger.read()?;
            if number < known.number {
                return Err(SharingError::Overwritten);
            }
            self.bear_witness(number)?;
            (known.number, known.record) = (number, record);
        }
        // Last, as it vouches for what was read before.
        match self.has_its_seat() && self.ledger.is_intact() {
            true => Ok(()),
            false => Err(SharingError::Overwritten),
        }
    }

    /// Fails if another VM knows a later record than the file has.
    pub(super) fn check_witnesses(&self) -> Result<(), SharingError> {
        let current = self.ledger.current();
        let is_known = self
            .image
            .others_have_mark(mark(current) + 1..Image::MARKS)?;
        // A record is in the file before it is marked.
        match is_known && self.ledger.current() <= current {
            true => Err(SharingError::Overwritten),
            false => Ok(()),
        }
    }

    pub(super) fn bear_witness(&self, number: u64) -> io::Result<()> {
        self.image.set_marks(mark(0)..mark(number) + 1)
    }

    fn lose(&self, known: &mut Known) -> SharingError {
        if !std::mem::replace(&mut known.is_lost, true) {
            tracing::error!(
                "{} refuses all commands from now on, as its reservations file has been truncated, \
                 overwritten or damaged; stop every VM that has the disk, delete that file, and start \
                 them with `serial = \"{}\"` on the disk",
                self.image.path().display(),
                known.record.serial
            );
        }
        _ = self.bear_witness(BEYOND_ANY);
        // Each time, as the copy may have been under way the first time.
        self.ledger.spoil();
        SharingError::Overwritten
    }
}
