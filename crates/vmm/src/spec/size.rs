//! Sizes as people write them.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// Each is 1,024 times the last, from 1 KiB.
const UNITS: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

/// A number of bytes. It parses from text such as `512M`, `4G`, `1.5 GiB` or `80gb`, in which
/// every unit is a power of 1,024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(u64);

impl Size {
    /// This many bytes.
    pub const fn from_bytes(bytes: u64) -> Self {
        Self(bytes)
    }

    /// How many bytes it is.
    pub const fn bytes(self) -> u64 {
        self.0
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |why: &str| Error::config(format_args!("`{text}` {why}"));
        let not_a_size = || refuse("is not a size; write one such as `512M` or `4G`");
        let too_large = || refuse("is too large a size; write one such as `4G`");

        let upper = text.trim().to_ascii_uppercase();
        let number = upper.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
        let unit = &upper[number.len()..];
        let (whole, fraction) = number
            .trim_end()
            .split_once('.')
            .unwrap_or((number.trim_end(), ""));
        let digits = [whole, fraction].concat();
        if digits.is_empty() || !digits.bytes().all(|digit| digit.is_ascii_digit()) {
            return Err(not_a_size());
        }
        let shift = match unit {
            // Tools disagree on what a bare number counts.
            "" => {
                return Err(refuse(&format!(
                    "has no unit; write `{number}M` or `{number}G`"
                )));
            }
            "B" => 0,
            _ => (1..)
                .zip(UNITS)
                .find(|&(_, letter)| matches!(unit.strip_prefix(letter), Some("" | "B" | "IB")))
                .map(|(power, _)| 10 * power)
                .ok_or_else(not_a_size)?,
        };

        let scaled = digits
            .parse::<u128>()
            .ok()
            .and_then(|number| number.checked_mul(1 << shift));
        let divisor = 10u128.checked_pow(fraction.len() as u32);
        let (scaled, divisor) = scaled.zip(divisor).ok_or_else(too_large)?;
        if scaled % divisor != 0 {
            return Err(refuse("is not a whole number of bytes; use a smaller unit"));
        }
        u64::try_from(scaled / divisor)
            .map(Self)
            .map_err(|_| too_large())
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.trailing_zeros() as usize / 10).min(UNITS.len());
        match power.checked_sub(1).filter(|_| self.0 != 0) {
            Some(unit) => write!(formatter, "{}{}", self.0 >> (10 * power), UNITS[unit]),
            None => write!(formatter, "{}B", self.0),
        }
    }
}
