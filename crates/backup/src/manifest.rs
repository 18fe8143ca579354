//! What a backup says of itself in `backup.json`. It holds no secret, and is never encrypted.
//!
//! Version 1 lists disks, version 2 adds checksums, and version 3 chains and encryption.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jiff::Timestamp;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::Error;
use crate::checksum::Checksum;
use crate::encryption::MAX_RECIPIENTS;
use crate::error::invalid;

pub const MANIFEST: &str = "backup.json";
/// What a backup's first start renames that to.
pub const STARTED_MANIFEST: &str = "restored.json";
pub const SETTINGS: &str = "vm.toml";
/// How many backups a chain may have, with the full one.
pub const MAX_CHAIN: usize = 256;
pub(crate) const MAX_DISK_SIZE: u64 = 128 << 40;
pub(crate) const VERSION: u64 = 3;
/// What encryption adds to a file's name.
pub(crate) const AGE: &str = ".age";
const MAX_FILES: usize = 2048;
const MAX_TEXT: u64 = 1 << 20;
/// How the `vm.toml` of a backup of any version begins.
const ANY_HEADING: &str = "# A backup";
/// A stent that makes version 1 leaves no other sign that it has run a backup.
const RECORD_OF_A_RUN: &str = "last-run.json";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u64,
    #[serde(default)]
    pub stent_version: String,
    /// Its point in the tracking of changes. Version 3 has it, and `vm`.
    #[serde(default, with = "optional_id")]
    pub id: Option<Uuid>,
    #[serde(default, with = "optional_id")]
    pub vm: Option<Uuid>,
    /// What its increments build on.
    pub base: Option<BaseName>,
    /// With itself, since the disks were last read whole. A merge doesn't change that.
    #[serde(default)]
    pub increments_since_full: u32,
    /// RFC 3339, in UTC.
    pub taken_at: String,
    /// Its place among its VM's backups: the time in milliseconds, or else just after the last one in
    /// its folder, as a host's clock can go back.
    #[serde(default)]
    pub sequence: u64,
    #[serde(default)]
    pub consistency: String,
    #[serde(default)]
    pub frozen_file_systems: u32,
    /// The one that its `vm.toml` was given.
    #[serde(default, with = "optional_id")]
    pub generation_id: Option<Uuid>,
    /// It is encrypted if it has any.
    #[serde(default)]
    pub recipients: Vec<String>,
    /// Some of the VM's disks were not chosen.
    #[serde(default)]
    pub partial: bool,
    pub disks: Vec<Disk>,
    #[serde(default)]
    pub(crate) files: Vec<ListedFile>,
    #[serde(default)]
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BaseName {
    #[serde(with = "optional_id")]
    pub id: Option<Uuid>,
    /// Its name in the folder that both are in.
    pub directory: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    pub file: String,
    /// The disk's size, which is not that of a qcow2 file.
    pub bytes: u64,
    #[serde(default)]
    pub serial: String,
    #[serde(default)]
    pub source: String,
    /// What `vm.toml` calls it, if not `file`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restores_to: Option<String>,
    /// What `file` doesn't hold is in the base's disk of this serial.
    #[serde(default)]
    pub increment: bool,
    /// Or it is in this file of the same backup, which a prune has brought here. A raw one is being
    /// overwritten wherever `file` hides it, so its checksum leaves those blocks out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub over: Option<String>,
    /// The size of the disk in that file, if it is qcow2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub under_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub full_because: Option<String>,
}

/// The size and the checksum are of what is stored, so they need no key and give nothing away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedFile {
    pub file: String,
    pub bytes: u64,
    pub checksum: Option<String>,
}

mod optional_id {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
    use uuid::Uuid;

