//! The control queue: task management, and queries about notifications.
//!
//! The host can't take back I/O that it has started. So an abort or a reset lets the commands
//! before it finish, and is answered after them. It waits for those of every target, because
//! Windows resets only target 0 and then reuses the buffers of all.

use virtio_bindings::virtio_scsi::*;

use super::ControllerContext;
use super::address::{self, Addressee};
use crate::registers::value_of;
use crate::storage::Unit;
use crate::virtio::{Chain, QueueError, Virtqueue};

/// The type, the function, the address and a command's tag.
const TASK_REQUEST_LENGTH: usize = 24;
const TASK_ADDRESS: usize = 8;
/// The type, the address and a set of events.
const NOTIFICATION_REQUEST_LENGTH: usize = 16;
const NOTIFICATION_ADDRESS: usize = 4;
const FUNCTION_COMPLETE: u32 = 0;

#[derive(Default)]
pub(super) struct Control {
    chain: Chain,
    /// The function in `chain`, while it waits at the barrier.
    waiting: Option<TaskManagement>,
}

struct TaskManagement {
    unit_to_reset: Option<Unit>,
}

impl Control {
    /// Takes one step. Returns whether to call again without waiting for a doorbell.
    pub fn advance(
        &mut self,
        queue: &mut Virtqueue,
        context: &ControllerContext,
    ) -> Result<bool, QueueError> {
        if self.waiting.is_some() && !context.barrier.all_have_passed() {
            return Ok(false);
        }
        if let Some(TaskManagement { unit_to_reset }) = self.waiting.take() {
            if let Some(unit) = unit_to_reset {
                unit.reset_by_initiator();
            }
            self.answer(queue, context, &[FUNCTION_COMPLETE as u8])?;
        } else if queue.pop(&mut self.chain)? {
            self.begin(queue, context)?;
        } else {
            return queue.expect_kick();
        }
        Ok(true)
    }

    /// Leaves a waiting function in the queue, to start over when the device next runs.
    pub fn abandon(&mut self, queue: &mut Virtqueue) {
        if self.waiting.take().is_some() {
            queue.put_back(1);
        }
    }

    fn begin(
        &mut self,
        queue: &mut Virtqueue,
        context: &ControllerContext,
    ) -> Result<(), QueueError> {
        let mut request = [0; TASK_REQUEST_LENGTH];
        let length = self.chain.readable.read(&context.memory, 0, &mut request);
        let unit = |at: usize| match address::resolve(&request[at..], &context.units) {
            Addressee::Unit(unit) => Ok(unit.clone()),
            Addressee::MissingLun => Err(VIRTIO_SCSI_S_INCORRECT_LUN),
            Addressee::MissingTarget => Err(VIRTIO_SCSI_S_BAD_TARGET),
        };
        match value_of(&request[..4]) as u32 {
            VIRTIO_SCSI_T_TMF if length == TASK_REQUEST_LENGTH => {
                let code = value_of(&request[4..8]) as u32;
                match unit(TASK_ADDRESS).and_then(|unit| TaskManagement::decode(code, unit)) {
                    Ok(function) => {
                        self.waiting = Some(function);
                        context.barrier.start_round();
                        Ok(())
                    }
                    Err(response) => self.answer(queue, context, &[response as u8]),
                }
            }
            VIRTIO_SCSI_T_AN_QUERY | VIRTIO_SCSI_T_AN_SUBSCRIBE
                if length >= NOTIFICATION_REQUEST_LENGTH =>
            {
                // An empty set of events comes first: drives are polled.
                let response = unit(NOTIFICATION_ADDRESS).err().unwrap_or(VIRTIO_SCSI_S_OK);
                self.answer(queue, context, &[0, 0, 0, 0, response as u8])
            }
            _ => Err(QueueError::Malformed("a short or unknown control request")),
        }
    }

    fn answer(
        &self,
        queue: &mut Virtqueue,
        context: &ControllerContext,
        response: &[u8],
    ) -> Result<(), QueueError> {
        if self.chain.writable.write(&context.memory, 0, response) < response.len() {
            return Err(QueueError::Malformed(
                "a control request with no room for its response",
            ));
        }
        queue.complete(self.chain.head, response.len() as u32)
    }
}

impl TaskManagement {
    fn decode(code: u32, unit: Unit) -> Result<Self, u32> {
        let unit_to_reset = match code {
            VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET | VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET => Some(unit),
            // Past the barrier, there is no task left to abort or to find.
            VIRTIO_SCSI_T_TMF_ABORT_TASK
            | VIRTIO_SCSI_T_TMF_ABORT_TASK_SET
            | VIRTIO_SCSI_T_TMF_CLEAR_TASK_SET
            | VIRTIO_SCSI_T_TMF_QUERY_TASK
            | VIRTIO_SCSI_T_TMF_QUERY_TASK_SET => None,
            _ => return Err(VIRTIO_SCSI_S_FUNCTION_REJECTED),
        };
        Ok(Self { unit_to_reset })
    }
}
