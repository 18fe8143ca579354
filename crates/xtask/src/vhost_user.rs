//! vhost-device-scsi: a vhost-user backend that others wrote, for the tests to read through.

use std::path::PathBuf;

use anyhow::Result;

use crate::cache;

/// Tells the tests where the program is.
pub const VARIABLE: &str = "STENT_VHOST_DEVICE_SCSI";

/// Builds the program unless it is cached, and returns its path.
pub fn backend() -> Result<PathBuf> {
    // Not `--locked`: that pins a vhost-user-backend which loses its place when a driver starts again.
    cache::program("vhost-device-scsi", "--version=0.1.0")
}
