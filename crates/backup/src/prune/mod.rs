//! Keeping each VM's last backups in a folder.
//!
//! The backups that a kept one builds on are merged into it, and removed only once it no longer needs
//! them. Each step leaves every kept backup whole, for stent and for qemu-img, and the next prune
//! takes up whatever one left undone.

mod merge;
mod plan;
mod remove;
mod staging;

use std::collections::BTreeSet;
use std::num::NonZero;
use std::path::Path;

use uuid::Uuid;

use crate::folder::{oldest_first, scan};
use crate::lock::Lock;
use crate::{Error, ErrorKind, Identities, Manifest, Recipients, Stored, Tell};
use plan::Plan;

/// How many of a VM's backups are locked and dropped at a time, as each lock is an open file.
const BATCH: usize = if cfg!(test) { 3 } else { 256 };

#[derive(Clone, Debug)]
pub struct Prune {
    pub keep: NonZero<usize>,
    pub dry_run: bool,
    /// Without them, no encrypted backup is merged.
    pub keys: Option<Identities>,
    /// Those that a merged file may be encrypted to, besides the owners of `keys`. A manifest's word
    /// is not enough, as anyone who can write to the folder could add a recipient there.
    pub trusted: Option<Recipients>,
}

/// What a prune does with a backup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is among its VM's last.
    Kept,
    /// It is kept although it is not among the last, for this reason.
    Spared(String),
    /// It is removed, and the backup of this name has what it needed of it.
    Merged(String),
    /// It is removed, and no kept backup needed it.
    Removed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub backup: Stored,
    pub fate: Fate,
}

impl Prune {
    /// Gives each backup's fate, oldest first. If one VM's backups can't be pruned, those of the others
    /// still are, and the error comes afterwards.
    pub fn run(&self, folder: &Path, tell: Tell<'_>) -> Result<Vec<Verdict>, Error> {
        if let Ok(Some(_)) = Manifest::of_unstarted(folder) {
            return Err(Error::config(format_args!(
                "{} is itself a backup; name the folder that it is in",
                folder.display()
            )));
        }
        let backups = backups_of(folder, |_| true)?;
        if !self.dry_run {
            remove::finish_earlier(folder)?;
        }
        let (mut verdicts, mut failures) = (Vec::new(), Vec::new());
        for vm in BTreeSet::from_iter(backups.iter().map(|it| it.manifest.vm)) {
            let own = Vec::from_iter(backups.iter().filter(|it| it.manifest.vm == vm).cloned());
            let pruned = Plan::new(own, self.keep.get(), self).and_then(|plan| {
                if !self.dry_run && vm.is_some() {
                    self.prune_vm(folder, vm, &plan, tell)?;
                }
                Ok(plan.verdicts())
            });
            match pruned {
                Ok(own) => verdicts.extend(own),
                Err(error) if error.kind == ErrorKind::Cancelled => return Err(error),
                Err(error) => failures.push(error),
            }
        }
        verdicts.sort_by_key(|it| it.backup.manifest.order());
        let messages = Vec::from_iter(failures.iter().map(Error::to_string));
        match failures.first() {
            Some(first) => Err(Error::new(first.kind, messages.join(". Also, "))),
            None => Ok(verdicts),
        }
    }

    fn prune_vm(
        &self,
        folder: &Path,
        vm: Option<Uuid>,
        whole: &Plan,
        tell: Tell<'_>,
    ) -> Result<(), Error> {
        let list = || backups_of(folder, |it| it.vm == vm);
        let mut keep = whole.backups.len();
        while keep > 0 {
            keep = keep.saturating_sub(BATCH).max(self.keep.get());
            let plan = Plan::new(list()?, keep, self)?;
            let locks = plan.touched().map(|it| Lock::exclusive(&it.directory));
            let locks = locks.collect::<Result<Vec<_>, _>>()?;
            // A backup may have come to build on one of them before it was locked.
            if list()? != plan.backups {
                return Err(Error::new(
                    ErrorKind::Busy,
                    format_args!("{} has just changed; prune it again", folder.display()),
                ));
            }
            self.carry_out(&plan, tell)?;
            // NFS can't remove a file that is open.
            drop(locks);
            remove::finish_earlier(folder)?;
            if keep == self.keep.get() {
                break;
            }
        }
        Ok(())
    }

    fn carry_out(&self, plan: &Plan, tell: Tell<'_>) -> Result<(), Error> {
        plan.touched().try_for_each(staging::tidy)?;
        let (unneeded, needed): (Vec<_>, Vec<_>) =
            plan.touched().partition(|it| plan.is_unneeded(it));
        // First, as that makes room for the merges.
        unneeded.into_iter().rev().try_for_each(remove::remove)?;
        needed
            .into_iter()
            .try_for_each(|it| merge::settle(&it.directory, tell))?;
        for merger in plan.merges() {
            merge::merge(&merger, self, tell)?;
            merger.dropped.into_iter().try_for_each(remove::remove)?;
            merge::settle(&merger.into.directory, tell)?;
        }
        Ok(())
    }

    /// Why the backups of this one's chain can't be merged.
    fn obstacle(&self, manifest: &Manifest) -> Option<String> {
        let keys = match &self.keys {
            _ if !manifest.is_encrypted() => return None,
            None => return Some("it is encrypted, so only `--identity` can merge it".into()),
            Some(keys) => keys.public_keys(),
        };
        let trusted = self.trusted.as_ref().map(Recipients::keys);
        let is_trusted = |it: &&String| {
            keys.iter()
                .chain(trusted.iter().flatten())
                .any(|key| key == *it)
        };
        match manifest.recipients.iter().find(|it| !is_trusted(it)) {
            _ if !manifest.recipients.iter().any(|it| keys.contains(it)) => {
                Some("it is encrypted to other keys than those of `--identity`".into())
            }
            Some(other) => Some(format!(
                "merging would encrypt it to {} too; pass that with `--encrypt-to` if you trust it",
                stent_host::text::shorten(other, 80)
            )),
            None => None,
        }
    }
}

/// A backup that can't be read may need any other, so nothing is pruned beside it.
fn backups_of(folder: &Path, is_wanted: impl Fn(&Manifest) -> bool) -> Result<Vec<Stored>, Error> {
    let found = scan(folder)?.into_iter().collect::<Result<Vec<_>, _>>();
    let mut found = found.map_err(|error| {
        let advice = "Nothing is pruned until that backup is readable, or out of the folder";
        Error::new(error.kind, format_args!("{error}. {advice}"))
    })?;
    found.retain(|it| is_wanted(&it.manifest));
    Ok(oldest_first(found))
}
