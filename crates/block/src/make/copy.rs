//! Copying a disk's contents. A second thread reads and unpacks ahead of the one that writes.

use std::ops::{ControlFlow, Range};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use crate::host::data_runs;
use crate::{Image, IoError, MakeError};

const CHUNK_SIZE: u64 = 2 << 20;
const CHUNKS_AHEAD: usize = 4;

/// What to do where the source has zeros.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gaps {
    /// The target has them already.
    Skip,
    Zero,
}

/// Part of the disk, and its bytes unless it is unallocated.
type Chunk = (Range<u64>, Vec<u8>);

pub(super) fn copy(
    source: &Image,
    target: &Image,
    gaps: Gaps,
    mut progress: impl FnMut(u64) -> ControlFlow<()>,
) -> Result<(), MakeError> {
    let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
    let (returns, buffers) = mpsc::channel();
    let mut written = 0;
    let close_gap = |gap: Range<u64>| match gaps {
        Gaps::Zero if !gap.is_empty() => target.zero_at(gap),
        _ => Ok(()),
    };
    thread::scope(|scope| {
        let read = move || {
            if let Err(error) = read(source, &sender, &buffers) {
                _ = sender.send(Err(error));
            }
        };
        (thread::Builder::new()
            .name("convert".into())
            .spawn_scoped(scope, read))
        .map_err(|cause| source.failure("start a thread to read", cause))?;
        for chunk in chunks {
            let (range, bytes) = chunk?;
            for data in data_runs(&bytes) {
                let offset = range.start + data.start as u64;
                close_gap(written..offset)?;
                written = offset + data.len() as u64;
                target.write_at(offset, &bytes[data])?;
            }
            if progress(range.end).is_break() {
                return Err(MakeError::Cancelled);
            }
            if !bytes.is_empty() {
                _ = returns.send(bytes);
            }
        }
        Ok(())
    })?;
    close_gap(written..source.size())?;
    Ok(target.flush()?)
}

/// Stops early if nobody is listening.
fn read(
    source: &Image,
    chunks: &SyncSender<Result<Chunk, IoError>>,
    buffers: &Receiver<Vec<u8>>,
) -> Result<(), IoError> {
    let (mut start, mut data_end) = (0, 0);
    while start < source.size() {
        let (mut end, mut bytes) = (start, Vec::new());
        // Finding where data ends can take the host as long as the data is.
        if start >= data_end {
            let extent = source.extent_at(start)?;
            end += extent.length;
            data_end = if extent.allocated { end } else { start };
        }
        if start < data_end {
            // Reading on over a small hole is cheaper than asking where each one is.
            end = (start + 1).next_multiple_of(CHUNK_SIZE).min(source.size());
            bytes = buffers
                .try_recv()
                .unwrap_or_else(|_| vec![0; CHUNK_SIZE as usize]);
            bytes.resize((end - start) as usize, 0);
            source.read_at(start, &mut bytes)?;
        }
        if chunks.send(Ok((start..end, bytes))).is_err() {
            break;
        }
        start = end;
    }
    Ok(())
}
