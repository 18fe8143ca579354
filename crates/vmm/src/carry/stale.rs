//! Notes on copies of a disk that no guest may start from: one that a migration has left behind, and
//! one that it is still filling.
//!
//! A file's note lies beside it, and a device's in the VM's directory. Only a disk that its note
//! describes may be replaced. A note that is empty or unreadable just refuses the start.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use stent_block::Image;
use uuid::Uuid;

use crate::Error;
use crate::files::{Replacement, read_text, sync_directory_of};
use crate::resources::Resources;

const EXTENSION: &str = "stale";
const VERSION: u32 = 1;

/// Where a disk's note is, if it has one.
#[derive(Clone)]
pub(crate) struct Note(PathBuf);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StaleContents {
    version: u32,
    /// The copy as the guest left it.
    left: Option<Fingerprint>,
    /// The copy that is being filled.
    arriving: Option<Identity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Fingerprint {
    File {
        inode: u64,
        length: u64,
        written: (i64, i64),
    },
    Device {
        size: u64,
        sample: u32,
    },
}

/// What stays the same while a copy is filled. Inodes' numbers are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Identity {
    File { inode: u64, made_ns: Option<u64> },
    Device,
}

fn link_to(image: &Image) -> PathBuf {
    format!("/proc/self/fd/{}", image.descriptor().as_raw_fd()).into()
}

impl Fingerprint {
    fn of(image: &Image) -> Option<Self> {
        if image.is_device() {
            let (size, sample) = (image.size(), image.sample(&[]).ok()?);
            return Some(Self::Device { size, sample });
        }
        // Opening it makes NFS ask its server.
        let file = File::open(link_to(image)).ok()?.metadata().ok()?;
        Some(Self::File {
            inode: file.ino(),
            length: file.len(),
            written: (file.mtime(), file.mtime_nsec()),
        })
    }
}

impl Identity {
    pub fn of_file(file: &Metadata) -> Self {
        let made = (file.created().ok()).and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        Self::File {
            inode: file.ino(),
            made_ns: made.map(|it| it.as_nanos() as u64),
        }
    }

    pub fn of(image: &Image) -> Option<Self> {
        match image.is_device() {
            true => Some(Self::Device),
            false => Some(Self::of_file(&link_to(image).metadata().ok()?)),
        }
    }
}

/// For the fuzzer.
pub fn is_stale_note(text: &str) -> bool {
    StaleContents::parse(text).is_some()
}

impl StaleContents {
    fn parse(text: &str) -> Option<Self> {
        let contents = serde_json::from_str(text).ok();
        contents.filter(|it: &Self| it.version == VERSION)
    }

    pub fn is_filling(&self, image: &Image) -> bool {
        self.arriving.is_some() && self.arriving == Identity::of(image)
    }
}

impl Note {
    /// `file` leads through no link.
    pub fn beside(file: &Path) -> Self {
        Self(file.with_added_extension(EXTENSION))
    }

    /// A device has none without a `directory`, which hosts may share.
    pub fn of(image: &Image, directory: Option<&Path>) -> Option<Self> {
        if !image.is_device() {
            return Some(Self::beside(&fs::read_link(link_to(image)).ok()?));
        }
        let by_place = || {
            let host = rustix::system::uname();
            let path = std::path::absolute(image.path()).unwrap_or_default();
            format!("{}:{}", host.nodename().to_string_lossy(), path.display())
        };
        let digest = |name: &str| {
            let digest = Uuid::new_v5(&Uuid::nil(), name.as_bytes()).as_u64_pair().0;
            format!("-{digest:016x}")
        };
        // A device that is only read has no identity, so the name has both.
        let (place, identity) = (digest(&by_place()), image.identity().map(digest));
        let key = identity.as_ref().unwrap_or(&place);
        let entries = fs::read_dir(directory?).into_iter().flatten().flatten();
        let found = entries.map(|it| it.path()).find(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with("device-") && name.contains(key) && name.ends_with(EXTENSION)
        });
        let name = format!("device{place}{}", identity.unwrap_or_default());
        found
            .map(Self)
            .or(Some(Self::beside(&directory?.join(name))))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn read(&self) -> Option<StaleContents> {
        StaleContents::parse(&read_text("note", &self.0).ok()?)
    }

    pub fn write(&self, contents: &StaleContents) -> io::Result<()> {
        let text = serde_json::to_string_pretty(contents)? + "\n";
        Replacement::like(&self.0, &text)?.commit()
    }

    /// Whether `image` is a copy that the guest has left or never had, and nothing has used it since.
    pub fn describes(&self, image: &Image) -> bool {
        let is_unchanged =
            |it: &StaleContents| it.left.is_some() && it.left == Fingerprint::of(image);
        (self.read())
            .is_some_and(|it| !image.is_device() && it.is_filling(image) || is_unchanged(&it))
    }

