//! Backups as they are stored: their chains, checksums and encryption. It knows no VM.
//!
//! A backup is a directory that its [`Manifest`] describes. Each disk in it is full, or an increment
//! on the same disk of its base, which lies in the same folder. A [`Draft`] writes one, a
//! [`Chain`] reads one with all that it builds on, and a [`Prune`] merges the old ones away.

mod base;
mod chain;
mod checked;
mod checksum;
mod draft;
mod encryption;
mod error;
mod folder;
mod layer;
mod lock;
mod manifest;
mod meter;
mod prune;
mod qcow2;
mod stored;
#[doc(hidden)]
pub mod testing;
#[cfg(test)]
mod tests;
mod writer;

pub use base::Base;
pub use chain::{Chain, Finding};
pub use checked::Fault;
pub use draft::{Draft, Facts, NewDisk};
pub use encryption::{Decrypting, Encrypting, Identities, Recipients, is_encrypted};
pub use error::{Error, ErrorKind};
pub use folder::{Stored, backups_in, newest};
pub use manifest::{
    BaseName, Disk, ListedFile, MANIFEST, MAX_CHAIN, Manifest, SETTINGS, STARTED_MANIFEST,
};
pub use meter::{Meter, Tell};
pub use prune::{Fate, Prune, Verdict};
pub use writer::DiskWriter;

/// The unit of an increment, which is also that of the checksums and of age's chunks.
const CLUSTER: u64 = checksum::BLOCK as u64;
