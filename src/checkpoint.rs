//! Checkpoints: named points to which a VM can go back, with its disks, settings, UEFI variables and
//! TPM.
//!
//! These functions are for a VM that is stopped. One that runs has
//! [`Vm::create_checkpoint`](crate::Vm::create_checkpoint) and
//! [`Vm::delete_checkpoint`](crate::Vm::delete_checkpoint).
//!
//! ```no_run
//! use stent::checkpoint::{self, NewCheckpoint};
//! use stent::{Config, Vm};
//!
//! checkpoint::create(&Config::load("ehr1")?, &NewCheckpoint::named("clean"))?;
//! // Each step changes vm.toml, so the settings are loaded again.
//! Vm::start(Config::load("ehr1")?)?.wait()?;
//! checkpoint::revert(&Config::load("ehr1")?, Some("clean"))?;
//! # Ok::<(), stent::Error>(())
//! ```

pub use stent_vmm::{
    Checkpoint, NewCheckpoint, create_checkpoint as create, delete_checkpoint as delete,
    list_checkpoints as list, revert_to_checkpoint as revert,
};
