//! What a backup says of itself, to its caller and in `backup.json`.

use std::fs::File;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::{Error, spec};

pub(super) const FILE_NAME: &str = "backup.json";
/// What its first start renames that to.
pub(super) const STARTED_NAME: &str = "restored.json";
const VERSION: u64 = 3;
const ROLE: &str = "backup's description";
/// How the `vm.toml` of a backup of any version begins.
const ANY_HEADING: &str = "# A backup";
/// A stent that makes version 1 leaves no other sign that it has run a backup.
const RECORD_OF_A_RUN: &str = "last-run.json";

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

impl Manifest {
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
