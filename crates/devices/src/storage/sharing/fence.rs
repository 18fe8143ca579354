//! Waiting until the writes that other VMs have in flight are over.
//!
//! A VM counts a write in its seat before it looks at the reservations, and a preemptor changes the
//! reservations before it looks at the counts. So each write is either refused or waited for. A
//! seat has two counts, and new writes are steered away from the one that is being watched, so
//! that a VM which may go on writing can't hold a fence up.

use std::sync::atomic::Ordering::SeqCst;

use stent_scsi::Initiator;

use super::Sharing;
use super::ledger::SEATS;

/// The counts, by seat and phase, that have not been seen at zero yet.
#[derive(Debug, Default)]
pub(super) struct Fence(Vec<(usize, usize)>);

impl Fence {
    pub fn around(sharing: &Sharing, initiators: &[Initiator]) -> Self {
        let is_theirs = |&seat: &usize| {
            initiators.contains(&Initiator(sharing.ledger.seat(seat).initiator.load(SeqCst)))
        };
        let seats = (0..SEATS).filter(is_theirs);
        Self(seats.flat_map(|seat| [(seat, 0), (seat, 1)]).collect())
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Looks once, and returns whether all the writes are over.
    pub fn is_complete(&mut self, sharing: &Sharing) -> bool {
        self.0.retain(|&(index, phase)| {
            let seat = sharing.ledger.seat(index);
            seat.phase.store(1 - phase as u32, SeqCst);
            // A VM that was killed leaves its counts behind.
            seat.writes[phase].load(SeqCst) != 0 && sharing.is_taken(index).unwrap_or(true)
        });
        self.0.is_empty()
    }
}

/// Which count a write is in.
#[derive(Debug)]
pub(in crate::storage) struct Ticket(usize);

impl Sharing {
    /// Comes before [`Self::reservations`], and needs one [`Self::end_write`].
    pub(in crate::storage) fn begin_write(&self) -> Ticket {
        let seat = self.ledger.seat(self.seat);
        let phase = seat.phase.load(SeqCst) as usize % 2;
        seat.writes[phase].fetch_add(1, SeqCst);
        Ticket(phase)
    }

    pub(in crate::storage) fn end_write(&self, ticket: Ticket) {
        self.ledger.seat(self.seat).writes[ticket.0].fetch_sub(1, SeqCst);
    }
}
