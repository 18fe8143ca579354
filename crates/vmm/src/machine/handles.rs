//! Values that are found by their type, so that no list names every device.

use std::any::Any;

#[derive(Default)]
pub(crate) struct Handles(Vec<Box<dyn Any + Send + Sync>>);

impl Handles {
    pub(super) fn insert(&mut self, handle: impl Any + Send + Sync) {
        self.0.push(Box::new(handle));
    }

    pub fn get<T: Any>(&self) -> Option<&T> {
        self.0.iter().find_map(|handle| handle.downcast_ref())
    }
}
