//! A disk's recent points, and what changed after each.

use std::io;

use serde::{Deserialize, Serialize};
use stent_block::DirtyMap;
use uuid::Uuid;

use super::store::{TrackingStore, damaged};

/// So many of the latest points are always kept.
pub(super) const RECENT: usize = 64;
/// Older ones stay by when they last served as a base, so that a run of failures, or a busier
/// series, doesn't push out the base of another.
pub(super) const MOST_POINTS: usize = RECENT + 16;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct DiskHistory {
    /// The oldest first.
    points: Vec<BackupPoint>,
    /// Why it goes no further back.
    origin: String,
    /// How many points there have been.
    count: u64,
}

#[derive(Debug, Serialize, Deserialize)]
struct BackupPoint {
    id: u128,
    size: u64,
    /// The count when it was made, or last asked for.
    used: u64,
    /// These and `unsaved` hold what changed until the next point, or else until now.
    files: Vec<u128>,
    #[serde(skip)]
    unsaved: DirtyMap,
}

impl DiskHistory {
    pub fn new(origin: impl Into<String>) -> Self {
        Self {
            points: Vec::new(),
            origin: origin.into(),
            count: 0,
        }
    }

    /// For one that comes from a file or a peer.
    pub fn checked(mut self) -> io::Result<Self> {
        // Saving leaves each point one file, and the rest of a migration adds none.
        if self.points.len() > MOST_POINTS || self.points.iter().any(|it| it.files.len() > 1) {
            return Err(damaged("it lists too much"));
        }
        self.origin = stent_host::text::printable(&stent_host::text::shorten(&self.origin, 1000));
        Ok(self)
    }

    pub fn files(&self) -> impl Iterator<Item = u128> {
        (self.points.iter()).flat_map(|point| point.files.iter().copied())
    }

    /// No point so far can be a base any more.
    pub fn lose(&mut self, reason: impl Into<String>) {
        if !std::mem::take(&mut self.points).is_empty() {
            self.origin = reason.into();
        }
    }

    /// The same, but for the latest, which has only just been made.
    pub fn lose_earlier(&mut self, reason: impl Into<String>) {
        let latest = self.points.pop();
        self.lose(reason);
        self.points.extend(latest);
    }

    /// Lets `note` add to the changes since the latest point, on a disk that now has `size`.
    pub fn note<T>(&mut self, size: u64, note: impl FnOnce(&mut DirtyMap) -> T) -> T {
        let mut unwanted = DirtyMap::default();
        let map = (self.points.last_mut()).map_or(&mut unwanted, |it| &mut it.unsaved);
        map.union(&DirtyMap::new(size));
        note(map)
    }

    pub fn push(&mut self, id: Uuid, size: u64) {
        self.count = self.count.saturating_add(1);
        self.points.push(BackupPoint {
            id: id.as_u128(),
            size,
            used: self.count,
            files: Vec::new(),
            unsaved: DirtyMap::default(),
        });
    }

    pub fn renew(&mut self, base: Uuid) {
        if let Ok(index) = self.find(base) {
            self.points[index].used = self.count;
        }
    }

    /// Leaves nothing in memory but the list. The files that it no longer names are left to a sweep.
    pub fn save(&mut self, store: &mut TrackingStore) -> io::Result<()> {
        while self.points.len() > MOST_POINTS {
            self.drop_a_point();
        }
        for point in &mut self.points {
            if point.files.len() > 1 || !point.unsaved.is_empty() {
                let map = &mut point.unsaved;
                (point.files.iter()).try_for_each(|&id| store.add_changes(id, map))?;
                point.files = vec![store.write_changes(map)?];
            }
            point.unsaved = DirtyMap::default();
        }
        Ok(())
    }

    fn drop_a_point(&mut self) {
        let older = 0..self.points.len() - RECENT;
        let index = older.min_by_key(|&it| self.points[it].used).unwrap_or(0);
        let dropped = self.points.remove(index);
        if let Some(earlier) = index.checked_sub(1).map(|it| &mut self.points[it]) {
            earlier.files.extend(dropped.files);
            earlier.unsaved.union(&dropped.unsaved);
        }
        self.origin = format!("the base is not among the disk's last {RECENT} backups");
    }

    /// What changed from `base` to `point`, with all that the disk has grown by.
    pub fn changes(
        &self,
        base: Uuid,
        point: Uuid,
        store: &TrackingStore,
    ) -> Result<DirtyMap, String> {
        let (first, last) = (self.find(base)?, self.find(point)?);
        let (then, now) = (self.points[first].size, self.points[last].size);
        let mut map = DirtyMap::new(now);
        for point in self.points.get(first..last).unwrap_or_default() {
            let mut files = point.files.iter();
            (files.try_for_each(|&id| store.add_changes(id, &mut map))).map_err(unreadable)?;
            map.union(&point.unsaved);
        }
        if first > last || then > now || map.size() != now {
            return Err("the disk has shrunk".into());
        }
        map.insert(then..now);
        Ok(map)
    }

    fn find(&self, id: Uuid) -> Result<usize, String> {
        let index = self.points.iter().position(|it| it.id == id.as_u128());
        index.ok_or_else(|| self.origin.clone())
    }
}

pub(super) fn unreadable(error: io::Error) -> String {
    format!("the record of its changes, in the VM's `tracking` folder, can't be read: {error}")
}

pub(super) fn unwritable(error: io::Error) -> String {
    format!("its changes could not be kept in the VM's `tracking` folder: {error}")
}
