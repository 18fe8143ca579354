//! What a command holds while the host works on it.

use std::sync::{Arc, OnceLock};

use stent_block::{Image, IoError};

use super::medium::Medium;
use super::sharing::Ticket;
use super::{Refusal, Unit};

/// A command's reply, or why it has none.
pub(super) type Reply = Result<Vec<u8>, Refusal>;

/// A command's own unit and image, which stay valid whatever is unplugged meanwhile.
///
/// Removing the unit, changing its disc and fencing its initiator all wait until this is dropped.
#[derive(Debug)]
pub struct Task {
    unit: Unit,
    pub(super) medium: Arc<Medium>,
    /// For a write to a shared disk.
    pub(super) ticket: Option<Ticket>,
    /// Where an [`Operation::Call`](stent_block::Operation::Call) leaves its result.
    pub(super) answer: Option<Arc<OnceLock<Reply>>>,
}

impl Task {
    pub(super) fn new(unit: &Unit, medium: &Arc<Medium>) -> Self {
        Self {
            unit: unit.clone(),
            medium: medium.clone(),
            ticket: None,
            answer: None,
        }
    }

    pub fn unit(&self) -> &Unit {
        &self.unit
    }

    pub fn image(&self) -> &Image {
        &self.medium.image
    }

    /// Ends a SCSI command whose operation has run. The bytes, often none, go to the initiator.
    pub fn finish(self, result: Result<(), IoError>) -> Reply {
        result.map_err(|error| self.unit.fail(&error))?;
        match &self.answer {
            None => Ok(Vec::new()),
            Some(answer) => answer.get().cloned().unwrap_or(Err(Refusal::Busy)),
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let (Some(ticket), Some(sharing)) = (self.ticket.take(), &self.medium.sharing) {
            sharing.end_write(ticket);
        }
    }
}
