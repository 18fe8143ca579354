//! A read-only NBD server, with block status.
//!
//! It speaks the fixed newstyle handshake of the NBD project's `proto.md`, with simple or structured
//! replies. Each export has the context `base:allocation`, and may have a dirty bitmap under the
//! name that QEMU would give it. Clients are untrusted: each has one thread and one buffer.

mod handshake;
mod server;
mod transmission;
mod wire;

use std::io::{self, Read, Write};

pub use server::{MAX_CLIENTS, serve};

/// A disk or a file that never changes. Several threads use it at once.
pub trait Export: Sync {
    /// What clients ask for. An empty name asks for the first export.
    fn name(&self) -> &str;

    fn description(&self) -> &str;

    /// In bytes.
    fn size(&self) -> u64;

    /// Fills `buffer`, which is at most [`PIECE`] bytes. The range lies within the export, and may
    /// have any alignment.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// The run from `offset` on, which is set if it may hold anything but zeros.
    fn allocation_at(&self, offset: u64) -> io::Result<Run>;

    /// The NAME in `qemu:dirty-bitmap:NAME`, if the export has a bitmap.
    fn bitmap(&self) -> Option<&str>;

    /// The run from `offset` on, which is set if it has changed. Only with a bitmap is it asked for.
    fn changes_at(&self, offset: u64) -> Run;
}

/// Bytes that are alike. The next run may be like them too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// Not 0. It may reach past the export's end.
    pub length: u64,
    pub is_set: bool,
}

/// A longer read is made in pieces of this size.
pub const PIECE: usize = 1 << 20;

/// Serves one client until it leaves. `on_ready` is called once it has chosen an export.
pub fn converse(
    mut from: impl Read,
    mut to: impl Write,
    exports: &[&dyn Export],
    on_ready: impl FnOnce(),
) -> io::Result<()> {
    let Some(terms) = handshake::negotiate(&mut from, &mut to, exports)? else {
        return Ok(());
    };
    on_ready();
    transmission::run(from, to, &terms)
}
