//! A backup's own thread. It does all the I/O at the destination, and may hang there for good.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use stent_backup::{DiskWriter, Draft, Facts, MAX_CHAIN, NewDisk, Recipients};
use stent_block::{InstantCopy, Piece, is_zero};
use uuid::Uuid;

use super::base::{self, Basis, Found};
use super::capture::{BackupRequest, DiskChoice};
use super::options::{BackupFormat, BackupOptions};
use super::settings;
use super::source::{Access, BackupSource, Subject, source_failed};
use crate::directory::leftovers::{self, Leftover};
use crate::jobs::Callback;
use crate::progress::{Pacer, Relay};
use crate::{Backup, BackupKind, Consistency, Error, Size};

const COPYING: &str = "copying";
/// Each report wakes the caller's thread, and waits for it.
const REPORT_INTERVAL: Duration = Duration::from_millis(10);
const LEAST_BANDWIDTH: Size = Size::from_bytes(64 << 10);

pub(crate) fn back_up(
    subject: Subject<'_>,
    directory: &Path,
    options: &BackupOptions,
    progress: Callback<'_>,
) -> Result<Backup, Error> {
    check_max_chain(options.max_chain)?;
    let pace = |bandwidth| Pacer::new(bandwidth, LEAST_BANDWIDTH, "a backup");
    let pacer = options.bandwidth.map(pace).transpose()?;
    let keys = Some(&options.encrypt_to).filter(|it| !it.is_empty());
    let recipients = keys.map(Recipients::parse).transpose()?;
    let request = BackupRequest {
        noun: "a backup",
        place: directory,
        freeze: options.freeze,
        choice: DiskChoice(options.disks.clone()),
    };
    let (directory, options) = (directory.to_owned(), options.clone());
    subject.lend(request, progress, move |source, relay| {
        make(source, &directory, &options, recipients, pacer, relay)
    })
}

fn check_max_chain(limit: u32) -> Result<(), Error> {
    match (1..=MAX_CHAIN).contains(&(limit as usize)) {
        true => Ok(()),
        false => Err(Error::config(format_args!(
            "a chain can't be limited to {limit} backups; give `--max-chain` from 1 to {MAX_CHAIN}"
        ))),
    }
}

fn make(
    mut source: BackupSource,
    directory: &Path,
    options: &BackupOptions,
    recipients: Option<Recipients>,
    pacer: Option<Pacer>,
    relay: &Relay,
) -> Result<Backup, Error> {
    let keys = recipients.as_ref();
    let find = |path| source.confined(Access::Reading, |it| base::find(path, it, keys));
    let base = options.base.as_deref().map(find).transpose()?;
    let point = (base.as_ref()).map(|found| {
        let base = found.as_ref().map_err(Clone::clone)?;
        match base.chain_length() {
            length if length < options.max_chain as usize => base::point(base),
            length => Err(format!("a full backup is due after {length} in a row")),
        }
    });
    let (home, mut partial) = (source.directory(), PathBuf::new());
    // Their storage may have been away when the VM started.
    home.into_iter().for_each(leftovers::clear);
    let mut draft = Draft::create(directory, base.and_then(Result::ok), recipients, |path| {
        partial = path.into();
        Leftover::record(home, path)
    })?;
    home.into_iter().for_each(|vm| draft.leave_to_owner_of(vm));
    let (mut backup, facts, total) = source.confined(Access::Writing(&partial), |source| {
        fill(source, &mut draft, point, options, pacer, relay)
    })?;
    let is_partial = facts.partial;
    draft.publish(facts, || relay.tell("finishing", total, total))?;
    let kind = match backup.base {
        Some(_) => BackupKind::Incremental,
        None => BackupKind::Full,
    };
    source.record(&mut backup, kind, is_partial);
    Ok(backup)
}

