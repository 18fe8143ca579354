//! Unit attentions (SAM-5, 5.14): each fails one command, to tell the initiator of a change.

use serde::{Deserialize, Serialize};

use crate::Sense;

/// Those that are pending, in the order of their telling. None is there twice.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attentions(Vec<Sense>);

impl Attentions {
    pub fn raise(&mut self, sense: Sense) {
        self.0.retain(|&pending| pending != sense);
        match sense {
            Sense::UNIT_WAS_RESET => self.0.insert(0, sense),
            _ => self.0.push(sense),
        }
    }

    pub fn take(&mut self) -> Option<Sense> {
        self.are_pending().then(|| self.0.remove(0))
    }

    pub fn are_pending(&self) -> bool {
        !self.0.is_empty()
    }
}
