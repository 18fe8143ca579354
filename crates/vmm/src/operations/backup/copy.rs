//! A backup's own thread. It does all the I/O at the destination, and may hang there for good.

use std::env;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender};

use rustix::fs::Advice;
use stent_block::{Backlog, CopyHandle, InstantCopy, Piece, is_zero};
use uuid::Uuid;

use super::capture::{Capture, Home};
use super::checksum::{self, Checksum};
use super::files::{PartialBackup, create_private};
use super::manifest::{FILE_NAME, ListedFile, Manifest};
use super::{Backup, settings};
use crate::progress::Relay;
use crate::{Error, ErrorKind};

pub(super) const FREEZING: &str = "freezing";
/// Dirty pages are written out at this interval, so that the progress is true, and a slow
/// destination is not taken for one that hangs.
const SYNC_INTERVAL: usize = 32 << 20;
/// Runs of zeros of this size become holes.
const HOLE: usize = 4096;
const _: () = assert!(Piece::UNIT.is_multiple_of(checksum::BLOCK as u64));

pub(super) struct Copier {
    pub destination: PathBuf,
    pub home: Option<Home>,
    /// The caller's thread takes the instant when it hears of [`FREEZING`].
    pub ready: Sender<CopyHandle>,
    pub captured: Receiver<(Capture, Backup)>,
}

struct DiskCopy {
    file: File,
    checksum: Checksum,
    is_dirty: bool,
}

impl Copier {
    pub fn run(self, relay: &Relay) -> Result<Backup, Error> {
        let home = self.home.as_ref().map(|it| it.is.as_path());
        let draft = PartialBackup::create(&self.destination, home)?;
        // After the draft, so that the guest is let go before that is removed.
        let copy = InstantCopy::new(Backlog::within(scratch_directory(home)));
        let mut copy = copy.map_err(Error::host("start a thread"))?;
        _ = self.ready.send(copy.handle());
        relay.tell(FREEZING, 0, 0)?;
        let (capture, backup) = self.captured.recv().map_err(|_| Error::ended())?;

        let mut files = copy_disks(&mut copy, &capture, &draft, relay)?;
        let generation_id = Uuid::new_v4();
        let settings = settings::files(&capture, self.home.as_ref(), generation_id)?;
        for (name, bytes) in capture.state_files.iter().chain(&settings) {
            draft.write(name, bytes)?;
            files.push(ListedFile::new(
                name,
                bytes.len() as u64,
                Checksum::of(bytes),
            ));
        }
        // A job that tidies the destination may have removed a file while it was being written.
        for ListedFile { file, .. } in &files {
            let found = draft.path().join(file).metadata();
            found.map_err(|_| {
                source_failed(format_args!("something removed its {file} meanwhile"))
            })?;
        }
        let manifest = Manifest::text(&backup, &capture, generation_id, files);
        draft.write(FILE_NAME, manifest.as_bytes())?;
        let (_, total) = copy.progress();
        draft.publish(|| relay.tell("finishing", total, total))?;
        Ok(backup)
    }
}

/// The VM's directory holds the guest's secrets already, and is the only place that its unit can
/// write. `/tmp` may be memory.
fn scratch_directory(home: Option<&Path>) -> PathBuf {
    let chosen = || env::var_os("TMPDIR").filter(|it| !it.is_empty());
    (home.map(Into::into)).unwrap_or_else(|| chosen().unwrap_or("/var/tmp".into()).into())
}

fn copy_disks(
    copy: &mut InstantCopy,
    capture: &Capture,
    draft: &PartialBackup,
    relay: &Relay,
) -> Result<Vec<ListedFile>, Error> {
    let (unwritten, total) = (|error| draft.explain(&error), capture.bytes());
    let mut targets = Vec::new();
    for disk in &capture.disks {
        relay.tell("copying", 0, total)?;
        targets
            .push(DiskCopy::create(&draft.path().join(&disk.name), disk.size).map_err(unwritten)?);
    }
    let mut unsynced = 0;
    while let Some(piece) = copy.step().map_err(source_failed)? {
        unsynced += targets[piece.disk].write(&piece).map_err(unwritten)?;
        if unsynced >= SYNC_INTERVAL {
            (targets.iter_mut().try_for_each(DiskCopy::sync)).map_err(unwritten)?;
            unsynced = 0;
        }
        let (done, total) = copy.progress();
        relay.tell("copying", done, total)?;
    }
    (targets.iter_mut().try_for_each(DiskCopy::sync)).map_err(unwritten)?;
    let disks = capture.disks.iter().zip(targets);
    let listed =
        disks.map(|(disk, target)| ListedFile::new(&disk.name, disk.size, target.checksum));
    Ok(listed.collect())
}

pub(super) fn source_failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Host, format_args!("no backup was made: {cause}"))
}

impl DiskCopy {
    fn create(path: &Path, size: u64) -> io::Result<Self> {
        let file = create_private(path)?;
        file.set_len(size)?;
        Ok(Self {
            file,
            checksum: Checksum::default(),
            is_dirty: true,
        })
    }

    /// Returns how many bytes were not zeros.
    fn write(&mut self, piece: &Piece<'_>) -> io::Result<usize> {
        self.checksum.add(piece.offset, piece.bytes);
        let are_zero = Vec::from_iter(piece.bytes.chunks(HOLE).map(is_zero));
        let (mut start, mut written) = (0, 0);
        for run in are_zero.chunk_by(bool::eq) {
            let end = piece.bytes.len().min(start + run.len() * HOLE);
            if !run[0] {
                (self.file).write_all_at(&piece.bytes[start..end], piece.offset + start as u64)?;
                (self.is_dirty, written) = (true, written + end - start);
            }
            start = end;
        }
        Ok(written)
    }

    fn sync(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_dirty) {
            self.file.sync_data()?;
            // Nobody is about to read it, and others need the host's memory.
            _ = rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed);
        }
        Ok(())
    }
}
