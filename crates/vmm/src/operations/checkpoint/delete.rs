//! Deleting a checkpoint. It lets go of its layers first, and leaves the list once they are merged.

use super::site::Site;
use super::{describe, find, merge};
use crate::directory::checkpoints::{MEMORY, Point};
use crate::directory::{Absence, SavedGuest, absence};
use crate::files::is_same_file;
use crate::jobs::Callback;
use crate::{Checkpoint, Error};

pub(super) fn delete(
    site: &mut Site<'_>,
    name: &str,
    progress: Callback<'_>,
) -> Result<Checkpoint, Error> {
    let mut next = site.journal.state().clone();
    let point = find(&next, name)?.clone();
    let deleted = Checkpoint {
        is_current: false,
        is_deleting: false,
        ..describe(&next, &point)
    };
    check_not_saved(site, &point)?;
    for it in next.points.iter_mut().filter(|it| it.id == point.id) {
        (it.is_deleting, it.disks) = (true, Vec::new());
    }
    next.prune();
    site.journal.adopt(next)?;

    let mut finish = || {
        while let Some((parent, child)) = site.journal.state().next_merge() {
            merge::merge(site, parent, child, progress)?;
        }
        let mut next = site.journal.state().clone();
        next.points.retain(|it| it.id != point.id);
        let links = next.points.iter_mut().map(|it| &mut it.parent);
        for link in links
            .chain([&mut next.current])
            .filter(|it| **it == Some(point.id))
        {
            *link = point.parent;
        }
        site.adopt(next)
    };
    finish().map(|()| deleted).map_err(|error| {
        let message = format_args!("{error}. No data is lost; delete `{name}` again to finish");
        Error::new(error.kind(), message)
    })
}

/// A saved guest knows its disks by their files. One that waits in a checkpoint has empty tops, which
/// only the merge of that checkpoint would touch.
fn check_not_saved(site: &Site<'_>, deleted: &Point) -> Result<(), Error> {
    let directory = &site.journal.directory;
    if site.vm.is_some() || !matches!(absence(directory), Some(Absence::Saved)) {
        return Ok(());
    }
    let snapshot = SavedGuest::read(directory)?
        .map(|it| it.snapshot(directory))
        .unwrap_or_default();
    let mut others = site
        .journal
        .state()
        .points
        .iter()
        .filter(|it| it.id != deleted.id);
    match others.any(|it| is_same_file(&directory.join(it.file(MEMORY)), &snapshot)) {
        true => Ok(()),
        false => Err(Error::config(format_args!(
            "the VM in {} is waiting to resume, and needs its files as they are; start it first",
            directory.display()
        ))),
    }
}
