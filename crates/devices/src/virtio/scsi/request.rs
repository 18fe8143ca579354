//! One command, from its chain to its response.
//!
//! The device reads a header and then the data to write. It writes a response and then the data
//! that was read. Descriptor boundaries mean nothing.

use std::borrow::Cow;
use std::io::{self, Read};
use std::ops::Range;

use stent_block::{IoError, Operation, Segment};
use stent_scsi::execute_on_missing_lun;
use virtio_bindings::virtio_scsi::{
    VIRTIO_SCSI_S_BAD_TARGET, VIRTIO_SCSI_S_FAILURE, VIRTIO_SCSI_S_OK, VIRTIO_SCSI_S_OVERRUN,
    VIRTIO_SCSI_S_RESET,
};

use super::ControllerContext;
use super::address::{self, Addressee};
use crate::memory::{Memory, ScatterList};
use crate::storage::{Action, Cdb, DataOut, Refusal, Sense, Task};
use crate::virtio::{Chain, QueueError};

/// The address, a tag, a task attribute, a priority and a reference number precede the CDB.
const HEADER_CDB: usize = 19;

const RESPONSE_SENSE_LENGTH: usize = 0;
const RESPONSE_RESIDUAL: usize = 4;
const RESPONSE_STATUS: usize = 10;
const RESPONSE_CODE: usize = 11;
const RESPONSE_SENSE: usize = 12;

#[derive(Default)]
pub(super) struct Request {
    pub chain: Chain,
    /// Where the data lies in the chain's readable part, and in its writable part.
    data_out: Range<usize>,
    data_in: Range<usize>,
    /// How much of the data the command moves, if it succeeds.
    pub moved: usize,
    task: Option<Task>,
}

pub(super) enum Progress {
    /// The response is written. This many bytes of the chain are used.
    Answered(u32),
    /// Run this on the image of [`Request::task`] with [`Request::segments`], then call
    /// [`Request::finish`].
    Needs(Operation),
}

enum Failure {
    /// The command reached its target, which refused it.
    Refused(Refusal),
    /// A virtio response code.
    Transport(u32),
}

impl Request {
    /// Starts the command in `self.chain`.
    pub fn begin(&mut self, context: &ControllerContext) -> Result<Progress, QueueError> {
        self.find_data(context)?;
        Ok(match self.execute(context) {
            Ok(Some(operation)) => Progress::Needs(operation),
            result => Progress::Answered(self.respond(&context.memory, result.err())),
        })
    }

    /// Responds to it with BUSY instead, and returns how many bytes of the chain are used.
    pub fn turn_away(&mut self, context: &ControllerContext) -> Result<u32, QueueError> {
        self.find_data(context)?;
        Ok(self.respond(&context.memory, Some(Failure::Refused(Refusal::Busy))))
    }

    fn find_data(&mut self, context: &ControllerContext) -> Result<(), QueueError> {
        let header_length = HEADER_CDB + context.config.cdb_size();
        self.data_out = header_length..self.chain.readable.len();
        self.data_in = RESPONSE_SENSE + context.config.sense_size()..self.chain.writable.len();
        self.moved = 0;
        if self.data_in.start > self.data_in.end {
            return Err(QueueError::Malformed(
                "a command with no room for its response",
            ));
        }
        Ok(())
    }

    fn execute(&mut self, context: &ControllerContext) -> Result<Option<Operation>, Failure> {
        let (memory, chain) = (&context.memory, &self.chain);
        let is_bidirectional = !self.data_out.is_empty() && !self.data_in.is_empty();
        if self.data_out.start > self.data_out.end || is_bidirectional {
            return Err(Failure::Transport(VIRTIO_SCSI_S_FAILURE));
        }
        let mut header = [0; HEADER_CDB + Cdb::MAX_LENGTH];
        let length = header.len().min(self.data_out.start);
        chain.readable.read(memory, 0, &mut header[..length]);
        let cdb = Cdb::new(&header[HEADER_CDB..]);

        let mut parameters = Reader {
            list: Cow::Borrowed(&chain.readable),
            memory: Cow::Borrowed(memory),
            offset: self.data_out.start,
        };
        let outcome = match address::resolve(&header, &context.units) {
            Addressee::Unit(unit) => unit.execute(&cdb, &mut parameters),
            Addressee::MissingLun => match execute_on_missing_lun(&cdb) {
                Ok(data) => Ok((Action::Reply(data), None)),
                Err(sense) => Err(sense.into()),
            },
            Addressee::MissingTarget => return Err(Failure::Transport(VIRTIO_SCSI_S_BAD_TARGET)),
        };
        self.moved = parameters.offset - self.data_out.start;

        match outcome.map_err(Failure::Refused)? {
            (Action::Reply(data), _) => self.reply(memory, &data).map(|()| None),
            (Action::Io { operation, length }, task) => {
                let room = match operation {
                    Operation::Read { .. } => self.data_in.len(),
                    _ => self.data_out.len(),
                };
                self.transfer(length as usize, room)?;
                self.task = task;
                Ok(Some(operation))
            }
        }
    }

