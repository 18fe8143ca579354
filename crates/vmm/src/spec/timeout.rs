//! How long a guest has to shut down.

use std::str::FromStr;
use std::time::Duration;

use super::parse_duration;
use crate::Error;

/// A time to wait. It parses from a number of seconds, and from such as `90s`, `10min` or `1h`.
/// It prints in whole seconds, rounded up.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, derive_more::From, derive_more::Into, derive_more::Display,
)]
#[display("{}s", _0.as_nanos().div_ceil(1_000_000_000).min(u64::MAX.into()))]
pub struct Timeout(pub(crate) Duration);

impl FromStr for Timeout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let time = parse_duration(text, "s").filter(|time| time.subsec_nanos() == 0);
        time.map(Self).ok_or_else(|| {
            Error::config(format_args!(
                "`{text}` is not a time; give one such as `90s` or `10min`"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_seconds_unless_it_says() {
        let seconds = |text: &str| text.parse().ok().map(|Timeout(time)| time.as_secs());
        let times = [
            "90",
            "90s",
            " 10 Min",
            "2m",
            "1h",
            "1ms",
            "-1",
            "",
            "18446744073709551615h",
        ];
        let expected = [90, 90, 600, 120, 3600]
            .map(Some)
            .into_iter()
            .chain([None; 4]);
        assert!(times.map(seconds).into_iter().eq(expected));
    }
}