    pub fn serialize<S: Serializer>(id: &Option<Uuid>, to: S) -> Result<S::Ok, S::Error> {
        id.map(|it| it.to_string()).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Uuid>, D::Error> {
        let text = Option::<String>::deserialize(from)?;
        (text.map(|it| it.parse()).transpose()).map_err(de::Error::custom)
    }
}

impl ListedFile {
    pub(crate) fn new(name: &str, bytes: u64, checksum: Checksum) -> Self {
        Self {
            file: name.into(),
            bytes,
            checksum: Some(checksum.to_string()),
        }
    }
}

impl Disk {
    /// What `vm.toml` calls it.
    pub fn name(&self) -> &str {
        self.restores_to.as_ref().unwrap_or(&self.file)
    }
}

/// A file's name once `age -d` has been through it.
pub(crate) fn plain_name(name: &str) -> &str {
    name.strip_suffix(AGE).unwrap_or(name)
}

/// Such as `disk0`, which all the files of one disk begin with.
pub(crate) fn stem(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// A pipe must be refused, not waited for.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
    File::options().read(true).custom_flags(flags).open(path)
}

fn read_text(file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    if file.take(MAX_TEXT + 1).read_to_end(&mut bytes)? as u64 > MAX_TEXT {
        return Err(invalid("it is larger than 1 MiB"));
    }
    stent_host::text::decode(&bytes).map_err(|why| invalid(format_args!("it {why}")))
}

impl Manifest {
    /// Nothing, if the directory is no backup or has been started.
    pub fn of_unstarted(directory: &Path) -> Result<Option<Self>, Error> {
        let has_run = |it: &Self| it.version == 1 && directory.join(RECORD_OF_A_RUN).exists();
        Ok(Self::read(&directory.join(MANIFEST))?.filter(|it| !has_run(it)))
    }

    /// It is an error if the directory is no backup or has been started.
    pub fn of(directory: &Path) -> Result<Self, Error> {
        Self::of_unstarted(directory)?.ok_or_else(|| {
            let has = |name| Self::read(&directory.join(name)).is_ok_and(|it| it.is_some());
            let shown = directory.display();
            Error::config(match has(STARTED_MANIFEST) || has(MANIFEST) {
                true => format!(
                    "{shown} has been started, so it is a plain VM now; use the backup that it was \
                     copied from"
                ),
                false => format!(
                    "{shown} has no {MANIFEST} of stent's; name a directory that `stent backup` made"
                ),
            })
        })
    }

    /// Nothing, if there is no such file, or it is another program's.
    pub fn read(path: &Path) -> Result<Option<Self>, Error> {
        use io::ErrorKind::{InvalidData, NotADirectory, NotFound, PermissionDenied};
        match path.metadata() {
            Ok(found) if found.is_file() => {}
            Err(error) if ![NotFound, NotADirectory, PermissionDenied].contains(&error.kind()) => {
                return Err(Error::unreadable(path, &error));
            }
            _ => return Ok(None),
        }
        let damaged = |why: &dyn Display| {
            Error::config(format_args!(
                "{} is damaged ({}); copy the backup again, or use another. To run it unchecked, \
                 rename that file to {STARTED_MANIFEST}",
                path.display(),
                stent_host::text::shorten(&why.to_string(), 200)
            ))
        };
        let json = (open(path).and_then(read_text))
            .and_then(|text| serde_json::from_str::<Value>(&text).map_err(invalid));
        let settings = path.with_file_name(SETTINGS);
        let is_ours = (json.as_ref()).is_ok_and(|it| it.get("stent_version").is_some())
            || (open(&settings).and_then(read_text)).is_ok_and(|it| it.starts_with(ANY_HEADING))
            || path.with_file_name(format!("{SETTINGS}{AGE}")).exists();
        let json = match json {
            Err(error) if ![InvalidData, PermissionDenied].contains(&error.kind()) => {
                return Err(Error::unreadable(path, &error));
            }
            _ if !is_ours => return Ok(None),
            Err(why) if why.kind() == InvalidData => return Err(damaged(&why)),
            json => json.map_err(|error| Error::unreadable(path, &error))?,
        };
        if let Some(version) = json["version"].as_u64().filter(|&it| it > VERSION) {
            return Err(Error::config(format_args!(
                "{} has version {version}, and this stent knows only {VERSION}; upgrade stent",
                path.display()
            )));
        }
        let mut this = Self::deserialize(json).map_err(|it| damaged(&it))?;
        if this.version == 1 {
            let disks = this.disks.iter().map(|disk| ListedFile {
                file: disk.file.clone(),
                bytes: disk.bytes,
                checksum: None,
            });
            this.files = disks.collect();
        }
        this.check().map_err(|it| damaged(&it))?;
        Ok(Some(this))
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let require = |holds: bool, fault| holds.then_some(()).ok_or(fault);
        let is_step = |it: &str| !["", ".", ".."].contains(&it) && !it.contains(['/', '\0']);
        let is_within = |it: &str| it.split('/').all(|it| is_step(it) && !it.starts_with('.'));
        let is_own = |it: &str| ![MANIFEST, STARTED_MANIFEST].contains(&plain_name(it));
        let has_checksum = |it: &ListedFile| it.checksum.as_deref().and_then(Checksum::parse);
        let (files, disks) = (&self.files, &self.disks);
        require(
            files.len().max(disks.len()) <= MAX_FILES && self.recipients.len() <= MAX_RECIPIENTS,
            "it lists too many files or recipients",
        )?;
        let names = BTreeSet::from_iter(files.iter().map(|it| it.file.as_str()));
        let mut needed = (disks.iter()).flat_map(|it| it.over.iter().chain([&it.file]));
        require(
            (names.iter()).all(|it| is_within(it) && is_own(it) && it.matches('/').count() < 2)
                && disks
                    .iter()
                    .all(|it| is_step(&it.file) && is_step(it.name()))
                && self.base.iter().all(|it| is_step(&it.directory))
                && needed.all(|it| names.contains(it.as_str()))
                && (!self.has_checksums()
                    || names.contains(self.stored_name(SETTINGS).as_str())
                        && files.iter().all(|it| has_checksum(it).is_some())),
            "it lacks a checksum, or names a file elsewhere",
        )?;
        require(
            disks.iter().all(|it| it.bytes <= MAX_DISK_SIZE),
            "a disk is larger than 128 TiB",
        )?;
        let is_sound = |disk: &Disk| {
            let is_raw = disk.file.ends_with(".raw");
            let is_sibling = |it: &str| stem(it) == stem(&disk.file) && is_step(it);
            let is_image = |it: &str| it.ends_with(".raw") || it.ends_with(".qcow2");
            is_image(plain_name(&disk.file))
                && is_image(disk.name())
                && is_sibling(disk.name())
                && disk
                    .over
                    .iter()
                    .all(|it| is_sibling(it) && *it != disk.file)
                && u8::from(is_raw) + u8::from(disk.increment) + u8::from(disk.over.is_some()) < 2
                && disk
                    .over
                    .iter()
                    .all(|it| self.size_under(disk, it) <= disk.bytes)
                && (!is_raw || self.listed(&disk.file).bytes == disk.bytes)
        };
        let stems = BTreeSet::from_iter(disks.iter().map(|it| stem(&it.file)));
        let serials = BTreeSet::from_iter(disks.iter().map(|it| &it.serial));
        require(
            (names.len(), stems.len()) == (files.len(), disks.len())
                && disks.iter().all(is_sound)
                && (names.iter()).all(|it| it.ends_with(AGE) == self.is_encrypted())
                && !names.iter().any(|it| it.ends_with(".raw.age"))
                && self.base.is_some() == disks.iter().any(|it| it.increment)
                && self.base.iter().all(|it| it.id.is_some())
                && (self.version < 3
                    || self.id.and(self.vm).and(self.time()).is_some()
                        && serials.len() == disks.len()),
            "its parts contradict each other",
        )
    }

