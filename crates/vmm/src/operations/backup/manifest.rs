//! What a backup says of itself, to its caller and in `backup.json`.

use std::fs::File;
use std::path::{Component, Path};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::Capture;
use super::checksum::Checksum;
use crate::{Backup, Consistency, Error, spec};

pub(super) const FILE_NAME: &str = "backup.json";
/// What its first start renames that to.
pub(super) const STARTED_NAME: &str = "restored.json";
const VERSION: u64 = 2;
const ROLE: &str = "backup's description";
/// How the `vm.toml` of a backup of any version begins.
const ANY_HEADING: &str = "# A backup";
/// A stent that makes version 1 leaves no other sign that it has run a backup.
const RECORD_OF_A_RUN: &str = "last-run.json";

impl Backup {
    pub(super) fn of(capture: &Capture) -> Self {
        Self {
            time: capture.time,
            consistency: Consistency::Crash,
            frozen_file_systems: 0,
            frozen_for: Duration::ZERO,
            disks: capture.disks.len(),
            bytes: capture.bytes(),
            notes: capture.notes.clone(),
        }
    }

    pub(super) fn was_frozen(&mut self, file_systems: u32, time: Duration) {
        self.consistency = Consistency::Frozen;
        (self.frozen_file_systems, self.frozen_for) = (file_systems, time);
    }
}

/// As much of `backup.json` as a check needs.
#[derive(Deserialize)]
pub(super) struct Manifest {
    version: u64,
    pub taken_at: String,
    generation_id: Option<String>,
    disks: Vec<ListedFile>,
    #[serde(default)]
    files: Vec<ListedFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ListedFile {
    pub file: String,
    pub bytes: u64,
    pub checksum: Option<String>,
}

impl ListedFile {
    pub fn new(name: &str, bytes: u64, checksum: Checksum) -> Self {
        Self {
            file: name.into(),
            bytes,
            checksum: Some(checksum.to_string()),
        }
    }
}

impl Manifest {
    pub fn text(backup: &Backup, capture: &Capture, id: Uuid, files: Vec<ListedFile>) -> String {
        let disks = capture.disks.iter().map(|disk| {
            json!({
                "file": disk.name,
                "bytes": disk.size,
                "serial": disk.serial,
                "source": disk.source.to_string_lossy(),
            })
        });
        let manifest = json!({
            "version": VERSION,
            "stent_version": env!("CARGO_PKG_VERSION"),
            "taken_at": format!("{:.3}", Timestamp::try_from(backup.time).unwrap_or_default()),
            "consistency": match backup.consistency {
                Consistency::Crash => "crash",
                Consistency::Frozen => "frozen",
            },
            "frozen_file_systems": backup.frozen_file_systems,
            "generation_id": id.to_string(),
            "disks": disks.collect::<Vec<_>>(),
            "files": files,
            "notes": backup.notes,
        });
        format!("{manifest:#}\n")
    }

    /// Nothing, if the directory is no backup or has been started.
    pub fn of_unstarted(directory: &Path) -> Result<Option<Self>, Error> {
        let has_run = |it: &Self| it.version == 1 && directory.join(RECORD_OF_A_RUN).exists();
        Ok(Self::read(&directory.join(FILE_NAME))?.filter(|it| !has_run(it)))
    }

    /// Nothing, if there is no such file, or it is another program's.
    pub fn read(path: &Path) -> Result<Option<Self>, Error> {
        if !path.is_file() {
            return Ok(None);
        }
        let damaged = |why: &dyn std::fmt::Display| {
            Error::config(format_args!(
                "{} is damaged ({}); copy the backup again, or use another. To run it unchecked, \
                 rename that file to {STARTED_NAME}",
                path.display(),
                stent_host::text::shorten(&why.to_string(), 200)
            ))
        };
        let text = crate::files::read_text(ROLE, path);
        let json = (text.map_err(|it| it.to_string()))
            .and_then(|text| serde_json::from_str::<Value>(&text).map_err(|it| it.to_string()));
        let is_ours = json
            .as_ref()
            .is_ok_and(|it| it.get("stent_version").is_some());
        let settings = || spec::read_settings(&path.with_file_name(spec::FILE_NAME));
        if !is_ours && !settings().is_ok_and(|text| text.starts_with(ANY_HEADING)) {
            return Ok(None);
        }
        let json = json.map_err(|why| match File::open(path) {
            Err(error) => Error::unreadable(ROLE, path, &error),
            Ok(_) => damaged(&why),
        })?;
        if let Some(version) = json["version"].as_u64().filter(|&it| it > VERSION) {
            return Err(Error::config(format_args!(
                "{} has version {version}, and this stent knows only {VERSION}; upgrade stent",
                path.display()
            )));
        }
        let this = Self::deserialize(json).map_err(|it| damaged(&it))?;
        match this.is_sound() {
            true => Ok(Some(this)),
            false => Err(damaged(&"it lacks a checksum, or names a file elsewhere")),
        }
    }

    fn is_sound(&self) -> bool {
        let is_within = |it: &ListedFile| {
            let mut steps = Path::new(&it.file).components();
            steps.all(|step| matches!(step, Component::Normal(_)))
        };
        let has_checksum = |name: &str| {
            let mut files = self.files.iter();
            files.any(|it| it.file == name && it.checksum.is_some())
        };
        let named = self.disks.iter().chain(&self.files);
        let mut names = named.map(|it| it.file.as_str()).chain([spec::FILE_NAME]);
        self.files().iter().all(is_within) && (!self.has_checksums() || names.all(has_checksum))
    }

    pub fn has_checksums(&self) -> bool {
        self.version != 1
    }

    /// Version 1 lists only the disks.
    pub fn files(&self) -> &[ListedFile] {
        match self.has_checksums() {
            true => &self.files,
            false => &self.disks,
        }
    }

    /// The one that its `vm.toml` was given.
    pub fn generation_id(&self) -> Option<Uuid> {
        self.generation_id.as_ref()?.parse().ok()
    }
}
