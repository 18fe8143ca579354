//! `checkpoints/index.json`: a VM's checkpoints, the files of its disks, and the step under way.
//!
//! Each disk is a tree of *layers*. The root is the image that it had before, and the others are
//! overlays. The guest writes to one leaf, the *top*. A checkpoint names one layer of each disk,
//! which stays as it is for as long as any does.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use stent_block::Image;
use stent_host::text::printable;

use crate::Error;
use crate::files::{is_same_file, read_text};

pub(crate) const FOLDER: &str = "checkpoints";
pub(crate) const INDEX: &str = "index.json";
const VERSION: u64 = 1;
/// With their overlays, they leave room in a chain for the disk's own backing files.
pub(crate) const MOST_CHECKPOINTS: usize = 32;
/// So many fit in a file that can still be read.
pub(crate) const MOST_LAYERS: usize = 1024;
const LONGEST_NAME: usize = 64;
/// What a checkpoint may have in the folder, by extension.
pub(crate) const SETTINGS: &str = "toml";
pub(crate) const VARIABLES: &str = "uefi-vars";
pub(crate) const TPM: &str = "tpm";
pub(crate) const MEMORY: &str = "snapshot";

/// Paths start in the VM's directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Index {
    version: u64,
    pub now: CheckpointTree,
    pub step: Option<Step>,
    /// Files that have yet to be removed.
    pub garbage: BTreeSet<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CheckpointTree {
    /// The checkpoint that the VM has gone on from.
    pub current: Option<u32>,
    /// The oldest first.
    pub points: Vec<Point>,
    /// Each comes after its parent.
    pub layers: Vec<Layer>,
}

/// A change that takes effect when `vm.toml` is replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Step {
    pub next: CheckpointTree,
    /// Without one, only the process that began the step can finish it.
    pub sign: Option<Sign>,
}

