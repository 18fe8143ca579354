//! Answering a client's requests, one after another.

use std::io::{self, Read, Write};
use std::ops::Range;

use zerocopy::IntoBytes;

use crate::handshake::{Context, Terms};
use crate::wire::{self, Extent, Request, chunk, command, error, state, violation};
use crate::{Export, PIECE};

/// How many runs one block status looks at. The client asks again for the rest.
const MAX_RUNS: usize = 16 << 10;
/// The protocol's limit on a string.
const MAX_MESSAGE: usize = 4096;

/// Why a request is not answered as asked.
enum Failure {
    /// The client gets this error and message, and may go on.
    Refused(u32, String),
    Broken(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

struct Replies<'a, W> {
    to: W,
    terms: &'a Terms<'a>,
    cookie: u64,
}

pub fn run(mut from: impl Read, to: impl Write, terms: &Terms<'_>) -> io::Result<()> {
    let (mut replies, mut buffer) = (
        Replies {
            to,
            terms,
            cookie: 0,
        },
        Vec::new(),
    );
    loop {
        let request: Request = wire::receive(&mut from)?;
        if request.magic != wire::REQUEST_MAGIC {
            return Err(violation("sent a damaged request"));
        }
        replies.cookie = request.cookie.get();
        let outcome = match request.command.get() {
            command::DISCONNECT => return Ok(()),
            command::READ => replies.read(&request, &mut buffer),
            command::BLOCK_STATUS => replies.block_status(&request),
            command::FLUSH => Ok(replies.simple(0)?),
            command::WRITE => skip_payload(&mut from, &request).map(|()| Err(read_only()))?,
            command::TRIM | command::WRITE_ZEROES => Err(read_only()),
            _ => Err(invalid("this server doesn't know that command")),
        };
        match outcome {
            Ok(()) => {}
            Err(Failure::Refused(error, message)) => replies.refuse(error, &message)?,
            Err(Failure::Broken(error)) => return Err(error),
        }
        replies.to.flush()?;
    }
}

fn skip_payload(from: &mut impl Read, request: &Request) -> io::Result<()> {
    if request.length.get() > wire::MAX_PAYLOAD {
        return Err(violation("sent a write that is too long"));
    }
    io::copy(&mut from.take(request.length.get().into()), &mut io::sink()).map(drop)
}

impl<W: Write> Replies<'_, W> {
    fn range(&self, request: &Request) -> Result<Range<u64>, Failure> {
        let start = request.offset.get();
        let end = start.checked_add(request.length.get().into());
        let end = end.filter(|&end| start < end && end <= self.terms.export.size());
        (end.map(|end| start..end)).ok_or_else(|| invalid("the range is empty, or past the end"))
    }

    fn read(&mut self, request: &Request, buffer: &mut Vec<u8>) -> Result<(), Failure> {
        let range = self.range(request)?;
        if request.length.get() > wire::MAX_PAYLOAD {
            return Err(invalid("read at most 32 MiB at a time"));
        }
        for offset in range.clone().step_by(PIECE) {
            let length = PIECE.min((range.end - offset) as usize);
            buffer.resize(buffer.len().max(length), 0);
            let (piece, is_first) = (&mut buffer[..length], offset == range.start);
            match (
                self.terms.export.read_at(offset, piece),
                self.terms.is_structured,
            ) {
                // A simple reply has promised its data by now.
                (Err(error), false) if !is_first => return Err(Failure::Broken(error)),
                (Err(error), _) => return Err(unreadable(error)),
                (Ok(()), true) => {
                    let is_last = offset + length as u64 == range.end;
                    self.chunk(chunk::OFFSET_DATA, is_last, &[&offset.to_be_bytes(), piece])?;
                }
                (Ok(()), false) => {
                    if is_first {
                        self.simple(0)?;
                    }
                    self.to.write_all(piece)?;
                }
            }
        }
        Ok(())
    }

    fn block_status(&mut self, request: &Request) -> Result<(), Failure> {
        let (
            range,
            Terms {
                export, contexts, ..
            },
        ) = (self.range(request)?, self.terms);
        if contexts.is_empty() {
            return Err(invalid("choose a metadata context for this export first"));
        }
        let wants_one = request.flags.get() & command::FLAG_REQ_ONE != 0;
        for &context in contexts {
            let extents =
                extents(*export, context, range.clone(), wants_one).map_err(unreadable)?;
            let parts = [&(context as u32).to_be_bytes(), extents.as_bytes()];
            self.chunk(
                chunk::BLOCK_STATUS,
                Some(&context) == contexts.last(),
                &parts,
            )?;
        }
        Ok(())
    }

    fn refuse(&mut self, error: u32, message: &str) -> io::Result<()> {
        if !self.terms.is_structured {
            return self.simple(error);
        }
        let message = &message.as_bytes()[..message.floor_char_boundary(MAX_MESSAGE)];
        let length = (message.len() as u16).to_be_bytes();
        self.chunk(
            chunk::ERROR,
            true,
            &[&error.to_be_bytes(), &length, message],
        )
    }

    fn simple(&mut self, error: u32) -> io::Result<()> {
        let reply = wire::SimpleReply {
            magic: wire::SIMPLE_REPLY_MAGIC.into(),
            error: error.into(),
            cookie: self.cookie.into(),
        };
        self.to.write_all(reply.as_bytes())
    }

    fn chunk(&mut self, kind: u16, is_last: bool, parts: &[&[u8]]) -> io::Result<()> {
        let header = wire::ChunkHeader {
            magic: wire::STRUCTURED_REPLY_MAGIC.into(),
            flags: if is_last { chunk::FLAG_DONE } else { 0 }.into(),
            kind: kind.into(),
            cookie: self.cookie.into(),
            length: (parts.iter().map(|it| it.len() as u32).sum::<u32>()).into(),
        };
        self.to.write_all(header.as_bytes())?;
        parts.iter().try_for_each(|part| self.to.write_all(part))
    }
}

/// Describes the start of `rest`, or all of it. No two neighbours are alike.
fn extents(
    export: &dyn Export,
    context: Context,
    mut rest: Range<u64>,
    wants_one: bool,
) -> io::Result<Vec<Extent>> {
    let mut extents = Vec::<Extent>::new();
    for _ in 0..MAX_RUNS {
        let (run, [clear, set]) = match context {
            Context::Allocation => (
                export.allocation_at(rest.start)?,
                [state::HOLE | state::ZERO, 0],
            ),
            Context::Bitmap => (export.changes_at(rest.start), [0, state::DIRTY]),
        };
        // A request's length has 32 bits.
        let length = run.length.clamp(1, rest.end - rest.start) as u32;
        let state = if run.is_set { set } else { clear };
        match extents.last_mut() {
            Some(last) if last.state == state => last.length += length,
            Some(_) if wants_one => break,
            _ => extents.push(Extent {
                length: length.into(),
                state: state.into(),
            }),
        }
        rest.start += u64::from(length);
        if rest.is_empty() {
            break;
        }
    }
    Ok(extents)
}

fn invalid(message: &str) -> Failure {
    Failure::Refused(error::INVALID, message.into())
}

fn read_only() -> Failure {
    Failure::Refused(error::PERMISSION, "the export is read-only".into())
}

fn unreadable(error: io::Error) -> Failure {
    Failure::Refused(error::IO, error.to_string())
}
