//! Values that read the same from a flag and from `vm.toml`.

use std::ffi::OsStr;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use stent_block::{Direct, Format};
use stent_cpu::{Cpu, Hyperv, Pmu, Topology, Xsave};
use stent_devices::virtio::net::MacAddress;
use stent_host::{Forward, VLAN_IDS};
use toml::Value;
use uuid::Uuid;

use crate::Error;

/// The value of one key.
pub(super) trait Scalar: Sized {
    fn parse(text: &str) -> Result<Self, Error>;

    fn to_value(&self) -> Value;

    fn from_value(value: &Value) -> Result<Self, Error> {
        Self::parse(&flag_text(value))
    }

    fn from_flag(text: &OsStr) -> Result<Self, Error> {
        Self::parse(utf8(text)?)
    }

    /// The file that it names.
    fn path(&mut self) -> Option<&mut PathBuf> {
        None
    }

    /// Whether it says no more than leaving the key out does.
    fn is_automatic(&self) -> bool {
        false
    }
}

/// Makes a [`Scalar`] of each type, from its `FromStr` and its `Display`.
macro_rules! scalars {
    ($($type:ty $({ $($more:item)* })?),+) => {$(
        impl $crate::spec::value::Scalar for $type {
            fn parse(text: &str) -> Result<Self, $crate::Error> {
                text.parse().map_err($crate::Error::config)
            }

            fn to_value(&self) -> toml::Value {
                $crate::spec::value::typed(self)
            }

            $($($more)*)?
        }
    )+};
}

pub(super) use scalars;

scalars!(Cpu, Hyperv, Pmu, Topology, Xsave, MacAddress);

scalars!(Direct {
    fn is_automatic(&self) -> bool {
        *self == Self::Auto
    }
});

/// A drive's number on virtio-scsi.
#[derive(Clone, Copy, Debug, PartialEq, derive_more::From)]
pub(crate) struct Target(pub u8);

#[derive(Clone, Copy, Debug, PartialEq, derive_more::From)]
pub(crate) struct Iops(pub u64);

/// Makes a [`Scalar`] of a number, or of a type that wraps one.
macro_rules! numbers {
    ($($type:ident $(($inner:ty) .$field:tt)?: $what:literal,)+) => {$(
        impl Scalar for $type {
            fn parse(text: &str) -> Result<Self, Error> {
                trimmed(text, $what)$(.map(<Self as From<$inner>>::from))?
            }

            fn to_value(&self) -> Value {
                typed(self$(.$field)?)
            }
        }


    )+};
}

numbers! {
    u16: "a count; give a whole number up to 65535",
    u64: "a count; give a whole number",
    Target(u8).0: "a target; use 0 to 254",
    Iops(u64).0: "a number of requests a second; write one such as `5000`",
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Vlan(pub u16);

impl Scalar for Vlan {
    fn parse(text: &str) -> Result<Self, Error> {
        let id = text.trim().parse().ok().filter(|id| VLAN_IDS.contains(id));
        let (first, last) = VLAN_IDS.into_inner();
        let remedy = format!("a VLAN; give one number from {first} to {last}");
        id.map(Self).ok_or_else(|| is_not(text, &remedy))
    }

    fn to_value(&self) -> Value {
        typed(self.0)
    }
}

impl Scalar for bool {
    fn parse(text: &str) -> Result<Self, Error> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "on" | "yes" => Ok(true),
            "false" | "off" | "no" => Ok(false),
            _ => Err(is_not(text, "a switch's position; use `true` or `false`")),
        }
    }

    fn to_value(&self) -> Value {
        Value::Boolean(*self)
    }
}

impl Scalar for String {
    fn parse(text: &str) -> Result<Self, Error> {
        Ok(text.into())
    }

    fn to_value(&self) -> Value {
        self.as_str().into()
    }

    fn from_value(value: &Value) -> Result<Self, Error> {
        // Commas would spoil a command line that is given as a list.
        match value.is_table() || value.as_array().is_some_and(|items| items.len() > 1) {
            true => Err(is_not(value, "text; write it in one pair of quotes")),
            false => Ok(flag_text(value)),
        }
    }
}

impl Scalar for PathBuf {
    fn parse(text: &str) -> Result<Self, Error> {
        Ok(text.into())
    }

    fn to_value(&self) -> Value {
        path_value(self)
    }

    fn from_value(value: &Value) -> Result<Self, Error> {
        let path = value.as_str().map(Into::into);
        path.ok_or_else(|| is_not(value, "a path; write it in quotes"))
    }

    fn from_flag(text: &OsStr) -> Result<Self, Error> {
        Ok(text.into())
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        Some(self)
    }
}

