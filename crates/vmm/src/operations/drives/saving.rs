//! Writing a change of drives to `vm.toml`, and leaving the rest of the file as its owner wrote it.
//!
//! The file is read afresh, as it may have been edited since the start. A drive that names no
//! target or serial takes one by its position and its file's name, so where a change would give it
//! another, the old one is written down.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, TableLike, Value};

use crate::files::sync_directory_of;
use crate::plan::{Layout, Place};
use crate::spec::{self, DiskSpec, Spec};
use crate::{Bus, Error};

const DISK: &str = "disk";
const CDROM: &str = "cdrom";

pub(super) struct SettingsFile {
    path: PathBuf,
    document: DocumentMut,
    settings: Spec,
    /// Where the drives are to be once the document has been edited.
    layout: Layout,
}

/// The new text, durable beside the file that it is to replace.
pub(super) struct Draft {
    file: NamedTempFile,
    path: PathBuf,
}

impl SettingsFile {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let read = || {
            let text = spec::read_settings(path)?;
            let settings = spec::settings_from(&text, path)?.spec;
            Ok(Self {
                path: path.into(),
                document: text.parse().map_err(Error::config)?,
                layout: Layout::of(&settings)?,
                settings,
            })
        };
        read().map_err(|error: Error| unsaved(path, error))
    }

    /// The place of the disk that has this image, and those of the other drives.
    pub fn places(&self, image: &Path) -> (Option<Place>, Vec<Place>) {
        let mut places = [&self.layout.disks[..], &self.layout.cdroms].concat();
        let own = self.find_disk(image).map(|index| places.remove(index));
        (own, places)
    }

    /// `disk` names its target, and its serial unless it is shared.
    pub fn with_disk(mut self, disk: &DiskSpec) -> Result<Draft, Error> {
        let entries = disk.entries(Some(self.directory()))?;
        let index = self.find_disk(&disk.path).unwrap_or_else(|| {
            append(&mut self.document, DISK);
            self.layout.disks.len()
        });
        if let Some(table) = table(&mut self.document, DISK, index) {
            let old_keys = Vec::from_iter(table.iter().map(|(key, _)| key.to_owned()));
            for key in old_keys {
                if !entries.iter().any(|entry| entry.0 == key) {
                    table.remove(&key);
                }
            }
            for (key, value) in entries {
                set(table, key, value);
            }
        }
        let place = Place {
            bus: Bus::Scsi,
            number: disk.target.map_or(0, |target| target.0),
            serial: disk.serial.clone(),
        };
        match self.layout.disks.get_mut(index) {
            Some(old) => *old = place,
            None => self.layout.disks.push(place),
        }
        self.draft()
    }

    /// Gives nothing if the file has no such disk.
    pub fn without_disk(mut self, image: &Path) -> Result<Option<Draft>, Error> {
        let Some(index) = self.find_disk(image) else {
            return Ok(None);
        };
        remove(&mut self.document, DISK, index);
        self.layout.disks.remove(index);
        self.draft().map(Some)
    }

    /// Gives nothing if the file has no drive with this serial or with the `old` disc.
    pub fn with_disc(
        mut self,
        serial: &str,
        old: Option<&Path>,
        new: Option<&Path>,
    ) -> Result<Option<Draft>, Error> {
        let mut places = self.layout.cdroms.iter();
        let index = places.position(|place| place.serial.as_deref() == Some(serial));
        let mut paths = self.settings.cdroms.iter().map(|it| it.path.as_deref());
        let index = index.or_else(|| paths.position(|it| it.zip(old).is_some_and(is_same_file)));
        let new = new.map(|path| spec::path_value(path, Some(self.directory())));
        let Some(table) = index.and_then(|index| table(&mut self.document, CDROM, index)) else {
            return Ok(None);
        };
        match new.transpose()? {
            Some(path) => set(table, "path", path),
            None => _ = table.remove("path"),
        }
        self.draft().map(Some)
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn find_disk(&self, image: &Path) -> Option<usize> {
        let mut disks = self.settings.disks.iter();
        disks.position(|disk| is_same_file((&disk.path, image)))
    }

    fn draft(mut self) -> Result<Draft, Error> {
        // Each drive that is pinned may move another, but no value is pinned twice.
        for _ in 0..=2 * (self.layout.disks.len() + self.layout.cdroms.len()) {
            let text = self.document.to_string();
            let layout = spec::settings_from(&text, &self.path).and_then(|it| Layout::of(&it.spec));
            if !self.pin_moved(&layout.map_err(|error| unsaved(&self.path, error))?) {
                return Draft::new(&self.path, &text)
                    .map_err(|error| unwritten(&self.path, &error));
            }
        }
        let cause = "its other drives would move; give each a `target` and a `serial`";
        Err(unsaved(&self.path, cause))
    }

    /// Returns whether any drive had moved.
    fn pin_moved(&mut self, found: &Layout) -> bool {
        let mut has_moved = false;
        for (kind, wanted, found) in [
            (DISK, &self.layout.disks, &found.disks),
            (CDROM, &self.layout.cdroms, &found.cdroms),
        ] {
            for (index, (wanted, found)) in wanted.iter().zip(found).enumerate() {
                let Some(table) = table(&mut self.document, kind, index) else {
                    continue;
                };
                if found.bus == Bus::Scsi && found.number != wanted.number {
                    set(table, "target", i64::from(wanted.number).into());
                    has_moved = true;
                }
                if let Some(serial) = wanted
                    .serial
                    .as_ref()
                    .filter(|_| found.serial != wanted.serial)
                {
                    set(table, "serial", serial.into());
                    has_moved = true;
                }
            }
        }
        has_moved
    }
}

