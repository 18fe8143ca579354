//! Moving a disk to another file, device or format.

mod destination;
mod device;
mod mover;
mod note;
mod request;
mod running;
mod source;
mod stopped;

pub use note::is_move_note;
pub(crate) use note::settle;

pub use request::DiskMove;
