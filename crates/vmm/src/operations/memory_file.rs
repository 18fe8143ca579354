//! A file for a guest's memory, which has another name until it is whole. Any of this may hang.

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use stent_devices::memory::{HostMemory, PAGE_SIZE, PageMap};
use tempfile::NamedTempFile;
use uuid::Uuid;

use crate::directory::leftovers::Leftover;
use crate::files::sync_directory_of;
use crate::machine::Region;
use crate::progress::{self, Relay};
use crate::{Error, ErrorKind, Progress, Vm};

/// How long the file's storage may be silent. It is within the time that guests give their own disks.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);
/// So that no one sync takes long enough to pass for a hang.
const SYNC_INTERVAL: usize = 64 << 20;
/// Small enough to stay in the cache from its copying to its writing. A word of a bitmap covers it.
const PIECE: usize = u64::BITS as usize * PAGE_SIZE;
const STRETCH: usize = 64 * PIECE;

/// What a file is for.
pub(crate) struct Purpose {
    /// As in "cannot save the VM".
    pub verb: &'static str,
    /// As in [`Progress::step`].
    pub step: &'static str,
    /// Refuses to replace what is at the path.
    pub check: fn(&Path) -> Result<(), Error>,
}

impl Purpose {
    pub fn unwritable(&self, path: &Path, error: &io::Error) -> Error {
        use io::ErrorKind::*;
        let (kind, remedy) = match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => {
                (ErrorKind::Host, "make room for its memory")
            }
            NotFound | NotADirectory => (
                ErrorKind::Config,
                "check the path, and create its directory first",
            ),
            InvalidInput | InvalidFilename => (ErrorKind::Config, "check the path"),
            AlreadyExists => (ErrorKind::Config, "name another file"),
            PermissionDenied | ReadOnlyFilesystem => (
                ErrorKind::Config,
                "choose a directory that the VM's user may write to",
            ),
            _ => (ErrorKind::Host, "check the host's storage"),
        };
        let (verb, path) = (self.verb, path.display());
        Error::new(
            kind,
            format_args!("cannot {verb} the VM to {path}: {error}; {remedy}"),
        )
    }
}

/// Only its owner can read it. Dropping it removes the file.
pub(crate) struct MemoryFile {
    file: NamedTempFile,
    path: PathBuf,
    purpose: &'static Purpose,
    _leftover: Leftover,
}

impl MemoryFile {
    /// Call it while the guest still runs, so that storage which hangs already costs it nothing.
    pub fn create(
        vm: &Vm,
        path: &Path,
        purpose: &'static Purpose,
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Self, Error> {
        let path = path::absolute(path).map_err(|error| purpose.unwritable(path, &error))?;
        let (place, directory) = (path.clone(), vm.directory().map(Path::to_owned));
        let create = move |_: &Relay| Self::beside(place, directory.as_deref(), purpose);
        write_unless(|| vm.is_ending(), &path, progress, create)
    }

    /// `directory` is the VM's.
    fn beside(
        path: PathBuf,
        directory: Option<&Path>,
        purpose: &'static Purpose,
    ) -> Result<Self, Error> {
        (purpose.check)(&path)?;
        let name = format!("stent-{}.partial", Uuid::new_v4().simple());
        let parent = path.parent().unwrap_or(&path);
        let leftover = Leftover::record(directory, &parent.join(&name));
        let mut builder = tempfile::Builder::new();
        let file = builder.prefix(&name).rand_bytes(0).tempfile_in(parent);
        Ok(Self {
            file: file.map_err(|error| purpose.unwritable(&path, &error.kind().into()))?,
            path,
            purpose,
            _leftover: leftover,
        })
    }

    /// The name that it will have, which is absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub fn failed(&self, error: io::Error) -> Error {
        self.purpose.unwritable(&self.path, &error)
    }

    /// Has `write` store each run of pages that are not all zeros, given its region's index and
    /// its offset there. Pages that the guest has never touched are not read.
    pub fn copy(
        &self,
        regions: &[Region],
        relay: &Relay,
        mut write: impl FnMut(usize, usize, &[u8]) -> io::Result<()>,
    ) -> Result<(), Error> {
        let failed = |error| self.failed(error);
        let (mut map, mut buffer) = (PageMap::open(), vec![0; PIECE]);
        let (total, mut done, mut unsynced) = (size_of_all(regions), 0, 0);
        for (index, Region { memory, .. }) in regions.iter().enumerate() {
            for offset in (0..memory.size()).step_by(STRETCH) {
                relay.tell(self.purpose.step, done + offset as u64, total)?;
                let mut touched = [u64::MAX; STRETCH / PIECE];
                map.keep_touched(memory, offset / PAGE_SIZE, &mut touched);
                let pieces = (offset..memory.size()).step_by(PIECE).zip(touched);
                for (offset, _) in pieces.filter(|&(_, pages)| pages != 0) {
                    let write = |offset, run: &[u8]| write(index, offset, run);
                    copy_piece(memory, offset, &mut buffer, write).map_err(failed)?;
                    unsynced += PIECE;
                }
                if unsynced >= SYNC_INTERVAL {
                    self.file().sync_data().map_err(failed)?;
                    unsynced = 0;
                }
            }
            done += memory.size() as u64;
        }
        Ok(())
    }

    /// Gives a file that has been synced its name, durably.
    pub fn persist(self, may_replace: bool) -> Result<File, Error> {
        let failed = |error| self.purpose.unwritable(&self.path, &error);
        let file = match may_replace {
            true => self.file.persist(&self.path),
            false => self.file.persist_noclobber(&self.path),
        };
        let file = file.map_err(|it| failed(it.error))?;
        sync_directory_of(&self.path).map_err(failed)?;
        Ok(file)
    }
}

/// Does `work` on the file at `path`, and gives it up if that hangs or the VM `is_ending`.
pub(crate) fn write_unless<T: Send + 'static>(
    is_ending: impl Fn() -> bool,
    path: &Path,
    progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    work: impl FnOnce(&Relay) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let mut tell = |now| match is_ending() || progress(now).is_break() || is_ending() {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    };
    let outcome = progress::detached(path, PATIENCE, &mut tell, work);
    outcome.map_err(|error| if is_ending() { Error::ended() } else { error })
}

pub(crate) fn size_of_all(regions: &[Region]) -> u64 {
    regions.iter().map(|it| it.memory.size() as u64).sum()
}

fn copy_piece(
    memory: &HostMemory,
    offset: usize,
    buffer: &mut [u8],
    mut write: impl FnMut(usize, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
    let source = memory.bytes().offset(offset).map_err(io::Error::other)?;
    let length = source.copy_to(buffer);
    let is_used: Vec<_> = (buffer[..length].chunks(PAGE_SIZE).map(|page| page != ZEROS)).collect();
    let mut start = 0;
    for run in is_used.chunk_by(|first, second| first == second) {
        let end = length.min(start + run.len() * PAGE_SIZE);
        if run[0] {
            write(offset + start, &buffer[start..end])?;
        }
        start = end;
    }
    Ok(())
}