impl Scalar for Uuid {
    fn parse(text: &str) -> Result<Self, Error> {
        let vmware = from_uuid_bios(text).or_else(|| from_genid(text));
        vmware.map_or_else(|| trimmed(text, "a UUID; make one with `uuidgen`"), Ok)
    }

    fn to_value(&self) -> Value {
        typed(self)
    }
}

/// VMware's `uuid.bios`, or the serial number that it makes of it: the bytes as SMBIOS holds them.
fn from_uuid_bios(text: &str) -> Option<Uuid> {
    let text = text.trim().trim_start_matches("VMware-");
    let pairs = Vec::from_iter(text.split([' ', '-']));
    let is_in_pairs = pairs.iter().all(|pair| pair.len() == 2);
    let bytes = Uuid::try_parse(&pairs.concat())
        .ok()
        .filter(|_| is_in_pairs)?;
    Some(Uuid::from_bytes_le(bytes.into_bytes()))
}

/// VMware's `vm.genid` and `vm.genidX` with a comma between: the halves as a guest's memory holds them.
fn from_genid(text: &str) -> Option<Uuid> {
    let half = |text: &str| text.trim().parse().ok().map(i64::to_le_bytes);
    let (low, high) = text.split_once(',')?;
    Uuid::from_slice_le(&[half(low)?, half(high)?].concat()).ok()
}

impl Scalar for Format {
    fn parse(text: &str) -> Result<Self, Error> {
        text.parse().map_err(Error::config)
    }

    fn to_value(&self) -> Value {
        self.key().into()
    }
}

impl Scalar for Vec<Forward> {
    fn parse(text: &str) -> Result<Self, Error> {
        let items = text.split_terminator(',').map(|item| item.trim().parse());
        items.collect::<Result<_, _>>().map_err(Error::config)
    }

    fn to_value(&self) -> Value {
        Vec::from_iter(self.iter().map(ToString::to_string)).into()
    }
}

/// As a number or a switch, if that is what it prints as.
pub(super) fn typed(value: impl Display) -> Value {
    let text = value.to_string();
    let typed = text.parse().map(Value::Integer).ok();
    let typed = typed.or(text.parse().map(Value::Boolean).ok());
    typed.unwrap_or(Value::String(text))
}

/// Of a path that is not UTF-8, it has only a likeness.
pub(super) fn path_value(path: &Path) -> Value {
    path.to_string_lossy().as_ref().into()
}

/// The text that its flag would have. A list is joined with commas, and a table becomes `key=value`
/// pairs.
pub(super) fn flag_text(value: &Value) -> String {
    let parts: Vec<_> = match value {
        Value::String(text) => return text.clone(),
        Value::Array(items) => items.iter().map(flag_text).collect(),
        Value::Table(table) => {
            let pair = |(key, value)| format!("{key}={}", flag_text(value));
            table.iter().map(pair).collect()
        }
        other => return other.to_string(),
    };
    parts.join(",")
}

pub(super) fn utf8(text: &OsStr) -> Result<&str, Error> {
    (text.to_str()).ok_or_else(|| is_not(text.display(), "UTF-8; type it again"))
}

fn trimmed<T: FromStr>(text: &str, what: &str) -> Result<T, Error> {
    text.trim().parse().map_err(|_| is_not(text, what))
}

pub(super) fn is_not(text: impl Display, what: &str) -> Error {
    Error::config(format_args!("`{text}` is not {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vmwares_spellings_give_the_ids_that_its_guests_saw() {
        let uuid = "d2a64d56-0617-4363-dc2d-9959b533a7b3";
        let generation = "09512cc5-940a-8987-b950-f54f631015e8";
        for (text, expected) in [
            ("56 4d a6 d2 17 06 63 43-dc 2d 99 59 b5 33 a7 b3", uuid),
            (
                "VMware-56 4D A6 D2 17 06 63 43-DC 2D 99 59 B5 33 A7 B3 ",
                uuid,
            ),
            ("{D2A64D56-0617-4363-DC2D-9959B533A7B3}", uuid),
            ("d2a64d5606174363dc2d9959b533a7b3", uuid),
            ("-8536691797830587195, -1723453263670062919", generation),
        ] {
            assert_eq!(Uuid::parse(text).unwrap().to_string(), expected, "{text}");
        }
        for text in [
            "56 4d a6 d2 17 06 63 43-dc 2d 99 59 b5 33 a7",
            "-1",
            "1,2,3",
        ] {
            assert!(Uuid::parse(text).is_err(), "{text}");
        }
    }
}