impl Draft {
    fn new(path: &Path, text: &str) -> io::Result<Self> {
        // A link stays a link, and a file that its owner made read-only stays as it is.
        let path = path.canonicalize()?;
        let metadata = File::options().write(true).open(&path)?.metadata()?;
        let has_crlf = fs::read(&path)?.contains(&b'\r');
        let mut file = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        file.write_all(
            text.replace('\n', if has_crlf { "\r\n" } else { "\n" })
                .as_bytes(),
        )?;
        // Only root can give a file away.
        _ = fchown(&file, None, Some(metadata.gid()));
        _ = fchown(&file, Some(metadata.uid()), None);
        file.as_file().set_permissions(metadata.permissions())?;
        file.as_file().sync_all()?;
        Ok(Self { file, path })
    }

    pub fn commit(self) -> Result<(), Error> {
        let renamed = self.file.persist(&self.path).map_err(io::Error::from);
        let synced = renamed.and_then(|_| sync_directory_of(&self.path));
        synced.map_err(|error| unwritten(&self.path, &error))
    }
}

fn unwritten(path: &Path, error: &io::Error) -> Error {
    let remedy = "let this user write to it and to its directory, which needs room";
    unsaved(path, format_args!("{}; {remedy}", error.kind()))
}

fn unsaved(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::config(format_args!(
        "cannot save the change in {}: {cause}, or make the change a temporary one",
        path.display()
    ))
}

fn is_same_file((one, other): (&Path, &Path)) -> bool {
    one == other
        || (one.canonicalize().ok()).is_some_and(|it| other.canonicalize().ok() == Some(it))
}

/// Drives may be `[[disk]]` tables, or a list as in `disk = [{ path = "a.raw" }]`.
fn table<'a>(
    document: &'a mut DocumentMut,
    kind: &str,
    index: usize,
) -> Option<&'a mut dyn TableLike> {
    document.get_mut(kind)?.get_mut(index)?.as_table_like_mut()
}

/// Keeps any comment on the old value's line.
fn set(table: &mut dyn TableLike, key: &str, mut value: Value) {
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        None => _ = table.insert(key, value.into()),
    }
}

fn append(document: &mut DocumentMut, kind: &str) {
    match document.entry(kind).or_insert(ArrayOfTables::new().into()) {
        Item::ArrayOfTables(tables) => tables.push(Table::new()),
        Item::Value(Value::Array(list)) => list.push(toml_edit::InlineTable::new()),
        _ => {}
    }
}

/// The comments right above a table go with it. Those that a blank line sets apart stay.
fn remove(document: &mut DocumentMut, kind: &str, index: usize) {
    let removed = match document.get_mut(kind) {
        Some(Item::ArrayOfTables(tables)) => tables.remove(index),
        Some(Item::Value(Value::Array(list))) => return drop(list.remove(index)),
        _ => return,
    };
    let above = |table: &Table| {
        let prefix = table.decor().prefix().and_then(|it| it.as_str());
        prefix.unwrap_or("\n").to_owned()
    };
    let comments = above(&removed);
    let Some((apart, _)) = comments.rsplit_once("\n\n") else {
        return;
    };
    let later = document.iter_mut().flat_map(|(_, item)| match item {
        Item::ArrayOfTables(tables) => Vec::from_iter(tables.iter_mut()),
        other => Vec::from_iter(other.as_table_mut()),
    });
    let later = later.filter(|table| table.position() > removed.position());
    match later.min_by_key(|table| table.position()) {
        Some(next) => {
            let prefix = format!("{apart}\n{}", above(next));
            next.decor_mut().set_prefix(prefix);
        }
        None => {
            let trailing = format!(
                "{apart}\n{}",
                document.trailing().as_str().unwrap_or_default()
            );
            document.set_trailing(trailing);
        }
    }
}
