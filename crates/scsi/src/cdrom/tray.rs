//! The tray, its lock, and the events by which an initiator learns that the disc came or went.

use serde::{Deserialize, Serialize};

use crate::attention::Attentions;
use crate::cdb::put_length;
use crate::{Action, Cdb, Outcome, Sense};

const START: u8 = 0x01;
const LOAD_EJECT: u8 = 0x02;
const POWER_CONDITION: u8 = 0xf0;
const PREVENT: u8 = 0x01;
const PERSISTENT: u8 = 0x02;

const POLLED: u8 = 0x01;
const MEDIA_CLASS: u8 = 4;
const NO_EVENT_AVAILABLE: u8 = 0x80;
const MECHANISM_DOOR_OPEN: u8 = 0x10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tray {
    pub is_open: bool,
    pub is_locked: bool,
    event: MediaEvent,
    /// Follows `event`, as Windows looks at a new disc only after the old one has gone.
    #[serde(default)]
    next_event: MediaEvent,
}

/// The initiator has locked the tray, as it does while it uses the disc.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrayLocked;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum MediaEvent {
    #[default]
    NoChange = 0,
    EjectRequest = 1,
    NewMedia = 2,
    MediaRemoval = 3,
}

impl Tray {
    /// Presses the eject button, which on a locked tray only asks the initiator to let go.
    pub fn press_eject(&mut self) -> Result<(), TrayLocked> {
        if !self.is_locked {
            return Ok(());
        }
        match self.event {
            MediaEvent::NoChange | MediaEvent::EjectRequest => {
                self.event = MediaEvent::EjectRequest
            }
            _ => self.next_event = MediaEvent::EjectRequest,
        }
        Err(TrayLocked)
    }

    pub(super) fn close_after_change(
        &mut self,
        had_disc: bool,
        has_disc: bool,
        attentions: &mut Attentions,
    ) {
        use MediaEvent::{MediaRemoval, NewMedia, NoChange};
        let arrival = if has_disc { NewMedia } else { NoChange };
        (self.event, self.next_event) = match had_disc || self.event == MediaRemoval {
            true => (MediaRemoval, arrival),
            false => (arrival, NoChange),
        };
        (self.is_open, self.is_locked) = (false, false);
        if has_disc {
            attentions.raise(Sense::MEDIUM_MAY_HAVE_CHANGED);
        }
    }

    pub(super) fn start_stop(
        &mut self,
        cdb: &Cdb,
        has_disc: bool,
        attentions: &mut Attentions,
    ) -> Outcome {
        let open = !cdb.has(4, START);
        if cdb.has(4, POWER_CONDITION) || !cdb.has(4, LOAD_EJECT) || open == self.is_open {
            return Ok(Action::DONE);
        }
        if open && self.is_locked {
            return Err(Sense::REMOVAL_PREVENTED);
        }
        (self.is_open, self.next_event) = (open, MediaEvent::NoChange);
        if has_disc && open {
            self.event = MediaEvent::MediaRemoval;
        } else if has_disc {
            self.event = MediaEvent::NewMedia;
            attentions.raise(Sense::MEDIUM_MAY_HAVE_CHANGED);
        }
        Ok(Action::DONE)
    }

    pub(super) fn prevent_allow(&mut self, cdb: &Cdb) -> Action {
        // The persistent lock only disables the eject button, and the host's is not a user's.
        if !cdb.has(4, PERSISTENT) {
            self.is_locked = cdb.has(4, PREVENT);
        }
        Action::DONE
    }

    pub(super) fn event_status(&mut self, cdb: &Cdb, is_ready: bool) -> Outcome {
        if !cdb.has(1, POLLED) {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let allocation_length = cdb.length(7, 2);
        let supported = 1 << MEDIA_CLASS;
        let mut data = vec![0, 0, NO_EVENT_AVAILABLE, supported];
        if cdb.has(4, supported) {
            data[2] = MEDIA_CLASS;
            let is_ready = is_ready && self.event != MediaEvent::MediaRemoval;
            let status = (u8::from(is_ready) << 1) | u8::from(self.is_open);
            // An event is reported only once its code has reached the initiator.
            let is_reported = allocation_length > data.len();
            data.extend([self.event as u8, status, 0, 0]);
            if is_reported {
                self.event = std::mem::take(&mut self.next_event);
            }
        }
        put_length(&mut data, 2);
        Ok(Action::reply(data, allocation_length))
    }

    pub(super) fn mechanism_status(&self, cdb: &Cdb) -> Action {
        let mut data = [0; 8];
        if self.is_open {
            data[1] = MECHANISM_DOOR_OPEN;
        }
        Action::reply(data, cdb.length(8, 2))
    }
}
