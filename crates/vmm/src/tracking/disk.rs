//! One disk of a running VM: its history, and all that could make that untrue.

use std::io;
use std::path::Path;

use stent_block::{DirtyMap, Image, Tracker};
use uuid::Uuid;

use super::beneath::WatchedLayer;
use super::canary::Canary;
use super::history::{DiskHistory, unwritable};
use super::layer::{self, LayerStamp};
use super::seal::Seal;
use super::store::TrackingStore;
use super::watch::{FileWatch, Watcher};

pub(super) struct TrackedDisk {
    pub image: Image,
    pub history: DiskHistory,
    /// It is made when it is first needed, which is never while the guest is held.
    pub store: Option<TrackingStore>,
    /// Or why the file has none.
    watch: Result<Option<FileWatch>, String>,
    /// The layers that the guest only reads, once they have been looked at.
    fixed: Option<Vec<LayerStamp>>,
    canary: Option<Canary>,
    /// While stent itself is at work on the checkpoints.
    changing: Option<Vec<WatchedLayer>>,
}

impl TrackedDisk {
    /// No guest's request may be in flight, nor any that `history` lacks have been made.
    pub fn new(image: &Image, mut history: DiskHistory, watcher: &mut Watcher) -> Self {
        if let Err(reason) = tracker(image) {
            history.lose(reason);
        }
        Self {
            image: image.clone(),
            history,
            store: None,
            watch: watcher.add(image),
            fixed: None,
            canary: None,
            changing: None,
        }
    }

    pub fn watch(&self) -> Option<FileWatch> {
        self.watch.clone().ok().flatten()
    }

    pub fn watches(&self) -> Vec<FileWatch> {
        let beneath = self.changing.iter().flatten();
        let beneath = beneath.filter_map(WatchedLayer::watch);
        beneath.chain(self.watch()).collect()
    }

    pub fn fixed(&self) -> &[LayerStamp] {
        self.fixed.as_deref().unwrap_or_default()
    }

    fn heed(&mut self, verdict: Result<(), String>) {
        if let Err(reason) = verdict {
            self.history.lose(reason);
        }
    }

    /// Moves the tracker's marks to the history.
    pub fn collect(&mut self, take: fn(&Tracker, &mut DirtyMap)) {
        let Self { image, history, .. } = self;
        let taken = tracker(image).map(|it| history.note(image.size(), |map| take(it, map)));
        self.heed(taken);
    }

    /// For an image that stent has filled with what the disk held already.
    pub fn forget_marks(&self) {
        if let Ok(tracker) = tracker(&self.image) {
            tracker.take_at_rest(&mut DirtyMap::new(self.image.size()));
        }
    }

    /// Ends the history if the image may hold what the guest did not write. It does no I/O.
    pub fn check_writers(&mut self, watcher: &mut Watcher) {
        let verdict = match self.watch.clone() {
            Ok(None) => Ok(()),
            Ok(Some(watch)) => watcher.check(watch, &self.image),
            Err(reason) => {
                self.watch = watcher.add(&self.image);
                Err(reason)
            }
        };
        self.heed(verdict);
        for layer in self.changing.iter().flatten() {
            if let Err(reason) = layer.check(watcher) {
                self.history.lose(reason);
            }
        }
        self.check_flushes();
    }

    /// From now on, stent may write to the layers beneath the disk's checkpoints.
    pub fn begin_change(&mut self, watcher: &mut Watcher) {
        let mut beneath = WatchedLayer::all_beneath(&self.image, watcher);
        beneath.iter_mut().for_each(WatchedLayer::make_canary);
        self.check_fixed();
        self.changing = Some(beneath);
    }

    pub fn end_change(&mut self, watcher: &mut Watcher) {
        self.check_fixed();
        // The stamps come first, so that no write falls between them and the watches.
        self.accept_fixed();
        self.check_writers(watcher);
        let beneath = self.changing.take().into_iter().flatten();
        watcher.remove(beneath.filter_map(|it| it.watch()));
    }

    /// The part of that which holds while a migration's destination has the file open.
    pub fn check_closes(&mut self, watcher: &mut Watcher) {
        let verdict = self
            .watch
            .clone()
            .and_then(|watch| watch.map_or(Ok(()), |it| watcher.check_closes(it, &self.image)));
        self.heed(verdict);
        self.check_flushes();
    }

    fn check_flushes(&mut self) {
        if self.image.chain().any(Image::has_lost_writes) {
            let path = self.image.path().display();
            (self.history).lose(format!("the host has failed to flush writes to {path}"));
        }
    }

