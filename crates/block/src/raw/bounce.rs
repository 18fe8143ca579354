//! Requests that direct I/O can't take as they are, copied through an aligned buffer.
//!
//! Sending them through the page cache instead would be simpler, but a dirty page can then
//! overwrite a neighbouring sector that a direct write changed meanwhile.

use std::cell::RefCell;
use std::io;
use std::ops::Range;

use super::{PAGE_SIZE, RawFile};
use crate::Segment;
use crate::operation::{consume, total_length};

/// The most that is copied at a time.
const CHUNK_SIZE: u64 = 1 << 20;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// A piece of a request, in a buffer that covers whole host blocks.
struct BounceBuffer<'a> {
    offset: u64,
    blocks: &'a mut [u8],
    /// The part of `blocks` that the request covers.
    wanted: Range<usize>,
}

impl RawFile {
    /// # Safety
    ///
    /// As for [`Self::run`].
    pub(super) unsafe fn read_bounced(
        &self,
        offset: u64,
        mut segments: &mut [Segment],
    ) -> io::Result<()> {
        self.for_each_chunk(offset..offset + total_length(segments), |chunk| {
            self.read_bytes(chunk.offset, chunk.blocks)?;
            let mut rest = &chunk.blocks[chunk.wanted];
            consume(&mut segments, rest.len(), |piece| {
                // SAFETY: the caller vouches for the piece, and `rest` is at least as long.
                unsafe { piece.address.copy_from(rest.as_ptr(), piece.length) };
                rest = &rest[piece.length..];
            });
            Ok(())
        })
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    pub(super) unsafe fn write_bounced(
        &self,
        offset: u64,
        mut segments: &mut [Segment],
    ) -> io::Result<()> {
        self.write_chunks(offset..offset + total_length(segments), |buffer| {
            let mut done = 0;
            consume(&mut segments, buffer.len(), |piece| {
                let target = buffer[done..].as_mut_ptr();
                // SAFETY: the caller vouches for the piece, and the pieces add up to `buffer`.
                unsafe { piece.address.copy_to(target, piece.length) };
                done += piece.length;
            });
        })
    }

    pub(super) fn fill(&self, range: &Range<u64>, pattern: &[u8]) -> io::Result<()> {
        let whole_blocks = (range.start | range.end).is_multiple_of(self.block_size());
        let _shared = whole_blocks.then(|| self.rewrite.read());
        let _exclusive = (!whole_blocks).then(|| self.rewrite.write());
        let mut phase = 0;
        self.write_chunks(range.clone(), |mut buffer| {
            if let [byte] = pattern {
                return buffer.fill(*byte);
            }
            while !buffer.is_empty() {
                let (piece, rest) = buffer.split_at_mut(buffer.len().min(pattern.len() - phase));
                piece.copy_from_slice(&pattern[phase..][..piece.len()]);
                (buffer, phase) = (rest, (phase + piece.len()) % pattern.len());
            }
        })
    }

    /// Writes what `produce` supplies, keeping the rest of a partly covered host block.
    fn write_chunks(
        &self,
        range: Range<u64>,
        mut produce: impl FnMut(&mut [u8]),
    ) -> io::Result<()> {
        let block = self.block_size() as usize;
        self.for_each_chunk(range, |chunk| {
            let last = chunk.blocks.len() - block;
            if chunk.wanted.start != 0 {
                self.read_bytes(chunk.offset, &mut chunk.blocks[..block])?;
            }
            if chunk.wanted.end != chunk.blocks.len() {
                self.read_bytes(chunk.offset + last as u64, &mut chunk.blocks[last..])?;
            }
            produce(&mut chunk.blocks[chunk.wanted]);
            // SAFETY: the segment is a live borrow of at least one block.
            unsafe { self.write_aligned(chunk.offset, &mut [chunk.blocks.into()]) }
        })
    }

    fn for_each_chunk(
        &self,
        mut range: Range<u64>,
        mut visit: impl FnMut(BounceBuffer<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let block = self.block_size();
        let alignment = self.direct.map_or(0, |direct| direct.memory).max(PAGE_SIZE);
        BUFFER.with_borrow_mut(|buffer| {
            while !range.is_empty() {
                let offset = range.start - range.start % block;
                let end = range.end.min(offset + CHUNK_SIZE.next_multiple_of(block));
                let length = (end.next_multiple_of(block) - offset) as usize;
                if buffer.len() < length + alignment {
                    buffer.resize(length + alignment, 0);
                }
                let address = buffer.as_ptr().addr();
                let padding = address.next_multiple_of(alignment) - address;
                visit(BounceBuffer {
                    offset,
                    blocks: &mut buffer[padding..][..length],
                    wanted: (range.start - offset) as usize..(end - offset) as usize,
                })?;
                range.start = end;
            }
            Ok(())
        })
    }
}
