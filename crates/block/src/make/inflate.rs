//! Unpacking a stream's grains on several threads, as one inflates far slower than storage reads.

use std::io::Read;
use std::num::NonZero;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use flate2::Decompress;
use parking_lot::Mutex;

use crate::host::data_runs;
use crate::mapped::inflate;
use crate::vmdk::GrainStream;
use crate::{Format, Image, MakeError, OpenError, OpenErrorKind};

/// Of the disk.
const BATCH_SIZE: u64 = 2 << 20;
const MAX_THREADS: usize = 8;

#[derive(Default)]
struct Batch {
    packed: Vec<u8>,
    /// Each one's offset on the disk, and its part of `packed`.
    grains: Vec<(u64, Range<usize>)>,
}

pub(super) fn copy(
    mut stream: GrainStream<impl Read>,
    source: &Path,
    target: &Image,
) -> Result<(), MakeError> {
    let threads = MAX_THREADS.min(thread::available_parallelism().map_or(1, NonZero::get));
    let grain_size = stream.layout.cluster_size;
    let has_failed = &AtomicBool::new(false);
    thread::scope(|scope| {
        let (sender, batches) = mpsc::sync_channel(threads);
        let mut workers = Vec::new();
        // The last worker to end takes the receiver along, so that no send waits for ever.
        for batches in std::iter::repeat_n(Arc::new(Mutex::new(batches)), threads) {
            let work = move || {
                let outcome = unpack(&batches, grain_size as usize, source, target);
                outcome.inspect_err(|_| has_failed.store(true, Ordering::Relaxed))
            };
            let worker = (thread::Builder::new().name("convert".into())).spawn_scoped(scope, work);
            workers.push(worker.map_err(|cause| target.failure("start a thread for", cause))?);
        }
        let mut has_more = true;
        while has_more && !has_failed.load(Ordering::Relaxed) {
            let mut batch = Batch::default();
            while has_more && (batch.grains.len() as u64) < BATCH_SIZE / grain_size {
                let start = batch.packed.len();
                let next = stream.next_grain(&mut batch.packed);
                match next.map_err(|kind| OpenError::new(source, kind))? {
                    Some(offset) => batch.grains.push((offset, start..batch.packed.len())),
                    None => has_more = false,
                }
            }
            has_more &= sender.send(batch).is_ok();
        }
        drop(sender);
        workers.into_iter().try_for_each(|worker| {
            (worker.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })?;
    Ok(target.flush()?)
}

fn unpack(
    batches: &Mutex<Receiver<Batch>>,
    grain_size: usize,
    source: &Path,
    target: &Image,
) -> Result<(), MakeError> {
    let (mut inflater, mut buffer) = (Decompress::new(true), vec![0; BATCH_SIZE as usize]);
    let next = || batches.lock().recv().ok();
    while let Some(Batch { packed, grains }) = next() {
        // Neighbours go out in one write.
        for run in grains.chunk_by(|one, next| one.0 + grain_size as u64 == next.0) {
            let mut length = 0;
            for ((offset, range), grain) in run.iter().zip(buffer.chunks_mut(grain_size)) {
                let needed = (target.size() - offset).min(grain_size as u64);
                let unpacked = inflate(&mut inflater, &packed[range.clone()], grain, true);
                if unpacked.is_none_or(|count| count < needed) {
                    let kind = OpenErrorKind::Damaged {
                        format: Format::Vmdk,
                        reason: format!("the compressed data for byte {offset} is invalid"),
                    };
                    return Err(OpenError::new(source, kind).into());
                }
                length += needed as usize;
            }
            for data in data_runs(&buffer[..length]) {
                target.write_at(run[0].0 + data.start as u64, &buffer[data])?;
            }
        }
    }
    Ok(())
}
