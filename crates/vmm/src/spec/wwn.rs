//! A disk's World Wide Name.

use std::fmt;
use std::str::FromStr;

use super::value::{Scalar, is_not};
use crate::Error;

/// The NAA identifier of a disk. It parses from 16 hexadecimal digits, or from 32 that start with 6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wwn(u128);

impl Wwn {
    /// Its 8 or 16 bytes, as a guest reads them.
    pub fn to_bytes(self) -> Vec<u8> {
        match u64::try_from(self.0) {
            Ok(short) => short.to_be_bytes().into(),
            Err(_) => self.0.to_be_bytes().into(),
        }
    }
}

impl FromStr for Wwn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.trim_start_matches("0x").trim_start_matches("naa.");
        // The first digit says how long it is.
        let fits = matches!(
            (digits.len(), digits.as_bytes()),
            (16, [b'2' | b'3' | b'5', ..]) | (32, [b'6', ..])
        );
        let number = u128::from_str_radix(digits, 16).ok().filter(|_| fits);
        let what = "a World Wide Name; give 16 hexadecimal digits that start with 2, 3 or 5, or 32 \
                    that start with 6";
        number.map(Self).ok_or_else(|| is_not(text, what))
    }
}

impl fmt::Display for Wwn {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}", self.0)
    }
}

impl Scalar for Wwn {
    fn parse(text: &str) -> Result<Self, Error> {
        text.parse()
    }

    fn to_value(&self) -> toml::Value {
        self.to_string().into()
    }
}
