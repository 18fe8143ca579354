//! What a backup builds on, and whether each disk can.

use std::path::Path;
use std::sync::Arc;

use stent_backup::{Base, MANIFEST, Recipients, SETTINGS, Stored};
use stent_block::DirtyMap;
use uuid::Uuid;

use super::capture::CapturedDisk;
use super::source::BackupSource;
use crate::{BackedUpDisk, Error};

/// A base, or a clause that says why there is none.
pub(super) type Found<T> = Result<T, String>;

/// `path` is a backup of the VM, or a folder of backups. A folder may hold several series of one VM,
/// with other disks or other recipients, so it gives the newest of those that fit best.
pub(super) fn find(
    path: &Path,
    source: &BackupSource,
    recipients: Option<&Recipients>,
) -> Result<Found<Base>, Error> {
    let (shown, vm) = (path.display(), source.uuid);
    let is_folder = ![MANIFEST, SETTINGS]
        .iter()
        .any(|it| path.join(it).is_file());
    if is_folder {
        // A plain backup must meet an encrypted series, and be refused.
        let keys = recipients.map(Recipients::keys);
        let fit = |Stored { manifest, .. }: &Stored| {
            let held = source.serials.iter().filter_map(|it| manifest.disk(it));
            (keys.as_ref() == Some(&manifest.recipients), held.count())
        };
        let backups = stent_backup::backups_in(path)?.into_iter();
        let own = backups.filter(|it| it.manifest.vm == Some(vm));
        return Ok(match own.max_by_key(fit) {
            Some(newest) => Ok(Base::open(&newest.directory)?),
            None => Err(format!("{shown} has no earlier backup of this VM")),
        });
    }
    let base = Base::open(path)?;
    match base.manifest().vm.filter(|&it| it != vm) {
        Some(_) => Err(Error::config(format_args!(
            "{shown} is a backup of another VM, going by its `uuid` or else its directory; name \
             one of this VM's, or leave out `--base`"
        ))),
        None => Ok(Ok(base)),
    }
}

/// The point in the tracking of changes that a base shows.
pub(super) fn point(base: &Base) -> Found<Uuid> {
    let name = base.stored().name();
    let too_old = || format!("the backup {name} was made before stent tracked changes");
    base.manifest().id.ok_or_else(too_old)
}

/// How much of a disk has to be taken.
pub(super) enum Basis {
    Changes(Arc<DirtyMap>),
    /// With the reason, if a base was named.
    Full(Option<String>),
}

impl Basis {
    /// Either way, the disk's point can be a base from now on.
    pub fn of(disk: &CapturedDisk, base: Option<Found<Uuid>>) -> Self {
        match base {
            Some(Ok(point)) => match disk.interval.changes_since(point) {
                Ok(changes) => Self::Changes(changes.into()),
                Err(why) => Self::Full(Some(why)),
            },
            none => {
                disk.interval.save();
                Self::Full(none.and_then(Result::err))
            }
        }
    }

    pub fn changes(&self) -> Option<&Arc<DirtyMap>> {
        match self {
            Self::Changes(changes) => Some(changes),
            Self::Full(_) => None,
        }
    }

    pub fn full_because(&self) -> Option<String> {
        match self {
            Self::Changes(_) => None,
            Self::Full(why) => why.clone(),
        }
    }

    pub fn outcome(&self, serial: &str, bytes: u64, copied_bytes: u64) -> BackedUpDisk {
        BackedUpDisk {
            serial: serial.into(),
            bytes,
            copied_bytes,
            is_incremental: self.changes().is_some(),
            full_because: self.full_because(),
        }
    }
}
