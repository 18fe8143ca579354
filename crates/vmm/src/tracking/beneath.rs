//! A layer beneath a checkpoint, while stent itself may write to it.
//!
//! Its times prove nothing then, so it is watched as the top is.

use stent_block::Image;

use super::canary::Canary;
use super::watch::{FileWatch, Watcher};

pub(super) struct WatchedLayer {
    image: Image,
    /// Or why the file has none.
    watch: Result<Option<FileWatch>, String>,
    pub canary: Option<Canary>,
}

impl WatchedLayer {
    /// They have no canaries yet, as making one reads the file.
    pub fn all_beneath(top: &Image, watcher: &mut Watcher) -> Vec<Self> {
        let new = |image: &Image| Self {
            image: image.clone(),
            watch: watcher.add(image),
            canary: None,
        };
        top.chain().skip(1).map(new).collect()
    }

    pub fn make_canary(&mut self) {
        self.canary = Canary::of(&self.image);
    }

    pub fn watch(&self) -> Option<FileWatch> {
        self.watch.clone().ok().flatten()
    }

    pub fn check(&self, watcher: &mut Watcher) -> Result<(), String> {
        (self.watch.clone()?.iter()).try_for_each(|&it| watcher.check(it, &self.image))?;
        self.canary.iter().try_for_each(|it| it.check(&self.image))
    }
}
