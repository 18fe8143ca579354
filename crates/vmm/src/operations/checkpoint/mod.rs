//! Named points to which a VM can go back.

pub(crate) mod public {}