    fn fixed_images(&self) -> impl Iterator<Item = &Image> {
        self.image
            .chain()
            .skip(usize::from(!self.image.is_read_only()))
    }

    /// Takes the layers that the guest only reads to be right as they are now.
    pub fn accept_fixed(&mut self) {
        self.canary = self.canary.take().or_else(|| Canary::of(&self.image));
        let layers = self.fixed_images().map(|image| LayerStamp::of(image, None));
        self.fixed = layers.collect::<io::Result<_>>().ok();
    }

    fn fixed_verdict(&self) -> Result<(), String> {
        self.canary
            .iter()
            .try_for_each(|it| it.check(&self.image))?;
        match &self.fixed {
            Some(layers) if self.changing.is_some() => (layers.iter().zip(self.fixed_images()))
                .filter(|(_, image)| image.is_read_only())
                .try_for_each(|(layer, image)| layer.check(image)),
            Some(layers) => layer::check_all(layers, self.fixed_images()),
            None if self.fixed_images().next().is_none() => Ok(()),
            None => Err("the disk's read-only files could not be examined".into()),
        }
    }

    pub fn check_fixed(&mut self) {
        if let Err(reason) = self.fixed_verdict() {
            self.history.lose(reason);
            self.canary = None;
            self.accept_fixed();
        }
    }

    /// The guest is held.
    pub fn begin(&mut self, point: Uuid, watcher: &mut Watcher) {
        self.collect(Tracker::take_at_rest);
        self.check_writers(watcher);
        self.history.push(point, self.image.size());
    }

    /// What [`Self::begin`] has no time for. Nothing has been copied yet.
    pub fn finish(&mut self, directory: Option<&Path>, serial: &str) {
        // The file may have grown. The new one comes first, so that no cut falls between the two.
        let canary = Canary::of(&self.image);
        let verdict = self.fixed_verdict();
        self.canary = canary;
        if let Err(reason) = verdict {
            self.history.lose_earlier(reason);
            self.accept_fixed();
        }
        if let Err(error) = self.save(directory, serial) {
            self.history.lose_earlier(unwritable(error));
        }
    }

    pub fn save(&mut self, directory: Option<&Path>, serial: &str) -> io::Result<()> {
        let store = match self.store.take() {
            Some(store) => store,
            None => TrackingStore::make(directory, serial)?,
        };
        let store = self.store.insert(store);
        self.history.save(store)?;
        store.sweep(self.history.files());
        Ok(())
    }

    /// Goes on with an image of the same contents. The guest is held.
    pub fn switch(mut self, image: &Image, watcher: &mut Watcher) -> Self {
        self.collect(Tracker::take_at_rest);
        self.check_writers(watcher);
        self.check_fixed();
        let (earlier, top) = (self.watches(), self.watch());
        let mut next = Self::new(image, self.history, watcher);
        next.store = self.store;
        if let Some(layers) = self.changing {
            let canaries = layers.into_iter().map(|it| (it.watch(), it.canary));
            let mut canaries = Vec::from_iter(canaries.chain([(top, self.canary)]));
            let mut beneath = WatchedLayer::all_beneath(image, watcher);
            for layer in beneath.iter_mut().filter(|it| it.watch().is_some()) {
                let own = canaries.iter_mut().find(|it| it.0 == layer.watch());
                layer.canary = own.and_then(|it| it.1.take());
            }
            next.changing = Some(beneath);
        }
        // A file that both images have stays watched throughout.
        let kept = next.watches();
        watcher.remove(earlier.into_iter().filter(|it| !kept.contains(it)));
        next.forget_marks();
        next.accept_fixed();
        next
    }

    /// The guest has made its last request. This releases the image, as closing may write to it.
    pub fn seal(mut self, directory: &Path, serial: &str, watcher: &mut Watcher) -> io::Result<()> {
        self.collect(Tracker::take_at_rest);
        self.check_fixed();
        if !self.image.is_read_only() {
            self.image.release().map_err(io::Error::other)?;
        }
        let seal = Seal::new(directory, &self.image, None)?;
        // Last, so that no write falls between the watch and the seal.
        self.check_writers(watcher);
        watcher.remove(self.watches());
        if let Err(error) = self.save(Some(directory), serial) {
            self.history.lose(unwritable(error));
        }
        (self.store.as_mut()).map_or(Ok(()), |store| seal.write(&self.history, store))
    }
}

fn tracker(image: &Image) -> Result<&Tracker, String> {
    (image.track()).map_err(|error| format!("there was no memory to track its changes: {error}"))
}
