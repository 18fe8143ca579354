//! Keeping writers from an image that linked clones read, even while they are stopped.
//!
//! Each clone has a record in `IMAGE.clones/`, and a hard link to that beside its overlay, as
//! `OVERLAY.base`. So the count of links follows a clone through `mv`, and falls with `rm -r`. A
//! clone on another file system has a copy instead, which is looked for.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::Builder;
use uuid::Uuid;

use crate::{Image, OpenErrorKind};

const VERSION: u32 = 1;
const RECORDS: &str = "clones";
const RECORD: &str = "json";
const LINK: &str = "base";
const SIZE_LIMIT: u64 = 64 << 10;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Record {
    version: u32,
    id: String,
    base: PathBuf,
    /// The base's inode and its time of last change, which outlast its name.
    file: (u64, i64, i64),
    overlay: PathBuf,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    elsewhere: Option<Place>,
}

/// The file system of an overlay, if it is not its base's.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Place {
    host: String,
    mount: PathBuf,
}

/// An overlay that depends on an image, or that may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkedClone {
    /// Where it was last seen, unless its record can't be read.
    pub overlay: Option<PathBuf>,
    /// If not, it has moved, or it can't be seen from here.
    pub is_there: bool,
    pub record: PathBuf,
}

impl LinkedClone {
    /// Those of the image at `base`, in the order of their paths.
    pub fn all(base: &Path) -> io::Result<Vec<Self>> {
        let base = base.canonicalize()?;
        clones_of(&base, &base.metadata()?)
    }

    /// Removes the records of those that have been deleted, and tells where one was.
    pub fn forget_the_gone(base: &Path) -> Option<PathBuf> {
        let (_, mut gone) = survey(base).ok()?;
        for clone in &gone {
            _ = fs::remove_file(&clone.record);
        }
        let last = gone.pop()?;
        _ = fs::remove_dir(records_of(base));
        last.overlay
    }

    /// Makes the durable record of an overlay, and returns what to remove, last first, to undo that. Both paths are
    /// canonical, and the caller has the base's lock.
    pub fn enrol(base: &Path, overlay: &Path) -> io::Result<[PathBuf; 3]> {
        let (records, link) = (records_of(base), link_of(overlay));
        let home = overlay.parent().unwrap_or(overlay);
        let owner = base.metadata()?;
        match fs::create_dir(&records) {
            Ok(()) => {
                let parent = File::open(records.join(".."))?;
                let model = parent.metadata()?;
                imitate(&File::open(&records)?, &model, model.mode());
                parent.sync_all()?;
            }
            Err(_) if records.is_dir() => {}
            Err(error) => return Err(error),
        }
        let mut record = Record {
            version: VERSION,
            id: Uuid::new_v4().to_string(),
            base: base.into(),
            file: identity(&owner),
            overlay: overlay.into(),
            elsewhere: None,
        };
        let mut builder = Builder::new();
        builder.prefix(".stent-");
        let draft = |record: &Record, directory: &Path| {
            let file = builder.tempfile_in(directory)?;
            fs::write(&file, serde_json::to_string_pretty(record)? + "\n")?;
            imitate(file.as_file(), &owner, owner.mode() & 0o444 | 0o600);
            file.as_file().sync_all().map(|()| file)
        };
        let mut ours = draft(&record, &records)?;
        let theirs = match builder.make_in(home, |name| fs::hard_link(&ours, name)) {
            Ok(link) => link.into_temp_path(),
            Err(_) => {
                record.elsewhere = Some(Place::of(home));
                ours = draft(&record, &records)?;
                draft(&record, home)?.into_temp_path()
            }
        };
        // In this order, so that no record looks like that of a clone which is gone.
        let path = record.path_in(&records);
        theirs.persist(&link)?;
        let publish = || {
            ours.persist(&path)?;
            (File::open(&records)?.sync_all()).and(File::open(home)?.sync_all())
        };
        publish().inspect_err(|_| _ = fs::remove_file(&link))?;
        Ok([records, path, link])
    }
}

impl Image {
    /// For an image that a guest is about to use. It forgets the clones that are gone, and tells
    /// its own base if it is a clone that has been moved or copied.
    pub fn update_clone_records(&self) {
        let Ok(path) = real_path(self.raw().file()) else {
            return;
        };
        if !self.is_read_only()
            && let Some(overlay) = LinkedClone::forget_the_gone(&path)
        {
            let (base, overlay) = (path.display(), overlay.display());
            tracing::info!(
                "the linked clones of {base}, such as {overlay}, are gone, so it is written again; \
                 a copy of one that is kept elsewhere will no longer start"
            );
        }
        let (Some(backing), Ok(record)) = (self.backing(), Record::read(&link_of(&path))) else {
            return;
        };
        let renew = || {
            let base = real_path(backing.raw().file())?;
            let old = record.path_in(&records_of(&base));
            let is_linked = link_of(&path).metadata()?.nlink() > 1;
            let is_current = record.overlay == path && (is_linked || record.elsewhere.is_some());
            if !(is_current && old.exists()) {
                LinkedClone::enrol(&base, &path)?;
            }
            Ok(())
        };
        if let io::Result::Err(error) = renew() {
            let (base, path) = (backing.path().display(), path.display());
            tracing::warn!(
                "cannot record beside {base} that its clone is now {path}: {error}; start the clone \
                 once as a user who can write there, so that nothing writes to its base"
            );
        }
    }
}

