//! One disk of a running VM: its history, and all that could make that untrue.

use std::io;
use std::path::Path;

use stent_block::{DirtyMap, Image, Tracker};
use uuid::Uuid;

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
    /// stent itself is at work on the files.
    pub is_changing: bool,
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
            is_changing: false,
        }
    }

    pub fn watch(&self) -> Option<FileWatch> {
        self.watch.clone().ok().flatten()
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
            Ok(Some(watch)) if self.is_changing => watcher.check_closes(watch, &self.image),
            Ok(Some(watch)) => watcher.check(watch, &self.image),
            Err(reason) => {
                self.watch = watcher.add(&self.image);
                Err(reason)
            }
        };
        self.heed(verdict);
        self.check_flushes();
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
        let layers = self.fixed_images().map(|image| LayerStamp::of(image, None));
        self.fixed = layers.collect::<io::Result<_>>().ok();
    }

    fn fixed_verdict(&self) -> Result<(), String> {
        match &self.fixed {
            Some(layers) => layer::check_all(layers, self.fixed_images()),
            None if self.fixed_images().next().is_none() => Ok(()),
            None => Err("the disk's read-only files could not be examined".into()),
        }
    }

    pub fn check_fixed(&mut self) {
        if let Err(reason) = self.fixed_verdict() {
            self.history.lose(reason);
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
        if let Err(reason) = self.fixed_verdict() {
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
        if !self.is_changing {
            self.check_fixed();
        }
        watcher.remove(self.watch());
        let mut next = Self::new(image, self.history, watcher);
        (next.store, next.is_changing) = (self.store, self.is_changing);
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
        watcher.remove(self.watch());
        if let Err(error) = self.save(Some(directory), serial) {
            self.history.lose(unwritable(error));
        }
        (self.store.as_mut()).map_or(Ok(()), |store| seal.write(&self.history, store))
    }
}

fn tracker(image: &Image) -> Result<&Tracker, String> {
    (image.track()).map_err(|error| format!("there was no memory to track its changes: {error}"))
}
