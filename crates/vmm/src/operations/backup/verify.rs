//! Checking a backup's files against its `backup.json`.

use std::fs::File;
use std::io::{self, Seek};
use std::ops::ControlFlow;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use rustix::fs::{Advice, SeekFrom};
use rustix::io::Errno;
use stent_sandbox::Rights;

use super::capture::tpm_file;
use super::checksum::{BLOCK, Checksum};
use super::manifest::{FILE_NAME, ListedFile, Manifest, STARTED_NAME};
use super::{Backup, PATIENCE};
use crate::confined::confined;
use crate::progress::{Relay, detached};
use crate::resources::STORE_NAME;
use crate::{Config, Error, Progress, Sandbox, files, spec};

const STEP: &str = "checking the backup";
const STRIDE: u64 = 1 << 20;

/// What [`Backup::verify`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verification {
    /// The instant that the backup shows, in RFC 3339 and UTC.
    pub taken_at: String,
    /// A backup of version 1 has none, so only its disks' sizes were checked, and that no file is
    /// missing.
    pub has_checksums: bool,
    /// Each file that the backup lists.
    pub files: Vec<VerifiedFile>,
}

/// One file of a [`Verification`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VerifiedFile {
    /// Its path within the backup.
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

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("is missing")]
    Missing,
    #[error("has been cut short, to {0} of its {1} bytes")]
    Short(u64, u64),
    #[error("does not match its checksum")]
    Changed,
    /// All that it had is intact.
    #[error("has grown to {0} bytes, from {1}")]
    Longer(u64, u64),
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
}

impl Backup {
    /// Reads all the data of the backup in `directory`, and compares it with the checksums that were
    /// made with it. Damage is told in the result. It is an error if there is no backup to check, as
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
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Verification, Error> {
        let (place, directory) = (directory.as_ref(), directory.as_ref().to_owned());
        detached(place, PATIENCE, &mut progress, move |relay| {
            confined(sandbox, Rights::default(), || verify(&directory, relay))
        })
    }
}

