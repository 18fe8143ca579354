//! A new backup, whose directory has another name until it is whole.

use std::any::Any;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

use jiff::Timestamp;
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;
use uuid::Uuid;

use crate::manifest::{AGE, MAX_DISK_SIZE, VERSION};
use crate::stored::{NewFile, sync_directory};
use crate::{
    Base, Disk, DiskWriter, Error, ErrorKind, ListedFile, MANIFEST, Manifest, Recipients, newest,
};

/// A disk to add to a [`Draft`].
#[derive(Clone, Debug, Default)]
pub struct NewDisk {
    pub serial: String,
    pub source: PathBuf,
    /// A guest is using `source` meanwhile.
    pub is_in_use: bool,
    pub size: u64,
    /// It holds only what has changed since the draft's base.
    pub increment: bool,
    /// A full disk in the clear is qcow2, and not raw. Any disk is restored as qcow2.
    pub qcow2: bool,
    /// Why it is no increment, although one was asked for.
    pub full_because: Option<String>,
}

/// What a backup's maker says of it. None of this is encrypted.
#[derive(Clone, Debug)]
pub struct Facts {
    pub id: Uuid,
    pub vm: Uuid,
    pub time: SystemTime,
    pub consistency: &'static str,
    pub frozen_file_systems: u32,
    pub generation_id: Uuid,
    /// Some of the VM's disks were not chosen.
    pub partial: bool,
    pub notes: Vec<String>,
}

/// Dropping it removes all that was written.
pub struct Draft {
    path: PathBuf,
    destination: PathBuf,
    base: Option<Base>,
    recipients: Option<Recipients>,
    disk_count: usize,
    disks: Vec<Disk>,
    files: Vec<ListedFile>,
    /// A user and a group.
    owner: Option<(u32, u32)>,
    _record: Box<dyn Any + Send>,
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.path);
    }
}

