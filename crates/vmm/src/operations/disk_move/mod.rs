//! Moving a disk to another file, device or format.

pub(crate) mod public {}
