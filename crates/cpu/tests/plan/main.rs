//! Plans for Intel-like and AMD-like hosts, read back as a guest reads them.
//!
//! The numbers here are written out from the vendors' manuals and the Hyper-V specification, and
//! share nothing with the crate's own constants.

mod carried;
mod dumps;
mod facilities;
mod guest;
mod hosts;
mod hyperv;
mod model_properties;
mod models;
mod processor;
mod properties;
mod settings;
