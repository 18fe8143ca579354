//! Checking a backup's files against its `backup.json`.

use std::ops::ControlFlow;
use std::path::Path;

use stent_backup::{Chain, Fault, Identities, Stored};
use stent_sandbox::Rights;

use super::PATIENCE;
use super::capture::tpm_file;
use crate::confined::confined;
use crate::progress::{Relay, detached};
use crate::resources::STORE_NAME;
use crate::{Backup, Config, Error, Progress, Sandbox, spec};

/// What [`Backup::verify`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verification {
    /// The instant that the backup shows, in RFC 3339 and UTC.
    pub taken_at: String,
    /// A backup of version 1 has none, so only its disks' sizes were checked, and that no file is
    /// missing.
    pub has_checksums: bool,
    /// Whether it is encrypted.
    pub is_encrypted: bool,
    /// Whether it was decrypted too, and so is known to open with the keys.
    pub is_decrypted: bool,
    /// The names of the backups that it builds on, the nearest first.
    pub bases: Vec<String>,
    /// Each file that the backup lists, and then each that it needs of its bases.
    pub files: Vec<VerifiedFile>,
}

/// One file of a [`Verification`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VerifiedFile {
    /// Its path from the backup, such as `disk0.qcow2` or `../monday/disk0.raw`.
    pub name: String,
    /// Its size when the backup was made, or 0 if that is not known.
    pub bytes: u64,
    /// What is wrong with it, in words that follow its name.
    pub fault: Option<String>,
}

impl Verification {
    /// Whether no file has a fault.
    pub fn is_intact(&self) -> bool {
        self.files.iter().all(|file| file.fault.is_none())
    }
}

impl From<stent_backup::Error> for Error {
    fn from(error: stent_backup::Error) -> Self {
        let kind = match error.kind {
            stent_backup::ErrorKind::Config => crate::ErrorKind::Config,
            stent_backup::ErrorKind::Host => crate::ErrorKind::Host,
            stent_backup::ErrorKind::Busy => crate::ErrorKind::Busy,
            stent_backup::ErrorKind::Cancelled => crate::ErrorKind::Cancelled,
        };
        Self::new(kind, error)
    }
}

impl Backup {
    /// Reads all the data of the backup in `directory` and of its bases, and compares it with their
    /// checksums. Damage is told in the result. It is an error if there is no backup to check, as
    /// after its first start, which makes it a plain VM.
    ///
    /// ```no_run
    /// use std::ops::ControlFlow;
    ///
    /// let found = stent::Backup::verify("/backups/monday", |_| ControlFlow::Continue(()))?;
    /// assert!(found.is_intact(), "{:?}", found.files);
    /// # Ok::<(), stent::Error>(())
    /// ```
    pub fn verify(
        directory: impl AsRef<Path>,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Verification, Error> {
        Self::verify_confined(directory, Sandbox::Off, progress)
    }

    /// Like [`Backup::verify`], on a thread in the `sandbox` that can change no file. The backup's
    /// own settings have no say in that.
    pub fn verify_confined(
        directory: impl AsRef<Path>,
        sandbox: Sandbox,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Verification, Error> {
        Self::verify_with_keys(directory, None, sandbox, progress)
    }

    /// Like [`Backup::verify_confined`]. With `keys`, it also decrypts an encrypted backup, and follows
    /// its images' tables. It is an error if none of them fits.
    pub fn verify_with_keys(
        directory: impl AsRef<Path>,
        keys: Option<Identities>,
        sandbox: Sandbox,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Verification, Error> {
        let (place, directory) = (directory.as_ref(), directory.as_ref().to_owned());
        detached(place, PATIENCE, &mut progress, move |relay| {
            confined(sandbox, Rights::default(), || {
                verify(&directory, keys, relay)
            })
        })
    }
}

fn verify(
    directory: &Path,
    keys: Option<Identities>,
    relay: &Relay,
) -> Result<Verification, Error> {
    let has_keys = keys.is_some();
    let chain = Chain::open(directory, keys)?;
    let findings = chain.verify(&|step, done, total| relay.tell(step, done, total).is_ok())?;
    let files = findings.into_iter().map(|it| VerifiedFile {
        name: it.name,
        bytes: it.bytes,
        fault: it.fault,
    });
    let manifest = chain.manifest();
    let unlisted = (!manifest.has_checksums()).then(|| missing_unlisted(directory));
    Ok(Verification {
        taken_at: manifest.taken_at.clone(),
        has_checksums: manifest.has_checksums(),
        is_encrypted: manifest.is_encrypted(),
        is_decrypted: manifest.is_encrypted() && has_keys,
        bases: chain.bases().iter().map(Stored::name).collect(),
        files: files.chain(unlisted.into_iter().flatten()).collect(),
    })
}

/// Version 1 lists only its disks, but its settings tell what else it must have.
fn missing_unlisted(directory: &Path) -> Vec<VerifiedFile> {
    let settings = Config::load(directory)
        .map(|it| it.spec)
        .unwrap_or_default();
    let is_uefi = settings.boots_uefi() && (settings.firmware.is_some() || settings.secure_boot);
    let needed = [
        Some(spec::FILE_NAME.into()),
        is_uefi.then(|| STORE_NAME.into()),
        settings.tpm.then(tpm_file),
    ];
    let is_missing =
        |name: &String| !(directory.join(name).metadata()).is_ok_and(|it| it.len() > 0);
    let missing = needed.into_iter().flatten().filter(is_missing);
    Vec::from_iter(missing.map(|name| VerifiedFile {
        name,
        bytes: 0,
        fault: Some(Fault::Missing.to_string()),
    }))
}