impl Draft {
    /// `destination` is new or empty, and in the same folder as `base`. `record` is given the
    /// draft's path before that exists, and what it returns is dropped once that is gone.
    pub fn create<Record: Send + 'static>(
        destination: &Path,
        base: Option<Base>,
        recipients: Option<Recipients>,
        record: impl FnOnce(&Path) -> Record,
    ) -> Result<Self, Error> {
        let failed = |error| unwritable(destination, &error);
        let destination = path::absolute(destination).map_err(failed)?;
        let is_free = match fs::read_dir(&destination) {
            Ok(mut entries) => entries.next().is_none(),
            Err(_) => fs::symlink_metadata(&destination).is_err(),
        };
        let place = destination.parent().zip(destination.file_name());
        let Some((parent, name)) = place.filter(|_| is_free) else {
            return Err(Error::config(format_args!(
                "{} exists, and a backup replaces nothing; name a new directory",
                destination.display()
            )));
        };
        if let Some(base) = base.as_ref().map(Base::stored) {
            let shown = base.directory.display();
            // A prune couldn't know of an increment elsewhere.
            if parent.canonicalize().map_err(failed)? != base.folder() {
                return Err(Error::config(format_args!(
                    "an increment must lie beside its base, {shown}; name a directory in {}",
                    base.folder().display()
                )));
            }
            if base.manifest.is_encrypted() && recipients.is_none() {
                return Err(Error::config(format_args!(
                    "{shown} is encrypted, and this backup would not be; pass `--encrypt-to`, or \
                     leave out `--base`"
                )));
            }
        }
        let (name, unique) = (name.to_string_lossy(), Uuid::new_v4().as_u64_pair().1);
        let name = &name[..name.floor_char_boundary(100)];
        let path = parent.join(format!(".{name}.partial-{unique:016x}"));
        let record = Box::new(record(&path));
        (DirBuilder::new().mode(0o700).create(&path)).map_err(failed)?;
        Ok(Self {
            path,
            destination,
            base,
            recipients,
            disk_count: 0,
            disks: Vec::new(),
            files: Vec::new(),
            owner: None,
            _record: record,
        })
    }

    /// If root makes the backup, it will belong to whoever owns the `vm`'s directory, as it would if
    /// the VM had made it. Otherwise that user could neither build on it nor prune it.
    pub fn leave_to_owner_of(&mut self, vm: &Path) {
        let found = vm
            .metadata()
            .ok()
            .filter(|it| geteuid().is_root() && it.uid() != 0);
        self.owner = found.map(|it| (it.uid(), it.gid()));
    }

    /// The folder's owner may swap the draft for another directory, so no link is followed.
    fn give_away(&self, (user, group): (u32, u32)) -> io::Result<()> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let directory = rustix::fs::open(&self.path, flags, Mode::empty())?;
        if rustix::fs::fstat(&directory)?.st_uid != 0 {
            return Ok(());
        }
        let files = self.files.iter().map(|it| it.file.as_str());
        let folders = files.clone().filter_map(|it| Some(it.split_once('/')?.0));
        for name in files.chain([MANIFEST]).chain(folders).chain(["."]) {
            let file = rustix::fs::openat(&directory, name, flags, Mode::empty())?;
            // Some file systems have no owners.
            _ = fchown(file, Some(user), Some(group));
        }
        Ok(())
    }

    pub fn base(&self) -> Option<&Base> {
        self.base.as_ref()
    }

    /// Why this disk can't be an increment, as a clause that can follow "because".
    pub fn obstacle(&self, serial: &str, size: u64) -> Option<String> {
        match &self.base {
            Some(base) => base.obstacle(serial, size, self.recipients.as_ref()),
            None => Some("it has no base".into()),
        }
    }

    /// The disks are numbered as they are added. Each goes back to [`Self::finish_disk`].
    pub fn add_disk(&mut self, new: NewDisk) -> Result<DiskWriter, Error> {
        if new.size > MAX_DISK_SIZE {
            return Err(Error::config(format_args!(
                "the disk {} is larger than a backup's 128 TiB; leave it out",
                new.serial
            )));
        }
        let obstacle = new.increment.then(|| self.obstacle(&new.serial, new.size));
        if let Some(why) = obstacle.flatten() {
            return Err(Error::config(format_args!(
                "the disk {} can't be an increment, because {why}; make a full backup",
                new.serial
            )));
        }
        let base = self.base().filter(|_| new.increment).map(Base::stored);
        let backing = base.and_then(|base| base.backing_name(&new.serial));
        let named = |is_qcow2| {
            let format = if is_qcow2 { "qcow2" } else { "raw" };
            format!("disk{}.{format}", self.disk_count)
        };
        let is_qcow2 = new.qcow2 || new.increment || self.recipients.is_some();
        let file = self.stored_name(&named(is_qcow2));
        let path = self.path.join(&file);
        let disk = Disk {
            restores_to: Some(named(new.qcow2)).filter(|it| *it != file),
            file,
            bytes: new.size,
            serial: new.serial,
            source: new.source.to_string_lossy().into(),
            increment: new.increment,
            over: None,
            under_bytes: None,
            full_because: new.full_because,
        };
        self.disk_count += 1;
        let device = |path: &Path| path.metadata().ok().map(|it| it.dev());
        let is_beside_a_guest = new.is_in_use && device(&new.source) == device(&self.path);
        DiskWriter::create(
            &path,
            disk,
            backing,
            self.recipients.as_ref(),
            is_beside_a_guest,
        )
        .map_err(|error| self.explain(&error))
    }

    /// Makes it durable, and returns the length of its file.
    pub fn finish_disk(&mut self, writer: DiskWriter) -> Result<u64, Error> {
        let (disk, file) = writer.finish().map_err(|error| self.explain(&error))?;
        let length = file.bytes;
        self.disks.push(disk);
        self.files.push(file);
        Ok(length)
    }

    fn stored_name(&self, plain: &str) -> String {
        [plain, self.recipients.as_ref().map_or("", |_| AGE)].concat()
    }

    /// Adds a small file, durably. It may be one directory down.
    pub fn write(&mut self, name: &str, contents: &[u8]) -> Result<(), Error> {
        let name = self.stored_name(name);
        let written = match &self.recipients {
            None => self.store(&name, contents),
            Some(recipients) => recipients.encrypt(Vec::new()).and_then(|mut stream| {
                stream.write_all(contents)?;
                self.store(&name, &stream.finish()?)
            }),
        };
        (self.files).push(written.map_err(|error| self.explain(&error))?);
        Ok(())
    }

    fn store(&self, name: &str, contents: &[u8]) -> io::Result<ListedFile> {
        let path = self.path.join(name);
        let parent = path.parent().unwrap_or(&self.path);
        // Never the draft itself: if something has removed that, the disks have gone with it.
        if parent != self.path && !parent.is_dir() {
            DirBuilder::new().mode(0o700).create(parent)?;
        }
        let mut file = NewFile::create(&path, 0)?;
        file.write(0, contents)?;
        let listed = file.finish(name, contents.len() as u64)?;
        sync_directory(parent).map(|()| listed)
    }

    /// Writes the manifest, and gives the directory its name. `is_wanted` is asked before and after
    /// that, as the work may have been given up while this hung.
    pub fn publish<E: From<Error>>(
        self,
        facts: Facts,
        is_wanted: impl Fn() -> Result<(), E>,
    ) -> Result<Manifest, E> {
        let failed = |error| E::from(self.explain(&error));
        let folder = self.path.parent().unwrap_or(&self.path);
        let last = newest(folder, facts.vm)?.map(|it| it.manifest.order());
        let mut manifest = self.manifest(facts);
        manifest.sequence = manifest
            .order()
            .max(last.map_or(0, |it| it.saturating_add(1)));
        let lost = |why| Error::new(ErrorKind::Host, format_args!("no backup was made: {why}"));
        (manifest.check()).map_err(|why| lost(format!("{why}; report this as a bug")))?;
        // A job that tidies the destination may have removed a file while it was being written.
        if let Some(gone) = (self.files.iter()).find(|it| !self.path.join(&it.file).exists()) {
            return Err(lost(format!("something removed its {} meanwhile", gone.file)).into());
        }
        let mut increments = self.disks.iter().filter(|it| it.increment);
        if let Some(why) = increments.find_map(|it| self.obstacle(&it.serial, it.bytes)) {
            return Err(lost(format!("{why}; back the VM up again")).into());
        }
        (self.store(MANIFEST, manifest.text().as_bytes())).map_err(failed)?;
        (self.owner.iter().try_for_each(|&it| self.give_away(it))).map_err(failed)?;
        is_wanted()?;
        // This replaces an empty directory, and nothing else.
        fs::rename(&self.path, &self.destination).map_err(failed)?;
        let synced = sync_directory(folder).map_err(failed);
        (synced.and_then(|()| is_wanted()).map(|()| manifest))
            .inspect_err(|_| _ = fs::rename(&self.destination, &self.path))
    }

    fn manifest(&self, facts: Facts) -> Manifest {
        let is_increment = self.disks.iter().any(|it| it.increment);
        let base = self.base().filter(|_| is_increment);
        Manifest {
            version: VERSION,
            stent_version: env!("CARGO_PKG_VERSION").into(),
            id: Some(facts.id),
            vm: Some(facts.vm),
            base: base.map(|it| it.stored().base_name()),
            taken_at: format!("{:.3}", Timestamp::try_from(facts.time).unwrap_or_default()),
            increments_since_full: base.map_or(0, |it| {
                it.manifest().increments_since_full.saturating_add(1)
            }),
            sequence: 0,
            consistency: facts.consistency.into(),
            frozen_file_systems: facts.frozen_file_systems,
            generation_id: Some(facts.generation_id),
            recipients: (self.recipients.as_ref().map(Recipients::keys)).unwrap_or_default(),
            partial: facts.partial,
            disks: self.disks.clone(),
            files: self.files.clone(),
            notes: facts.notes,
        }
    }

    /// For a failure of a [`DiskWriter`].
    pub fn explain(&self, error: &io::Error) -> Error {
        unwritable(&self.destination, error)
    }
}

fn unwritable(place: &Path, error: &io::Error) -> Error {
    use ErrorKind::{Config, Host};
    use io::ErrorKind::*;
    let (kind, remedy) = match error.kind() {
        NotFound | NotADirectory => (Config, "create its parent first"),
        PermissionDenied | ReadOnlyFilesystem => {
            (Config, "choose a place that the VM's user can write to")
        }
        StorageFull | QuotaExceeded | FileTooLarge => {
            (Host, "choose a place with room for the disks' data")
        }
        _ => (Host, "check that storage, and try again"),
    };
    let place = place.display();
    Error::new(
        kind,
        format_args!("cannot back up to {place}: {error}; {remedy}"),
    )
}