    fn transfer(&mut self, length: usize, room: usize) -> Result<(), Failure> {
        self.moved += length;
        if length > room {
            return Err(Failure::Transport(VIRTIO_SCSI_S_OVERRUN));
        }
        Ok(())
    }

    fn reply(&mut self, memory: &Memory, data: &[u8]) -> Result<(), Failure> {
        if !data.is_empty() {
            self.transfer(data.len(), self.data_in.len())?;
            self.chain.writable.write(memory, self.data_in.start, data);
        }
        Ok(())
    }

    /// The command's own unit and image, from [`Progress::Needs`] until [`Self::finish`].
    pub fn task(&self) -> &Task {
        self.task.as_ref().expect("an operation comes with a task")
    }

    /// The guest's buffer for `operation`.
    pub fn segments<'a>(
        &'a self,
        memory: &'a Memory,
        operation: &Operation,
    ) -> impl Iterator<Item = Segment> + use<'a> {
        let (list, start, length) = match operation {
            Operation::Read { .. } => (&self.chain.writable, self.data_in.start, self.moved),
            Operation::Write { .. } => (&self.chain.readable, self.data_out.start, self.moved),
            _ => (&self.chain.readable, 0, 0),
        };
        list.segments(memory, start..start + length)
    }

    /// Responds once the operation has run, and returns how many bytes of the chain are used.
    pub fn finish(&mut self, context: &ControllerContext, result: Result<(), IoError>) -> u32 {
        self.mark_dirty(context);
        let answer = self.task.take().map(|task| task.finish(result));
        let failure = answer.and_then(|answer| match answer {
            Ok(data) => self.reply(&context.memory, &data).err(),
            Err(refusal) => Some(Failure::Refused(refusal)),
        });
        self.respond(&context.memory, failure)
    }

    /// Lets go of the unit without responding. The command can then begin again, or be cancelled.
    pub fn put_off(&mut self, context: &ControllerContext) {
        self.mark_dirty(context);
        self.task = None;
    }

    /// Responds to a command that was put off, such that Linux and Windows send it again.
    pub fn cancel(&self, context: &ControllerContext) -> u32 {
        let reset = Failure::Transport(VIRTIO_SCSI_S_RESET);
        self.respond(&context.memory, Some(reset))
    }

    fn mark_dirty(&self, context: &ControllerContext) {
        // A read that failed may have filled part of its buffer.
        let read = self.data_in.start..self.data_in.start + self.moved;
        self.chain.writable.mark_dirty(&context.memory, read);
    }

    fn respond(&self, memory: &Memory, failure: Option<Failure>) -> u32 {
        let mut response = [0; RESPONSE_SENSE + Sense::LENGTH];
        let moved = if failure.is_none() { self.moved } else { 0 };
        let residual = self.data_out.len() + self.data_in.len() - moved;
        response[RESPONSE_RESIDUAL..][..4].copy_from_slice(&saturate(residual).to_le_bytes());
        response[RESPONSE_CODE] = VIRTIO_SCSI_S_OK as u8;
        let length = response.len().min(self.data_in.start);
        match failure {
            None => {}
            Some(Failure::Transport(code)) => response[RESPONSE_CODE] = code as u8,
            Some(Failure::Refused(refusal)) => {
                response[RESPONSE_STATUS] = refusal.status();
                if let Refusal::Check(sense) = refusal {
                    response[RESPONSE_SENSE_LENGTH] = (length - RESPONSE_SENSE) as u8;
                    response[RESPONSE_SENSE..].copy_from_slice(&sense.fixed_format());
                }
            }
        }
        self.chain.writable.write(memory, 0, &response[..length]);
        saturate(self.data_in.start + moved.min(self.data_in.len()))
    }
}

fn saturate(length: usize) -> u32 {
    length.try_into().unwrap_or(u32::MAX)
}

struct Reader<'a> {
    list: Cow<'a, ScatterList>,
    memory: Cow<'a, Memory>,
    offset: usize,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.list.read(&self.memory, self.offset, buffer);
        self.offset += count;
        Ok(count)
    }
}

impl DataOut for Reader<'_> {
    fn rest(&self) -> Box<dyn Read + Send> {
        Box::new(Reader {
            list: Cow::Owned(self.list.as_ref().clone()),
            memory: Cow::Owned(self.memory.as_ref().clone()),
            offset: self.offset,
        })
    }
}
