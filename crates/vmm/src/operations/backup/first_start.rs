//! The first start of a backup or a copy of one. It is checked, gets a generation id of its own, and
//! is a plain VM from then on.

use std::fs;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use stent_backup::{Fault, ListedFile, MANIFEST, Manifest, STARTED_MANIFEST, Stored};
use uuid::Uuid;

use super::PATIENCE;
use super::capture::tpm_file;
use super::settings::{HEADING, without_heading};
use crate::files::sync_directory_of;
use crate::progress::{Relay, detached};
use crate::spec::{self, Config, SpecFile};
use crate::{Error, Progress, resources};

/// Refuses a backup that is damaged, and gives `settings` its new generation id. It changes no file.
pub(crate) fn check_first_start(
    settings: &mut Config,
    progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
) -> Result<(), Error> {
    let Some(directory) = settings.directory.clone() else {
        return Ok(());
    };
    let Some(manifest) = Manifest::of_unstarted(&directory)? else {
        return check_later_start(settings, &directory);
    };
    if let Some(obstacle) = manifest.obstacle_to_start() {
        return Err(needs_restore(&directory, obstacle));
    }
    let issued = manifest.generation_id;
    // People edit the settings of a copy.
    let files = manifest.files().iter();
    let files = Vec::from_iter(files.filter(|it| it.file != spec::FILE_NAME).cloned());
    tracing::info!("this is the first start of a backup, so its files are checked");
    let (place, listed) = (directory.clone(), files.clone());
    let check = move |relay: &Relay| {
        let backup = Stored {
            directory: place.canonicalize().unwrap_or(place),
            manifest,
        };
        relay.tell("checking the backup", 0, 0)?;
        check_unshared(&backup)?;
        Ok(backup.check(&listed, &|step, done, total| {
            relay.tell(step, done, total).is_ok()
        })?)
    };
    let faults = detached(&directory, PATIENCE, progress, check)?;
    let complaints = files.iter().zip(faults).filter_map(|(listed, fault)| {
        match fault? {
            // `stent disk grow` does that.
            Fault::Longer(..) => None,
            Fault::Missing if !is_needed(listed, settings, &directory) => None,
            fault => Some(format!("{} {fault}", listed.file)),
        }
    });
    let complaints = Vec::from_iter(complaints).join(", and ");
    // Another start may have come first, and its guest have written.
    if !complaints.is_empty() && directory.join(MANIFEST).exists() {
        return Err(Error::config(format_args!(
            "the backup in {} is damaged: {complaints}; copy it again, or restore another that \
             passes `stent verify`. To run it as it is, rename its {MANIFEST} to {STARTED_MANIFEST}",
            directory.display()
        )));
    }
    // An id that the user has chosen stays.
    let issued = issued.or_else(|| id_in_file(settings));
    if settings
        .spec
        .generation_id
        .is_none_or(|id| Some(id) == issued)
    {
        settings.spec.generation_id = Some(Uuid::new_v4());
    }
    Ok(())
}

fn needs_restore(directory: &Path, why: impl std::fmt::Display) -> Error {
    let shown = directory.display();
    Error::config(format_args!(
        "the backup in {shown} {why}, so no VM can use it as it is; make one with `stent restore \
         {shown} NEW`"
    ))
}

/// Refuses to let a guest write to a backup that other backups need as it is.
fn check_unshared(backup: &Stored) -> Result<(), Error> {
    // A prune that was stopped may have left such a link.
    let is_linked = |disk: &&stent_backup::Disk| {
        (backup.directory.join(&disk.file).metadata()).is_ok_and(|it| it.nlink() > 1)
    };
    let why = match backup.manifest.id {
        None => None,
        Some(_) => (backup.dependents().first())
            .map(|it| format!("is the base of {}", it.name()))
            .or((backup.manifest.disks.iter().find(is_linked))
                .map(|it| format!("shares its {} by a hard link", it.file))),
    };
    why.map_or(Ok(()), |why| Err(needs_restore(&backup.directory, why)))
}

fn check_later_start(settings: &mut Config, directory: &Path) -> Result<(), Error> {
    let started = directory.join(STARTED_MANIFEST);
    if started.exists() {
        // These settings were loaded before the first start.
        let issued = Manifest::read(&started).ok().flatten();
        if issued.and_then(|it| it.generation_id) == settings.spec.generation_id {
            settings.spec.generation_id = id_in_file(settings).or(settings.spec.generation_id);
        }
        return Ok(());
    }
    match settings_text(settings) {
        Some((path, text)) if text.starts_with(HEADING) => Err(Error::config(format_args!(
            "the backup in {} is incomplete, as it has no {MANIFEST}; copy it again. To run it \
             unchecked, remove the first line of {}",
            directory.display(),
            path.display()
        ))),
        _ => Ok(()),
    }
}

/// A disk or a TPM may have been taken out of the settings, and its file removed.
fn is_needed(listed: &ListedFile, settings: &Config, directory: &Path) -> bool {
    let path = directory.join(&listed.file);
    let store = resources::used_store_path(settings);
    settings.spec.tpm && listed.file == tpm_file()
        || store.as_ref() == Some(&path)
        || settings.spec.disks.iter().any(|disk| disk.path == path)
        || (settings.spec.cdroms.iter()).any(|it| it.path.as_ref() == Some(&path))
}

fn settings_text(settings: &Config) -> Option<(PathBuf, String)> {
    let path = settings.source.clone()?;
    spec::read_settings(&path).ok().map(|text| (path, text))
}

fn id_in_file(settings: &Config) -> Option<Uuid> {
    let (path, text) = settings_text(settings)?;
    spec::settings_from(&text, &path).ok()?.spec.generation_id
}

/// Whether the directory is a backup whose guest has yet to run.
pub(crate) fn is_unstarted(directory: &Path) -> bool {
    matches!(Manifest::of_unstarted(directory), Ok(Some(_)))
}

/// The last step before the guest can write. A start that fails before it is checked again.
pub(crate) fn end_first_start(settings: &Config) -> Result<(), Error> {
    let Some(directory) = &settings.directory else {
        return Ok(());
    };
    if !is_unstarted(directory) {
        return Ok(());
    }
    // A backup may have come to build on it while its data was checked.
    check_unshared(&Stored::open(directory)?)?;
    let end = || {
        if let Some(((path, _), id)) = settings_text(settings).zip(settings.spec.generation_id) {
            save_id(&path, id)?;
        }
        let started = directory.join(STARTED_MANIFEST);
        fs::rename(directory.join(MANIFEST), &started)?;
        sync_directory_of(&started)
    };
    end().map_err(|error| {
        Error::config(format_args!(
            "cannot record the first start of the backup in {}: {error}; copy it to a directory \
             that this user can write to",
            directory.display()
        ))
    })
}

/// It replaces even a read-only file, as people protect their backups so.
fn save_id(path: &Path, id: Uuid) -> io::Result<()> {
    let mut file = SpecFile::read(path).map_err(io::Error::other)?;
    file.text = without_heading(&file.text).into();
    file.spec.generation_id = Some(id);
    file.draft().map_err(io::Error::other)?.commit()
}
