//! What can be done with a VM. Each operation adds its own methods to [`Vm`](crate::Vm).

mod background;
pub(crate) mod backup;
pub(crate) mod certificates;
pub(crate) mod dump;
mod memory_file;
pub(crate) mod migration;
pub(crate) mod snapshot;
