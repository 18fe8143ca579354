//! Serving an instant over NBD, for a backup product to pull.

use std::io;
use std::ops::ControlFlow;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use stent_block::InstantView;
use stent_host::Listener;
use uuid::Uuid;

use super::base::{self, Basis};
use super::capture::{BackupRequest, Capture, DiskChoice};
use super::served::{ServedDisk, ServedFile};
use super::source::{Access, BackupSource, Subject, source_failed};
use super::{ExportBase, ExportOptions, settings};
use crate::jobs::Callback;
use crate::progress::Relay;
use crate::{Backup, BackupKind, Error, ErrorKind, Export, ExportedFile, Progress, spec};

/// Between the caller's thread and the export's own.
#[derive(Default)]
struct ExportState {
    export: OnceLock<Export>,
    is_ending: AtomicBool,
}

pub(crate) fn serve(
    subject: Subject<'_>,
    socket: &Path,
    options: &ExportOptions,
    ready: impl FnOnce(&Export),
    progress: Callback<'_>,
) -> Result<Backup, Error> {
    let request = BackupRequest {
        noun: "an export",
        place: "a disk of the VM".as_ref(),
        freeze: options.freeze,
        choice: DiskChoice(options.disks.clone()),
    };
    let (shared, mut ready) = (Arc::<ExportState>::default(), Some(ready));
    let server = ExportServer {
        socket: std::path::absolute(socket).unwrap_or_else(|_| socket.into()),
        options: options.clone(),
        shared: shared.clone(),
    };
    let mut attend = |now: Progress| {
        let Some(export) = shared.export.get().filter(|_| now.step == Export::STEP) else {
            return progress(now);
        };
        ready.take().into_iter().for_each(|ready| ready(export));
        // That is how an export ends well, and its last checks may take a while.
        shared.is_ending.fetch_or(progress(now).is_break(), Relaxed);
        ControlFlow::Continue(())
    };
    subject.lend(request, &mut attend, |source, relay| {
        server.run(source, relay)
    })
}

struct ExportServer {
    socket: PathBuf,
    options: ExportOptions,
    shared: Arc<ExportState>,
}

impl ExportServer {
    fn run(self, mut source: BackupSource, relay: &Relay) -> Result<Backup, Error> {
        let unusable = |error| cannot_listen(&self.socket, &error);
        let listener = Listener::unix(&self.socket).map_err(unusable)?;
        let socket = UnixListener::from(listener.socket.try_clone().map_err(unusable)?);
        let (mut backup, was_used, is_partial) =
            source.confined(Access::Serving, |it| self.serve(it, &socket, relay))?;
        if was_used {
            source.record(&mut backup, BackupKind::Export, is_partial);
        }
        Ok(backup)
    }

    /// Also tells whether any client asked about a disk, and whether a disk was not chosen.
    fn serve(
        &self,
        source: &BackupSource,
        socket: &UnixListener,
        relay: &Relay,
    ) -> Result<(Backup, bool, bool), Error> {
        let base = match &self.options.base {
            None => None,
            Some(ExportBase::Point(id)) => Some(Ok(parse_point(id)?)),
            Some(ExportBase::Backup(path)) => {
                Some(base::find(path, source, None)?.and_then(|it| base::point(&it)))
            }
        };
        let view = InstantView::new(source.backlog()).map_err(Error::host("start a thread"))?;
        let capture = source.capture(view.handle(), relay)?;
        let bases = capture
            .disks
            .iter()
            .map(|disk| Basis::of(disk, base.clone()));
        let (bases, requests) = (Vec::from_iter(bases), AtomicU64::new(0));
        view.check().map_err(source_failed)?;

        let disks = capture.disks.iter().zip(bases).enumerate();
        let disks = Vec::from_iter(disks.map(|(index, (disk, basis))| ServedDisk {
            serial: &disk.serial,
            file: format!("disk{index}.raw"),
            size: disk.size,
            view: &view,
            index,
            basis,
            read: AtomicU64::new(0),
            requests: &requests,
        }));
        let files = small_files(&capture, &disks, source)?;
        let (base, total) = (
            base.and_then(Result::ok),
            disks.iter().map(|it| it.size).sum(),
        );
        let outcome = || capture.outcome(base, disks.iter().map(ServedDisk::outcome).collect());
        _ = self
            .shared
            .export
            .set(self.describe(outcome(), &disks, &files));

        let mut exports = Vec::from_iter(disks.iter().map(|it| it as &dyn stent_nbd::Export));
        exports.extend(files.iter().map(|it| it as &dyn stent_nbd::Export));
        let mut latest = (0, Instant::now());
        let mut tick = || -> Result<bool, Error> {
            let read = disks.iter().map(|it| it.read.load(Relaxed)).sum();
            relay.tell(Export::STEP, read, read.max(total))?;
            view.handle()
                .failure()
                .map(source_failed)
                .map_or(Ok(()), Err)?;
            match requests.load(Relaxed) {
                count if count != latest.0 => latest = (count, Instant::now()),
                _ => check_idleness(latest.1.elapsed(), self.options.idle_timeout)?,
            }
            Ok(self.shared.is_ending.load(Relaxed))
        };
        let ended = stent_nbd::serve(socket, &exports, || match tick() {
            Ok(false) => ControlFlow::Continue(()),
            outcome => ControlFlow::Break(outcome),
        });
        ended.map_err(Error::host("serve the export"))??;
        view.check().map_err(source_failed)?;
        Ok((outcome(), requests.load(Relaxed) > 0, capture.is_partial))
    }

