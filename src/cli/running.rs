//! Finding running VMs in the registry.

use std::time::Duration;

/// How long a VM may take to answer a command that asks only once or twice.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// For clap: a number of seconds, with or without a fraction.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches('s').parse().ok();
    let number = number.filter(|number| (0.1..=3600.0).contains(number));
    let remedy = "give a number of seconds from 0.1 to 3600";
    number.map(Duration::from_secs_f64).ok_or(remedy.into())
}
