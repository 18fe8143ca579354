//! A loop device's backing file, which other loop devices and other hosts may reach too.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use uuid::Uuid;

use super::topology::{self, ALL_SECTORS, LoopFile, Part};
use super::{FencingError, mounts};
use crate::{OpenErrorKind, OpenOptions, lock};

/// The user of a part of the file locks a byte for each of its sectors, or one for its volume.
/// These lie above the marks.
const SECTOR_BYTES: i64 = 3 << 61;
const VOLUME_BYTES: i64 = SECTOR_BYTES + (1 << 60);

#[derive(Debug)]
pub(super) struct Backing(Vec<FileLock>);

#[derive(Debug)]
struct FileLock {
    file: File,
    /// None for the whole file.
    bytes: Option<Range<i64>>,
}

impl Backing {
    pub fn open(sysfs: &Path, files: &[LoopFile]) -> Result<Self, OpenErrorKind> {
        let mut claims = Vec::new();
        for LoopFile { path, part } in files {
            let mut options = File::options();
            options
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
            match options.open(path) {
                Ok(file) => {
                    let checked = mounts::check_locks(file.metadata()?.dev());
                    checked
                        .map_err(|error| OpenErrorKind::from(error).within("backing file", path))?;
                    let bytes = bytes_of(part);
                    claims.push(FileLock { file, bytes });
                }
                Err(error)
                    if topology::loops_over(sysfs, path) > 1
                        || mounts::is_on_shared_storage(path) =>
                {
                    return Err(FencingError::Backing(path.clone(), error).into());
                }
                // This device is the only way to it that can be seen.
                Err(_) => {}
            }
        }
        Ok(Self(claims))
    }

    pub fn whole_file(&self) -> Option<&File> {
        match &self.0[..] {
            [FileLock { file, bytes: None }] => Some(file),
            _ => None,
        }
    }

    pub fn claim(&self, options: &OpenOptions) -> Result<(), OpenErrorKind> {
        let claim = |FileLock { file, bytes }: &FileLock| {
            // The users of parts keep out a user of the whole, and let each other in.
            let shared = options.shared || bytes.is_some();
            lock::claim(file, &OpenOptions { shared, ..*options })?;
            let Some(bytes) = bytes else {
                return Ok(());
            };
            lock::claim_range(file, bytes.clone(), options.shared)
        };
        self.0
            .iter()
            .try_for_each(claim)
            .inspect_err(|_| self.release())
    }

    pub fn release(&self) {
        for FileLock { file, bytes } in &self.0 {
            lock::release(file);
            if let Some(bytes) = bytes {
                _ = lock::range_call(file, libc::F_OFD_SETLK, libc::F_UNLCK, bytes.clone());
            }
        }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        self.release();
    }
}

fn bytes_of(part: &Part) -> Option<Range<i64>> {
    match part {
        Part::Sectors(sectors) if *sectors == (0..ALL_SECTORS) => None,
        Part::Sectors(sectors) => {
            let byte = |sector: u64| SECTOR_BYTES + sector.min(ALL_SECTORS) as i64;
            Some(byte(sectors.start)..byte(sectors.end).max(byte(sectors.start) + 1))
        }
        Part::Volume(name) => {
            let hash = Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes());
            let byte = VOLUME_BYTES + (hash.as_u64_pair().1 >> 8) as i64;
            Some(byte..byte + 1)
        }
    }
}
