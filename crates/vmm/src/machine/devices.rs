//! A machine's devices, as one.

use std::any::Any;
use std::sync::Arc;

use stent_devices::Device;
use stent_devices::state::Outline;

use super::handles::Handles;

#[derive(Default)]
pub(crate) struct Devices {
    /// Those that others are wired to.
    pub(super) wired: Handles,
    pub cards: Vec<Arc<dyn Device>>,
    /// In the order in which they were built.
    pub(super) all: Vec<Arc<dyn Device>>,
}

impl Devices {
    pub(super) fn add<T: Device + Any>(&mut self, device: Arc<T>) {
        self.wired.insert(device.clone());
        self.all.push(device);
    }

    pub fn find<T: Any>(&self) -> Option<Arc<T>> {
        self.wired.get().cloned()
    }

    /// For one that every plan has, and has early.
    pub(super) fn fixed<T: Any>(&self) -> Arc<T> {
        self.find().expect("the plan has this device")
    }

    /// Those that have a state to save.
    pub(super) fn saved(&self) -> impl Iterator<Item = (Outline, &Arc<dyn Device>)> {
        (self.all.iter()).filter_map(|device| Some((device.outline()?, device)))
    }

    pub fn quiesce(&self) {
        self.all.iter().rev().for_each(|device| device.quiesce());
    }

    pub fn resume(&self) {
        self.all.iter().for_each(|device| device.resume());
    }

    pub(super) fn reset(&self) {
        // Those that were built later may hold on to those built before.
        self.all.iter().rev().for_each(|device| device.reset());
    }
}
