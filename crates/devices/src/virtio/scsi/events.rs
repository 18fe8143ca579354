//! The event queue, on which the driver hears that a unit came, went or grew (Virtio 1.2, 5.6.6.3).
//!
//! An event waits for a buffer, so a driver that is slow to return them misses nothing.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_scsi::*;

use super::ControllerContext;
use crate::storage::Sense;
use crate::virtio::{Chain, QueueError, Virtqueue};

pub(super) const FEATURES: u64 = 1 << VIRTIO_SCSI_F_HOTPLUG | 1 << VIRTIO_SCSI_F_CHANGE;
/// The kind of event, the address and the reason.
pub(super) const EVENT_LENGTH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Event {
    Added(u8),
    Removed(u8),
    Grown(u8),
    /// There were too many, so the driver must look at every target.
    Missed,
}

impl Event {
    fn is_wanted(self, features: u64) -> bool {
        let feature = match self {
            Self::Grown(_) => VIRTIO_SCSI_F_CHANGE,
            _ => VIRTIO_SCSI_F_HOTPLUG,
        };
        features & 1 << feature != 0
    }

    fn encode(self) -> [u8; EVENT_LENGTH] {
        const RESET: u32 = VIRTIO_SCSI_T_TRANSPORT_RESET;
        let grown = Sense::CAPACITY_CHANGED;
        let (kind, target, reason) = match self {
            Self::Added(target) => (RESET, target, VIRTIO_SCSI_EVT_RESET_RESCAN),
            Self::Removed(target) => (RESET, target, VIRTIO_SCSI_EVT_RESET_REMOVED),
            Self::Grown(target) => {
                let reason = u16::from_le_bytes([grown.code, grown.qualifier]);
                (VIRTIO_SCSI_T_PARAM_CHANGE, target, reason.into())
            }
            // Linux looks again for the flag, and Windows only for the event under it.
            Self::Missed => {
                let kind = RESET | VIRTIO_SCSI_T_EVENTS_MISSED;
                (kind, 0, VIRTIO_SCSI_EVT_RESET_RESCAN)
            }
        };
        let mut bytes = [0; EVENT_LENGTH];
        bytes[..4].copy_from_slice(&kind.to_le_bytes());
        // Linux reads the LUN as a plain number here, so it has no addressing method.
        bytes[4..6].copy_from_slice(&[1, target]);
        bytes[12..].copy_from_slice(&reason.to_le_bytes());
        bytes
    }
}

/// Delivers one event. Returns whether to call again without waiting for a doorbell.
pub(super) fn deliver(
    queue: &mut Virtqueue,
    context: &ControllerContext,
    features: u64,
) -> Result<bool, QueueError> {
    let mut events = context.units.targets.events();
    events.retain(|event| event.is_wanted(features));
    let Some(event) = events.front() else {
        return Ok(false);
    };
    let mut chain = Chain::default();
    if !queue.pop(&mut chain)? {
        return queue.expect_kick();
    }
    if chain.writable.write(&context.memory, 0, &event.encode()) < EVENT_LENGTH {
        return Err(QueueError::Malformed("too short a buffer for an event"));
    }
    events.pop_front();
    queue.complete(chain.head, EVENT_LENGTH as u32)?;
    Ok(true)
}
