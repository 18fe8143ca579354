//! Writing one disk of a backup.

use std::io;
use std::ops::Range;
use std::path::Path;

use crate::stored::{ClusterFile, NewFile};
use crate::{CLUSTER, Disk, ListedFile, Recipients, qcow2};

/// Takes a disk's pieces in any order, each of them once. It syncs as it goes.
pub struct DiskWriter {
    disk: Disk,
    target: Target,
}

enum Target {
    Raw(NewFile),
    Qcow2(Box<qcow2::Writer>),
}

impl DiskWriter {
    pub(crate) fn create(
        path: &Path,
        disk: Disk,
        backing: Option<String>,
        recipients: Option<&Recipients>,
        is_beside_a_guest: bool,
    ) -> io::Result<Self> {
        let create =
            |length| NewFile::create(path, length).map(|it| it.beside_a_guest(is_beside_a_guest));
        let target = match disk.file.ends_with(".raw") {
            true => Target::Raw(create(disk.bytes)?),
            false => {
                let file = ClusterFile::new(create(0)?, recipients)?;
                Target::Qcow2(qcow2::Writer::new(file, disk.bytes, backing).into())
            }
        };
        Ok(Self { disk, target })
    }

    /// What the backup's `vm.toml` must call the disk.
    pub fn name(&self) -> &str {
        self.disk.name()
    }

    /// Takes whole granules of 64 KiB, unless the disk ends. They may be zeros.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.check(&(offset..offset.saturating_add(bytes.len() as u64)))?;
        match &mut self.target {
            Target::Raw(file) => file.write(offset, bytes),
            Target::Qcow2(image) => image.write(offset, bytes),
        }
    }

    /// Like [`Self::write`], for zeros. In an increment they hide the base's data.
    pub fn zero(&mut self, range: Range<u64>) -> io::Result<()> {
        self.check(&range)?;
        match &mut self.target {
            Target::Raw(_) => Ok(()),
            Target::Qcow2(image) => image.zero(range.start / CLUSTER..range.end.div_ceil(CLUSTER)),
        }
    }

    fn check(&self, range: &Range<u64>) -> io::Result<()> {
        let size = self.disk.bytes;
        let is_edge = |at: u64| at == size || at < size && at.is_multiple_of(CLUSTER);
        match range.start.is_multiple_of(CLUSTER) && is_edge(range.end) {
            true => Ok(()),
            false => Err(io::Error::other(format!(
                "bytes {range:?} are not whole granules of the disk"
            ))),
        }
    }

    pub(crate) fn finish(self) -> io::Result<(Disk, ListedFile)> {
        let file = match self.target {
            Target::Raw(file) => file.finish(&self.disk.file, self.disk.bytes),
            Target::Qcow2(image) => image.finish(&self.disk.file),
        };
        Ok((self.disk, file?))
    }
}