    /// It goes on describing the copy that was left, which the new one has yet to replace.
    pub fn expect(&self, arriving: Identity, replaces: bool) -> io::Result<()> {
        self.write(&StaleContents {
            version: VERSION,
            left: self.read().and_then(|it| it.left).filter(|_| replaces),
            arriving: Some(arriving),
        })
    }

    /// Refuses to let a guest have `image`.
    fn check(&self, image: &Image) -> Result<(), Error> {
        if self.0.symlink_metadata().is_err() {
            return Ok(());
        }
        let (disk, note) = (image.path().display(), self.0.display());
        Err(Error::config(match self.read() {
            Some(it) if it.is_filling(image) => format!(
                "{disk} is from a migration that did not finish, so it may be half copied; migrate \
                 the guest again with `--copy-disks`. Only if that migration's log says \"the guest \
                 has arrived\" is the copy whole: then remove {note}"
            ),
            Some(it) if it.left.is_none() && it.arriving.is_some() => return Ok(()),
            _ => format!(
                "{disk} is a stale copy, as a migration took the guest's disk to another host; start \
                 the guest there, or migrate it back with `--copy-disks` on both sides. To go on \
                 from this copy, without what the guest has written since, remove {note}"
            ),
        }))
    }

    fn is_empty(&self) -> bool {
        self.0.symlink_metadata().is_ok_and(|it| it.len() == 0)
    }
}

fn notes(resources: &Resources) -> impl Iterator<Item = (&str, Image, Note)> {
    let directory = (resources.directory.as_ref()).and_then(|it| it.path().canonicalize().ok());
    let disks = resources.drives.written_by_serial();
    disks.filter_map(move |(serial, image)| {
        let image = image.checkpoint_base().clone();
        let note = Note::of(&image, directory.as_deref())?;
        Some((serial, image, note))
    })
}

/// Refuses a disk that is not the guest's.
pub(crate) fn check(resources: &Resources) -> Result<(), Error> {
    check_all_but(resources, |_| false)
}

/// The same, for a disk of the VM in `directory` that is opened apart from a start.
pub(crate) fn check_image(image: &Image, directory: Option<&Path>) -> Result<(), Error> {
    let base = image.checkpoint_base();
    Note::of(base, directory).map_or(Ok(()), |note| note.check(base))
}

pub(crate) fn check_all_but(
    resources: &Resources,
    is_spared: impl Fn(&str) -> bool,
) -> Result<(), Error> {
    let mut notes = notes(resources).filter(|(serial, ..)| !is_spared(serial));
    notes.try_for_each(|(_, image, note)| note.check(&image))
}

/// Gives each disk that `is_copied` an empty note, as the guest is about to leave. That takes no
/// space, and little of the pause.
pub(crate) fn mark(resources: &Resources, is_copied: impl Fn(&str) -> bool) {
    let notes = Vec::from_iter(notes(resources).filter(|(serial, ..)| is_copied(serial)));
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600);
    let made = Vec::from_iter(notes.iter().map(|(.., note)| {
        _ = fs::remove_file(&note.0);
        options.open(&note.0)
    }));
    for ((_, image, note), made) in notes.iter().zip(made) {
        if let Err(error) = made.and_then(|_| sync_directory_of(&note.0)) {
            let (note, disk) = (note.0.display(), image.path().display());
            tracing::warn!("cannot write {note}: {error}; once the guest has left, delete {disk}");
        }
    }
}

/// The guest has left the disks that were [marked](mark).
pub(crate) fn confirm(resources: &Resources) {
    for (_, image, note) in notes(resources).filter(|(.., note)| note.is_empty()) {
        // Without this, a guest that moves back must be given room by hand.
        _ = note.write(&StaleContents {
            version: VERSION,
            left: Fingerprint::of(&image),
            arriving: None,
        });
        let disk = image.path().display();
        tracing::info!("{disk} is now a stale copy; delete it when you no longer need it");
    }
}

/// The guest stays on the disks that were [marked](mark).
pub(crate) fn withdraw(resources: &Resources) {
    for (.., note) in notes(resources).filter(|(.., note)| note.is_empty()) {
        if let Err(error) = fs::remove_file(&note.0).and_then(|()| sync_directory_of(&note.0)) {
            let note = note.0.display();
            tracing::warn!("cannot remove {note}: {error}; do that before the next start");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_of_version_1_refuses_a_start_and_describes_only_its_own_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("system.raw");
        fs::write(&path, [1; 4096]).unwrap();
        let image = Image::open(&path, &Default::default()).unwrap();
        let note = Note::of(&image, None).unwrap();
        note.check(&image).unwrap();

        fs::write(note.path(), include_str!("stale-v1.json")).unwrap();
        let mut contents = note.read().unwrap();
        assert!(contents.left.is_some() && contents.arriving.is_some());
        assert!(note.check(&image).is_err() && !note.describes(&image));
        contents.left = Fingerprint::of(&image);
        note.write(&contents).unwrap();
        assert!(note.describes(&image));
        image.grow(8192).unwrap();
        assert!(note.check(&image).is_err() && !note.describes(&image));
    }
}
