//! Moving a disk to another file, device or format.

mod destination;
mod device;
mod mover;
mod request;
mod running;
mod source;
mod stopped;

pub use request::DiskMove;
