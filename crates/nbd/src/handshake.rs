//! The haggling over options, in which a client lists the exports and chooses one.

use std::io::{self, Read, Write};

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

use crate::Export;
use crate::wire::{self, export_flag, handshake_flag, info, option, option_reply, violation};

/// Room for a name and a dozen queries, each as long as a string may be.
const MAX_OPTION_BYTES: u32 = 64 << 10;
/// A client that lists everything sends about three for each export.
const MAX_OPTIONS: usize = 4096;
const PREFERRED_BLOCK: u32 = 64 << 10;
const FLAGS: u16 = export_flag::HAS_FLAGS | export_flag::READ_ONLY | export_flag::CAN_MULTI_CONN;

/// What block status can tell. The number is its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    Allocation = 0,
    Bitmap = 1,
}

/// What a client has agreed on.
pub struct Terms<'a> {
    pub export: &'a dyn Export,
    pub is_structured: bool,
    pub contexts: Vec<Context>,
}

struct Handshake<'a, 'b> {
    exports: &'b [&'a dyn Export],
    is_structured: bool,
    /// They hold only for the export with this index.
    contexts: Option<(usize, Vec<Context>)>,
}

/// The kind of a reply, and its data.
type Reply = (u32, Vec<u8>);

/// Nothing, if the client leaves without an export.
pub fn negotiate<'a>(
    from: &mut impl Read,
    to: &mut impl Write,
    exports: &[&'a dyn Export],
) -> io::Result<Option<Terms<'a>>> {
    let offered = handshake_flag::FIXED_NEWSTYLE | handshake_flag::NO_ZEROES;
    to.write_all(
        &[
            &wire::SERVER_MAGIC[..],
            wire::OPTION_MAGIC,
            &offered.to_be_bytes(),
        ]
        .concat(),
    )?;
    to.flush()?;
    let accepted = wire::receive::<U32>(from)?.get();
    if accepted & !u32::from(offered) != 0 {
        return Err(violation("sent unknown flags"));
    }
    let mut this = Handshake {
        exports,
        is_structured: false,
        contexts: None,
    };
    for _ in 0..MAX_OPTIONS {
        let (option, data) = read_option(from)?;
        if option == option::EXPORT_NAME {
            let index = (this.find(&data)).map_err(|_| violation("named an unknown export"))?;
            to.write_all(&size_and_flags(exports[index]))?;
            if accepted & u32::from(handshake_flag::NO_ZEROES) == 0 {
                to.write_all(&[0; 124])?;
            }
            return to.flush().map(|()| Some(this.terms(index)));
        }
        let mut replies = Vec::new();
        let answer = this.answer(option, Fields(&data), &mut replies);
        let chosen = answer.as_ref().ok().copied().flatten();
        replies.push(answer.err().unwrap_or((option_reply::ACK, Vec::new())));
        let sent = send(to, option, &replies);
        match chosen {
            // It needn't wait for the answer.
            _ if option == option::ABORT => return Ok(None),
            Some(index) => return sent.map(|()| Some(this.terms(index))),
            None => sent?,
        }
    }
    Err(violation("sent too many options"))
}

fn read_option(from: &mut impl Read) -> io::Result<(u32, Vec<u8>)> {
    let header: wire::OptionHeader = wire::receive(from)?;
    if header.magic != *wire::OPTION_MAGIC || header.length.get() > MAX_OPTION_BYTES {
        return Err(violation("sent an option that is damaged or too long"));
    }
    let mut data = vec![0; header.length.get() as usize];
    from.read_exact(&mut data)?;
    Ok((header.option.get(), data))
}

fn send(to: &mut impl Write, option: u32, replies: &[Reply]) -> io::Result<()> {
    for (kind, data) in replies {
        let header = wire::OptionReply {
            magic: wire::OPTION_REPLY_MAGIC.into(),
            option: option.into(),
            kind: (*kind).into(),
            length: (data.len() as u32).into(),
        };
        to.write_all(header.as_bytes())?;
        to.write_all(data)?;
    }
    to.flush()
}

