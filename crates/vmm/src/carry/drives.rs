//! Finding the files of an arriving guest's disks and CDs.

use std::fs::{self, File};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use stent_block::{Format, Image};

use super::{Past, unknown};
use crate::plan::{Layout, Place, unfit};
use crate::spec::{CdromSpec, DiskSpec, Spec, Target, pair};
use crate::{Bus, Error, SectorSize};

impl Past<'_> {
    pub(super) fn disks(&self) -> Result<Vec<DiskSpec>, Error> {
        let mut spelled = self.own.spec.clone();
        spell_out(&mut spelled);
        let (had, own) = (&self.was.disks, &spelled.disks);
        let is_same = |one: usize, other: usize| self.is_same(&had[one].path, &own[other].path);
        let is_alike = |one: usize, other: usize| match &own[other].serial {
            Some(serial) => had[one].serial.as_ref() == Some(serial),
            // A shared disk's serial is in its reservations file.
            None => {
                own[other].shared
                    && had[one].target.map(|it| it.0) == own[other].target.map(|it| it.0)
            }
        };
        // Settings that name another file are for the next start, unless the disk has moved there.
        let has_moved = |one: usize, other: usize| {
            let (old, new) = (&had[one].path, &own[other].path);
            let is_at_home = self.trust.as_ref().is_some_and(|trust| trust.is_at_home);
            let is_copied = || !self.is_migrating && is_copy(old, new);
            is_alike(one, other)
                && (!is_at_home
                    || !self.is_recorded(old)
                    || self.own.start.trust_disks
                    || is_copied())
        };
        let pairs = pair(had.len(), own.len(), &[&is_same, &has_moved]);
        let disk = |(index, pair): (usize, Option<usize>)| {
            let was = &had[index];
            if let Some(other) = pair.filter(|_| self.is_migrating) {
                check_checkpoints(was, &own[other])?;
            }
            match pair {
                Some(other) if self.is_recorded(&was.path) && is_same(index, other) => {
                    Ok(served_as(was, &own[other]))
                }
                Some(other) => shown_as(&own[other], was),
                None if self.is_recorded(&was.path) => Ok(was.clone()),
                None => Err(unknown("disk", &was.path, "--disk PATH")),
            }
        };
        let disks = pairs.into_iter().enumerate().map(disk);
        disks.map(|disk| disk.map(with_former_sectors)).collect()
    }

    pub(super) fn cdroms(&self) -> Result<Vec<CdromSpec>, Error> {
        let mut spelled = self.own.spec.clone();
        spell_out(&mut spelled);
        let (had, own) = (&self.was.cdroms, &spelled.cdroms);
        let discs = |one: usize, other: usize| had[one].path.as_ref().zip(own[other].path.as_ref());
        let is_same =
            |one, other| discs(one, other).is_some_and(|(had, own)| self.is_same(had, own));
        let is_lost = |one, other| discs(one, other).is_some_and(|(had, _)| !self.is_recorded(had));
        let is_alike =
            |one: usize, other: usize| is_lost(one, other) && had[one].serial == own[other].serial;
        let is_in_its_place = |one, other| is_lost(one, other) && one == other;
        let pairs = pair(
            had.len(),
            own.len(),
            &[&is_same, &is_alike, &is_in_its_place],
        );
        let cdrom = |(was, pair): (&CdromSpec, Option<usize>)| match (pair, &was.path) {
            (Some(other), _) => Ok(CdromSpec {
                path: own[other].path.clone(),
                file: own[other].file,
                ..was.clone()
            }),
            (None, Some(path)) if !self.is_recorded(path) => {
                Err(unknown("CD", path, "--cdrom PATH"))
            }
            (None, _) => Ok(was.clone()),
        };
        had.iter().zip(pairs).map(cdrom).collect()
    }
}

/// A copy of the directory may be from before a checkpoint was made or deleted.
fn check_checkpoints(was: &DiskSpec, own: &DiskSpec) -> Result<(), Error> {
    let is_overlay = |disk: &DiskSpec| Image::is_checkpoint_overlay(&disk.path);
    if was.path.file_name() == own.path.file_name() || !is_overlay(was) && !is_overlay(own) {
        return Ok(());
    }
    Err(unfit(format_args!(
        "the settings here name {}, and know other checkpoints than it has; copy its vm.toml and \
         `checkpoints` again, or delete its checkpoints first, with `stent checkpoint delete`",
        own.path.display()
    )))
}