/// Also gives the progress at its end. The guest is let go before the draft can be removed.
fn fill(
    source: &BackupSource,
    draft: &mut Draft,
    base: Option<Found<Uuid>>,
    options: &BackupOptions,
    pacer: Option<Pacer>,
    relay: &Relay,
) -> Result<(Backup, Facts, u64), Error> {
    let mut copy = InstantCopy::new(source.backlog()).map_err(Error::host("start a thread"))?;
    let capture = source.capture(copy.handle(), relay)?;
    let (mut bases, mut writers) = (Vec::new(), Vec::new());
    for (index, disk) in capture.disks.iter().enumerate() {
        relay.tell(COPYING, 0, 0)?;
        let fit = |point| {
            draft
                .obstacle(&disk.serial, disk.size)
                .map_or(Ok(point), Err)
        };
        let basis = Basis::of(disk, base.clone().map(|it| it.and_then(fit)));
        if let Some(changes) = basis.changes() {
            copy.narrow(index, changes.clone());
        }
        writers.push(draft.add_disk(NewDisk {
            serial: disk.serial.clone(),
            source: disk.source.clone(),
            is_in_use: source.is_running(),
            size: disk.size,
            increment: basis.changes().is_some(),
            qcow2: options.format == BackupFormat::Qcow2,
            full_because: basis.full_because(),
        })?);
        bases.push(basis);
    }
    let copied = copy_disks(&mut copy, &mut writers, draft, pacer, relay)?;
    let names = Vec::from_iter(writers.iter().map(|it| it.name().to_owned()));
    let (_, total) = copy.progress();
    for writer in writers {
        relay.tell(COPYING, total, total)?;
        draft.finish_disk(writer)?;
    }
    let generation_id = Uuid::new_v4();
    let settings = settings::files(&capture, &names, source.home.as_ref(), generation_id)?;
    for (name, bytes) in capture.state_files.iter().chain(&settings) {
        draft.write(name, bytes)?;
    }
    let per_disk = capture.disks.iter().zip(bases).zip(copied);
    let per_disk = per_disk.map(|((it, basis), copied)| basis.outcome(&it.serial, it.size, copied));
    let backup = capture.outcome(base.and_then(Result::ok), per_disk.collect());
    let facts = Facts {
        id: capture.id,
        vm: source.uuid,
        time: backup.time,
        consistency: match backup.consistency {
            Consistency::Crash => "crash",
            Consistency::Frozen => "frozen",
            Consistency::Stopped => "stopped",
        },
        frozen_file_systems: backup.frozen_file_systems,
        generation_id,
        partial: capture.is_partial,
        notes: backup.notes.clone(),
    };
    Ok((backup, facts, total))
}

/// Returns the bytes of each disk that were not zeros.
fn copy_disks(
    copy: &mut InstantCopy,
    writers: &mut [DiskWriter],
    draft: &Draft,
    mut pacer: Option<Pacer>,
    relay: &Relay,
) -> Result<Vec<u64>, Error> {
    let mut copied = vec![0; writers.len()];
    let mut reported = Instant::now();
    while let Some(piece) = copy.step().map_err(source_failed)? {
        let (writer, start) = (&mut writers[piece.disk], piece.offset);
        let written = match (piece.bytes, piece.zeros) {
            ([], 0) => Ok(()),
            ([], zeros) => writer.zero(start..start + zeros),
            (bytes, _) => writer.write(start, bytes),
        };
        written.map_err(|error| draft.explain(&error))?;
        let units = piece.bytes.chunks(Piece::UNIT as usize);
        copied[piece.disk] += units
            .filter(|it| !is_zero(it))
            .map(<[_]>::len)
            .sum::<usize>() as u64;
        let length = piece.bytes.len();
        let mut report = || {
            if reported.elapsed() >= REPORT_INTERVAL {
                let (done, total) = copy.progress();
                relay.tell(COPYING, done, total)?;
                reported = Instant::now();
            }
            Ok(())
        };
        report()?;
        (pacer.iter_mut()).try_for_each(|it| it.spend(length, &mut report))?;
    }
    Ok(copied)
}