impl<'a> Handshake<'a, '_> {
    /// Gives the export to go on with, if the haggling is over, or the reply that refuses.
    fn answer(
        &mut self,
        option: u32,
        fields: Fields<'_>,
        replies: &mut Vec<Reply>,
    ) -> Result<Option<usize>, Reply> {
        match option {
            option::ABORT => {}
            option::LIST => {
                fields.end()?;
                replies.extend(self.exports.iter().map(|it| listed(*it)));
            }
            option::STRUCTURED_REPLY => self.is_structured = fields.end().map(|()| true)?,
            option::INFO | option::GO => {
                let index = self.describe(fields, replies)?;
                return Ok((option == option::GO).then_some(index));
            }
            option::LIST_META_CONTEXT => _ = self.match_contexts(fields, true, replies)?,
            option::SET_META_CONTEXT => {
                self.contexts = None;
                if !self.is_structured {
                    return Err(invalid("ask for structured replies first"));
                }
                self.contexts = Some(self.match_contexts(fields, false, replies)?);
            }
            _ => return Err((option_reply::UNSUPPORTED, Vec::new())),
        }
        Ok(None)
    }

    fn find(&self, name: &[u8]) -> Result<usize, Reply> {
        let is_meant = |it: &&dyn Export| name.is_empty() || it.name().as_bytes() == name;
        self.exports.iter().position(is_meant).ok_or_else(|| {
            let message = "there is no such export; `nbdinfo --list` shows them";
            (option_reply::UNKNOWN, message.into())
        })
    }

    /// Clients must ignore what they didn't ask for, so each is told everything.
    fn describe(&self, mut fields: Fields<'_>, replies: &mut Vec<Reply>) -> Result<usize, Reply> {
        let name = fields.string()?;
        for _ in 0..fields.take::<U16>()?.get() {
            fields.take::<U16>()?;
        }
        fields.end()?;
        let index = self.find(name)?;
        let export = self.exports[index];
        let blocks = [1, PREFERRED_BLOCK, wire::MAX_PAYLOAD].map(U32::new);
        let facts = [
            (info::NAME, export.name().as_bytes()),
            (info::DESCRIPTION, export.description().as_bytes()),
            (info::BLOCK_SIZE, blocks.as_bytes()),
            (info::EXPORT, &size_and_flags(export)),
        ];
        for (kind, data) in facts {
            replies.push((option_reply::INFO, [&kind.to_be_bytes(), data].concat()));
        }
        Ok(index)
    }

    /// In a listing, no query means every context, and one that ends in a colon all that start so.
    fn match_contexts(
        &self,
        mut fields: Fields<'_>,
        is_listing: bool,
        replies: &mut Vec<Reply>,
    ) -> Result<(usize, Vec<Context>), Reply> {
        let name = fields.string()?;
        let count = fields.take::<U32>()?.get();
        let queries = Result::<Vec<_>, _>::from_iter((0..count).map(|_| fields.string()))?;
        fields.end()?;
        let index = self.find(name)?;
        let bitmap = self.exports[index].bitmap();
        let bitmap = bitmap.map(|name| (Context::Bitmap, format!("qemu:dirty-bitmap:{name}")));
        let mut matched = Vec::new();
        for (context, name) in [(Context::Allocation, "base:allocation".into())]
            .into_iter()
            .chain(bitmap)
        {
            let name = name.as_bytes();
            let covers = |query: &[u8]| query.ends_with(b":") && name.starts_with(query);
            let is_covered = queries.is_empty() || queries.iter().any(|it| covers(it));
            if queries.contains(&name) || is_listing && is_covered {
                let id = if is_listing { 0 } else { context as u32 };
                replies.push((
                    option_reply::META_CONTEXT,
                    [&id.to_be_bytes(), name].concat(),
                ));
                matched.push(context);
            }
        }
        Ok((index, matched))
    }

    fn terms(self, index: usize) -> Terms<'a> {
        let contexts = self.contexts.filter(|it| it.0 == index);
        Terms {
            export: self.exports[index],
            is_structured: self.is_structured,
            contexts: contexts.unwrap_or_default().1,
        }
    }
}

fn size_and_flags(export: &dyn Export) -> Vec<u8> {
    [&export.size().to_be_bytes()[..], &FLAGS.to_be_bytes()].concat()
}

fn listed(export: &dyn Export) -> Reply {
    let (name, description) = (export.name().as_bytes(), export.description().as_bytes());
    let length = (name.len() as u32).to_be_bytes();
    (option_reply::SERVER, [&length, name, description].concat())
}

fn invalid(message: &str) -> Reply {
    (option_reply::INVALID, message.into())
}

/// What is left of an option's data.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take<T: FromBytes>(&mut self) -> Result<T, Reply> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Self::misfit())?;
        self.0 = rest;
        Ok(value)
    }

    fn string(&mut self) -> Result<&'a [u8], Reply> {
        let length = self.take::<U32>()?.get() as usize;
        self.0.split_off(..length).ok_or_else(Self::misfit)
    }

    fn end(self) -> Result<(), Reply> {
        self.0.is_empty().then_some(()).ok_or_else(Self::misfit)
    }

    fn misfit() -> Reply {
        invalid("the option's length doesn't fit its fields")
    }
}
