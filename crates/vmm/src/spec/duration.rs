//! Lengths of time as people write them.

use std::time::Duration;

const SECOND: u64 = 1_000_000_000;

/// Reads a time such as `50us`, `1.5 s` or `10min`. A number without a unit has `usual_unit`, and
/// is refused if that is empty.
pub fn parse_duration(text: &str, usual_unit: &str) -> Option<Duration> {
    let text = text.trim().to_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = Some(&text[number.len()..]).filter(|unit| !unit.is_empty());
    let unit = match unit.unwrap_or(usual_unit) {
        "ns" => 1,
        "us" | "µs" => 1000,
        "ms" => 1_000_000,
        "s" => SECOND,
        "m" | "min" => 60 * SECOND,
        "h" => 3600 * SECOND,
        _ => return None,
    };
    // A float can't hold every whole number.
    let Ok(count) = number.trim().parse::<u64>() else {
        let nanoseconds = number.trim().parse::<f64>().ok()? * unit as f64;
        return Duration::try_from_secs_f64(nanoseconds / SECOND as f64).ok();
    };
    let nanoseconds = u128::from(count) * u128::from(unit);
    (nanoseconds <= Duration::MAX.as_nanos()).then(|| Duration::from_nanos_u128(nanoseconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_its_own_unit_or_the_usual_one() {
        for (text, usual_unit, microseconds) in [
            ("50\u{A0}µs", "", 50),
            (".5", "s", 500_000),
            ("0.1S", "ms", 100_000),
            ("+20", "ms", 20_000),
            ("1e1", "s", 10_000_000),
            ("1.5h", "s", 5_400_000_000),
        ] {
            let expected = Duration::from_micros(microseconds);
            assert_eq!(parse_duration(text, usual_unit), Some(expected), "{text}");
        }
        for text in [
            "", "5", "s", "-1s", "nan", "inf s", "1e99s", "1,5s", "1h30m",
        ] {
            assert_eq!(parse_duration(text, ""), None, "{text}");
        }
    }
}
