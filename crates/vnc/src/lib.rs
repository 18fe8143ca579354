//! A VNC server: a framebuffer out, input events in.
//!
//! The protocol is RFB (RFC 6143), with VeNCrypt, ExtendedDesktopSize and QEMU's key events as the
//! community's `rfbproto` document describes them. One thread accepts connections and each viewer
//! gets another, which owns everything that the viewer costs.

mod address;
mod connection;
mod error;
mod handshake;
mod input;
pub mod keyboard;
mod listener;
mod message;
mod password;
mod screen;
mod security;
mod server;
mod session;
#[cfg(feature = "testing")]
pub mod testing;
mod update;

pub use address::{Address, AddressError};
pub use error::Error;
pub use input::{Input, POINTER_MAX, button};
pub use screen::{Screen, screenshot_png};
pub use server::{MAX_VIEWERS, Options, Server, TlsFiles};
