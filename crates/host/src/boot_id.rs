//! Telling one host, and one boot of it, from another.

use std::{fs, io};

/// A text that the kernel draws at random as it boots.
pub fn boot_id() -> io::Result<String> {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(text.trim().into())
}