/// What `vm.toml` has once a step has taken effect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Sign {
    Disk(PathBuf),
    /// That of a revert.
    Generation(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Point {
    pub id: u32,
    pub name: String,
    pub parent: Option<u32>,
    pub milliseconds_since_1970: u64,
    pub guest: Guest,
    pub has_memory: bool,
    /// Its layers may have begun to change.
    pub is_deleting: bool,
    /// For each writable disk of its settings, in their order.
    pub disks: Vec<PointDisk>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Guest {
    Stopped,
    /// Or it was when it lost its power.
    Running,
    Frozen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PointDisk {
    pub layer: u32,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layer {
    pub id: u32,
    pub path: PathBuf,
    pub is_top: bool,
    pub kind: LayerKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LayerKind {
    Base(Base),
    Overlay { parent: u32 },
}

/// What `vm.toml` said of a disk before it had checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Base {
    pub format: Option<String>,
    pub backing: bool,
    pub had_serial: bool,
    pub had_sector_size: bool,
    /// A device that has been extended holds anything beyond this.
    pub size: u64,
}

impl Index {
    pub fn path(directory: &Path) -> PathBuf {
        directory.join(FOLDER).join(INDEX)
    }

    pub fn read(directory: &Path) -> Result<Self, Error> {
        let path = Self::path(directory);
        match path.try_exists() {
            Ok(false) => Ok(Self::default()),
            _ => Self::parse(&read_text("list of checkpoints", &path)?)
                .map_err(|flaw| Error::config(format_args!("{} {flaw}", path.display()))),
        }
    }

    /// A flaw goes after the file's name.
    pub fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let damaged = |why: &dyn std::fmt::Display| {
            let why = printable(&stent_host::text::shorten(&why.to_string(), 200));
            format!(
                "is damaged ({why}); put back a copy, or move it away to give up the checkpoints"
            )
        };
        let Versioned { version } = serde_json::from_str(text).map_err(|it| damaged(&it))?;
        if version != VERSION {
            return Err(format!(
                "is of version {version}, and this stent knows only {VERSION}; upgrade stent"
            ));
        }
        let this: Self = serde_json::from_str(text).map_err(|it| damaged(&it))?;
        let next = this.step.iter().map(|step| &step.next);
        (next.chain([&this.now]).try_for_each(CheckpointTree::check)).map_err(|it| damaged(&it))?;
        let is_ours =
            |it: &PathBuf| Image::is_checkpoint_overlay(it) || it.parent() == Some(FOLDER.as_ref());
        match this.garbage.iter().all(is_ours) {
            true => Ok(this),
            false => Err(damaged(&"it would remove a file that is no checkpoint's")),
        }
    }

    pub fn to_text(&self) -> serde_json::Result<String> {
        let this = Self {
            version: VERSION,
            ..self.clone()
        };
        serde_json::to_string(&this).map(|text| text + "\n")
    }

    pub fn is_settled(&self) -> bool {
        self.step.is_none() && self.garbage.is_empty()
    }

    /// The file that has a disk's newest data, if the one at `path` is only a layer beneath that.
    pub fn top_above(&self, directory: &Path, path: &Path) -> Option<PathBuf> {
        let layer = self.now.layer_at(directory, path).filter(|it| !it.is_top)?;
        Some(directory.join(&self.now.top_of(layer.id).path))
    }
}

impl CheckpointTree {
    /// What the other methods rely on.
    fn check(&self) -> Result<(), &'static str> {
        let require = |is_so, flaw| if is_so { Ok(()) } else { Err(flaw) };
        let is_small = self.points.len() <= MOST_CHECKPOINTS && self.layers.len() <= MOST_LAYERS;
        require(is_small, "it has too many entries")?;
        let (mut ids, mut paths) = (HashSet::new(), HashSet::new());
        for layer in &self.layers {
            let fits = layer.parent().is_none_or(|parent| {
                let is_below = ids.contains(&parent) && !self.layer(parent).is_top;
                is_below && Image::is_checkpoint_overlay(&layer.path)
            });
            let is_new = ids.insert(layer.id) && paths.insert(&layer.path);
            require(fits && is_new, "its overlays make no tree")?;
        }
        let tops = self.layers.iter().filter(|it| it.is_top);
        let mut bases = Vec::from_iter(tops.map(|it| self.base_of(it.id).id));
        let count = self
            .layers
            .iter()
            .filter(|it| it.parent().is_none())
            .count();
        let has_as_many = bases.len() == count;
        bases.sort_unstable();
        bases.dedup();
        require(has_as_many && bases.len() == count, "a disk has no one top")?;
        let mut points = HashSet::new();
        for point in &self.points {
            let is_kept = |it: &PointDisk| ids.contains(&it.layer) && !self.layer(it.layer).is_top;
            require(point.disks.iter().all(is_kept), "a checkpoint lacks a disk")?;
            require(points.insert(point.id), "two checkpoints have one id")?;
            require(check_name(&point.name).is_ok(), "a name is no name")?;
        }
        Ok(())
    }

    pub fn layer(&self, id: u32) -> &Layer {
        let layer = self.layers.iter().find(|it| it.id == id);
        layer.expect("ids are checked as the index is read")
    }

    pub fn layer_mut(&mut self, id: u32) -> &mut Layer {
        let layer = self.layers.iter_mut().find(|it| it.id == id);
        layer.expect("ids are checked as the index is read")
    }

    pub fn layer_at(&self, directory: &Path, path: &Path) -> Option<&Layer> {
        (self.layers.iter()).find(|it| is_same_file(&directory.join(&it.path), path))
    }

    pub fn base_of(&self, id: u32) -> &Layer {
        let mut layer = self.layer(id);
        while let Some(parent) = layer.parent() {
            layer = self.layer(parent);
        }
        layer
    }

    pub fn top_of(&self, id: u32) -> &Layer {
        let (base, mut layers) = (self.base_of(id).id, self.layers.iter());
        let top = layers.find(|it| it.is_top && self.base_of(it.id).id == base);
        top.expect("each disk's top is checked as the index is read")
    }

    pub fn children(&self, id: u32) -> Vec<&Layer> {
        Vec::from_iter(self.layers.iter().filter(|it| it.parent() == Some(id)))
    }

    /// Whether neither the guest nor a checkpoint needs the layer to stay as it is.
    fn is_spare(&self, layer: &Layer) -> bool {
        let mut disks = self.points.iter().flat_map(|it| &it.disks);
        !layer.is_top && disks.all(|it| it.layer != layer.id)
    }

    /// Forgets the overlays that nothing reads, and the disks that are on their bases again.
    pub fn prune(&mut self) {
        for layer in self.layers.clone().iter().rev() {
            let is_idle = match layer.kind {
                LayerKind::Base(_) => layer.is_top,
                LayerKind::Overlay { .. } => self.is_spare(layer),
            };
            if is_idle && self.children(layer.id).is_empty() {
                self.layers.retain(|it| it.id != layer.id);
            }
        }
    }

    /// A layer that serves only its one child, and that child. The lowest comes first, so a merge
    /// that was interrupted is finished before any above it begins.
    pub fn next_merge(&self) -> Option<(u32, u32)> {
        let mut spare = self.layers.iter().filter(|it| self.is_spare(it));
        spare.find_map(|parent| match self.children(parent.id)[..] {
            [child] => Some((parent.id, child.id)),
            _ => None,
        })
    }

    /// With `parent` in the place of its `child`.
    pub fn merged(&self, parent: u32, child: u32) -> Self {
        let mut next = self.clone();
        next.layer_mut(parent).is_top = self.layer(child).is_top;
        next.layers.retain(|it| it.id != child);
        for above in self.children(child) {
            next.layer_mut(above.id).kind = LayerKind::Overlay { parent };
        }
        let disks = next.points.iter_mut().flat_map(|it| &mut it.disks);
        disks
            .filter(|it| it.layer == child)
            .for_each(|it| it.layer = parent);
        next.prune();
        next
    }

    /// All that stent has made for it, or may have.
    pub fn files(&self) -> BTreeSet<PathBuf> {
        let overlays = self.layers.iter().filter(|it| it.parent().is_some());
        let kinds = [SETTINGS, VARIABLES, TPM, MEMORY];
        let own = (self.points.iter()).flat_map(|point| kinds.map(|kind| point.file(kind)));
        overlays.map(|it| it.path.clone()).chain(own).collect()
    }
}

impl Point {
    pub fn file(&self, kind: &str) -> PathBuf {
        Path::new(FOLDER).join(format!("{:08x}.{kind}", self.id))
    }
}

impl Layer {
    pub fn parent(&self) -> Option<u32> {
        match self.kind {
            LayerKind::Base(_) => None,
            LayerKind::Overlay { parent } => Some(parent),
        }
    }
}

/// A name is only ever shown, and is no part of any path.
pub(crate) fn check_name(name: &str) -> Result<(), Error> {
    let has_length = (1..=LONGEST_NAME).contains(&name.chars().count());
    if has_length && name.trim() == name && printable(name) == name {
        return Ok(());
    }
    Err(Error::config(format_args!(
        "a checkpoint can't be called `{}`; use 1 to {LONGEST_NAME} visible characters, with no \
         space at either end",
        printable(&stent_host::text::shorten(name, 100))
    )))
}

/// Reads an index, and deletes its checkpoints on paper. It gives how many it had.
#[doc(hidden)]
pub fn rehearse_checkpoint_index(text: &str) -> Result<usize, String> {
    let index = Index::parse(text)?;
    assert_eq!(
        index.to_text().ok().map(|it| Index::parse(&it)),
        Some(Ok(index.clone()))
    );
    let mut state = index.now.clone();
    while state.points.pop().is_some() {
        state.prune();
        while let Some((parent, child)) = state.next_merge() {
            state = state.merged(parent, child);
            assert_eq!(state.check(), Ok(()));
        }
    }
    assert!(index.now.points.is_empty() || state.layers.is_empty());
    Ok(index.now.points.len())
}
