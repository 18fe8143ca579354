//! Writing a snapshot, on the supervisor's thread.

use std::fs::File;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use stent_devices::state::Saved;
use tempfile::NamedTempFile;
use uuid::Uuid;

use super::file::{MAGIC, Writer, kind};
use super::{Manifest, REPORT_EVERY, Snapshot, disks, pages};
use crate::directory::{SavedGuest, sync_directory_of};
use crate::machine::Machine;
use crate::progress::{self, Relay};
use crate::vcpu::Halt;
use crate::{Error, ErrorKind, Pause, Progress, Vm};

/// What a VM does once it has been saved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AfterSave {
    /// It ends with [`Exit::Saved`](crate::Exit::Saved), and its disks stay as the snapshot needs
    /// them.
    #[default]
    Stop,
    /// It runs on, or stays paused if it was. Once it has written to a disk, the snapshot needs a
    /// copy of that disk from before.
    Continue,
}

impl Vm {
    /// Pauses the guest and writes all of it but its disks to a file that only this user can read.
    /// An earlier snapshot at `path` is replaced at the end, and no other file ever is.
    ///
    /// After an error the VM is as it was. It waits for each call of `progress`, which must
    /// therefore ask nothing of it.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        after: AfterSave,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Snapshot, Error> {
        self.refuse_vhost_user("saved")?;
        let _turn = self.long_work.begin("a save")?;
        let path = path.as_ref();
        let job = Job {
            path: std::path::absolute(path).map_err(|error| unwritable(path, &error))?,
            directory: self.directory().map(Into::into),
            after,
        };
        let ask = |relay| self.ask(move |machine| job.run(machine, &relay));
        let snapshot = progress::relay(&mut progress, ask)?;
        if after == AfterSave::Stop {
            self.wait()?;
        }
        Ok(snapshot)
    }
}

struct Job {
    path: PathBuf,
    directory: Option<PathBuf>,
    after: AfterSave,
}

impl Job {
    fn run(&self, machine: &mut Machine, relay: &Relay) -> Result<Snapshot, Error> {
        let partial = self.create()?;
        let earlier = machine.paused();
        machine.pause(earlier.clone().unwrap_or(Pause::Saving))?;
        let outcome = self.write(machine, partial, relay);
        if outcome.is_ok() && self.after == AfterSave::Stop {
            machine.halter().halt(Halt::Saved);
        } else if earlier.is_none() {
            machine.resume();
        }
        outcome
    }

    /// A file beside the final one, which goes when it is dropped.
    fn create(&self) -> Result<NamedTempFile, Error> {
        let mut magic = [0; MAGIC.len()];
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY | libc::O_NOFOLLOW;
        let old = File::options()
            .read(true)
            .custom_flags(flags)
            .open(&self.path);
        let is_snapshot = |mut old: File| {
            let metadata = old.metadata().ok().filter(|metadata| metadata.is_file());
            // An empty file is what `mktemp` leaves.
            metadata.is_some_and(|it| {
                it.len() == 0 || old.read_exact(&mut magic).is_ok() && magic == MAGIC
            })
        };
        if self.path.symlink_metadata().is_ok() && !old.is_ok_and(is_snapshot) {
            return Err(Error::config(format_args!(
                "{} exists and is not a snapshot; name another file",
                self.path.display()
            )));
        }
        let mut builder = tempfile::Builder::new();
        let partial = builder
            .prefix("stent-")
            .suffix(".partial")
            .tempfile_in(self.path.parent().unwrap_or(&self.path));
        partial.map_err(|error| unwritable(&self.path, &error.kind().into()))
    }

    fn write(
        &self,
        machine: &mut Machine,
        partial: NamedTempFile,
        relay: &Relay,
    ) -> Result<Snapshot, Error> {
        let failed = |error: io::Error| unwritable(&self.path, &error);
        let regions = machine.regions();
        let total = regions.iter().map(|it| it.memory.size() as u64).sum();
        let tell = |machine: &Machine, step, done| match machine.outcome() {
            Some(_) => Err(Error::ended()),
            None => relay.tell(step, done, total),
        };
        tell(machine, "flushing the disks", 0)?;
        let state = machine.capture()?;
        let manifest = Manifest {
            id: Uuid::new_v4().into_bytes(),
            release: env!("CARGO_PKG_VERSION").into(),
            since_1970: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            blueprint: machine.blueprint(),
            disks: disks::settle(machine)?,
        };
        let encoded = Saved::of(&manifest).map_err(|error| failed(io::Error::other(error)))?;
        let mut writer = Writer::new(partial.as_file()).map_err(failed)?;
        writer
            .record(kind::MANIFEST, &[&encoded.0])
            .map_err(failed)?;
        writer.record(kind::STATE, &[&state]).map_err(failed)?;

        let (mut done, mut buffer) = (0, vec![0; pages::PIECE]);
        for (index, region) in (0..).zip(&regions) {
            for offset in (0..region.memory.size()).step_by(pages::PIECE) {
                if (offset as u64).is_multiple_of(REPORT_EVERY) {
                    tell(machine, "saving memory", done + offset as u64)?;
                }
                let source = (index, &*region.memory);
                pages::write(&mut writer, source, offset, &mut buffer).map_err(failed)?;
            }
            done += region.memory.size() as u64;
        }
        tell(machine, "syncing the snapshot", total)?;
        writer.finish().map_err(failed)?;
        partial.as_file().sync_all().map_err(failed)?;
        disks::let_age(&manifest.disks);

        tell(machine, "syncing the snapshot", total)?;
        let file = partial.persist(&self.path).map_err(|it| failed(it.error))?;
        sync_directory_of(&self.path).map_err(failed)?;
        if let (AfterSave::Stop, Some(directory)) = (self.after, machine.directory()) {
            let saved = SavedGuest::new(&self.path, manifest.id, &directory.path());
            saved.write(&directory.path()).map_err(failed)?;
        }
        Snapshot::from_file(file, &self.path)
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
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
