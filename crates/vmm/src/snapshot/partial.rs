//! A snapshot's file, which has another name until it is whole. Any of this may hang.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use stent_devices::state::Saved;
use tempfile::NamedTempFile;
use uuid::Uuid;

use super::file::{MAGIC, Writer, kind};
use super::pages::{Copier, STRETCH};
use super::{Manifest, Snapshot, disks};
use crate::directory::sync_directory_of;
use crate::leftovers::Leftover;
use crate::machine::Region;
use crate::progress::Relay;
use crate::{Error, ErrorKind};

/// So that no one sync takes long enough to pass for a hang.
const SYNC_INTERVAL: usize = 64 << 20;

pub(super) struct Contents {
    pub manifest: Manifest,
    pub state: Vec<u8>,
    pub regions: Vec<Region>,
}

/// Dropping it removes the file.
pub(super) struct Partial {
    file: NamedTempFile,
    path: PathBuf,
    _leftover: Leftover,
}

impl Partial {
    /// Beside `path`, which is absolute. `directory` is the VM's.
    pub fn create(path: PathBuf, directory: Option<&Path>) -> Result<Self, Error> {
        if !may_replace(&path) {
            return Err(Error::config(format_args!(
                "{} exists and is not a snapshot; name another file",
                path.display()
            )));
        }
        let name = format!("stent-{}.partial", Uuid::new_v4().simple());
        let parent = path.parent().unwrap_or(&path);
        let leftover = Leftover::record(directory, &parent.join(&name));
        let mut builder = tempfile::Builder::new();
        let file = builder.prefix(&name).rand_bytes(0).tempfile_in(parent);
        Ok(Self {
            file: file.map_err(|error| unwritable(&path, &error.kind().into()))?,
            path,
            _leftover: leftover,
        })
    }

    pub fn finish(self, contents: Contents, relay: &Relay) -> Result<Snapshot, Error> {
        let failed = |error: io::Error| unwritable(&self.path, &error);
        let (
            file,
            Contents {
                manifest,
                state,
                regions,
            },
        ) = (self.file.as_file(), &contents);
        let total = regions.iter().map(|it| it.memory.size() as u64).sum();
        let encoded = Saved::of(manifest).map_err(|error| failed(io::Error::other(error)))?;
        relay.tell("saving memory", 0, total)?;
        let mut writer = Writer::new(file).map_err(failed)?;
        (writer.record(kind::MANIFEST, &[&encoded.0])).map_err(failed)?;
        writer.record(kind::STATE, &[state]).map_err(failed)?;

        let (mut copier, mut done, mut unsynced) = (Copier::new(), 0, 0);
        for (index, Region { memory, .. }) in (0..).zip(regions) {
            for offset in (0..memory.size()).step_by(STRETCH) {
                relay.tell("saving memory", done + offset as u64, total)?;
                unsynced += (copier.write(&mut writer, (index, memory), offset)).map_err(failed)?;
                if unsynced >= SYNC_INTERVAL {
                    file.sync_data().map_err(failed)?;
                    unsynced = 0;
                }
            }
            done += memory.size() as u64;
        }
        relay.tell("syncing the snapshot", total, total)?;
        writer.finish().map_err(failed)?;
        file.sync_all().map_err(failed)?;
        disks::let_age(&manifest.disks);

        relay.tell("syncing the snapshot", total, total)?;
        let file = self
            .file
            .persist(&self.path)
            .map_err(|it| failed(it.error))?;
        sync_directory_of(&self.path).map_err(failed)?;
        Snapshot::from_file(file, &self.path)
    }
}

fn may_replace(path: &Path) -> bool {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY | libc::O_NOFOLLOW;
    let old = File::options().read(true).custom_flags(flags).open(path);
    let is_snapshot = |mut old: File| {
        let mut magic = [0; MAGIC.len()];
        let metadata = old.metadata().ok().filter(|metadata| metadata.is_file());
        // An empty file is what `mktemp` leaves.
        metadata
            .is_some_and(|it| it.len() == 0 || old.read_exact(&mut magic).is_ok() && magic == MAGIC)
    };
    path.symlink_metadata().is_err() || old.is_ok_and(is_snapshot)
}

pub(super) fn unwritable(path: &Path, error: &io::Error) -> Error {
    use io::ErrorKind::*;
    let (kind, remedy) = match error.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => (ErrorKind::Host, "make room for its memory"),
        NotFound | NotADirectory | InvalidInput | InvalidFilename => {
            (ErrorKind::Config, "check the path")
        }
        PermissionDenied | ReadOnlyFilesystem => (
            ErrorKind::Config,
            "choose a directory that the VM's user may write to",
        ),
        _ => (ErrorKind::Host, "check the host's storage"),
    };
    let path = path.display();
    Error::new(
        kind,
        format_args!("cannot save the VM to {path}: {error}; {remedy}"),
    )
}
