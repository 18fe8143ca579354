//! The image in a unit, and taking it out or changing it while commands run.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use stent_block::Image;
use stent_scsi::TrayLocked;

use super::{Sharing, Unit};

/// An image for as long as it is in a unit, and then until the last task on it has ended.
#[derive(Debug)]
pub(super) struct Medium {
    pub image: Image,
    pub sharing: Option<Sharing>,
    /// Nothing is sent. It is the last to be dropped, which tells a [`Departure`].
    farewell: OnceLock<Sender<()>>,
}

impl Medium {
    pub fn new(image: Image, sharing: Option<Sharing>) -> Arc<Self> {
        Arc::new(Self {
            image,
            sharing,
            farewell: OnceLock::new(),
        })
    }
}

/// An image that has left its unit, but may still have commands in flight.
#[derive(Debug)]
pub struct Departure {
    image: Image,
    farewell: Receiver<()>,
}

impl Departure {
    fn of(medium: Arc<Medium>) -> Self {
        let (sender, farewell) = mpsc::channel();
        _ = medium.farewell.set(sender);
        let image = medium.image.clone();
        Self { image, farewell }
    }

    pub fn image(&self) -> &Image {
        &self.image
    }

    /// Returns whether the commands have ended. Dropping this then closes the image.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.farewell.recv_timeout(timeout) != Err(RecvTimeoutError::Timeout)
    }
}

impl Unit {
    /// Takes the image out for good. No more commands reach it.
    pub fn detach(&self) -> Option<Departure> {
        self.0.inner.lock().medium.take().map(Departure::of)
    }

    /// Puts another disc in a drive, or none, and gives the one that was there. If the guest has
    /// locked the tray, it is asked to eject instead, unless the change is forced.
    pub fn change_disc(
        &self,
        disc: Option<Image>,
        force: bool,
    ) -> Result<Option<Departure>, TrayLocked> {
        let mut inner = self.0.inner.lock();
        let size = disc.as_ref().map_or(0, Image::size);
        inner.logic.change_disc(size, force)?;
        let medium = disc.map(|image| Medium::new(image, None));
        Ok(std::mem::replace(&mut inner.medium, medium).map(Departure::of))
    }

    /// Gives a disk that is not shared another image with the same contents, and tells the guest
    /// nothing. No command may be in flight. Those that wait will run on the new one.
    pub fn switch(&self, image: Image) {
        self.0.inner.lock().medium = Some(Medium::new(image, None));
    }

    /// Gives a disk the size that its image has grown to, and returns whether that is news.
    pub fn adopt_size(&self) -> bool {
        let mut inner = self.0.inner.lock();
        let size = inner.medium.as_ref().map(|medium| medium.image.size());
        size.is_some_and(|size| inner.logic.resize(size))
    }
}