fn verify(directory: &Path, relay: &Relay) -> Result<Verification, Error> {
    let manifest = Manifest::of_unstarted(directory)?;
    let manifest = manifest.ok_or_else(|| no_backup(directory))?;
    let faults = check(directory, manifest.files(), relay)?;
    let files = manifest.files().iter().zip(faults);
    let files = files.map(|(listed, fault)| VerifiedFile {
        name: listed.file.clone(),
        bytes: listed.bytes,
        fault: fault.map(|it| it.to_string()),
    });
    let unlisted = (!manifest.has_checksums()).then(|| missing_unlisted(directory));
    Ok(Verification {
        taken_at: manifest.taken_at.clone(),
        has_checksums: manifest.has_checksums(),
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

fn no_backup(directory: &Path) -> Error {
    let has = |name| Manifest::read(&directory.join(name)).is_ok_and(|it| it.is_some());
    let shown = directory.display();
    Error::config(match has(STARTED_NAME) || has(FILE_NAME) {
        true => format!(
            "{shown} has been started, so it is a plain VM now; verify the backup that it was \
             copied from"
        ),
        false => format!(
            "{shown} has no {FILE_NAME} of stent's; name a directory that `stent backup` made"
        ),
    })
}

/// Gives each file's fault, if any.
pub(super) fn check(
    directory: &Path,
    files: &[ListedFile],
    relay: &Relay,
) -> Result<Vec<Option<Fault>>, Error> {
    let total = (files.iter()).fold(0, |sum: u64, it| sum.saturating_add(it.bytes));
    let (mut before, mut faults) = (0u64, Vec::new());
    for listed in files {
        let (path, mut told) = (directory.join(&listed.file), Ok(()));
        let checked = check_file(&path, listed, &mut |done| {
            told = relay.tell(STEP, before.saturating_add(done), total);
            told.is_ok()
        });
        match told.map(|()| checked.err())? {
            // That is no damage.
            Some(Fault::Unreadable(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(Error::unreadable("backup's file", &path, &error));
            }
            fault => faults.push(fault),
        }
        before = before.saturating_add(listed.bytes);
    }
    relay.tell(STEP, total, total).map(|()| faults)
}

/// It stops early unless `go_on`.
fn check_file(
    path: &Path,
    listed: &ListedFile,
    go_on: &mut dyn FnMut(u64) -> bool,
) -> Result<(), Fault> {
    let mut file = match files::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Fault::Missing),
        opened => opened?,
    };
    let kind = file.metadata()?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is not a regular file").into());
    }
    let length = file.seek(io::SeekFrom::End(0))?;
    if length < listed.bytes {
        return Err(Fault::Short(length, listed.bytes));
    }
    if let Some(expected) = &listed.checksum
        && checksum(&file, listed.bytes, go_on)?.to_string() != *expected
    {
        return Err(Fault::Changed);
    }
    match length > listed.bytes {
        true => Err(Fault::Longer(length, listed.bytes)),
        false => Ok(()),
    }
}

/// Of the first `size` bytes.
fn checksum(file: &File, size: u64, go_on: &mut dyn FnMut(u64) -> bool) -> io::Result<Checksum> {
    // The storage is what is in doubt, and not the host's cache of it.
    let forget =
        |end| _ = rustix::fs::fadvise(file, 0, std::num::NonZero::new(end), Advice::DontNeed);
    forget(size);
    let (mut checksum, mut buffer) = (Checksum::default(), vec![0; STRIDE as usize]);
    let mut start = 0;
    while start < size && go_on(start) {
        let data = match rustix::fs::seek(file, SeekFrom::Data(start)) {
            Ok(data) if data < size => data.max(start),
            Ok(_) | Err(Errno::NXIO) => break,
            // A block device can't tell.
            Err(Errno::INVAL | Errno::OPNOTSUPP) => start,
            Err(error) => return Err(error.into()),
        };
        start = data - data % BLOCK as u64;
        let bytes = &mut buffer[..STRIDE.min(size - start) as usize];
        file.read_exact_at(bytes, start)?;
        checksum.add(start, bytes);
        start += bytes.len() as u64;
    }
    forget(size);
    Ok(checksum)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIZE: u64 = 3 * STRIDE + 512;

    fn fault(contents: &[u8], is_sparse: bool, listed: &ListedFile) -> Option<Fault> {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(contents.len() as u64).unwrap();
        for (offset, page) in (0..).step_by(4096).zip(contents.chunks(4096)) {
            if !is_sparse || !stent_block::is_zero(page) {
                file.as_file().write_all_at(page, offset).unwrap();
            }
        }
        check_file(file.path(), listed, &mut |_| true).err()
    }

    proptest! {
        #![proptest_config(stent_testkit::seeded(24))]

        #[test]
        fn every_change_is_found_and_no_layout_of_holes_is_one(
            data in prop::collection::btree_set(0..SIZE as usize, 1..6),
            other in 0..SIZE as usize,
            is_sparse: bool,
        ) {
            let mut contents = vec![0; SIZE as usize];
            data.iter().for_each(|&at| contents[at] = 7);
            let listed = ListedFile::new("a", SIZE, Checksum::of(&contents));
            prop_assert!(fault(&contents, is_sparse, &listed).is_none());

            let [mut zeroed, mut filled, mut moved] = [(); 3].map(|()| contents.clone());
            zeroed[*data.first().unwrap()] = 0;
            filled[other] ^= 1;
            moved[..SIZE as usize - 512].rotate_left(BLOCK);
            for changed in [zeroed, filled, moved].iter().filter(|it| **it != contents) {
                prop_assert!(matches!(fault(changed, is_sparse, &listed), Some(Fault::Changed)));
            }
            let short = fault(&contents[..other], is_sparse, &listed);
            prop_assert!(matches!(short, Some(Fault::Short(..))));
        }
    }
}
