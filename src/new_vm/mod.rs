//! What every maker of a VM's directory needs, whether it creates, imports or clones one.

pub(crate) mod bytes;
mod directory;
pub(crate) mod fat;
pub(crate) mod host;
pub(crate) mod names;
pub(crate) mod partitions;
pub(crate) mod ports;
pub(crate) mod template;

use uuid::Uuid;

pub(crate) use directory::{Directory, Draft, SERIAL_LOG, SETTINGS, UEFI_VARS};

/// What the user should know of a new VM.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// What was chosen, and why.
    pub notes: Vec<String>,
    /// What may keep the guest from working, each with its remedy.
    pub warnings: Vec<String>,
    /// The loopback port that leads to the guest's RDP or SSH.
    pub remote_port: Option<u16>,
}

impl Report {
    pub(crate) fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    pub(crate) fn warn(&mut self, text: impl Into<String>) {
        self.warnings.push(text.into());
    }
}

/// For a machine or a disk.
pub(crate) fn new_serial() -> String {
    format!("{:016X}", Uuid::new_v4().as_u64_pair().1)
}

/// A locally administered address, with 40 random bits.
pub(crate) fn new_mac() -> String {
    let [a, b, c, d, e, ..] = Uuid::new_v4().into_bytes();
    mac_text([0x52, a, b, c, d, e])
}

pub(crate) fn mac_text(bytes: [u8; 6]) -> String {
    bytes.map(|byte| format!("{byte:02x}")).join(":")
}

/// As a TOML string.
pub(crate) fn quote(text: &str) -> String {
    toml::Value::from(text).to_string()
}