/// Refuses a file that has clones.
pub(crate) fn check_has_none(file: &File) -> Result<(), OpenErrorKind> {
    let Ok(path) = real_path(file) else {
        return Ok(());
    };
    let clones = clones_of(&path, &file.metadata()?)?;
    let Some(first) = clones.iter().find(|it| it.is_there).or(clones.first()) else {
        return Ok(());
    };
    let record = first.record.display();
    let example = match (&first.overlay, first.is_there) {
        (Some(overlay), true) => overlay.display().to_string(),
        (Some(overlay), false) => format!(
            "the one that was at {}; if that is gone for good, remove {record}",
            overlay.display()
        ),
        (None, _) => format!("the one in {record}, which this stent or user can't read"),
    };
    let count = clones.len();
    Err(OpenErrorKind::HasClones { count, example })
}

/// Root may clone a VM that its owner starts next, and a group may share a base.
fn imitate(file: &File, model: &Metadata, mode: u32) {
    _ = fchown(file, None, Some(model.gid()));
    _ = fchown(file, Some(model.uid()), None);
    _ = file.set_permissions(Permissions::from_mode(mode));
}

fn identity(file: &Metadata) -> (u64, i64, i64) {
    (file.ino(), file.mtime(), file.mtime_nsec())
}

/// With those that know the file by another name in its directory.
fn clones_of(path: &Path, file: &Metadata) -> io::Result<Vec<LinkedClone>> {
    let (mut clones, _) = survey(path)?;
    let entries = |directory: &Path| {
        (fs::read_dir(directory).into_iter().flatten().flatten()).map(|it| it.path())
    };
    let is_for_it = |records: &PathBuf| {
        let record = entries(records).find_map(|it| Record::read(&it).ok());
        record.is_some_and(|it| it.file == identity(file))
    };
    let siblings = entries(path.parent().unwrap_or(path));
    let others =
        siblings.filter(|it| it.extension() == Some(RECORDS.as_ref()) && *it != records_of(path));
    for records in others.filter(is_for_it) {
        clones.extend(survey(&records.with_extension(""))?.0);
    }
    Ok(clones)
}

/// The clones that are there or may be, and those that are gone.
fn survey(base: &Path) -> io::Result<(Vec<LinkedClone>, Vec<LinkedClone>)> {
    let (mut present, mut gone) = (Vec::new(), Vec::new());
    let records = records_of(base);
    if !records.is_dir() {
        return Ok((present, gone));
    }
    let mut neighbours = Neighbours::default();
    for entry in fs::read_dir(records)? {
        let path = entry?.path();
        if path.extension().is_none_or(|it| it != RECORD) {
            continue;
        }
        let is_linked = path.metadata().is_ok_and(|it| it.nlink() > 1);
        let mut clone = LinkedClone {
            overlay: None,
            is_there: false,
            record: path,
        };
        let Ok(record) = Record::read(&clone.record) else {
            present.push(clone);
            continue;
        };
        // This is a copy of the base's directory.
        if !is_linked && record.base != base && record.path_in(&records_of(&record.base)).exists() {
            continue;
        }
        let found = match Record::read(&link_of(&record.overlay)) {
            Ok(link) if link.id == record.id => Ok(Some(record.overlay.clone())),
            Err(error) if !is_missing(&error) => Err(error),
            _ => Ok(neighbours.find(&record)),
        };
        let is_hidden = found.is_err() || record.elsewhere.is_some_and(|it| !it.is_in_sight());
        let found = found.ok().flatten();
        // The overlay alone may have been deleted, or moved away from its link.
        clone.is_there = found.as_ref().is_some_and(|it| it.exists());
        let list = match found.is_some() || is_linked || is_hidden {
            true => &mut present,
            false => &mut gone,
        };
        clone.overlay = found.or(Some(record.overlay));
        list.push(clone);
    }
    present.sort_by(|one, other| one.overlay.cmp(&other.overlay));
    Ok((present, gone))
}

/// Where renamed clones are, by their ids. Each directory of VMs is searched once for each name.
#[derive(Default)]
struct Neighbours(HashMap<PathBuf, HashMap<String, PathBuf>>);

impl Neighbours {
    fn find(&mut self, record: &Record) -> Option<PathBuf> {
        let name = record.overlay.file_name()?;
        let parent = record.overlay.parent()?.parent()?;
        let found = self.0.entry(parent.join(name)).or_insert_with(|| {
            let directories = fs::read_dir(parent).into_iter().flatten().flatten();
            let overlays = directories.map(|it| it.path().join(name));
            (overlays.filter_map(|it| Some((Record::read(&link_of(&it)).ok()?.id, it)))).collect()
        });
        found.get(&record.id).cloned()
    }
}

impl Record {
    fn read(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let mut bytes = Vec::new();
        file?.take(SIZE_LIMIT).read_to_end(&mut bytes)?;
        let record: Self = serde_json::from_slice(&bytes)?;
        match record.version == VERSION && Uuid::try_parse(&record.id).is_ok() {
            true => Ok(record),
            false => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn path_in(&self, records: &Path) -> PathBuf {
        records.join(&self.id).with_extension(RECORD)
    }
}

impl Place {
    fn of(directory: &Path) -> Self {
        let mount = directory.ancestors().find(|it| is_mount(it));
        Self {
            host: this_host(),
            mount: mount.unwrap_or(directory).into(),
        }
    }

    fn is_in_sight(&self) -> bool {
        self.host == this_host() && is_mount(&self.mount)
    }
}

fn is_mount(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|it| it.dev());
    device(path).is_some() && path.parent().and_then(device) != device(path)
}

fn this_host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

fn is_missing(error: &io::Error) -> bool {
    use io::ErrorKind::{NotADirectory, NotFound};
    matches!(error.kind(), NotFound | NotADirectory)
}

/// VMs may reach one image through different links, or by a descriptor.
fn real_path(file: &File) -> io::Result<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

fn records_of(base: &Path) -> PathBuf {
    base.with_added_extension(RECORDS)
}

fn link_of(overlay: &Path) -> PathBuf {
    overlay.with_added_extension(LINK)
}
