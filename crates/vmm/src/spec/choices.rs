//! Spec that are one of a few words.

use std::fmt;
use std::str::FromStr;

use super::value::choice;
use crate::Error;

/// What a guest's reboot does. It parses from `restart` and `stop`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnReboot {
    /// The machine resets and boots again, in the same process.
    #[default]
    Restart,
    /// The VM ends with [`Exit::Rebooted`](crate::Exit::Rebooted).
    Stop,
}

impl FromStr for OnReboot {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        choice(text, &[("restart", Self::Restart), ("stop", Self::Stop)])
    }
}

impl fmt::Display for OnReboot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Restart => "restart",
            Self::Stop => "stop",
        })
    }
}

/// A storage controller. It parses from `scsi` and `sata`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bus {
    /// virtio-scsi, the fast one. Windows needs the vioscsi driver for it.
    Scsi,
    /// AHCI, which any guest can drive. It has six ports.
    Sata,
}

impl FromStr for Bus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        choice(text, &[("scsi", Self::Scsi), ("sata", Self::Sata)])
    }
}

impl fmt::Display for Bus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Scsi => "scsi",
            Self::Sata => "sata",
        })
    }
}

/// A disk's logical and physical sectors. It parses from `512n`, `512e` and `4Kn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SectorSize {
    /// Both have 512 bytes.
    Native512,
    /// Logical ones of 512 bytes in physical ones of 4,096, as a file has by default.
    Emulated512,
    /// Both have 4,096 bytes. SATA does not take this.
    Native4K,
}

impl SectorSize {
    fn name(self) -> &'static str {
        match self {
            Self::Native512 => "512n",
            Self::Emulated512 => "512e",
            Self::Native4K => "4Kn",
        }
    }
}

impl FromStr for SectorSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let all = [Self::Native512, Self::Emulated512, Self::Native4K];
        choice(text, &all.map(|size| (size.name(), size)))
    }
}

impl fmt::Display for SectorSize {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// What time the real-time clock starts at. It parses from `utc` and `local`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rtc {
    /// What Linux expects.
    #[default]
    Utc,
    /// The time in the host's zone, which Windows expects.
    Local,
}

impl FromStr for Rtc {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        choice(text, &[("utc", Self::Utc), ("local", Self::Local)])
    }
}

impl fmt::Display for Rtc {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Utc => "utc",
            Self::Local => "local",
        })
    }
}

/// What a guest gets from a model-specific register that KVM doesn't know. It parses from `fault`
/// and `ignore`. Either way, each vCPU's first use of the register is logged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnknownMsrs {
    /// A general protection fault, as on a processor that lacks the register.
    #[default]
    Fault,
    /// It reads as zero, and a write does nothing.
    Ignore,
}

impl FromStr for UnknownMsrs {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        choice(text, &[("fault", Self::Fault), ("ignore", Self::Ignore)])
    }
}

impl fmt::Display for UnknownMsrs {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Fault => "fault",
            Self::Ignore => "ignore",
        })
    }
}
