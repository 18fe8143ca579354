//! Writing a snapshot's file. Any of this may hang.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use stent_devices::state::Saved;

use super::file::{MAGIC, Writer, kind};
use super::{Snapshot, SnapshotManifest, disks, pages};
use crate::Error;
use crate::machine::Region;
use crate::operations::memory_file::{MemoryFile, Purpose, size_of_all};
use crate::progress::Relay;

pub(super) const SAVE: Purpose = Purpose {
    verb: "save",
    step: "saving memory",
    check: |path| match may_replace(path) {
        true => Ok(()),
        false => Err(Error::config(format_args!(
            "{} exists and is not a snapshot; name another file",
            path.display()
        ))),
    },
};

pub(super) struct Contents {
    pub manifest: SnapshotManifest,
    pub state: Vec<u8>,
    pub regions: Vec<Region>,
}

impl Contents {
    pub fn write(self, output: MemoryFile, relay: &Relay) -> Result<Snapshot, Error> {
        let (file, failed) = (output.file(), |error| output.failed(error));
        let total = size_of_all(&self.regions);
        let encoded = Saved::of(&self.manifest).map_err(|error| failed(io::Error::other(error)))?;
        relay.tell(SAVE.step, 0, total)?;
        let mut writer = Writer::new(file).map_err(failed)?;
        (writer.record(kind::MANIFEST, &[&encoded.0])).map_err(failed)?;
        writer.record(kind::STATE, &[&self.state]).map_err(failed)?;
        output.copy(&self.regions, relay, |region, offset, run| {
            pages::write(&mut writer, region, offset, run)
        })?;
        relay.tell("syncing the snapshot", total, total)?;
        writer.finish().map_err(failed)?;
        file.sync_all().map_err(failed)?;
        disks::let_age(&self.manifest.disks);

        relay.tell("syncing the snapshot", total, total)?;
        let path = output.path().to_owned();
        Snapshot::from_file(output.persist(true)?, path)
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
