//! The values that all definitions spell in much the same way.

use std::str::FromStr;

use data_encoding::HEXLOWER_PERMISSIVE;
use stent_host::VLAN_IDS;
use stent_host::text::shorten;
use uuid::Uuid;

use crate::{Refusal, Vlan};

pub const MIB: u64 = 1 << 20;

pub fn bad(setting: &str, value: &str, expected: &str) -> Refusal {
    let value = shorten(value, 80);
    Refusal::new(format_args!(
        "has `{value}` for {setting}; make that {expected}"
    ))
}

pub fn number<T: FromStr>(setting: &str, value: &str) -> Result<T, Refusal> {
    (value.trim().parse()).map_err(|_| bad(setting, value, "a whole number"))
}

pub fn bytes(setting: &str, value: &str, unit: u64) -> Result<u64, Refusal> {
    let bytes = number::<u64>(setting, value)?.checked_mul(unit);
    bytes.ok_or_else(|| bad(setting, value, "less"))
}

pub fn switch(setting: &str, value: &str) -> Result<bool, Refusal> {
    match value.trim().to_ascii_lowercase().as_str() {
        "true" | "1" | "on" | "yes" => Ok(true),
        "false" | "0" | "off" | "no" | "" => Ok(false),
        _ => Err(bad(setting, value, "true or false")),
    }
}

/// Hexadecimal digits, whatever parts them.
pub fn hex<const N: usize>(value: &str) -> Option<[u8; N]> {
    let digits = value.replace([' ', '-', ':', '.', '{', '}'], "");
    let bytes = HEXLOWER_PERMISSIVE.decode(digits.trim().as_bytes());
    bytes.ok()?.try_into().ok()
}

/// One of all zeros stands for none.
pub fn uuid(setting: &str, value: &str) -> Result<Option<Uuid>, Refusal> {
    let bytes = hex(value).ok_or_else(|| bad(setting, value, "a UUID"))?;
    Ok(Some(Uuid::from_bytes(bytes)).filter(|it| !it.is_nil()))
}

/// One of all zeros has not been assigned yet.
pub fn mac(setting: &str, value: &str) -> Result<Option<[u8; 6]>, Refusal> {
    match hex(value) {
        Some([0, 0, 0, 0, 0, 0]) => Ok(None),
        Some(mac) if mac[0] & 1 == 0 => Ok(Some(mac)),
        _ => Err(bad(setting, value, "a unicast MAC address")),
    }
}

pub fn vlan(setting: &str, value: &str) -> Result<Vlan, Refusal> {
    match number(setting, value)? {
        0 => Ok(Vlan::None),
        id if VLAN_IDS.contains(&id) => Ok(Vlan::Id(id)),
        _ => Err(bad(setting, value, "a VLAN from 1 to 4094")),
    }
}

/// The number that follows `prefix`, as in `scsi12`.
pub fn numbered(name: &str, prefix: &str) -> Option<u32> {
    let digits = name.strip_prefix(prefix)?;
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

/// `mark` and two hexadecimal digits stand for a character of ASCII.
pub fn unescape(value: &str, mark: char) -> String {
    let mut parts = value.split(mark);
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (letter, rest) = match part.get(..2).and_then(hex::<1>) {
            Some([byte]) if byte.is_ascii() => (byte.into(), &part[2..]),
            _ => (mark, part),
        };
        text.push(letter);
        text += rest;
    }
    text
}

/// Each line that is no comment, trimmed and with its number.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = (1..).zip(text.lines().flat_map(|it| it.split('\r')).map(str::trim));
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}