/// A recorded disk, served as the host's `own` settings say.
fn served_as(recorded: &DiskSpec, own: &DiskSpec) -> DiskSpec {
    DiskSpec {
        path: own.path.clone(),
        file: own.file,
        direct: own.direct,
        fencing: own.fencing,
        iops: own.iops,
        bandwidth: own.bandwidth,
        on_error: own.on_error.filter(|_| !recorded.shared),
        ..recorded.clone()
    }
}

/// The host's `own` disk, shown to the guest as it `was`. A peer can narrow the access to a file, but
/// neither widen it nor choose the format, as an image may name other files.
fn shown_as(own: &DiskSpec, was: &DiskSpec) -> Result<DiskSpec, Error> {
    let path = own.path.display();
    if own.readonly && !was.readonly {
        return Err(unfit(format_args!(
            "it writes to {path}; remove `readonly` from that disk"
        )));
    }
    if was.shared && !own.shared {
        return Err(unfit(format_args!(
            "it shares {path}; add `shared = true` to that disk"
        )));
    }
    Ok(DiskSpec {
        bus: was.bus,
        target: was.target,
        serial: was.serial.clone(),
        wwn: was.wwn,
        sector_size: was.sector_size,
        discard_granularity: was.discard_granularity,
        readonly: was.readonly,
        shared: was.shared,
        reservations: own.reservations.clone().filter(|_| was.shared),
        ..own.clone()
    })
}

/// A guest that comes without its sectors spelled out ran where a VHD had those of its storage.
pub(super) fn with_former_sectors(mut disk: DiskSpec) -> DiskSpec {
    let named = || disk.path.extension()?.to_str()?.parse().ok();
    if disk.sector_size.is_none() && disk.format.or_else(named) == Some(Format::Vhd) {
        let is_device = fs::metadata(&disk.path).is_ok_and(|it| it.file_type().is_block_device());
        let device = is_device.then(|| File::open(&disk.path).ok()).flatten();
        disk.sector_size = Some(match device.map(rustix::fs::ioctl_blkpbszget) {
            Some(Ok(512)) => SectorSize::Native512,
            _ => SectorSize::Emulated512,
        });
    }
    disk
}

/// As `cp -p` makes one.
fn is_copy(old: &Path, new: &Path) -> bool {
    let stamp = |path| {
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some((file.len(), file.modified().ok()?))
    };
    stamp(old).is_some() && stamp(old) == stamp(new)
}

/// Gives each drive the place that it would have, and drops the sectors, which only its image could
/// tell. Settings that could not start stay as they are.
pub(super) fn spell_out(spec: &mut Spec) {
    let layout = Layout::of(spec).unwrap_or_default();
    let spelled = |place: Place| {
        let target = (place.bus == Bus::Scsi).then_some(Target(place.number));
        (Some(place.bus), target, place.serial)
    };
    for (disk, place) in spec.disks.iter_mut().zip(layout.disks) {
        (disk.bus, disk.target, disk.serial) = spelled(place);
        disk.sector_size = None;
    }
    for (cdrom, place) in spec.cdroms.iter_mut().zip(layout.cdroms) {
        (cdrom.bus, cdrom.target, cdrom.serial) = spelled(place);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Disk;

    #[test]
    fn a_guest_from_before_keeps_the_large_sectors_of_its_vhd() {
        for (text, expected) in [
            ("a.VHD", Some(SectorSize::Emulated512)),
            ("a.img,format=vhd", Some(SectorSize::Emulated512)),
            ("a.vhd,sector-size=512n", Some(SectorSize::Native512)),
            ("a.vhd,format=raw", None),
            ("a.vhdx", None),
        ] {
            let disk = with_former_sectors(text.parse::<Disk>().unwrap().0);
            assert_eq!(disk.sector_size, expected, "{text}");
        }
    }
}
