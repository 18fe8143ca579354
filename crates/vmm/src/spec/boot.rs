//! The values of `boot` and `firmware`.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use toml::Value;

use super::value::{Scalar, is_not};
use crate::Error;

const AUTO: &str = "auto";
pub(super) const BIOS: &str = "bios";

/// What firmware tries to boot, first to last. It parses from a list such as `cdrom,disk` or
/// `net1,disk0`.
///
/// `disk`, `cdrom` and `net` stand for all of that kind, in the order of the settings. With a number
/// they stand for one, counted from 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BootOrder(pub(crate) Vec<BootEntry>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BootEntry {
    pub kind: BootKind,
    pub position: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub(crate) enum BootKind {
    #[display("disk")]
    Disk,
    #[display("cdrom")]
    Cdrom,
    #[display("net")]
    Net,
}

impl Default for BootOrder {
    /// The disks and then the CDs, so that an installer runs only until a disk can boot.
    fn default() -> Self {
        let position = None;
        let kinds = [BootKind::Disk, BootKind::Cdrom];
        Self(kinds.map(|kind| BootEntry { kind, position }).into())
    }
}

impl FromStr for BootEntry {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let word = text.trim().to_ascii_lowercase();
        let as_kind = |kind: BootKind| {
            let position = match word.strip_prefix(&kind.to_string())? {
                "" => None,
                number => Some(number.parse().ok()?),
            };
            Some(Self { kind, position })
        };
        let kinds = [BootKind::Disk, BootKind::Cdrom, BootKind::Net];
        let what = "a device to boot; use `disk`, `cdrom` or `net`, or one of them such as `disk0`";
        (kinds.into_iter().find_map(as_kind)).ok_or_else(|| is_not(text.trim(), what))
    }
}

impl fmt::Display for BootEntry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.fmt(formatter)?;
        self.position.map_or(Ok(()), |it| it.fmt(formatter))
    }
}

impl FromStr for BootOrder {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.trim().is_empty() {
            return Err(Error::config(
                "the boot order is empty; name a `disk`, a `cdrom` or a `net`, or leave it out",
            ));
        }
        let entries = text.trim().split_terminator(',').map(str::parse);
        entries.collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for BootOrder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = Vec::from_iter(self.0.iter().map(ToString::to_string));
        formatter.write_str(&words.join(","))
    }
}

impl Scalar for BootOrder {
    fn parse(text: &str) -> Result<Self, Error> {
        text.parse()
    }

    fn to_value(&self) -> Value {
        Vec::from_iter(self.0.iter().map(ToString::to_string)).into()
    }
}

/// Whether `firmware` holds one of its words, and so names no file.
pub(super) fn is_firmware_word(path: &Path) -> bool {
    [AUTO, BIOS].iter().any(|word| path.as_os_str() == *word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_that_is_none_says_what_would_be() {
        for text in ["floppy", "disk-1", "disk,,net", "net 1", "diskx"] {
            let refusal = text.parse::<BootOrder>().unwrap_err().to_string();
            assert!(refusal.contains("such as `disk0`"), "{text}: {refusal}");
        }
        assert!(" ".parse::<BootOrder>().is_err());
    }
}
