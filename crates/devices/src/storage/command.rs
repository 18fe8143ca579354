//! From a SCSI command to what its controller must do, past a shared disk's reservations.

use std::io::{self, Read};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use stent_block::{Call, Image, Operation};
use stent_scsi::{Change, Work};

use super::task::Reply;
use super::{Cdb, LockedUnit, Refusal, Sense, Task, Unit};

/// What is left for a controller to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The command is over. These bytes, often none, go to the initiator.
    Reply(Vec<u8>),
    /// The command is over when this has run. It uses `length` bytes of the initiator's buffer.
    Io { operation: Operation, length: u64 },
}

/// The data that comes with a command.
pub trait DataOut: Read {
    /// What is left of it, for another thread to read before the command ends.
    fn rest(&self) -> Box<dyn Read + Send>;
}

impl DataOut for io::Empty {
    fn rest(&self) -> Box<dyn Read + Send> {
        Box::new(io::empty())
    }
}

impl Unit {
    /// Decodes a command. A parameter list is read from `data_out`; the data of a write is not.
    /// An [`Action::Io`] comes with its task.
    pub fn execute(
        &self,
        cdb: &Cdb,
        data_out: &mut dyn DataOut,
    ) -> Result<(Action, Option<Task>), Refusal> {
        let mut inner = self.0.inner.lock();
        let LockedUnit { logic, medium } = &mut *inner;
        let mut task = medium.as_ref().map(|medium| Task::new(self, medium));
        let mut reservations = None;
        if let Some(sharing) = medium.as_ref().and_then(|medium| medium.sharing.as_ref()) {
            if let Some(task) = task.as_mut().filter(|_| cdb.needs_write_access()) {
                task.ticket = Some(sharing.begin_write());
            }
            let reservations = reservations.insert(sharing.reservations()?);
            if !logic.admits(cdb, sharing.initiator(), reservations) {
                return Err(Refusal::Conflict);
            }
        }
        use stent_scsi::Action::{Io, Reply, Work as Later};
        match (logic.execute(cdb, data_out)?, task, reservations) {
            (Reply(data), ..) => Ok((Action::Reply(data), None)),
            (Io { operation, length }, task @ Some(_), _) => {
                Ok((Action::Io { operation, length }, task))
            }
            (Later(Work::Query(query)), _, Some(reservations)) => {
                Ok((Action::Reply(reservations.answer(query)), None))
            }
            (Later(Work::Change(change)), Some(task), _) => {
                let (medium, asked) = (task.medium.clone(), Instant::now());
                Ok(call(task, 0, move |_| {
                    let sharing = medium.sharing.as_ref().ok_or(Sense::INVALID_OPCODE)?;
                    sharing.change(change, asked).map(|()| Vec::new())
                }))
            }
            (Later(Work::Inspect(inspection)), Some(task), _) => {
                let (unit, mut rest) = (self.clone(), data_out.rest());
                Ok(call(task, inspection.data_length(), move |image| {
                    let result = inspection.run(image, &mut rest);
                    Ok(result.unwrap_or_else(|error| Err(unit.fail(&error)))?)
                }))
            }
            // The disk was removed after its controller had found it.
            _ => Err(Sense::LUN_NOT_SUPPORTED.into()),
        }
    }

    /// SCSI's LOGICAL UNIT RESET, which the next command is told of.
    pub fn reset_by_initiator(&self) {
        let medium = {
            let mut inner = self.0.inner.lock();
            inner.logic.reset_by_initiator();
            inner.medium.clone()
        };
        if let Some(sharing) = medium.as_ref().and_then(|medium| medium.sharing.as_ref())
            && sharing
                .reservations()
                .is_ok_and(|it| it.have_legacy_holder())
        {
            // This blocks, but only the reset that breaks a reservation. A failure is logged.
            _ = sharing.change(Change::RESET_UNIT, Instant::now());
        }
    }
}

/// Has the engine run `code` where it may block, for [`Task::finish`] to give its answer.
fn call(
    mut task: Task,
    length: u64,
    code: impl FnOnce(&Image) -> Reply + Send + 'static,
) -> (Action, Option<Task>) {
    let answer = task.answer.insert(Arc::new(OnceLock::new())).clone();
    let operation = Operation::Call(Call::new(move |image| _ = answer.set(code(image))));
    (Action::Io { operation, length }, Some(task))
}