    fn size_under(&self, disk: &Disk, over: &str) -> u64 {
        match over.ends_with(".raw") {
            true => self.listed(over).bytes,
            false => disk.under_bytes.unwrap_or(disk.bytes),
        }
    }

    pub(crate) fn text(&self) -> String {
        serde_json::to_string_pretty(self).expect("it is plain data") + "\n"
    }

    pub fn has_checksums(&self) -> bool {
        self.version != 1
    }

    pub fn is_encrypted(&self) -> bool {
        !self.recipients.is_empty()
    }

    /// Version 1 lists only the disks.
    pub fn files(&self) -> &[ListedFile] {
        &self.files
    }

    pub fn disk(&self, serial: &str) -> Option<&Disk> {
        self.disks.iter().find(|it| it.serial == serial)
    }

    /// Why the directory is not one that a VM can start from, in words that follow its name.
    pub fn obstacle_to_start(&self) -> Option<&'static str> {
        let is_whole = |it: &Disk| it.file == it.name() && it.over.is_none();
        match () {
            () if self.is_encrypted() => Some("is encrypted"),
            () if self.base.is_some() => Some("is an increment"),
            () if self.partial => Some("holds only some of its VM's disks"),
            () if !self.disks.iter().all(is_whole) => Some("keeps its disks in layers"),
            () => None,
        }
    }

    pub(crate) fn order(&self) -> u64 {
        let time = self
            .time()
            .and_then(|it| u64::try_from(it.as_millisecond()).ok());
        self.sequence.max(time.unwrap_or(0))
    }

    fn time(&self) -> Option<Timestamp> {
        self.taken_at.parse().ok()
    }

    /// `name` is a disk's `file` or `over`.
    pub(crate) fn listed(&self, name: &str) -> &ListedFile {
        let found = self.files.iter().find(|it| it.file == name);
        found.expect("the check has found every disk's files")
    }

    pub(crate) fn stored_name(&self, plain: &str) -> String {
        [plain, if self.is_encrypted() { AGE } else { "" }].concat()
    }
}
