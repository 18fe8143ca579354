//! Disk images, their locks and the I/O engine.
//!
//! An [`Image`] is opened once, before the VM's threads start, and shared between them. Each I/O
//! thread has its own [`Engine`], which runs [`Operation`]s on any image and also waits for the
//! thread's doorbells.

mod clones;
mod disc;
mod engine;
mod error;
mod fencing;
mod format;
mod host;
mod image;
mod lock;
mod make;
mod mapped;
mod marks;
mod memory;
mod mirror;
mod operation;
mod qcow2;
mod raw;
mod sectors;
#[cfg(test)]
mod tests;
mod tracking;
mod vhd;
mod vhdx;
mod vmdk;

pub use clones::LinkedClone;
pub use engine::{Backend, Engine, Event, OVERDUE};
pub use error::{IoError, OpenError, OpenErrorKind};
pub use fencing::{Fencing, FencingError, Ticket};
pub use format::{Format, UnknownFormat};
pub use host::{data_runs, is_zero};
pub use image::{
    BackingStamp, Backlog, CopyHandle, Description, Extent, Image, InstantCopy, InstantView,
    Lookup, OpenOptions, Piece, Window, WriteCount,
};
pub use make::{Converted, MakeError, NewImage, Stream};
pub use mapped::BackingFile;
pub use mirror::{Mirror, MirrorHandle, MirrorScope, MirrorStep, MirrorTarget, RunningMirror};
pub use operation::{Call, Operation, Segment};
pub use raw::Direct;
pub use sectors::Sectors;
pub use tracking::{DirtyMap, GRANULE, Tracker};

/// Sizes and offsets in an image are multiples of this.
pub const SECTOR_SIZE: u64 = 512;
