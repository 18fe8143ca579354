//! Finding running VMs in the registry.

use std::time::Duration;

/// How long a VM may take to answer a command that asks only once or twice.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// For clap: a number of seconds, with or without a fraction.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(100)..=Duration::from_secs(3600);
    let time = stent_vmm::parse_duration(text, "s").filter(|time| range.contains(time));
    time.ok_or("give a number of seconds from 0.1 to 3600".into())
}
