//! Writing a snapshot's file. Any of this may hang.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use stent_backup::Recipients;
use stent_devices::state::Saved;

use super::file::{MAGIC, Writer, header, is_encrypted, kind};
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
    pub fn write(
        self,
        output: MemoryFile,
        recipients: Option<&Recipients>,
        relay: &Relay,
    ) -> Result<Snapshot, Error> {
        let (file, failed) = (output.file(), |error| output.failed(error));
        let total = size_of_all(&self.regions);
        if let Some(recipients) = recipients {
            // The header comes first and has the length, and an age file can't be rewritten.
            let (_, length) = self.write_records(io::sink(), None, &output, relay)?;
            let encrypting = recipients.encrypt(file).map_err(failed)?;
            let (encrypting, written) =
                self.write_records(encrypting, Some(length), &output, relay)?;
            if written != length {
                return Err(failed(io::Error::other(
                    "the guest's memory changed meanwhile",
                )));
            }
            encrypting.finish().map_err(failed)?;
        } else {
            let (_, length) = self.write_records(file, None, &output, relay)?;
            file.write_all_at(&header(length), 0).map_err(failed)?;
        }
        file.sync_all().map_err(failed)?;
        disks::let_age(&self.manifest.disks);

        relay.tell("syncing the snapshot", total, total)?;
        Ok(Snapshot {
            path: output.path().into(),
            length: file.metadata().map_err(failed)?.len(),
            file: output.persist(true)?.into(),
            manifest: self.manifest,
            identities: None,
            trusts_disks: false,
        })
    }

    fn write_records<W: Write>(
        &self,
        sink: W,
        length: Option<u64>,
        output: &MemoryFile,
        relay: &Relay,
    ) -> Result<(W, u64), Error> {
        let (total, failed) = (size_of_all(&self.regions), |error| output.failed(error));
        let encoded = Saved::of(&self.manifest).map_err(|error| failed(io::Error::other(error)))?;
        relay.tell(SAVE.step, 0, total)?;
        let mut writer = Writer::new(sink, length).map_err(failed)?;
        (writer.record(kind::MANIFEST, &[&encoded.0])).map_err(failed)?;
        writer.record(kind::STATE, &[&self.state]).map_err(failed)?;
        output.copy(&self.regions, relay, |region, offset, run| {
            pages::write(&mut writer, region, offset, run)
        })?;
        relay.tell("syncing the snapshot", total, total)?;
        writer.finish().map_err(failed)
    }
}

fn may_replace(path: &Path) -> bool {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY | libc::O_NOFOLLOW;
    let old = File::options().read(true).custom_flags(flags).open(path);
    let is_snapshot = |mut old: File| {
        let mut magic = [0; MAGIC.len()];
        let metadata = old.metadata().ok().filter(|metadata| metadata.is_file());
        // Only its name can tell an encrypted one from other age files.
        let is_named = path
            .file_name()
            .is_some_and(|it| it.to_string_lossy().contains(".snapshot"));
        // An empty file is what `mktemp` leaves.
        metadata.is_some_and(|it| {
            it.len() == 0
                || old.read_exact(&mut magic).is_ok() && magic == MAGIC
                || is_named && is_encrypted(&old)
        })
    };
    path.symlink_metadata().is_err() || old.is_ok_and(is_snapshot)
}
