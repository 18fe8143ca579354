//! Deciding what becomes of each of one VM's backups.

use std::collections::{BTreeMap, BTreeSet};

use stent_block::LinkedClone;

use super::{Fate, Prune, Verdict, staging};
use crate::layer::layers;
use crate::{Error, Stored};

pub(super) struct Plan {
    /// Oldest first.
    pub backups: Vec<Stored>,
    fates: Vec<Fate>,
    /// The index of each one's base, if it stays or is merged.
    bases: Vec<Option<usize>>,
    /// Whether a prune changes or removes it.
    is_touched: Vec<bool>,
}

pub(super) struct Merger<'a> {
    pub into: &'a Stored,
    /// Its base, that one's base, and so on.
    pub dropped: Vec<&'a Stored>,
    /// What the last of those builds on.
    pub floor: Option<&'a Stored>,
}

impl Plan {
    pub fn new(backups: Vec<Stored>, keep: usize, options: &Prune) -> Result<Self, Error> {
        let mut fates = wanted(&backups, keep);
        let places = BTreeMap::from_iter(backups.iter().map(|it| &it.directory).zip(0..));
        let mut bases = vec![None; backups.len()];
        // For each backup, those that build directly on it and stay or are merged.
        let mut heirs = vec![BTreeSet::new(); backups.len()];
        for index in (0..backups.len()).filter(|&it| fates[it] != Fate::Removed) {
            let chain = whole_chain(&backups[index])?;
            let chain = chain.iter().map(|it| places.get(&it.directory).copied());
            let chain = Vec::from_iter(chain.map_while(|it| it));
            for (&heir, &base) in chain.iter().zip(&chain[1..]) {
                bases[heir] = Some(base);
                heirs[base].insert(heir);
            }
        }
        for (index, heirs) in heirs.iter().enumerate() {
            let mut names = heirs.iter().map(|&it| backups[it].name());
            let why = match (&fates[index], names.next(), names.next()) {
                (Fate::Removed, Some(one), Some(other)) => {
                    Some(format!("both {one} and {other} build on it"))
                }
                (Fate::Removed, Some(heir), None) => (options.obstacle(&backups[index].manifest))
                    .map(|why| format!("{heir} builds on it, and {why}")),
                _ => None,
            };
            why.into_iter()
                .for_each(|it| fates[index] = Fate::Spared(it));
        }

        let is_unfinished = |it: &Stored| it.manifest.vm.is_some() && staging::is_unfinished(it);
        let is_touched = (backups.iter().zip(&fates))
            .map(|(backup, fate)| *fate == Fate::Removed || is_unfinished(backup));
        let mut is_touched = Vec::from_iter(is_touched);
        for index in Vec::from_iter((0..backups.len()).filter(|&it| fates[it] != Fate::Removed)) {
            let mut below = bases[index];
            while let Some(base) = below.filter(|&it| fates[it] == Fate::Removed) {
                fates[base] = Fate::Merged(backups[index].name());
                (is_touched[index], below) = (true, bases[base]);
            }
        }
        Ok(Self {
            backups,
            fates,
            bases,
            is_touched,
        })
    }

    pub fn verdicts(self) -> Vec<Verdict> {
        let pairs = self.backups.into_iter().zip(self.fates);
        Vec::from_iter(pairs.map(|(backup, fate)| Verdict { backup, fate }))
    }

    /// Oldest first.
    pub fn touched(&self) -> impl Iterator<Item = &Stored> {
        let pairs = self.backups.iter().zip(&self.is_touched);
        pairs.filter_map(|(backup, is_touched)| is_touched.then_some(backup))
    }

    pub fn is_unneeded(&self, backup: &Stored) -> bool {
        let mut pairs = self.backups.iter().zip(&self.fates);
        pairs.any(|(it, fate)| it.directory == backup.directory && *fate == Fate::Removed)
    }

    pub fn merges(&self) -> impl Iterator<Item = Merger<'_>> {
        let is_merged = |it: &usize| matches!(self.fates[*it], Fate::Merged(_));
        let staying = (0..self.backups.len()).filter(move |it| !is_merged(it));
        staying.filter_map(move |into| {
            let below = std::iter::successors(self.bases[into], |&it| self.bases[it]);
            let dropped = Vec::from_iter(below.take_while(is_merged));
            Some(Merger {
                into: &self.backups[into],
                floor: self.bases[*dropped.last()?].map(|it| &self.backups[it]),
                dropped: dropped.iter().map(|&it| &self.backups[it]).collect(),
            })
        })
    }
}

/// Each one's fate if none built on another.
fn wanted(backups: &[Stored], keep: usize) -> Vec<Fate> {
    let (mut points, mut serials, mut has_all) = (BTreeSet::new(), BTreeSet::new(), false);
    let fates = backups.iter().rev().map(|backup| {
        let manifest = &backup.manifest;
        let mut disks = manifest.disks.iter().filter(|_| !has_all);
        let why = match disks.find(|it| !serials.contains(&it.serial)) {
            _ if manifest.vm.is_none() => Some("an earlier stent made it, and named no VM".into()),
            // A copy of a backup is not another point.
            _ if points.len() < keep || points.contains(&manifest.id) => None,
            Some(disk) => Some(format!("no later backup has the disk {}", disk.serial)),
            None if has_clones(backup) => Some("linked clones may read its disks".into()),
            None => return Fate::Removed,
        };
        points.extend(why.is_none().then_some(manifest.id));
        serials.extend(manifest.disks.iter().map(|it| &it.serial));
        has_all |= !manifest.partial;
        why.map_or(Fate::Kept, Fate::Spared)
    });
    let mut fates = Vec::from_iter(fates);
    fates.reverse();
    fates
}

fn has_clones(backup: &Stored) -> bool {
    let mut paths = backup.manifest.files().iter().map(|it| backup.path(it));
    paths.any(|path| LinkedClone::all(&path).is_ok_and(|it| !it.is_empty()))
}

/// Older backups are the last resort if one that stays is damaged. This reads no disk.
fn whole_chain(backup: &Stored) -> Result<Vec<Stored>, Error> {
    if backup.manifest.vm.is_none() {
        return Ok(vec![backup.clone()]);
    }
    let (chain, ending) = backup.clone().chain(|_| Ok(()));
    let disks = backup.manifest.disks.iter();
    let mut layers = disks.flat_map(|disk| layers(&chain, disk));
    let lacking = layers.find(|it| !it.is_there()).map(|it| it.path());
    let mut others = backup.manifest.files().iter().map(|it| backup.path(it));
    let checked = ending.and_then(|()| match lacking.or(others.find(|it| !it.exists())) {
        Some(path) => Err(Error::config(format_args!(
            "{} is missing or damaged; put it back, or remove the backups that need it",
            path.display()
        ))),
        None => Ok(()),
    });
    checked.map(|()| chain).map_err(|error| {
        let message = format_args!("{error}. Until then, no backup of that VM is pruned");
        Error::new(error.kind, message)
    })
}