    fn describe(&self, backup: Backup, disks: &[ServedDisk<'_>], files: &[ServedFile]) -> Export {
        let disks = disks.iter().map(|disk| ExportedFile {
            name: disk.serial.into(),
            file: disk.file.clone(),
            bytes: disk.size,
            is_disk: true,
            bitmap: stent_nbd::Export::bitmap(disk).map(Into::into),
            no_bitmap_because: match &disk.basis {
                Basis::Changes(_) => None,
                Basis::Full(why) => why.clone().or(Some("no base was named".into())),
            },
        });
        let files = files.iter().map(|file| ExportedFile {
            name: file.name.clone(),
            file: file.name.clone(),
            bytes: file.bytes.len() as u64,
            is_disk: false,
            bitmap: None,
            no_bitmap_because: None,
        });
        Export {
            id: backup.id,
            base: backup.base,
            time: backup.time,
            consistency: backup.consistency,
            socket: self.socket.clone(),
            exports: disks.chain(files).collect(),
            notes: backup.notes,
        }
    }
}

/// With copies of the disks, they make a VM's directory.
fn small_files(
    capture: &Capture,
    disks: &[ServedDisk<'_>],
    source: &BackupSource,
) -> Result<Vec<ServedFile>, Error> {
    let names = Vec::from_iter(disks.iter().map(|disk| disk.file.clone()));
    let settings = settings::files(capture, &names, source.home.as_ref(), Uuid::new_v4())?;
    let files = settings.into_iter().chain(capture.state_files.clone());
    let serve = |(name, mut bytes): (String, Vec<u8>)| {
        // There will be no `backup.json` beside it.
        if name == spec::FILE_NAME {
            bytes.drain(..settings::HEADING.len());
        }
        ServedFile { name, bytes }
    };
    Ok(files.map(serve).collect())
}

fn parse_point(id: &str) -> Result<Uuid, Error> {
    Uuid::try_parse(id).map_err(|_| {
        Error::config(format_args!(
            "the base {id:?} is no id; give that of an earlier export, or a backup's whole path"
        ))
    })
}

/// A forgotten export would keep backups, migrations and a stopped VM's start waiting for good.
fn check_idleness(idle: Duration, limit: Duration) -> Result<(), Error> {
    if idle < limit {
        return Ok(());
    }
    Err(Error::config(format_args!(
        "the export was given up, as no client had used it for {limit:?}; end an export once it \
         has been read, or allow more with `--idle-timeout`"
    )))
}

fn cannot_listen(socket: &Path, error: &io::Error) -> Error {
    let (kind, remedy) = match error.kind() {
        io::ErrorKind::AddrInUse => (ErrorKind::Busy, "name a path that is free"),
        io::ErrorKind::InvalidFilename => (ErrorKind::Config, "keep its path under 108 bytes"),
        _ => (
            ErrorKind::Config,
            "choose a directory that the VM's user can write to",
        ),
    };
    let socket = socket.display();
    Error::new(
        kind,
        format_args!("cannot listen on {socket}: {error}; {remedy}"),
    )
}
