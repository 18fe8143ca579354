//! Backups as they are stored: their chains, checksums and encryption. It knows no VM.
//!
//! A backup is a directory that its [`Manifest`] describes. Each disk in it is full, or an increment
//! on the same disk of its base, which lies in the same folder. A [`Draft`] writes one.

mod base;
mod checksum;
mod draft;
mod encryption;
mod error;
mod folder;
mod lock;
mod manifest;
mod qcow2;
mod stored;
mod writer;

pub use base::Base;
pub use draft::{Draft, Facts, NewDisk};
pub use encryption::{Decrypting, Encrypting, Identities, Recipients, is_encrypted};
pub use error::{Error, ErrorKind};
pub use folder::{Stored, backups_in, newest};
pub use manifest::{
    BaseName, Disk, ListedFile, MANIFEST, MAX_CHAIN, Manifest, SETTINGS, STARTED_MANIFEST,
};
pub use writer::DiskWriter;

/// The unit of an increment, which is also that of the checksums and of age's chunks.
const CLUSTER: u64 = checksum::BLOCK as u64;
